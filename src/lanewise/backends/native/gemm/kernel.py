"""The GEMM kernel, behind the fully connected layer, matmul and every convolution but depthwise.

A task is one *band* of output lines times one *panel* of output channels. The rows of a matrix are lines of
one pixel, and so are the pixels of a one-dimensional convolution.

- If a band needs padding, or another type, it is first *staged*: converted into the thread's scratch, with its
  border. The products then never look at an edge. A step of several integers may reach past the staged ones,
  and has weights of zero there.
- A pixel's inputs are *runs* of contiguous values, such as a row of the window. Tables give the start of each
  pixel and the offset of each run, so the loops know nothing of strides, dilation or transposition.
- A packed panel is the rows of weights (see `arithmetic`) of each run in turn, padded to whole vectors.
- A *tile* of pixels by one panel is summed in registers. Deep products go through the tiles once for each *block*
  of runs, so that a block's weights stay in cache, and keep their partial sums in the scratch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.gemm.arithmetic import Arithmetic, Rescaling
from lanewise.backends.native.gemm.staging import Staging, stage
from lanewise.backends.native.gemm.tiles import Panel, Prefetch, accumulate
from lanewise.backends.native.scratch import ScratchPart
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import Pointer, Span, stack_array
from lanewise.simd.primitives import at_least, at_most, cast, select
from lanewise.simd.shuffles import part
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32, i64
from lanewise.simd.values import Size, Value

MOST_STREAMS = 4
"""The panels that one row is multiplied by at once."""
_SAFE_DEPTH = 256
"""So many products of a 16-bit and a 9-bit integer fit in int32."""


class Pixels(NamedTuple):
    """Where the pixels of a band lie: `step` apart, except that `starts` lists them all if it is given."""

    image_stride: Word
    line_stride: Word
    step: Word
    starts: Pointer | None = None
    evenly: bool = True
    """Whether the pixels of a tile are `step` apart even so, because no tile crosses the end of a line."""

    def of_tile(self, first: Size, count: int) -> list[Size]:
        if self.starts is None:
            return [(first + pixel) * self.step for pixel in range(count)]
        if not self.evenly:
            return [self.starts[first + pixel] for pixel in range(count)]
        start = self.starts[first]
        return [start + self.step * pixel for pixel in range(count)]


class Depth(NamedTuple):
    """The inputs of one pixel: `blocks` times `runs` runs of `length` values, at these `offsets`."""

    blocks: int
    runs: int
    length: Word
    offsets: Pointer | None = None


class Panels(NamedTuple):
    """`number` panels of `columns` output channels, in tiles of `tile` pixels."""

    number: Word
    columns: int
    tile: int
    total: Word | None = None
    """Where the number of output channels varies, every panel is whole, and those past this one are not stored."""


class Weights(NamedTuple):
    arithmetic: Arithmetic
    depth: Depth
    panels: Pointer
    bias: Pointer | None
    """What the sums start from, by channel."""
    run_scales: Pointer | None
    """For each panel and run, a scale for each channel."""
    rescaling: Rescaling
    input_scales: Pointer | None = None
    """For each row of a matrix, a scale for each run."""


class BatchAxes(NamedTuple):
    """The axes of a batch in which each image has weights of its own. Either of the two may be broadcast."""

    table: Pointer
    """For each axis, from the innermost: its size, its stride in source images, and its stride in weights."""
    rank: Word

    def locate(self, k: Kernel, image: Size) -> tuple[Size, Size]:
        """The number of the source image, and the offset of its weights."""
        rest, source, weights = k.variable(image), k.variable(0), k.variable(0)
        for axis in k.loop(0, self.rank):
            entry = self.table + axis * 3
            index, rest.value = rest.value % entry[0], rest.value // entry[0]
            source.value += index * entry[1]
            weights.value += index * entry[2]
        return source.value, weights.value


class GemmArgs(NamedTuple):
    source: Pointer
    staging: Staging | None
    reads: Pixels
    """In elements of the source; within a band, of the staged copy if there is one."""
    writes: Pixels
    """In rows of the expression."""
    batch_axes: BatchAxes | None
    bands: Cut
    width: Word
    band_pixels: tuple[int, ...]
    """The numbers of pixels that a band can have, where they are fixed."""
    may_have_few_rows: bool
    """Whether a matrix's rows vary. Any remainder is then one tile, and prefetching is ready for a single pass."""
    weights: Weights
    panels: tuple[Panels, ...]
    staged: ScratchPart
    partial_sums: ScratchPart
    prefetch: bool
    expression: Expression
    long_expression: bool
    """Whether it needs so many registers that a tile must be set down first. LLVM would spill in the inner loop."""


class _Band(NamedTuple):
    inputs: Pointer
    pixels: Size
    first_row: Size
    weights: Pointer
    partial_sums: Pointer


def gemm(k: Kernel, work: Work, p: GemmArgs) -> None:
    with flushing_denormals(k, p.expression.flushed == "all"):
        _multiply_bands(k, work, p)


def _multiply_bands(k: Kernel, work: Work, p: GemmArgs) -> None:
    per_band, staged = sum(panels.number for panels in p.panels), p.staged.of(work)
    for index in k.loop(work.first // per_band, (work.stop + (per_band - 1)) // per_band):
        image, (line, lines) = index // p.bands.blocks, p.bands.part(index % p.bands.blocks)
        source_image, weights_offset = p.batch_axes.locate(k, image) if p.batch_axes else (image, 0)
        source = p.source + source_image * p.reads.image_stride
        if p.staging:
            stage(k, p.staging, source, p.reads.line_stride, line, lines, staged)
        band = _Band(
            inputs=staged if p.staging else source + line * p.reads.line_stride,
            pixels=lines * p.width,
            first_row=image * p.writes.image_stride + line * p.writes.line_stride,
            weights=p.weights.panels + weights_offset,
            partial_sums=p.partial_sums.of(work),
        )
        first, stop = work.first - index * per_band, work.stop - index * per_band
        column: Size = 0
        for panels in p.panels:
            rest = _multiply_lone_row(k, p, band, panels, first, stop) if panels is p.panels[0] else first
            for panel in _within(k, rest, stop, panels.number):
                _multiply_panel(k, p, band, panels, column + panel * panels.columns)
            first, stop, column = first - panels.number, stop - panels.number, column + panels.number * panels.columns


def _multiply_lone_row(k: Kernel, p: GemmArgs, band: _Band, panels: Panels, first: Size, stop: Size) -> Size:
    """If a band is one row, multiply it by the panels from `first` up to `stop`, several at a time. Gives the next.

    One row waits for memory, and a core reads a few streams at once about half as quickly again as one. Weights in
    blocks wait for their arithmetic instead.
    """
    together = 1 if p.weights.arithmetic.totals else min(MOST_STREAMS, panels.tile)
    if not (p.may_have_few_rows and p.prefetch and 1 < together <= panels.number):
        return first
    start = at_least(first, 0)
    groups = select(k.as_value(band.pixels).equals(1), at_least(at_most(stop, panels.number) - start, 0) // together, 0)
    for group in k.loop(0, groups):
        _multiply_panel(k, p, band._replace(pixels=1), panels, (start + group * together) * panels.columns, together)
    return start + groups * together


def _within(k: Kernel, first: Size, stop: Size, count: Size) -> Iterator[Size]:
    """The numbers below `count` that lie from `first` up to `stop`."""
    if count == 1:
        with k.when((first <= 0) & (stop > 0)):
            yield 0
    else:
        yield from k.loop(at_least(first, 0), at_most(stop, count))


def _multiply_panel(k: Kernel, p: GemmArgs, band: _Band, panels: Panels, column: Size, together: int = 1) -> None:
    lanes, depth, width = k.target.lanes(f32), p.weights.depth, panels.columns * together
    columns = [Span.covering(at, min(width - at, lanes), lanes) for at in range(0, width, lanes)]
    vectors, pitch = [Span(span.start, max(columns[0].lanes, 4)) for span in columns], len(columns) // together * lanes
    block_rows = depth.runs * _run_rows(p.weights)
    remainders = range(panels.tile) if p.may_have_few_rows else p.band_pixels
    for block in k.loop(0, depth.blocks):
        rows = band.weights + column * (depth.blocks * block_rows) + block * (block_rows * pitch)
        # The tiles share out the fetching of the next block, which may be the next panel's or the next layer's.
        share = pitch * panels.tile // at_least(band.pixels, panels.tile) + 1
        ahead = Prefetch(rows + block_rows * pitch, k.variable(0), share, pitch if p.may_have_few_rows else 0)
        panel = Panel(column, pitch, vectors, block * depth.runs, rows, ahead if p.prefetch else None)
        if together > 1:  # the hardware's prefetching is then the quicker
            panel = panel._replace(ahead=None, total_rows=depth.blocks * block_rows)
        for first, count in k.tiles(0, band.pixels, panels.tile, among=remainders):
            partial = [band.partial_sums + (first + pixel) * pitch for pixel in range(count)]
            totals = [[k.variable(value) for value in row] for row in _initial(k, p.weights, panel, block, partial)]
            pixels = [band.inputs + start for start in p.reads.of_tile(first, count)]
            with flushing_denormals(k, p.expression.flushed == "sums"):
                _sum_block(k, p.weights, panel, totals, pixels, band.first_row + first)
            if depth.blocks > 1:
                with k.when(block < depth.blocks - 1):
                    for sums, row_totals in zip(partial, totals, strict=True):
                        for vector, total in zip(vectors, row_totals, strict=True):
                            sums[vector] = total.value
            with k.when(block >= depth.blocks - 1):
                placed = [span._replace(start=column + span.start) for span in columns]
                if panels.total is not None:
                    placed = [
                        span._replace(used=at_most(at_least(panels.total - span.start, 0), lanes)) for span in placed
                    ]
                for start, row_sums in _finished_rows(k, p, first, totals):
                    row = band.first_row + start
                    own = [
                        p.weights.rescaling.apply(part(total, 0, span.lanes), row, span)
                        for span, total in zip(placed, row_sums, strict=True)
                    ]
                    p.expression.finish_row(row, placed, own)


def _finished_rows(
    k: Kernel, p: GemmArgs, first: Size, totals: list[list[Variable]]
) -> Iterator[tuple[Size, list[Value]]]:
    """Where each pixel of a tile lands, and its sums."""
    rows = [[total.value for total in row] for row in totals]
    if not p.long_expression or len(rows) == 1:
        yield from zip(p.writes.of_tile(first, len(rows)), rows, strict=True)
        return
    lanes, pitch = rows[0][0].lanes, rows[0][0].lanes * len(rows[0])
    kept = stack_array(k, rows[0][0].type, len(rows) * pitch)
    for index, total in enumerate(itertools.chain(*rows)):
        kept[Span(index * lanes, lanes)] = total
    for pixel in k.loop(0, len(rows)):
        (start,) = p.writes.of_tile(first + pixel, 1)
        yield start, [kept[Span(pixel * pitch + at, lanes)] for at in range(0, pitch, lanes)]


def _run_rows(weights: Weights) -> Size:
    length: Size = weights.depth.length
    return (length + (weights.arithmetic.row - 1)) // weights.arithmetic.row


def _initial(k: Kernel, weights: Weights, panel: Panel, block: Size, partial: list[Pointer]) -> list[list[Value]]:
    """What a tile's sums start from: the bias in the first block, and the partial sums after it."""
    type = weights.arithmetic.totals or weights.arithmetic.sums
    bias = [(weights.bias + panel.column)[v] if weights.bias else k.constant(0, type, v.lanes) for v in panel.vectors]
    if weights.depth.blocks == 1:
        return [bias] * len(partial)
    return [[select(block < 1, first, row[v]) for v, first in zip(panel.vectors, bias, strict=True)] for row in partial]


def _sum_block(
    k: Kernel, weights: Weights, panel: Panel, totals: list[list[Variable]], pixels: list[Pointer], first_row: Size
) -> None:
    arithmetic, depth = weights.arithmetic, weights.depth
    for run in k.loop(0, depth.runs):
        offset = depth.offsets[panel.first_run + run] if depth.offsets else 0
        inputs, rows = [pixel + offset for pixel in pixels], panel.rows + run * (_run_rows(weights) * panel.pitch)
        if arithmetic.totals is None:
            accumulate(k, arithmetic, panel, totals, inputs, rows, depth.length)
            continue
        for start, length in _pieces(k, depth.length) if arithmetic.totals is i64 else [(0, depth.length)]:
            sums = [[k.variable(k.constant(0, arithmetic.sums, v.lanes)) for v in panel.vectors] for _ in pixels]
            own_rows = rows + start // arithmetic.row * panel.pitch
            accumulate(k, arithmetic, panel, sums, [pixel + start for pixel in inputs], own_rows, length)
            for row, (row_totals, row_sums) in enumerate(zip(totals, sums, strict=True)):
                for total, partial, vector in zip(row_totals, row_sums, panel.vectors, strict=True):
                    term = cast(partial.value, arithmetic.totals)
                    if weights.run_scales:
                        term *= (weights.run_scales + panel.column * depth.runs + run * panel.pitch)[vector]
                    if weights.input_scales:
                        term *= weights.input_scales[(first_row + row) * depth.runs + run]
                    total.value += term


def _pieces(k: Kernel, length: Size) -> Iterator[tuple[Size, Size]]:
    """The start and the length of each part of a run whose sum is sure to fit in int32."""
    if isinstance(length, int):
        yield from k.tiles(0, length, _SAFE_DEPTH)
    else:
        yield from ((start, at_most(length - start, _SAFE_DEPTH)) for start in k.loop(0, length, _SAFE_DEPTH))
