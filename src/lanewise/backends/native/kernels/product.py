"""The one matrix product, behind the fully connected layer and every convolution but depthwise.

A task is one *band* of output lines times one *panel* of output channels.

- If a band needs padding, or is not float32, it is first *staged*: copied into the thread's scratch with its border
  of zeros. The products then never look at an edge.
- A pixel's inputs are *runs* of contiguous values, such as a row of the window. Tables give the start of each
  pixel and the offset of each run, so the loops know nothing of strides, dilation or transposition.
- A packed panel is its biases followed by one row of weights per input value, padded with zeros to whole vectors.
- A *tile* of pixels by one panel is summed in registers. Deep products go through the tiles once for each *block*
  of runs, so that a block's weights stay in cache, and keep their partial sums in the scratch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.kernels.expressions import Expression, Operand
from lanewise.backends.native.kernels.nests import Cut
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_least, at_most, fma, select
from lanewise.simd.shuffles import part
from lanewise.simd.types import f32
from lanewise.simd.values import Size


class Staging(NamedTuple):
    """Output line i needs `extent` input lines from `i * stride - top`. Each is staged as zeros, pixels, zeros."""

    height: Size
    top: Size
    stride: int
    extent: int
    channels: int
    left: Size
    copied: Size
    right: Size


class Pixels(NamedTuple):
    """Where the pixels of a band lie: `step` apart, except that `starts` lists them all if it is given."""

    image_stride: Size
    line_stride: Size
    step: Size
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
    """The inputs of one pixel: `blocks` times `runs` runs of `length` values."""

    blocks: int
    runs: int
    length: int
    offsets: Pointer | None


class Panels(NamedTuple):
    """`number` panels of `columns` output channels, in tiles of `tile` pixels."""

    number: int
    columns: int
    tile: int


class Product(NamedTuple):
    source: Operand
    staging: Staging | None
    reads: Pixels
    """In elements of the source; within a band, of the staged copy if there is one."""
    writes: Pixels
    """In rows of the expression."""
    bands: Cut
    width: Size
    band_pixels: tuple[int, ...]
    """The numbers of pixels that a band can have, where they are fixed."""
    depth: Depth
    weights: Pointer
    panels: tuple[Panels, ...]
    partial_sums: Size
    """Their offset in the scratch, in floats."""
    prefetch: bool
    expression: Expression


class _Band(NamedTuple):
    inputs: Pointer
    pixels: Size
    first_row: Size
    partial_sums: Pointer


def product(k: Kernel, work: Work, p: Product) -> None:
    per_band, scratch = sum(panels.number for panels in p.panels), work.scratch.to(f32)
    for index in k.loop(work.first // per_band, (work.stop + (per_band - 1)) // per_band):
        image, (line, lines) = index // p.bands.blocks, p.bands.part(index % p.bands.blocks)
        source = p.source.moved(image * p.reads.image_stride)
        if p.staging:
            _stage(k, p.staging, source, p.reads.line_stride, line, lines, scratch)
        inputs = scratch if p.staging else source.pointer + line * p.reads.line_stride
        first_row = image * p.writes.image_stride + line * p.writes.line_stride
        band = _Band(inputs, lines * p.width, first_row, scratch + p.partial_sums)
        first, stop = work.first - index * per_band, work.stop - index * per_band
        weights, column = p.weights, 0
        for panels in p.panels:
            size = (1 + p.depth.blocks * p.depth.runs * p.depth.length) * _padded(k, panels.columns)
            for panel in _within(k, first, stop, panels.number):
                _multiply_panel(k, p, band, panels, weights + panel * size, column + panel * panels.columns)
            first, stop = first - panels.number, stop - panels.number
            weights, column = weights + panels.number * size, column + panels.number * panels.columns


def _within(k: Kernel, first: Size, stop: Size, count: int) -> Iterator[Size]:
    """The numbers below `count` that lie from `first` up to `stop`."""
    if count == 1:
        with k.when((first <= 0) & (stop > 0)):
            yield 0
    else:
        yield from k.loop(at_least(first, 0), at_most(stop, count))


def _padded(k: Kernel, columns: int) -> int:
    return columns + -columns % k.target.lanes(f32)


def _stage(k: Kernel, s: Staging, source: Operand, line_stride: Size, line: Size, lines: Size, staged: Pointer) -> None:
    lanes, length = k.target.lanes(f32), (s.left + s.copied + s.right) * s.channels

    def clear(start: Pointer, count: Size) -> None:
        for span in spans(k, count, lanes):
            start[span] = 0.0

    dense = source.pitch == s.channels
    for index in k.loop(0, k.as_value((lines - 1) * s.stride + s.extent)):
        y, to = k.as_value(line * s.stride - s.top + index), staged + index * length
        inside = (y >= 0) & (y < s.height)
        with k.when(~inside):
            clear(to, length)
        with k.when(inside):
            clear(to, s.left * s.channels)
            for pixel in k.loop(0, 1 if dense else s.copied):
                for span in spans(k, s.copied * s.channels if dense else s.channels, lanes, unroll=2):
                    (to + (s.left + pixel) * s.channels)[span] = source.moved(y * line_stride).load(pixel, span)
            clear(to + (s.left + s.copied) * s.channels, s.right * s.channels)


def _multiply_panel(k: Kernel, p: Product, band: _Band, panels: Panels, weights: Pointer, column: Size) -> None:
    lanes, pitch, depth = k.target.lanes(f32), _padded(k, panels.columns), p.depth
    columns = [Span.covering(at, min(panels.columns - at, lanes), lanes) for at in range(0, panels.columns, lanes)]
    vectors = [Span(span.start, columns[0].lanes) for span in columns]
    block_size = depth.runs * depth.length * pitch
    for block in k.loop(0, depth.blocks):
        rows = weights + pitch + block * block_size
        # The tiles share out the fetching of the next block, which may be the next panel's or the next layer's.
        ahead = (
            _Prefetch(rows + block_size, k.variable(0), pitch * panels.tile // band.pixels + 1) if p.prefetch else None
        )
        for first, count in k.tiles(0, band.pixels, panels.tile, among=p.band_pixels):
            partial = [band.partial_sums + (first + pixel) * pitch for pixel in range(count)]
            if depth.blocks == 1:
                initial = [[weights[vector] for vector in vectors]] * count
            else:
                starts = (Pointer(f32, select(block < 1, weights.value, row.value)) for row in partial)
                initial = [[start[vector] for vector in vectors] for start in starts]
            sums = [[k.variable(value) for value in row] for row in initial]
            pixels = [band.inputs + start for start in p.reads.of_tile(first, count)]
            for run in k.loop(0, depth.runs):
                offset = depth.offsets[block * depth.runs + run] if depth.offsets else 0
                inputs = [pixel + offset for pixel in pixels]
                _accumulate(k, sums, inputs, rows + run * (depth.length * pitch), pitch, vectors, depth.length, ahead)
            if depth.blocks > 1:
                with k.when(block < depth.blocks - 1):
                    for row, totals in zip(partial, sums, strict=True):
                        for vector, total in zip(vectors, totals, strict=True):
                            row[vector] = total.value
            with k.when(block >= depth.blocks - 1):
                for start, totals in zip(p.writes.of_tile(first, count), sums, strict=True):
                    for span, total in zip(columns, totals, strict=True):
                        own = part(total.value, 0, span.lanes)
                        p.expression.finish(band.first_row + start, span._replace(start=column + span.start), own)


class _Prefetch(NamedTuple):
    start: Pointer
    cursor: Variable
    step: Size
    """Floats to advance for each input value."""


def _accumulate(
    k: Kernel,
    sums: Sequence[Sequence[Variable]],
    inputs: Sequence[Pointer],
    weights: Pointer,
    pitch: int,
    vectors: Sequence[Span],
    length: int,
    ahead: _Prefetch | None,
) -> None:
    """Add one run of each pixel, times its rows of weights, to a tile that stays in registers."""
    unroll = 2 if len(sums) * len(vectors) > 16 else 4
    for start, count in k.tiles(0, length, unroll):
        if ahead:
            (ahead.start + ahead.cursor.value).prefetch(level=2)
            ahead.cursor.value += ahead.step * count
        for index in (start + offset for offset in range(count)):
            k.keep_order()
            row = [(weights + index * pitch)[vector] for vector in vectors]
            for pixel, totals in zip(inputs, sums, strict=True):
                x = pixel[index].broadcast(row[0].lanes)
                for total, weight in zip(totals, row, strict=True):
                    total.value = fma(x, weight, total.value)
