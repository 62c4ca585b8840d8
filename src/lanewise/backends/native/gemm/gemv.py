"""Multiplying a few rows by float32 matrices that are not packed, as when a decoder reads its KV cache.

A task is one *strip* of the columns of one matrix. Each sum takes its terms in the order of the GEMM kernel's, so the
two give the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.gemm.geometry import Geometry
from lanewise.backends.native.gemm.kernel import BatchAxes
from lanewise.backends.native.steps import Steps
from lanewise.graph import dims
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import Pointer, Span, spans, stack_array
from lanewise.simd.primitives import at_most, fma
from lanewise.simd.shuffles import GROUP_BYTES, joined, transpose_groups
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32
from lanewise.simd.values import Size

_STRIP_VECTORS = 8
_QUAD = GROUP_BYTES // f32.size


class GemvArgs(NamedTuple):
    source: Pointer
    matrices: Pointer
    batch_axes: BatchAxes
    rows: Word
    depth: Word
    columns: Word
    transposed: bool
    """Whether a matrix lies column by column."""
    expression: Expression


def add_gemv(
    steps: Steps,
    geometry: Geometry,
    matrices: Pointer,
    columns: dims.Size,
    transposed: bool,
    expression: Expression,
    in_place: Sequence[tuple[Buffer, Buffer]],
) -> None:
    """Add the step that multiplies the dense matrices of `geometry` by `matrices`."""
    assert geometry.batch_axes
    rows, depth, lanes = geometry.down.size, geometry.pitch, steps.target.lanes(f32)
    sizes = passed(rows), passed(depth), passed(columns)
    steps.add(
        gemv,
        GemvArgs(geometry.source, matrices, geometry.batch_axes, *sizes, transposed, expression),
        tasks=geometry.batch * dims.ceil_divide(columns, _STRIP_VECTORS * lanes),
        cycles=geometry.batch * rows * dims.ceil_divide(columns, lanes) * (depth * (1 + transposed) + 8),
        in_place=in_place,
    )


def gemv(k: Kernel, work: Work, g: GemvArgs) -> None:
    lanes = k.target.lanes(f32)
    strip = _STRIP_VECTORS * lanes
    strips, sums = (g.columns + (strip - 1)) // strip, stack_array(k, f32, strip)
    sum_strip = _sum_columns if g.transposed else _sum_rows
    with flushing_denormals(k, g.expression.flushed == "all"):
        for task in k.loop(work.first, work.stop):
            image, first = task // strips, task % strips * strip
            count = at_most(g.columns - first, strip)
            source_image, offset = g.batch_axes.locate(k, image)
            corner = g.matrices + offset + first * (g.depth if g.transposed else 1)
            for row in k.loop(0, g.rows):
                with flushing_denormals(k, g.expression.flushed == "sums"):
                    sum_strip(k, g, g.source + (source_image * g.rows + row) * g.depth, corner, count, sums)
                for span in spans(k, count, lanes):
                    placed = span._replace(start=first + span.start)
                    g.expression.finish(image * g.rows + row, placed, sums[Span(span.start, lanes)])


def _sum_rows(k: Kernel, g: GemvArgs, x: Pointer, corner: Pointer, count: Size, sums: Pointer) -> None:
    """The sums of `count` columns, from a matrix that lies row by row."""
    lanes = k.target.lanes(f32)

    def sum_vectors(vectors: list[Span]) -> None:
        totals = [k.variable(k.constant(0, f32, lanes)) for _ in vectors]
        for step in k.loop(0, g.depth):
            for total, span in zip(totals, vectors, strict=True):
                total.value = fma(x[step].broadcast(lanes), (corner + step * g.columns)[span], total.value)
        for total, span in zip(totals, vectors, strict=True):
            sums[Span(span.start, lanes)] = total.value

    for first, number in k.tiles(0, count // lanes, _STRIP_VECTORS):
        sum_vectors([Span((first + index) * lanes, lanes) for index in range(number)])
    with k.when(count % lanes > 0):
        sum_vectors([Span(count // lanes * lanes, lanes, count % lanes)])


def _sum_columns(k: Kernel, g: GemvArgs, x: Pointer, corner: Pointer, count: Size, sums: Pointer) -> None:
    """The same, from a matrix that lies column by column, which is transposed in registers."""
    lanes = k.target.lanes(f32)

    def add_steps(total: Variable, columns: list[Pointer], span: Span) -> None:
        loaded = [column[span] for column in columns]
        for step, vector in enumerate(transpose_groups([joined(loaded[at::_QUAD]) for at in range(_QUAD)])):
            with k.when(span.used is None or span.used > step):
                total.value = fma(x[span.start + step].broadcast(lanes), vector, total.value)

    for first in k.loop(0, count, lanes):
        total = k.variable(k.constant(0, f32, lanes))
        columns = [corner + at_most(first + lane, count - 1) * g.depth for lane in range(lanes)]
        for span in spans(k, g.depth, _QUAD):
            add_steps(total, columns, span)
        sums[Span(first, lanes)] = total.value
