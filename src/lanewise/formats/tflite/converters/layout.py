"""Operators that keep every element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from lanewise.errors import UnsupportedError
from lanewise.formats.tflite import options
from lanewise.formats.tflite.call import Call, Converter
from lanewise.graph.graph import Value
from lanewise.graph.shapes import check_axis, is_complete
from lanewise.operators import layout
from lanewise.operators.calls import Result


def _reshape(call: Call) -> Result:
    x, shape = call.input(0), _requested_shape(call)
    return layout.reshape(x, [None, *shape[1:]] if _keeps_batch(call, x, shape) else shape, name=call.name)


def _requested_shape(call: Call) -> Sequence[int]:
    if call.has(1) and len(call.tensors.declaration(call.index(1)).shape) == 1:
        return call.integers(1, "shape")
    shape = call.options(options.Reshape).new_shape
    return () if shape == (0,) else shape  # how old converters wrote a scalar


def _keeps_batch(call: Call, x: Value, shape: Sequence[int]) -> bool:
    """Whether the first size is only the batch that the model was exported with, and so should follow `x`'s."""
    if not shape or not x.shape or shape[0] < 1:
        return False
    if x.shape[0] is not None:
        return bool(shape[0] == x.shape[0])
    # With a batch that the file lets vary, a -1 elsewhere already says where it goes.
    exported = call.tensors.declaration(call.index(0)).shape
    return len(exported) == len(x.shape) and exported[0] == shape[0] and math.prod(exported) == math.prod(shape)


def _squeeze(call: Call) -> Result:
    x, named = call.input(0), call.options(options.Squeeze).squeeze_dims
    if not named and not is_complete(x.shape):
        raise UnsupportedError(f"the axes must be named, because those of size 1 in {x.shape} vary")
    axes = sorted({check_axis(axis, x.shape) for axis in named})  # TFLite allows repeats
    return layout.squeeze(x, axes or None, name=call.name)


def _expand_dims(call: Call) -> Result:
    return layout.expand_dims(call.input(0), call.integer(1, "axis"), name=call.name)


def _transpose(call: Call) -> Result:
    x = call.input(0)
    return layout.transpose(x, call.integers(1, "permutation", count=len(x.shape)), name=call.name)


def _blocks(
    function: Callable[..., Value], kind: type[options.SpaceToDepth | options.DepthToSpace], call: Call
) -> Value:
    x, block_size = call.input(0), call.options(kind).block_size
    return x if block_size == 1 else function(x, block_size, name=call.name)


CONVERTERS: dict[str, Converter] = {
    "DEPTH_TO_SPACE": partial(_blocks, layout.depth_to_space, options.DepthToSpace),
    "EXPAND_DIMS": _expand_dims,
    "RESHAPE": _reshape,
    "SPACE_TO_DEPTH": partial(_blocks, layout.space_to_depth, options.SpaceToDepth),
    "SQUEEZE": _squeeze,
    "TRANSPOSE": _transpose,
}
