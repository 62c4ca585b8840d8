"""Loop nests over strided tensors: merging axes, and cutting them into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.kernels.elementwise import Chunk, Mapping, elementwise
from lanewise.backends.native.kernels.expressions import Expression, Format, Operand
from lanewise.backends.native.kernels.nests import Cut, Nest
from lanewise.backends.native.lowering.expressions import cycles_per_vector, pace_of
from lanewise.backends.native.steps import Steps
from lanewise.graph.shapes import Shape, Varying, ceil_divide, dense_strides, is_fixed, is_one, round_up
from lanewise.simd.memory import CACHE_LINE, Pointer

_TASK_BYTES = 16 << 10
_LONGEST_BAKED_ROW = 256
_LEAST_CHUNK = 512
_LARGE = 1 << 14
"""From this many elements, a better kernel for the sizes in hand is worth a compilation."""


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In each tensor."""


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    large = math.prod(map(int, shape)) >= _LARGE
    axes: list[Axis] = []
    for size, own in zip(shape, zip(*strides, strict=True), strict=True):
        if is_one(size) or (large and size == 1):
            continue
        if large:
            own = tuple(int(stride) if stride in (0, 1) else stride for stride in own)
        if axes and all(outer == int(inner) * int(size) for outer, inner in zip(axes[-1].strides, own, strict=True)):
            size *= axes.pop().size
        axes.append(Axis(size, own))
    return axes


def stretching_strides(shape: Shape) -> Shape:
    """Those of a dense tensor, but 0 along each axis whose size is 1 in this run."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True))


def cut(size: int, block: int) -> Cut:
    """Blocks whose sizes are all left to run time."""
    return Cut(Varying(size), Varying(block), Varying(ceil_divide(int(size), block)))


def whole(size: int) -> Cut:
    """One block of a size that is baked in."""
    return Cut(int(size), 0, 1)


def nest_of(steps: Steps, rows: Cut, columns: Cut, outer: Sequence[Axis]) -> tuple[Nest, int]:
    """The nest, and its number of tasks."""
    table = steps.table([int(word) for axis in reversed(outer) for word in (axis.size, *axis.strides)])
    counts: list[int] = [rows.blocks, columns.blocks, *(axis.size for axis in outer)]  # type: ignore[list-item]
    return Nest(rows, columns, table, Varying(len(outer))), math.prod(map(int, counts))


def add_elementwise(
    steps: Steps, expression: Expression, axes: list[Axis], in_place: Sequence[tuple[Buffer, Buffer]] = ()
) -> None:
    """A step for `expression`, whose operands and result move along `axes`. Their own pitches are ignored."""
    tensors = (*expression.operands, expression.result)
    if any(axis.size == 0 for axis in axes):
        return
    still = Axis(1, (0,) * len(tensors))
    contiguous = axes and is_one(axes[-1].strides[-1]) and all(is_fixed(s) and s in (0, 1) for s in axes[-1].strides)
    outer, columns = (axes[:-1], axes[-1]) if contiguous else (list(axes), still._replace(strides=(1,) * len(tensors)))
    rows = outer.pop(-2 if len(outer) > 1 and outer[-2].size > outer[-1].size < 16 else -1) if outer else still

    item = max(tensor.format.type.size for tensor in tensors)
    per_task = _TASK_BYTES // item
    short = is_fixed(columns.size) and columns.size <= _LONGEST_BAKED_ROW
    pace = pace_of(expression, steps.target)
    chunk, scratch_bytes = _chunk(tensors, rows, columns, pace.wide) if short and expression.instructions else (None, 0)
    row_cut = cut(rows.size, round_up(max(per_task // int(columns.size), 1), chunk.rows if chunk else 1))
    nest, tasks = nest_of(steps, row_cut, whole(columns.size) if short else cut(columns.size, per_task), outer)
    *operands, result = (
        tensor._replace(pitch=pitch if chunk else Varying(pitch), step=step)
        for tensor, pitch, step in zip(tensors, rows.strides, columns.strides, strict=True)
    )
    vectors = math.prod(int(axis.size) for axis in (rows, *outer)) * math.ceil(int(columns.size) / pace.lanes)
    cycles = vectors * cycles_per_vector(expression) * steps.target.vector_bytes / 64
    mapping = Mapping(nest, expression._replace(operands=tuple(operands), result=result), pace, chunk)
    steps.add(elementwise, mapping, tasks=tasks, cycles=cycles, scratch_bytes=scratch_bytes, in_place=in_place)


def _chunk(tensors: Sequence[Operand], rows: Axis, columns: Axis, lanes: int) -> tuple[Chunk | None, int]:
    """How to run rows together if they would leave many lanes empty, and the scratch that it takes."""
    dense, still = (columns.size, 1), (0, 0)
    *layouts, result = zip(rows.strides, columns.strides, strict=True)
    few = is_fixed(rows.size) and rows.size < lanes
    copied_per_row = any(layout != dense and layout[0] != 0 for layout in layouts)
    sparse = round_up(columns.size, lanes) > columns.size * (2 if copied_per_row else 1.4)
    if few or not (sparse and is_fixed(*rows.strides) and result == dense):
        return None, 0
    count = round_up(ceil_divide(_LEAST_CHUNK, columns.size), lanes // math.gcd(columns.size, lanes))
    offsets, end = list[int | None](), 0
    for tensor, layout in zip(tensors, layouts, strict=False):
        offsets.append(None if layout in (dense, still) else end)
        if offsets[-1] is not None:  # whole vectors are written, and the last one overhangs
            end += round_up(count * columns.size * tensor.format.type.size, CACHE_LINE) + CACHE_LINE
    return Chunk(count, tuple(offsets)), end


def add_copy(steps: Steps, source: Pointer, destination: Pointer, axes: list[Axis]) -> None:
    """A step that copies bits."""
    source_rows, destination_rows = (Operand(end, Format(end.type), 0) for end in (source, destination))
    add_elementwise(steps, Expression((source_rows,), (), destination_rows, source.type), axes)
