"""The step that maps an expression over strided tensors: which axes are rows and columns, and its tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.elementwise.expressions import Expression, Lookup, Operand
from lanewise.backends.native.elementwise.groups import cycles_per_vector, vectorization_of
from lanewise.backends.native.elementwise.kernel import Chunk, ElementwiseArgs, Vectorization, elementwise
from lanewise.backends.native.elementwise.nests import Axis, cut, merged_axes, nest_of, whole
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import (
    Dim,
    bounds_of,
    ceil_divide,
    floor_divide,
    is_fixed,
    is_one,
    larger,
    possibly,
    round_up,
    same,
    substitute,
    surely,
)
from lanewise.graph.reals import formula_of
from lanewise.graph.shapes import as_int
from lanewise.simd.memory import CACHE_LINE

_TASK_BYTES = 16 << 10
_LONGEST_BAKED_ROW = 256
_MIN_CHUNK = 512
_MAX_CHOSEN_STEPS = 3
_MIN_SHARING_ROWS = 8
_LONGEST_SHARED_ROW = _TASK_BYTES // _MIN_SHARING_ROWS


def add_elementwise(
    steps: Steps, expression: Expression, axes: list[Axis], in_place: Sequence[tuple[Buffer, Buffer]] = ()
) -> None:
    """Add a step for `expression`, whose operands and result move along `axes`. Their own pitches are ignored."""
    shorter = _without_last_axis(axes)
    for is_single in steps.choose(shorter is not None and axes[-1].size == 1, usual="both"):
        _add_for_each_step(steps, expression, shorter if is_single and shorter is not None else axes, in_place)


def _without_last_axis(axes: list[Axis]) -> list[Axis] | None:
    """The axes for a run in which a last size that varies is 1, if the axis before it can then fill vectors."""
    if len(axes) < 2 or not isinstance(size := axes[-1].size, Dim) or not size.atom:
        return None
    known = {size.atom: 1}
    shape, *strides = (
        tuple(substitute(number, known, formula_of) for number in numbers)
        for numbers in zip(*((axis.size, *axis.strides) for axis in axes), strict=True)
    )
    shorter = merged_axes(shape, strides)
    return (
        shorter if shorter and all(bounds_of(s)[0] >= 0 and bounds_of(s)[1] <= 1 for s in shorter[-1].strides) else None
    )


def _add_for_each_step(
    steps: Steps, expression: Expression, axes: list[Axis], in_place: Sequence[tuple[Buffer, Buffer]]
) -> None:
    """Add a variant for each stride along the rows that a run finds to be 0 or 1, so that the kernel loads vectors."""
    unknown = list(dict.fromkeys(step for axis in axes[-1:] for step in axis.strides if isinstance(step, Dim)))
    if not 0 < len(unknown) <= _MAX_CHOSEN_STEPS or any(bounds_of(step) != (0, 1) for step in unknown):
        _add_mapping(steps, expression, axes, in_place)
        return
    for moves in steps.choose(unknown[0] == 1, usual=True):
        strides = tuple(int(moves) if same(step, unknown[0]) else step for step in axes[-1].strides)
        _add_for_each_step(steps, expression, [*axes[:-1], axes[-1]._replace(strides=strides)], in_place)


def _add_mapping(
    steps: Steps, expression: Expression, axes: list[Axis], in_place: Sequence[tuple[Buffer, Buffer]]
) -> None:
    if any(same(axis.size, 0) for axis in axes):
        return
    tensors = (*expression.operands, expression.result)
    outer, rows, columns = _rows_and_columns(axes, len(tensors))
    item = max(tensor.format.type.size for tensor in tensors)
    per_task = _TASK_BYTES // item
    short = isinstance(columns.size, int) and columns.size <= _LONGEST_BAKED_ROW
    vectorization = vectorization_of(expression, steps.target)
    chunk, scratch_bytes = (
        _chunk(expression, rows, columns, vectorization) if short and expression.instructions else (None, 0)
    )
    row_cut = cut(rows.size, round_up(larger(floor_divide(per_task, columns.size), 1), chunk.rows if chunk else 1))
    nest, tasks = nest_of(steps, row_cut, whole(columns.size) if short else cut(columns.size, per_task), outer)
    by_columns = not chunk and bool(expression.instructions) and _rows_share_bytes(tensors, rows, columns)
    *operands, result = (
        tensor._replace(
            pitch=pitch if chunk or (by_columns and same(pitch, 0)) else passed(pitch), step=int(is_one(step))
        )
        for tensor, pitch, step in zip(tensors, rows.strides, columns.strides, strict=True)
    )
    vectors = math.prod(axis.size for axis in (rows, *outer)) * ceil_divide(columns.size, vectorization.lanes)
    cycles = vectors * cycles_per_vector(expression) * steps.target.vector_bytes // 64
    expression = expression._replace(operands=tuple(operands), result=result)
    args = ElementwiseArgs(nest, expression, vectorization, chunk, by_columns)
    steps.add(elementwise, args, tasks=tasks, cycles=cycles, scratch_bytes=scratch_bytes, in_place=in_place)


def _rows_and_columns(axes: list[Axis], tensors: int) -> tuple[list[Axis], Axis, Axis]:
    """Choose the kernel's two inner loops. Returns the other axes, the rows and the columns."""
    outer = list(axes)
    is_contiguous = axes and is_one(axes[-1].strides[-1]) and all(same(s, 0) or is_one(s) for s in axes[-1].strides)
    columns = outer.pop() if is_contiguous else Axis(1, (1,) * tensors)
    if not outer:
        return outer, Axis(1, (0,) * tensors), columns
    has_few_rows = len(outer) > 1 and surely(outer[-1].size < 16) and possibly(outer[-2].size > outer[-1].size)
    rows = outer.pop(-2 if has_few_rows else -1)
    return outer, rows, columns


def _rows_share_bytes(tensors: Sequence[Operand], rows: Axis, columns: Axis) -> bool:
    """Whether many rows have a quantized operand in common, such as a scale for each channel."""
    shared = (same(pitch, 0) and is_one(step) for pitch, step in zip(rows.strides, columns.strides, strict=True))
    decodes = any(tensor.format.scaling and is_shared for tensor, is_shared in zip(tensors, shared, strict=True))
    return decodes and possibly(rows.size >= _MIN_SHARING_ROWS) and possibly(columns.size <= _LONGEST_SHARED_ROW)


def _chunk(expression: Expression, rows: Axis, columns: Axis, vectorization: Vectorization) -> tuple[Chunk | None, int]:
    """How to run rows together if they would leave many lanes empty, and the scratch that it takes."""
    dense, still, lanes = (columns.size, 1), (0, 0), vectorization.wide
    *layouts, result = zip(rows.strides, columns.strides, strict=True)
    few = isinstance(rows.size, int) and rows.size < lanes
    if isinstance(columns.size, Dim) or not is_fixed(*rows.strides):
        return None, 0
    copied_per_row = any(layout != dense and layout[0] != 0 for layout in layouts)
    # A table costs as much for the few lanes of a narrow span as for a wide one.
    narrow = vectorization.lanes if any(isinstance(each, Lookup) for each in expression.instructions) else lanes
    spans = columns.size // lanes + math.ceil(columns.size % lanes / narrow)
    sparse = spans * lanes > columns.size * (2 if copied_per_row else 1.4)
    if few or not (sparse and result == dense):
        return None, 0
    count = as_int(round_up(ceil_divide(_MIN_CHUNK, columns.size), lanes // math.gcd(columns.size, lanes)))
    offsets, end = list[int | None](), 0
    for tensor, layout in zip(expression.operands, layouts, strict=True):
        offsets.append(None if layout in (dense, still) else end)
        if offsets[-1] is not None:  # whole vectors are written, and the last one overhangs
            end += as_int(round_up(count * columns.size * tensor.format.type.size, CACHE_LINE)) + CACHE_LINE
    return Chunk(count, tuple(offsets)), end
