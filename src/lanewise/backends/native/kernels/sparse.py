"""The product of a matrix of pixels by weights that are mostly zero. A task is one tile of pixels by one panel.

A lone weight can only fill a vector with pixels, so a tile's inputs are transposed into the scratch, a row for each
input channel, and its sums are transposed back as they are finished. After the inputs comes a row of zeros.

A panel's weights are a stream of int32: the number of *groups*, and then each group. A group is a few output
channels with equally many weights: that count, the place of each channel's sums, and then, channel by channel in
turn, the place of an input row and the bits of its weight. Places count floats from the start of their rows.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.transposition import transposed_tile
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_most, cast, fma
from lanewise.simd.shuffles import GROUP_BYTES
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32, i64
from lanewise.simd.values import Size, Value

_QUAD = GROUP_BYTES // f32.size


class SparseWeights(NamedTuple):
    streams: Pointer
    starts: Pointer
    """Of each panel's stream."""
    bias: Pointer
    inputs: int
    outputs: int
    panel: int
    group: int
    vectors: int
    """Of pixels, in a tile."""
    row_length: int
    """In the scratch. It is an odd number of vectors, so that the rows spread over all the sets of the cache."""


class Sparse(NamedTuple):
    source: Pointer
    pitch: Size
    pixels: Size
    weights: SparseWeights
    expression: Expression


def sparse_product(k: Kernel, work: Work, s: Sparse) -> None:
    w, lanes = s.weights, k.target.lanes(f32)
    panels, tile = -(-w.outputs // w.panel), w.vectors * lanes
    inputs = work.scratch.to(f32)
    sums = inputs + (w.inputs + 1) * w.row_length
    _clear(k, w, inputs + w.inputs * w.row_length, 1)
    for index in k.loop(work.first // panels, (work.stop + (panels - 1)) // panels):
        first, pixels = index * tile, k.as_value(at_most(s.pixels - index * tile, tile))
        _transpose_inputs(k, s, s.source + first * s.pitch, pixels, inputs)
        for panel in k.loop(index * panels, at_most(work.stop, (index + 1) * panels)):
            with k.when(panel >= work.first):
                own = panel - index * panels
                _clear(k, w, sums, w.panel)
                for vectors in _tile_widths(s, lanes):
                    with k.when(((pixels + (lanes - 1)) // lanes).equals(vectors)), flushing_denormals(k):
                        _multiply(k, w, w.streams + w.starts[own], inputs, sums, vectors)
                _finish(k, s, sums, first, pixels, own * w.panel)


def _tile_widths(s: Sparse, lanes: int) -> list[int]:
    most = s.weights.vectors
    if not isinstance(s.pixels, int):
        return list(range(1, most + 1))
    total = -(-s.pixels // lanes)
    return sorted({min(total, most), (total - 1) % most + 1})


def _clear(k: Kernel, w: SparseWeights, rows: Pointer, count: int) -> None:
    for row in k.loop(0, count):
        for span in spans(k, w.vectors * k.target.lanes(f32), k.target.lanes(f32), unroll=w.vectors):
            (rows + row * w.row_length)[span] = 0.0


def _transpose_inputs(k: Kernel, s: Sparse, source: Pointer, pixels: Value, rows: Pointer) -> None:
    """The lanes past the last pixel keep whatever they held. Nothing stores their sums."""
    lanes, channels, length = k.target.lanes(f32), s.weights.inputs, s.weights.row_length
    whole = pixels // lanes * lanes
    for pixel in k.loop(0, whole, lanes):
        for start in k.loop(0, channels, _QUAD):
            channel = at_most(start, channels - _QUAD) if channels % _QUAD else start
            for line, vector in enumerate(transposed_tile(source + pixel * s.pitch + channel, s.pitch, lanes, _QUAD)):
                (rows + channel * length + pixel)[Span(line * length, lanes)] = vector
    for pixel in k.loop(whole, pixels):
        for channel in k.loop(0, channels, unroll=4):
            (rows + pixel)[channel * length] = (source + pixel * s.pitch)[channel]


def _multiply(k: Kernel, w: SparseWeights, stream: Pointer, inputs: Pointer, sums: Pointer, vectors: int) -> None:
    lanes, cursor = k.target.lanes(f32), k.variable(1)
    columns = [Span(vector * lanes, lanes) for vector in range(vectors)]
    for _ in k.loop(0, cast(stream[0], i64)):
        header = stream + cursor.value
        length, entries = cast(header[0], i64) * (2 * w.group), header + (1 + w.group)
        places = [sums + cast(header[1 + member], i64) for member in range(w.group)]
        totals = [[k.variable(place[span]) for span in columns] for place in places]
        for step in k.loop(0, length, 2 * w.group):
            for member, row_totals in enumerate(totals):
                entry = entries + step + 2 * member
                row, weight = inputs + cast(entry[0], i64), entry.to(f32)[1]
                for total, span in zip(row_totals, columns, strict=True):
                    total.value = fma(row[span], weight, total.value)
        for place, row_totals in zip(places, totals, strict=True):
            for total, span in zip(row_totals, columns, strict=True):
                place[span] = total.value
        cursor.value += length + (1 + w.group)


def _finish(k: Kernel, s: Sparse, sums: Pointer, first: Size, pixels: Value, column: Size) -> None:
    w, lanes = s.weights, k.target.lanes(f32)
    channels = w.panel if w.outputs % w.panel == 0 else k.as_value(at_most(w.outputs - column, w.panel))
    for pixel in k.loop(0, pixels, _QUAD):
        for span in spans(k, channels, lanes):
            placed = span._replace(start=column + span.start)
            bias = w.bias[Span(column + span.start, lanes)]
            tile = transposed_tile(sums + span.start * w.row_length + pixel, w.row_length, lanes, _QUAD)
            for line, total in enumerate(tile):
                with k.when(line == 0 or pixel + line < pixels):
                    s.expression.finish(first + pixel + line, placed, total + bias)
