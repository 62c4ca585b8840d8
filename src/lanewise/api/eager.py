"""The one wrapper that makes an operator's function run at once when it is given arrays.

An eager call is a graph of one node with its sizes left open. Two caches keep a repeated call cheap: the executable,
by types and attributes, and what was checked of its arrays, by their shapes as well. `eager_cache` bounds both.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lanewise.api.eager_cache import argument_key, cache, trimming, workspace
from lanewise.api.parameters import parameters_of, with_varying_sizes
from lanewise.api.tracing import build, check_call, trace
from lanewise.compiler.compiled import CompiledGraph, CompileOptions, compile_graph
from lanewise.compiler.dispatch import Dispatcher
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.declared import DeclaredShape, FixedShape, declared_shape, is_complete
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.source import Source
from lanewise.graph.tensors import (
    Quantized,
    TensorType,
    as_array,
    cast_within_kind,
    contiguous,
    is_untyped,
    quantized_as,
)
from lanewise.operators.calls import operand_dtype
from lanewise.plan.executable import Executable, Resources
from lanewise.plan.workspace import allocate
from lanewise.runtime.arguments import checked_resources
from lanewise.runtime.arrays import as_buffer, shared_buffers
from lanewise.runtime.options import DEFAULT_BACKENDS, checked_backends

_FLOAT32 = np.dtype(np.float32)
_may_share_memory = getattr(np.may_share_memory, "__wrapped__", np.may_share_memory)  # without the dispatch
_SMALL_CALL_BYTES = 1 << 20
"""A call whose tensors take less cannot take the workspace far past its bound, and so does not trim it."""


_LARGE = 1 << 14
_MOST_FIXED = 4
"""In a tensor of `_LARGE` elements, inner axes up to this size, as a picture's channels, get kernels of their own."""


class _Call(NamedTuple):
    compiled: CompiledGraph
    run: Callable[..., None]
    results: Callable[[Sequence[Array]], list[Array]]
    shapes: Sequence[Any]
    """Of the results, with None where the data decide."""
    gives_tuple: bool
    plain_result: tuple[FixedShape, np.dtype[Any]] | None
    """The shape and type of the result, if it is one plain array."""
    elementwise: bool
    nbytes: int
    """Of the weights and the plan that it keeps alive."""


def eager(function: Callable[..., Any], /) -> Any:
    """`function`, which adds a node to a graph, extended to compute on arrays. `signatures` has the result's type."""
    dispatcher, parameters = _Dispatcher(function), parameters_of(function)
    calls, count, listed = dispatcher.calls, len(parameters.operands), parameters.listed

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        # A repeated call ends in this function if its operands need no conversion. Each line here costs 1% of it.
        operands: list[Any] = []
        key: list[Any] = [len(args)]
        for given in args[0] if listed and args and type(args[0]) in (list, tuple) else args[:count]:
            kind = type(given)
            if kind is not ndarray:
                if kind is Quantized:
                    key += given.dtype, given.quantization
                    given = given.data
                elif kind in (float, int) and operands and operands[0].dtype == _FLOAT32 and -1e38 < given < 1e38:
                    given = np.array(given, _FLOAT32)
                else:
                    return dispatcher.call(args, kwargs, out, None)
            key += given.shape, given.strides, given.dtype
            operands.append(given)
        if kwargs or len(args) > count:
            key += kwargs
            key += [argument_key(argument) for argument in (*args[count:], *kwargs.values())]
        known = calls.get(shortcut := tuple(key))
        if known is None:
            return dispatcher.call(args, kwargs, out, (shortcut, operands))
        _, run, _, _, _, result, elementwise, _ = known
        if result is None:
            return _finish(known, operands, out)
        if out is None:
            out = allocate(*result)
        elif type(out) is ndarray and (out.shape, out.dtype) == result and out.flags.carray:
            for array in operands:
                if (array is not out or not elementwise) and _may_share_memory(array, out):
                    return _finish(known, operands, out)
        else:
            return _finish(known, operands, out)
        run(*operands, out)
        return out

    call.__module__ = "lanewise.ops"  # where pickle finds it
    return call


class _Dispatcher:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._parameters = function, parameters_of(function)
        self._graphs: dict[Hashable, tuple[CompiledGraph, bool]] = cache.table()
        self._executables: dict[Hashable, tuple[CompiledGraph, Executable]] = cache.table()
        self.calls: dict[Hashable, _Call] = cache.table()

    def call(
        self, args: Sequence[Any], kwargs: dict[str, Any], out: Any, shortcut: tuple[Hashable, list[Array]] | None
    ) -> Any:
        """Any call. `shortcut` is the wrapper's key for it, and the arrays that the wrapper would pass."""
        positional, operands, listed, indexed, shaped, optional, _ = self._parameters
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs) or not all(name in arguments for name in operands):
            check_call(self._function, args, kwargs)
        absent = {name: None for name in optional if arguments.get(name) is None}
        operands, arguments = tuple(name for name in operands if name not in absent), arguments | absent
        given = arguments[operands[0]] if listed else [arguments[name] for name in operands]
        if not isinstance(given, (list, tuple)) or not given:
            raise InvalidParameterError(f"{self._function.__name__}: needs a list of one or more tensors")
        if values := [argument for argument in (*given, *arguments.values()) if isinstance(argument, Value)]:
            arguments = with_varying_sizes(self._function, arguments, values[0].graph)
            return build(self._function, arguments if out is None else {**arguments, "out": out})
        for name in operands:
            del arguments[name]
        try:
            arrays, types = _as_operands(given, indexed, shaped)
        except Error as error:
            raise error.within(self._function.__name__) from None
        kind = (*types, argument_key((*arguments, *arguments.values())))
        key = (kind, *[array.shape for array in arrays])
        if (known := self.calls.get(key)) is None:
            resources = checked_resources(arguments.pop("threads", 1), workspace)
            backends = arguments.pop("backends", DEFAULT_BACKENDS)
            try:
                known = self._plan(kind, types, arguments, arrays, resources, backends)
            except InvalidParameterError:
                self._raise_with_shapes(types, arguments, arrays)
                raise
            cache.keep(self.calls, key, known, known.nbytes)
        if shortcut and list(map(_layout, arrays)) == list(map(_layout, shortcut[1])) and len(args) >= len(operands):
            cache.keep(self.calls, shortcut[0], known, known.nbytes)
        return _finish(known, arrays, out)

    def _raise_with_shapes(self, types: list[Any], arguments: dict[str, Any], arrays: list[Array]) -> None:
        """Check a failed call again with the arrays' real shapes, as a plan's errors have None for its open sizes."""
        inputs = [TensorType(*type[:2], shape=array.shape) for type, array in zip(types, arrays, strict=True)]
        try:
            trace(self._function, inputs, arguments)
        except InvalidParameterError as error:
            raise error from None

    def _plan(
        self,
        kind: Hashable,
        types: list[Any],
        arguments: dict[str, Any],
        arrays: list[Array],
        resources: Resources,
        backends: Sequence[Any],
    ) -> _Call:
        if (traced := self._graphs.get(kind)) is None:
            inputs = [TensorType(dtype, quantization, shape=shape) for dtype, quantization, shape in types]
            (graph, gives_tuple), source = trace(self._function, inputs, arguments), Source()
            # Winograd's weights would take longer to pack than one call saves.
            options = CompileOptions(checked_backends(backends), winograd=False)
            traced = compile_graph(source.take_over(graph), options), gives_tuple
            traced[0].warn_of_fallback()
            cache.keep(self._graphs, kind, traced, traced[0].weight_bytes)
        (compiled, gives_tuple), declared = traced, tuple(_declared(declared_shape(array.shape)) for array in arrays)
        if compiled.io_layout.is_elementwise and len({array.shape for array in arrays if array.size != 1}) == 1:
            declared = tuple(map(_named_by_axis, declared))
        if (made := self._executables.get((kind, declared))) is None:
            try:
                made = compiled, compiled.executable(declared, resources)
            except InvalidParameterError:  # a rule that no sizes meet is raised again, with the actual ones
                compiled.executable([array.shape for array in arrays], resources)
                raise
            cache.keep(self._executables, (kind, declared), made, compiled.weight_bytes + made[1].nbytes)
        compiled, executable = made
        while isinstance(executable, Dispatcher):
            executable = executable.choose([array.shape for array in arrays])
        shapes, arena_bytes = executable.measure([array.shape for array in arrays])
        workspace.trim()
        (first, *_), run, results = compiled.whole.outputs, executable.run, executable.results
        is_known = all(map(is_complete, shapes))
        if not is_known or arena_bytes + sum(array.nbytes for array in arrays) > _SMALL_CALL_BYTES:
            run, results = trimming(run), trimming(results)
        plain = None if gives_tuple or first.quantization or not is_known else (shapes[0], first.dtype.numpy)
        nbytes = compiled.weight_bytes + executable.nbytes
        return _Call(compiled, run, results, shapes, gives_tuple, plain, compiled.io_layout.is_elementwise, nbytes)


def _declared(shape: FixedShape) -> DeclaredShape:
    """Sizes of 1 are fixed, so that a plan knows which axes broadcast."""
    most = _MOST_FIXED if math.prod(shape) >= _LARGE else 1
    return tuple(size if 1 <= size <= (most if axis else 1) else None for axis, size in enumerate(shape))


def _named_by_axis(shape: DeclaredShape) -> DeclaredShape:
    """For operands of one shape. Their plan then makes no assumptions, which would cost each call a tenth more."""
    return tuple(size or f"axis {axis}" for axis, size in enumerate(shape))


def _as_operands(given: Sequence[Any], indexed: Sequence[int], shaped: bool) -> tuple[list[Array], list[Any]]:
    """C-contiguous arrays, and the dtype, the quantization and the declared shape of each."""
    alike = [operand for position, operand in enumerate(given) if position not in indexed] or given
    lead = min(alike, key=_type_priority)
    partner = None if isinstance(lead, Quantized) else operand_dtype(lead, None)
    arrays, types = [], []
    for position, operand in enumerate(given):
        if isinstance(operand, Quantized):
            array, type = operand.data, (operand.dtype, operand.quantization)
        else:
            dtype = operand_dtype(operand, None if position in indexed or operand is lead else partner)
            array, type = cast_within_kind(operand, dtype), (dtype, None)  # type: ignore[assignment]
        arrays.append(contiguous(array))
        types.append((*type, array.shape if shaped else None))
    return arrays, types


def _type_priority(operand: Any) -> int:
    """The least one's type leads: an array's, then that of Python's floats, of its lists of integers, of an int."""
    if isinstance(operand, (ndarray, Quantized)):
        return 0
    if isinstance(operand, int):
        return 3
    return 2 if is_untyped(operand) and as_array(operand).dtype.kind != "f" else 1


def _layout(array: Array) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype


def _finish(call: _Call, operands: Sequence[Array], out: Any) -> Any:
    graph, (_, inputs, values) = call.compiled.graph, call.compiled.whole
    if out is None:
        results = call.results(operands)
    elif not all(map(is_complete, call.shapes)):
        deciding = next((node for node in graph.nodes if node.attributes.is_dynamic), graph.nodes[-1])
        raise InvalidParameterError(f"{deciding.op}: takes no out, as the data decide the shape")
    else:
        results = list(out) if isinstance(out, (list, tuple)) else [out]
        label = f"{graph.nodes[-1].op}: out"
        if len(results) != len(values):
            raise InvalidParameterError(f"{label} needs {len(values)} array(s), not {len(results)}")
        buffers = [
            as_buffer(label, result, value.type, shape, written=True)
            for result, value, shape in zip(results, values, call.shapes, strict=True)
        ]
        ends = *inputs, *values
        for index, sources in shared_buffers([v.name for v in ends], [*operands, *buffers], len(operands)).items():
            if not call.compiled.io_layout.is_elementwise:
                overlap = f'the buffer of "{ends[index].name}" overlaps that of "{ends[sources[0]].name}"'
                raise InvalidParameterError(f"{overlap}; only an elementwise output may be its input")
        call.run(*operands, *buffers)
    wrapped = [
        quantized_as(value.type, result) if value.quantization and not isinstance(result, Quantized) else result
        for result, value in zip(results, values, strict=True)
    ]
    return tuple(wrapped) if call.gives_tuple else wrapped[0]
