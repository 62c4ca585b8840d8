"""What stands behind a TFLite `Interpreter`: for each subgraph, its tensors by index and the runtime that fills them.

An allocation is the input and output arrays for one set of input shapes, with the call that is bound to them. The
last few are kept, as `reshape` and `setup` take ten times as long as LiteRT's whole call of a small model.

Tensors between operators do not outlive a run, or never exist. Unless all are preserved as outputs, a second runtime
computes them from the inputs of the last `invoke` when one is asked for. Those inputs are copied only just before they
can change, so `invoke` itself copies nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lanewise.compat.tflite_file import Names, SubgraphFile
from lanewise.errors import Error, InvalidParameterError, InvalidStateError
from lanewise.graph.declared import DeclaredShape, FixedShape, is_complete
from lanewise.graph.dtypes import Array
from lanewise.graph.signature import Signature
from lanewise.plan.workspace import allocate
from lanewise.runtime.runtime import Runtime, bound_invoke

_KEPT_ALLOCATIONS = 8
_KEPT_BYTES = 1 << 26


class Program:
    """A runtime whose tensors go by index."""

    def __init__(self, runtime: Runtime, names: Names) -> None:
        self.runtime = runtime
        self.inputs, self.outputs, self.variables, self.resources = names
        self.is_repeatable = not (self.variables or self.resources)
        """Whether a second run on the same inputs gives the same tensors."""
        types = {**runtime.inputs, **runtime.outputs}
        self._complex = {name for name, type in types.items() if getattr(type, "kind", None) == "complex64"}
        """The runtime's shapes and buffers for these are of float32 pairs."""
        self._signature = Signature({name: type.shape for name, type in runtime.inputs.items()})

    def reshape(self, shapes: Mapping[int, FixedShape]) -> bool:
        """Reshape the runtime. Returns whether a fixed size has changed, for which the runtime has made another
        plan."""
        named = {self.inputs[index]: shape for index, shape in shapes.items()}
        named |= {name: (*named[name], 2) for name in self._complex & named.keys()}
        self.runtime.reshape(named)
        earlier = self._signature
        self._signature = earlier.widened([named[name] for name in earlier.declared])
        return self._signature is not earlier

    def input_dtype(self, index: int) -> np.dtype[Any]:
        name = self.inputs[index]
        return np.dtype(np.complex64) if name in self._complex else self.runtime.inputs[name].dtype.numpy

    def bind(self, arrays: dict[int, Array]) -> Callable[[], None]:
        """Add outputs to these inputs, and give what fills them. Those of a shape that depends on data come later."""
        runtime, buffers = self.runtime, {name: arrays[index] for index, name in self.inputs.items()}
        buffers |= {name: buffers[name][..., None].view(np.float32) for name in self._complex & buffers.keys()}
        if not all(is_complete(type.shape) for type in runtime.outputs.values()):
            return functools.partial(self.run, arrays)
        buffers |= {name: _zeros(type.shape, type.dtype.numpy) for name, type in runtime.outputs.items()}
        for index, name in self.outputs.items():
            arrays[index] = buffers[name].view(np.complex64)[..., 0] if name in self._complex else buffers[name]
        runtime.setup(buffers)
        return bound_invoke(runtime)

    def run(self, arrays: dict[int, Array]) -> None:
        results = self.runtime.run({name: arrays[index] for index, name in self.inputs.items()})
        arrays.update({index: results[name] for index, name in self.outputs.items()})

    def reset_variable_tensors(self) -> None:
        if self.variables:
            state = self.runtime.state
            self.runtime.reset({name: state[name] for name in self.resources.values()})


class Resources:
    """The variables that a model's signatures share. The program that ran last has their current values."""

    def __init__(self) -> None:
        self.holder: Program | None = None

    def transfer_to(self, program: Program) -> None:
        if self.holder and program.resources:
            state, names = self.holder.runtime.state, self.holder.resources
            shared = {name: state[names[handle]] for handle, name in program.resources.items()}
            program.runtime.reset(program.runtime.state | shared)
        self.holder = program


class _Allocation(NamedTuple):
    arrays: dict[int, Array]
    run: Callable[[], None]


class Subgraph:
    def __init__(self, file: SubgraphFile, resources: Resources, *, threads: int, preserve: bool) -> None:
        self.file, self._resources, self._threads, self._preserve = file, resources, threads, preserve
        self.shapes = dict(file.outline.shapes)
        """The inputs' shapes, as last resized."""
        self.arrays: dict[int, Array] = {}
        """The inputs and outputs that have memory."""
        self._run: Callable[[], None] | None = None
        self._program: Program | None = None
        self._ranks: list[int] = []
        self._allocations: dict[tuple[FixedShape, ...], _Allocation] = {}
        self._buffers: weakref.WeakValueDictionary[tuple[int, FixedShape], Array] = weakref.WeakValueDictionary()
        self._inferred: tuple[dict[int, FixedShape], dict[int, DeclaredShape | None]] | None = None
        self._probe: Program | None = None
        self._probed: dict[int, Array] | None = None
        self._invoked_inputs: dict[int, Array] = {}
        """Copies of the inputs that may have changed since the last `invoke`."""
        self._saves_inputs = False

    def resize(self, index: int, shape: FixedShape, strict: bool = False) -> None:
        if (current := self.shapes.get(index)) == shape and not strict:
            return
        if strict or current is None or (shape and min(shape) < 0):
            self._check_resize(index, shape, strict)
        if current not in (None, shape):  # programs also resize outputs, which follow by themselves
            self.shapes[index], self._run, self.arrays = shape, None, self.arrays.copy()
            self.arrays.pop(index, None)
            self.forget_invoke()

    def allocate(self) -> None:
        if self._run:
            return
        key = tuple(self.shapes.values())
        allocation = self._allocations.pop(key, None) or self._new_allocation()
        self._allocations[key] = allocation
        self.arrays, self._run = allocation
        self._probed, self._invoked_inputs, self._saves_inputs = None, {}, False
        self.reset_variable_tensors()

    def invoke(self) -> None:
        if not (self._run and self._program):
            raise InvalidStateError("Invoke called on model that is not ready; call allocate_tensors() first")
        if self._resources.holder is not self._program:
            self._resources.transfer_to(self._program)
        self._probed, self._invoked_inputs = None, {}
        self._saves_inputs = self._program.is_repeatable and not self._preserve
        try:
            self._run()
        except Error as error:
            raise _runtime_error(error) from None

    def reset_variable_tensors(self) -> None:
        if self._program:
            self._program.reset_variable_tensors()

    def read(self, index: int) -> Array:
        """Any tensor. It is the tensor's own memory for an input or output, and read-only otherwise."""
        if (array := self.arrays.get(index := self._checked(index))) is not None:
            return array
        if self.file.contents.is_constant(index):
            return self.file.contents.constant(index)
        if not (self._run and self._program):
            raise InvalidParameterError("Tensor data is null. Run allocate_tensors() first")
        if index in self._program.outputs:
            raise InvalidParameterError(f"Tensor data is null: the shape of tensor {index} is unknown until invoke()")
        name = self._program.variables.get(index)
        array = self._program.runtime.state[name] if name else self._intermediate(self._program, index)
        array.flags.writeable = False
        return array

    def write(self, index: int, value: Any) -> None:
        self.save_input(index)
        array = self.arrays.get(index)
        if array is None or type(value) is not np.ndarray or value.dtype != array.dtype or value.shape != array.shape:
            self._write_checked(self._checked(index), np.asarray(value))
        else:
            array[...] = value

    def save_input(self, index: int) -> None:
        """Before a tensor's memory can be written: if it is an input, keep what the last `invoke` read there."""
        if self._saves_inputs and index in self.shapes and index not in self._invoked_inputs:
            self._invoked_inputs[index] = self.arrays[index].copy()

    def forget_invoke(self) -> None:
        """Spare the copies of `save_input`, when another `invoke` is sure to come before any `read`."""
        self._saves_inputs = False

    def details(self, index: int) -> dict[str, Any]:
        shape: Any = self.shapes.get(index := self._checked(index))
        if shape is None and index in self.arrays:
            shape = self.arrays[index].shape
        elif shape is None and self._run and not is_complete(shape := self._results().get(index)):
            shape = None
        return self.file.details(index, shape)

    def _checked(self, index: int) -> int:
        index, count = operator.index(index), self.file.outline.tensor_count
        if not 0 <= index < count:
            raise InvalidParameterError(f"Invalid tensor index {index}; the subgraph has {count} tensors")
        return index

    def _check_resize(self, index: int, shape: FixedShape, strict: bool) -> None:
        with _as_runtime_errors():
            if self._checked(index) not in self.shapes and self.file.contents.is_constant(index):
                raise InvalidStateError(f"tensor {index} is a constant, so it cannot be resized")
        if min(shape, default=0) < 0:
            raise InvalidStateError(f"tensor {index} cannot have the negative sizes of {shape}")
        if strict:
            marks = tuple(self.details(index)["shape_signature"].tolist())
            if len(marks) != len(shape) or any(m not in (-1, size) for m, size in zip(marks, shape, strict=True)):
                raise InvalidStateError(
                    f"a strict resize of tensor {index} changes only a -1 of {marks}, not to {shape}"
                )

    def _write_checked(self, index: int, value: Array) -> None:
        variable = self._program and self._run and self._program.variables.get(index)
        if index not in self.arrays and not variable:
            allocated = "Only inputs, outputs and variables can be set"
            reason = allocated if self._run else "Tensor is unallocated. Try calling allocate_tensors() first"
            raise InvalidParameterError(f"Cannot set tensor: {reason}")
        array, place = self.read(index), f"for input {index}, name: {self.file.name(index)}"
        if value.dtype.name != array.dtype.name:
            types = f"{value.dtype.name.upper()} but expected type {array.dtype.name.upper()}"
            raise InvalidParameterError(f"Cannot set tensor: Got value of type {types} {place}")
        if value.shape != array.shape:
            shapes = f"{value.shape} but expected {array.shape}"
            raise InvalidParameterError(f"Cannot set tensor: Dimension mismatch. Got {shapes} {place}")
        if variable and self._program:
            self._program.runtime.reset(self._program.runtime.state | {variable: value})
        else:
            array[...] = value

    def _new_allocation(self) -> _Allocation:
        with _as_runtime_errors():
            if (ranks := list(map(len, self.shapes.values()))) != self._ranks or not self._program:
                self._program = self._build([*self.file.outline.outputs, *(self._results() if self._preserve else ())])
                self._ranks, self._allocations, self._probe = ranks, {}, None
            if (program := self._program).reshape(self.shapes):  # the old calls would keep the old weights
                self._allocations = {}
            arrays = {index: self._buffer(index, program) for index in self.shapes}
            allocation = _Allocation(arrays, program.bind(arrays))
        kept = self._allocations
        while len(kept) >= _KEPT_ALLOCATIONS or _bytes_of(kept.values()) > _KEPT_BYTES:
            del kept[next(iter(kept))]
        return allocation

    def _buffer(self, index: int, program: Program) -> Array:
        """An input's buffer. Allocations share it, so an input keeps its contents while others are resized."""
        if (known := self._buffers.get(key := (index, self.shapes[index]))) is None:
            known = self._buffers[key] = _zeros(key[1], program.input_dtype(index))
        return known

    def _build(self, outputs: Iterable[int]) -> Program:
        return Program(*self.file.load(self.shapes, list(outputs), self._threads))

    def _results(self) -> dict[int, DeclaredShape | None]:
        """The shapes of the operators' results, for those of the inputs."""
        if not self._inferred or self._inferred[0] != self.shapes:
            self._inferred = dict(self.shapes), self.file.contents.graph(self.shapes, (), fixed=True).results
        return self._inferred[1]

    def _intermediate(self, program: Program, index: int) -> Array:
        if index not in self._results():
            raise InvalidParameterError(f"Tensor data is null: no operator gives tensor {index} any numbers")
        if not program.is_repeatable:
            raise InvalidParameterError(
                f"the model has state, so reading tensor {index} needs experimental_preserve_all_tensors=True"
            )
        with _as_runtime_errors():
            if not self._probe or index not in self._probe.outputs:  # a program reads either one, or most of them
                self._probe, self._probed = self._build(self._results() if self._probe else [index]), None
            if self._probed is None:
                self._probe.reshape(self.shapes)
                arrays = self.arrays | self._invoked_inputs
                self._probe.run(arrays)
                self._probed = arrays
        return self._probed[index]


def _zeros(shape: FixedShape, dtype: np.dtype[Any]) -> Array:
    array = allocate(shape, dtype)
    array.fill(0)
    return array


def _bytes_of(allocations: Iterable[_Allocation]) -> int:
    return sum(array.nbytes for allocation in allocations for array in allocation.arrays.values())


def _runtime_error(error: Error) -> Error:
    """LiteRT reports whatever goes wrong in preparing or running a model as a RuntimeError."""
    return error if isinstance(error, RuntimeError) else InvalidStateError(str(error))


@contextlib.contextmanager
def _as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _runtime_error(error) from None
