"""Operators that keep every element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from lanewise.formats.arithmetic import or_inferred
from lanewise.formats.deferred import Need, NeedsRun
from lanewise.formats.tflite import options
from lanewise.formats.tflite.call import Call, Converter
from lanewise.formats.tflite.scope import Batching
from lanewise.graph.dims import is_fixed, same
from lanewise.graph.graph import Value
from lanewise.graph.shapes import check_axis, is_complete
from lanewise.graph.unported import computed
from lanewise.operators import layout
from lanewise.operators.calls import Result


def _reshape(call: Call) -> Result:
    x = call.input(0)
    listed = call.has(1) and 1 in (len(call.tensors.declaration(call.index(1)).shape), len(call.input(1).shape))
    if listed and not call.tensors.is_in_file(call.index(1)):
        return layout.reshape(x, _computed_shape(call, x), name=call.name)
    shape = _even_if_empty(call, call.integers(1, "shape") if listed else _shape_option(call))
    return layout.reshape(x, [None, *shape[1:]] if _keeps_batch(call, x, shape) else shape, name=call.name)


def _computed_shape(call: Call, x: Value) -> list[int | None]:
    """A symbolic size may turn out to be -1, and later shapes need what that stands for."""
    wanted = _even_if_empty(call, call.sizes(1, "shape"))
    shape: list[int | None] = list(wanted)
    for axis, size in enumerate(wanted):
        if not is_fixed(size) and axis < len(x.sizes) and same(size, x.sizes[axis]):
            shape[axis] = None
        elif not is_fixed(size) and not call.scope.is_natural(size):
            rest = math.prod(wanted[:axis] + wanted[axis + 1 :])
            shape[axis] = computed(or_inferred, size, math.prod(call.shape(0)), rest)
    return shape


def _even_if_empty(call: Call, shape: Sequence[int]) -> list[int]:
    """TFLite works out a -1 beside a 0 from the sizes that are not 0, as for a detector that finds nothing."""
    if not (is_fixed(*shape) and 0 in shape and shape.count(-1) == 1):
        return list(shape)
    inferred = math.prod(filter(None, call.shape(0, fixed=True))) // abs(math.prod(filter(None, shape)))
    return [inferred if size == -1 else size for size in shape]


def _shape_option(call: Call) -> Sequence[int]:
    shape = call.options(options.Reshape).new_shape
    return () if shape == (0,) else shape  # how old converters wrote a scalar


def _keeps_batch(call: Call, x: Value, shape: Sequence[int]) -> bool:
    """Whether the first size is only the batch that the model was exported with, and so should follow `x`'s."""
    reading = call.scope.reading
    if not shape or not x.shape or shape[0] < 1 or reading.batching is Batching.NONE or call.scope.is_constant(x):
        return False
    declared = call.tensors.declaration(call.index(0))
    was_batch = len(declared.shape) == len(x.shape) and declared.shape[0] == shape[0]
    was_fixed = was_batch and declared.shape_signature[:1] != (-1,)
    if reading.batching is Batching.ALL and was_fixed:
        return True
    if -1 in shape:
        # The -1 takes up another batch. Only reading the model again shows whether the other operators allow that.
        reading.relies_on_sizes |= x.shape[0] == shape[0]
        return False
    if x.shape[0] is not None:
        return bool(shape[0] == x.shape[0])
    return was_batch and ((was_fixed and reading.reopened) or math.prod(declared.shape) == math.prod(shape))


def _squeeze(call: Call) -> Result:
    x, named = call.input(0), call.options(options.Squeeze).squeeze_dims
    if not named and not is_complete(x.shape):
        raise NeedsRun(0, Need.SHAPE)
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
