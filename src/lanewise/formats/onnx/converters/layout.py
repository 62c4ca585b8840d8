"""Operators that move elements and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lanewise.errors import ModelFormatError
from lanewise.formats.arithmetic import or_inferred
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.table import converter, same_rank
from lanewise.graph.dims import ceil_divide, is_computable, is_fixed, same
from lanewise.graph.graph import Value
from lanewise.graph.unported import computed, is_size, size_function
from lanewise.operators import layout, regions
from lanewise.operators.assertions import require_size
from lanewise.operators.calls import Result
from lanewise.operators.filling import tile

_LARGEST = (1 << 31) - 1, (1 << 63) - 1


def _length(call: Call, index: int) -> int:
    return math.prod(call.sizes(index, fixed=True))


@converter("Reshape", rank=lambda call: _length(call, 1), floats="moved")
def _reshape(call: Call) -> Result:
    x, wanted = call.input(0), call.integers(1)
    if call.attribute("allowzero", 0):
        return layout.reshape(x, wanted)

    def is_kept(axis: int, size: int) -> bool:
        return size == 0 or (not is_fixed(size) and axis < len(x.sizes or ()) and same(size, x.sizes[axis]))

    shape = [None if is_kept(axis, size) else size for axis, size in enumerate(wanted)]
    # A computed size may turn out to be 0 or -1, and later shapes need what that stands for.
    if unsure := [a for a, size in enumerate(shape) if not (size is None or size == -1 or call.scope.is_natural(size))]:
        sizes = call.sizes(0)
        own = (*sizes, *[0] * len(shape))
        meant = [own[axis] if size is None else size for axis, size in enumerate(shape)]
        for axis in unsure:
            meant[axis] = computed(_or_kept, meant[axis], own[axis])
        for axis in unsure:
            rest = math.prod(meant[:axis] + meant[axis + 1 :])
            shape[axis] = computed(or_inferred, meant[axis], math.prod(sizes), rest)
    return layout.reshape(x, shape)


@size_function("or_kept")
def _or_kept(size: int, kept: int) -> int:
    return size or kept


@converter("Flatten", rank=lambda _: 2, floats="moved")
def _flatten(call: Call) -> Result:
    sizes, axis = call.sizes(0), call.attribute("axis", 1)
    axis = axis if axis == len(sizes) else call.axis(axis, len(sizes))
    return layout.reshape(call.input(0), (None if axis == 1 else math.prod(sizes[:axis]), math.prod(sizes[axis:])))


@converter(
    "Squeeze",
    rank=lambda call: call.rank(0) - _length(call, 1) if call.has(1) and _length(call, 1) else None,
    floats="moved",
)
def _squeeze(call: Call) -> Result:
    axes = call.moved("axes", 1, since=13, default=())
    if not axes:
        axes = [axis for axis, size in enumerate(call.sizes(0, fixed=True)) if size == 1]
    return layout.squeeze(call.input(0), axes)


@converter("Unsqueeze", rank=lambda call: call.rank(0) + _length(call, 1), floats="moved")
def _unsqueeze(call: Call) -> Result:
    return layout.expand_dims(call.input(0), call.moved("axes", 1, since=13))


@converter("Transpose", floats="moved")
def _transpose(call: Call) -> Result:
    return layout.transpose(call.input(0), call.attribute("perm", ()) or range(call.rank(0))[::-1])


@converter("Concat", floats="moved")
def _concat(call: Call) -> Value:
    parts = [value for value in call.inputs if value.shape != (0,)] or [call.input(0)]
    return parts[0] if len(parts) == 1 else regions.concat(parts, call.attribute("axis", kind=int))


def split_lengths(call: Call) -> Sequence[int]:
    """The lengths of a Split's parts. In a run they may fail to add up to the input's size, or be negative."""
    axis, count = call.axis(call.attribute("axis", 0), call.rank(0)), call.output_count
    size = call.input(0).sizes[axis]
    if not (lengths := call.moved("split", 1, since=13, default=(), fixed=False)):
        size = call.size(0, axis)
        each = ceil_divide(size, count) if call.opset >= 18 else size // count
        lengths = (*[each] * (count - 1), size - each * (count - 1) if call.opset >= 18 else each)
    if len(lengths) != count or any(length < 0 for length in lengths) or sum(lengths) != size:
        raise ModelFormatError(f"{lengths} does not split a size of {size} into {count} parts")
    return list(lengths)


def split_into(call: Call, x: Value, lengths: Sequence[int], axis: int) -> Sequence[Value]:
    """Parts of these lengths, which are checked against a size that varies for each run's shapes."""
    *cuts, total = itertools.accumulate(lengths)
    x = require_size(x, axis, total, total, "the lengths of the parts must add up to the input's")
    for length in lengths:
        if not call.scope.is_natural(length):
            x = require_size(x, axis, total - length, None, "the length of a part is negative")
    return tuple(regions.split(x, cuts, axis)) if cuts else [x]


@converter("Split", rank=same_rank, floats="moved")
def _split(call: Call) -> Sequence[Value]:
    return split_into(call, call.input(0), split_lengths(call), call.attribute("axis", 0))


def slice_ranges(call: Call) -> list[tuple[int | None, int | None, int]]:
    """A Slice as Python's start, stop and step for each axis."""
    starts, stops = call.moved("starts", 1, since=10, fixed=False), call.moved("ends", 2, since=10, fixed=False)
    axes = call.moved("axes", 3, since=10, default=tuple(range(len(starts))))
    steps, rank = call.integers(4, (1,) * len(starts), fixed=True), call.rank(0)
    axes = [call.axis(axis, rank) for axis in axes]
    if not len(starts) == len(stops) == len(set(axes)) == len(axes) == len(steps) or 0 in steps:
        raise ModelFormatError(f"starts {starts}, ends {stops}, axes {axes} and steps {steps} do not make a slice")
    ranges: list[tuple[int | None, int | None, int]] = [(None, None, 1)] * rank
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        if step < 0 and not (same(start, -1) or is_size(start)):
            start = computed(_from_front, start, call.size(0, axis))
        to_the_front = step < 0 and stop in _LARGEST  # as in ONNX Runtime; by the standard it would leave nothing
        ranges[axis] = start, None if to_the_front else stop, max(-(1 << 61), min(step, 1 << 61))
    return ranges


@size_function("from_front")
def _from_front(start: int, size: int) -> int:
    """Going backwards, a start before the front is the front. In Python it leaves nothing."""
    return max(start + size, 0) if start < 0 else start


@converter("Slice", rank=same_rank, floats="moved")
def _slice(call: Call) -> Value:
    ranges = slice_ranges(call)
    return regions.slice(call.input(0), *zip(*ranges, strict=True)) if ranges else call.input(0)


@converter("Expand", rank=lambda call: max(call.rank(0), _length(call, 1)), floats="moved")
def _expand(call: Call) -> Result:
    return layout.broadcast_to(call.input(0), call.integers(1))


@converter("Tile", rank=same_rank, floats="moved")
def _tile(call: Call) -> Result:
    x, repeats = call.input(0), call.integers(1)
    if len(repeats) != call.rank(0):
        raise ModelFormatError(f"the repeats {repeats} must have one entry for each axis of {x.shape}")
    return tile(x, repeats)


def unstretched(result: Value, x: Value, operands: str) -> Value:
    """The result of broadcasting some operands against `x`, for an operator in which they must not stretch it."""
    if x.sizes is None or result.sizes is None:
        return result
    if len(result.sizes) != len(x.sizes):
        raise ModelFormatError(f"{operands} must broadcast to the shape {x.shape}")
    for axis, size in enumerate(x.sizes):
        if is_computable(size):
            result = require_size(result, axis, size, size, f"{operands} must broadcast to the input's shape")
    return result


def channels_last(x: Value) -> Result:
    """An NCHW image as NHWC, or a volume as NDHWC. A sequence (N, C, L) becomes an image of one row."""
    if len(x.sizes) == 3:
        return layout.expand_dims(layout.transpose(x, (0, 2, 1)), 1)
    return layout.transpose(x, (0, 2, 3, 4, 1) if len(x.sizes) == 5 else (0, 2, 3, 1))


def channels_first(x: Value, rank: int = 4) -> Result:
    """Undo `channels_last` of a tensor of this rank."""
    if rank == 3:
        return layout.transpose(layout.squeeze(x, 1), (0, 2, 1))
    return layout.transpose(x, (0, 4, 1, 2, 3) if rank == 5 else (0, 3, 1, 2))


@converter("DepthToSpace", "SpaceToDepth", rank=same_rank, floats="moved")
def _move_blocks(call: Call) -> Result:
    if (mode := call.attribute("mode", "DCR")) not in ("DCR", "CRD"):
        raise ModelFormatError(f"the mode must be DCR or CRD, not {mode!r}")
    block, x = call.attribute("blocksize", kind=int), layout.transpose(call.input(0), (0, 2, 3, 1))
    if block == 1:
        return call.input(0)
    if mode == "DCR":
        move = layout.depth_to_space if call.op_type == "DepthToSpace" else layout.space_to_depth
        return channels_first(move(x, block))
    batch, channels, height, width = call.sizes(0)
    if call.op_type == "DepthToSpace":
        cells = layout.reshape(x, (None, None, None, depth := channels // (block * block), block, block))
        rows = layout.transpose(cells, (0, 1, 4, 2, 5, 3))
        return channels_first(layout.reshape(rows, (batch, height * block, width * block, depth)))
    cells = layout.reshape(x, (batch, height // block, block, width // block, block, channels))
    pixels = layout.transpose(cells, (0, 1, 3, 5, 2, 4))
    return channels_first(layout.reshape(pixels, (None, None, None, channels * block * block)))
