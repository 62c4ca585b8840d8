"""Operators that make a tensor from shapes."""

from __future__ import annotations

import math

import numpy as np

from lanewise import limits
from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.tflite.call import Call, Converter
from lanewise.formats.tflite.converters import requirements
from lanewise.graph.dims import is_computable, is_fixed, larger
from lanewise.graph.graph import Value, add_node
from lanewise.graph.shapes import Shape, broadcast
from lanewise.operators import layout
from lanewise.operators.calls import Result
from lanewise.operators.control_flow import ShapeOf
from lanewise.operators.conversion import cast
from lanewise.operators.regions import element_of
from lanewise.operators.sources import Arange

_MOST_FLOATS = 1 << 24


def arange(call: Call, stop: int, dtype: str = "int32") -> Value:
    return add_node(call.scope.graph, Arange.of(dtype, 0, stop, 1), []).outputs[0]


def _integers(call: Call, sizes: Shape | int) -> Value:
    if call.output_type.dtype not in ("int32", "int64"):
        raise ModelFormatError(f"gives int32 or int64, not {call.output_type}")
    return call.scope.tensor_of(sizes, call.output_type.dtype)


def _shape(call: Call) -> Result:
    x = call.input(0)
    if all(map(is_computable, x.sizes)):
        return _integers(call, call.shape(0))
    return cast(add_node(x.graph, ShapeOf(0, None), [x]).outputs[0], call.output_type.dtype, name=call.name)


def _broadcast_args(call: Call) -> Value:
    return _integers(call, broadcast(tuple(call.sizes(0, "shape")), tuple(call.sizes(1, "shape"))))


def _broadcast_to(call: Call) -> Result:
    x, shape = call.input(0), call.sizes(1, "shape")
    if len(x.sizes) > len(shape) or any(
        own != 1 and own != size for own, size in zip(x.sizes[::-1], shape[::-1], strict=False)
    ):
        raise ModelFormatError(f"the shape {x.shape} does not broadcast to {shape}")
    for axis, size in enumerate(shape[len(shape) - len(x.sizes) :]):
        if not is_fixed(x.sizes[axis]):  # the operator would also stretch a 1 in `shape`
            x = requirements.with_size(call, x, axis, 0, larger(size, 1), "the input does not broadcast to the shape")
    return layout.broadcast_to(x, shape, name=call.name)


def _zeros_like(call: Call) -> Result:
    zero = call.scope.literal(np.asarray(element_of(call.output_type, 0)), call.output_type)
    return layout.broadcast_to(zero, call.shape(0), name=call.name)


def _range(call: Call) -> Value:
    roles, dtype = ("start", "limit", "step"), call.output_type.dtype
    if dtype.is_integer:
        bounds = [call.sizes(position, role, count=1)[0] for position, role in enumerate(roles)]
        if (bounds[1] - bounds[0]) * bounds[2] < 0:
            raise ModelFormatError(f"steps of {bounds[2]} do not lead from {bounds[0]} to {bounds[1]}")
        return add_node(call.scope.graph, Arange.of(dtype, *bounds), [], name=call.name).outputs[0]
    given = [call.constant(position, role) for position, role in enumerate(roles)]
    if dtype != "float32" or any(array.size != 1 or array.dtype != np.float32 for array in given):
        raise ModelFormatError(f"takes three integers or three float32 numbers, and gives their type, not {dtype}")
    start, limit, step = (array.ravel()[0] for array in given)
    if step == 0 or not 0 <= (count := (limit - start) / step) < math.inf:
        raise ModelFormatError(f"steps of {step} do not lead from {start} to {limit}")
    if count > _MOST_FLOATS:
        raise UnsupportedError(f"a range has at most {_MOST_FLOATS} floats, not {count:.0f}")
    limits.charge(math.ceil(count) * step.itemsize, "the range")
    steps = np.full(math.ceil(count), step)
    steps[:1] = start
    return call.scope.constant(steps.cumsum(), name=call.name)  # LiteRT adds up the steps, and so their errors


CONVERTERS: dict[str, Converter] = {
    "BROADCAST_ARGS": _broadcast_args,
    "BROADCAST_TO": _broadcast_to,
    "RANGE": _range,
    "RANK": lambda call: _integers(call, len(call.input(0).shape)),
    "SHAPE": _shape,
    "ZEROS_LIKE": _zeros_like,
}
