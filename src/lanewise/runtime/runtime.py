"""The public face of a graph that is ready to run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lanewise import passes, settings
from lanewise.backends import Backend
from lanewise.errors import Error, InvalidParameterError, InvalidStateError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph
from lanewise.graph.shapes import Shape, declared_shape, is_complete
from lanewise.graph.tensors import TensorType
from lanewise.runtime.arrays import as_buffer, as_input, check_overlaps
from lanewise.runtime.executable import Executable
from lanewise.runtime.partition import DEFAULT_BACKENDS, Placement
from lanewise.runtime.signature import Signature
from lanewise.runtime.stages import KEPT_SCHEDULES, Schedule


class Runtime:
    """A graph with its weights packed and its kernels compiled. Later changes to the graph do not reach it.

    `threads` defaults to the CPUs that the process may use. Each node runs on the first of `backends` that supports
    it. `skip_passes` names graph rewrites to leave out, for finding a fault.

    Two options trade accuracy for memory. `quantize_weights` ("int8" or "int4") quantizes the float fully connected
    layers, and `precision="float16"` stores the remaining float32 weights in 16 bits.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int | None = None,
        backends: Sequence[str | Backend] = DEFAULT_BACKENDS,
        precision: DTypeLike = "float32",
        quantize_weights: DTypeLike | None = None,
        skip_passes: Collection[str] = (),
    ) -> None:
        threads = settings.default_threads() if threads is None else threads
        requested = passes.weight_passes(precision, quantize_weights)
        self._executable = Executable(graph, threads, backends, skip_passes, requested)
        self._metadata = dict(graph.metadata)
        self._inputs = {name: value.type for name, value in self._executable.graph.inputs.items()}
        self._outputs = {name: value.type for name, value in self._executable.graph.outputs.items()}
        self._feeds = [(name, type.dtype.numpy) for name, type in self._inputs.items()]
        self._signature = Signature({name: type.shape for name, type in self._inputs.items()})
        self._schedules: dict[tuple[Shape, ...], Schedule] = {}
        self._largest = [-1] * (len(self._outputs) + 1)
        self._current: Schedule | None = None
        self._buffers: list[Array] | None = None
        self._copies: list[tuple[Array, Array]] = []
        if all(is_complete(type.shape) for type in self._inputs.values()):
            self.reshape({})

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """Each input's type, in order. The shapes are the declared ones until a `reshape`."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """Each output's type, in order, for the shapes in `inputs`."""
        return MappingProxyType(self._outputs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """What the model file says about itself, such as its class names."""
        return MappingProxyType(self._metadata)

    @property
    def threads(self) -> int:
        return self._executable.threads

    @property
    def placements(self) -> Sequence[Placement]:
        """For each node of the optimized graph: the `node`, its `backend`, and the `refusals` of earlier ones."""
        return tuple(self._executable.placements)

    def run(self, *inputs: Any) -> dict[str, Array]:
        """Compute fresh outputs from a dict of inputs, or from one array per input. Safe from many threads."""
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], (dict, Mapping)) else self._by_position(inputs)
        if given.keys() != self._inputs.keys():
            _check_names("input", given, self._inputs, complete=True)
        arrays = []
        for name, dtype in self._feeds:
            array = given[name]
            if type(array) is not np.ndarray or array.dtype != dtype or not array.flags.c_contiguous:
                array = as_input(name, array, self._inputs[name])
            arrays.append(array)
        shapes = tuple([array.shape for array in arrays])
        schedule = self._schedules.get(shapes) or self._schedule(shapes, self._signature, self._executable)
        return dict(zip(self._outputs, schedule.results(arrays), strict=False))

    def reshape(self, shapes: Mapping[str, Iterable[int]]) -> bool:
        """Set the shapes of some inputs for `setup` and `invoke`. A fixed size that changes varies from then on.

        Returns whether an output or the arena is now larger than for every earlier shape.
        """
        _check_names("input", shapes, self._inputs, complete=False)
        wanted = tuple(_full_shape(name, shapes.get(name, type.shape)) for name, type in self._inputs.items())
        if self._current and wanted == self._current.inputs:
            return False
        signature, earlier = self._signature.widened(wanted), self._largest
        executable = self._executable if signature is self._signature else self._executable.reopened(signature.declared)
        schedule = self._schedules.get(wanted) or self._schedule(wanted, signature, executable)
        if executable is not self._executable:  # the old plans would keep the old weights
            self._executable, self._schedules = executable, {wanted: schedule}
        self._signature, self._current, self._buffers, self._copies = signature, schedule, None, []
        self._inputs = _with_shapes(self._inputs, wanted)
        self._outputs = _with_shapes(self._outputs, [shape for shape, _ in schedule.outputs])
        return self._largest != earlier

    def setup(self, buffers: Mapping[str, Any]) -> None:
        """Bind an array to every input and output, for `invoke`. They are used in place, and kept alive."""
        if self._current is None:
            raise InvalidStateError("setup needs the input shapes, and some vary; call reshape first")
        if unsure := [name for name, type in self._outputs.items() if not is_complete(type.shape)]:
            raise InvalidStateError(f'the shape of "{unsure[0]}" depends on the data, so it has no buffer; use run')
        types = {**self._inputs, **self._outputs}
        _check_names("buffer", buffers, types, complete=True)
        arrays = [
            as_buffer(f'the buffer of "{name}"', buffers[name], type, type.shape, written=name in self._outputs)
            for name, type in types.items()
        ]
        executable, copies = self._executable, []
        in_place = check_overlaps([*executable.inputs, *executable.outputs], arrays, len(self._inputs))
        if len(executable.outputs) > 1 or not executable.is_elementwise:
            for index in in_place:  # some other node may still need the input, so the result waits elsewhere
                copies.append((arrays[index], np.empty_like(arrays[index])))
                arrays[index] = copies[-1][1]
        self._buffers, self._copies = arrays, copies

    def invoke(self) -> None:
        """Compute the bound outputs from the bound inputs."""
        if self._current is None or self._buffers is None:
            raise InvalidStateError("invoke needs buffers; call setup first, and again after a reshape")
        self._current.run(*self._buffers)
        for destination, source in self._copies:
            destination[...] = source

    def _by_position(self, inputs: Sequence[Any]) -> dict[str, Any]:
        if len(inputs) != len(self._inputs):
            raise InvalidParameterError(f"expected the inputs {list(self._inputs)}, but got {len(inputs)} array(s)")
        return dict(zip(self._inputs, inputs, strict=True))

    def _schedule(self, shapes: tuple[Shape, ...], signature: Signature, executable: Executable) -> Schedule:
        signature.check(shapes)
        schedule = executable.schedule(signature.marked([declared_shape(shape) for shape in shapes]))
        sizes = [
            schedule.arena_bytes,
            *(math.prod(shape) if is_complete(shape) else 0 for shape, _ in schedule.outputs),
        ]
        self._largest = list(map(max, self._largest, sizes))
        if len(self._schedules) >= KEPT_SCHEDULES:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread is evicting too
                del self._schedules[next(iter(self._schedules))]
        self._schedules[shapes] = schedule
        return schedule


def _check_names(role: str, given: Mapping[str, Any], known: Mapping[str, Any], *, complete: bool) -> None:
    if not isinstance(given, Mapping):
        raise InvalidParameterError(f"expected a dict by {role} name, not a {type(given).__name__}")
    if unknown := [name for name in given if name not in known]:
        raise InvalidParameterError(f"there is no {role} {unknown[0]!r}; the names are {list(known)}")
    if complete and (missing := [name for name in known if name not in given]):
        raise InvalidParameterError(f"no array was given for the {role}(s) {missing}")


def _full_shape(name: str, given: Iterable[int] | None) -> Shape:
    try:
        if given is None or not is_complete(shape := declared_shape(given)):
            raise InvalidParameterError(f"reshape needs every size as a number, not {given}")
    except Error as error:
        raise error.within(f'input "{name}"') from None
    return shape


def _with_shapes(types: Mapping[str, TensorType], shapes: Sequence[Shape]) -> dict[str, TensorType]:
    return {name: type.with_shape(shape) for (name, type), shape in zip(types.items(), shapes, strict=True)}
