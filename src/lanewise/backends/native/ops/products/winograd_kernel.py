"""A 3x3 convolution with stride 1, in fewer multiplications, by Winograd's minimal filtering.

A *tile* is 2x2 or 4x4 outputs, and its *patch* is the inputs under it, two more each way. Taken as polynomials, a
patch and the filter are evaluated at a few points each way, multiplied point by point, and interpolated. The points
are 0, some pairs of opposites, and infinity. So each *position* of a patch is a matrix product over the channels,
of 16 products in place of 36, or 36 in place of 144.

The transforms mix a whole patch into every output, so an outlier would spoil outputs whose window does not hold it.
Where `outliers` finds that risk, the tile is convolved directly, with taps recovered from the packed weights. That
depends on the patch alone, and so not on the threads or the rest of the batch.

A task is one band of tiles times one panel of output channels. Packed weights lie by panel, position and input channel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from lanewise.backends.native.arguments import Word, Work
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.backends.native.gemm.tiles import Panel, Prefetch, RegisterTile, accumulate
from lanewise.backends.native.ops.products.outliers import Patch, RangeCheck
from lanewise.backends.native.scratch import ScratchPart
from lanewise.operators.windows import WindowAxis
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans, stack_array
from lanewise.simd.primitives import at_least, at_most, cast, fma
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32, i32
from lanewise.simd.values import Size, Value

POINTS = {2: (1.0,), 4: (0.625, 1.5)}
"""By the side of a tile, the positive points. These lose a few times less precision than 1 and 2."""


class Filters(NamedTuple):
    panels: Pointer
    bias: Pointer
    channel_gains: Pointer
    """See `RangeCheck`."""
    side: int
    inputs: int
    outputs: int
    panel: int
    """Every panel is whole; the last may have channels of zeros."""


Part = TypeVar("Part", ScratchPart, Pointer)


class WinogradScratch(NamedTuple, Generic[Part]):
    patches: Part
    """The band's, transformed: by position, tile and channel."""
    products: Part
    """The panel's, in the same order. A direct tile has its outputs in the positions of its patch's corner."""
    copy: Part
    """Of one patch, with its padding."""
    taps: Part
    """The panel's, by tap and input channel."""
    direct: Part
    """For each tile of the band, whether it is convolved directly."""


class WinogradArgs(NamedTuple):
    source: Pointer
    pitch: Word
    down: WindowAxis
    across: WindowAxis
    filters: Filters
    bands: Cut
    """Of the tiles of the whole batch."""
    band_tiles: tuple[int, ...]
    """The numbers of tiles that a band can have, where they are fixed."""
    rows: int
    """Of the register tile."""
    patch_stride: Word
    product_stride: Word
    """From one position to the next in the scratch."""
    scratch: WinogradScratch[ScratchPart]
    expression: Expression

    def corner(self, tile: Size) -> tuple[Size, Size, Size]:
        """The image, and the first line and column of the outputs."""
        side = self.filters.side
        down, across = ((along.outputs + (side - 1)) // side for along in (self.down, self.across))
        return tile // (down * across), tile // across % down * side, tile % across * side


def divisor(point: float, side: int) -> float:
    """What a filter's value at a finite point is divided by when it is packed, so that interpolation need not."""
    return math.prod(point - other for other in finite_points(side) if other != point)


def finite_points(side: int) -> list[float]:
    return [0.0, *(sign * point for point in POINTS[side] for sign in (1, -1))]


def winograd(k: Kernel, work: Work, w: WinogradArgs) -> None:
    f, positions = w.filters, (w.filters.side + 2) ** 2
    panels, s = -(-f.outputs // f.panel), WinogradScratch(*(part.of(work) for part in w.scratch))
    for band in k.loop(work.first // panels, (work.stop + (panels - 1)) // panels):
        (first, count), any_direct = w.bands.part(band), k.variable(k.constant(0, i32))
        with flushing_denormals(k):
            for tile in k.loop(0, count):
                s.direct[tile] = direct = cast(
                    _transform_patch(k, w, first + tile, s.patches + tile * f.inputs, s.copy), i32
                )
                any_direct.value |= direct
        for panel in k.loop(at_least(work.first - band * panels, 0), at_most(work.stop - band * panels, panels)):
            weights = f.panels + panel * (positions * f.inputs * f.panel)
            with flushing_denormals(k):
                for position in k.loop(0, positions):
                    patches, products = s.patches + position * w.patch_stride, s.products + position * w.product_stride
                    _multiply(k, w, patches, weights + position * (f.inputs * f.panel), products, count)
                with k.when(any_direct.value.differs(0)):
                    _recover_taps(k, f, weights, s.taps)
                    for tile in k.loop(0, count):
                        with k.when(s.direct[tile].differs(0)):
                            _convolve_tile(k, w, first + tile, s, s.products + tile * f.panel)
            for tile in k.loop(0, count):
                _finish_tile(
                    k, w, first + tile, s.products + tile * f.panel, panel * f.panel, s.direct[tile].differs(0)
                )


def _locate_patch(k: Kernel, w: WinogradArgs, tile: Size) -> tuple[Pointer, Value, Value]:
    """The address of its first pixel, and that pixel's line and column. They may lie in the padding."""
    image, line, column = w.corner(tile)
    top, left = k.as_value(line - w.down.before), k.as_value(column - w.across.before)
    return w.source + ((image * w.down.size + top) * w.across.size + left) * w.pitch, top, left


def _copy_patch(k: Kernel, w: WinogradArgs, tile: Size, to: Pointer) -> None:
    size, channels, (corner, top, left) = w.filters.side + 2, w.filters.inputs, _locate_patch(k, w, tile)
    for y in k.loop(0, size):
        for x in k.loop(0, size):
            inside = (top + y >= 0) & (top + y < w.down.size) & (left + x >= 0) & (left + x < w.across.size)
            copy, pixel = to + (y * size + x) * channels, corner + (y * w.across.size + x) * w.pitch
            for wanted in True, False:
                with k.when(inside if wanted else ~inside):
                    for span in spans(k, channels, k.target.lanes(f32), unroll=2):
                        copy[span] = pixel[span] if wanted else 0.0


def _transform_patch(k: Kernel, w: WinogradArgs, tile: Size, patches: Pointer, spare: Pointer) -> Value:
    """Gives whether the tile must be convolved directly."""
    side, size, channels, lanes = w.filters.side, w.filters.side + 2, w.filters.inputs, k.target.lanes(f32)
    (_, line, column), (corner, top, left) = w.corner(tile), _locate_patch(k, w, tile)
    start, line_stride, pitch = map(k.variable, (corner.value, w.across.size * w.pitch, w.pitch))
    with k.when((top < 0) | (left < 0) | (top + size > w.down.size) | (left + size > w.across.size)):
        _copy_patch(k, w, tile, spare)
        start.value, line_stride.value, pitch.value = spare.value, k.constant(size * channels), k.constant(channels)
    outputs = at_most(w.down.outputs - line, side), at_most(w.across.outputs - column, side)
    patch = Patch(Pointer(f32, start.value), line_stride.value, pitch.value, size, channels, *outputs)
    halfway, check = stack_array(k, f32, size * size * lanes), RangeCheck(k, patch, w.filters.channel_gains)
    for span in spans(k, channels, lanes):
        with check.reading(span) as measure:
            for x in k.loop(0, size):
                loaded = [patch.load(y, x, span) for y in range(size)]
                measure(loaded)
                for position, value in enumerate(_evaluate(loaded)):
                    (halfway + x * lanes)[Span(position * size * lanes, span.lanes)] = value
        for y in k.loop(0, size):
            loaded = [(halfway + y * (size * lanes))[Span(x * lanes, span.lanes)] for x in range(size)]
            row = patches + y * (w.patch_stride * size) + span.start
            for x, value in enumerate(_evaluate(loaded)):
                (row + w.patch_stride * x)[span._replace(start=0)] = value
    return check.is_extreme()


def _multiply(k: Kernel, w: WinogradArgs, patches: Pointer, weights: Pointer, products: Pointer, tiles: Size) -> None:
    f, lanes = w.filters, k.target.lanes(f32)
    vectors = [Span(start, lanes) for start in range(0, f.panel, lanes)]
    ahead = Prefetch(weights + f.inputs * f.panel, k.variable(0), f.panel * w.rows // at_least(tiles, w.rows) + 1)
    panel = Panel(0, f.panel, vectors, 0, weights, ahead)
    for first, count in k.tiles(0, tiles, w.rows, among=w.band_tiles):
        sums = RegisterTile.zeros(k, count, len(vectors))
        rows = [patches + (first + row) * f.inputs for row in range(count)]
        accumulate(k, Arithmetic(f32), panel, sums, rows, weights, f.inputs)
        sums.store(products + first * f.panel, f.panel)


def _recover_taps(k: Kernel, f: Filters, weights: Pointer, taps: Pointer) -> None:
    """Undo the transform of one panel's filters, which saves keeping them twice."""
    size, count, lanes, point = f.side + 2, f.inputs * f.panel, k.target.lanes(f32), POINTS[f.side][0]
    used = 0, 1, 2, size - 1

    def coefficients(values: Sequence[Value]) -> list[Value]:
        zero, plus, minus, infinity = values
        return [zero * divisor(0, f.side), (plus - minus) * (divisor(point, f.side) / (2 * point)), infinity]

    for start in k.loop(0, count, lanes):
        rows = [coefficients([weights[Span(start + (y * size + x) * count, lanes)] for x in used]) for y in used]
        for x, column in enumerate(zip(*rows, strict=True)):
            for y, tap in enumerate(coefficients(column)):
                taps[Span(start + (y * 3 + x) * count, lanes)] = tap


def _convolve_tile(k: Kernel, w: WinogradArgs, tile: Size, s: WinogradScratch[Pointer], products: Pointer) -> None:
    """The direct convolution of one tile by one panel."""
    f, lanes, size = w.filters, k.target.lanes(f32), w.filters.side + 2
    vectors = [Span(start, lanes) for start in range(0, f.panel, lanes)]
    _copy_patch(k, w, tile, s.copy)
    for y in k.loop(k.constant(0), f.side):
        sums = RegisterTile.zeros(k, f.side, len(vectors))
        for row in k.loop(0, 3):
            pixels = [s.copy + ((y + row) * size + x) * f.inputs for x in range(f.side)]
            taps = s.taps + row * (3 * f.inputs * f.panel)
            # A length that is not an int keeps this rare loop from being unrolled.
            accumulate(
                k,
                Arithmetic(f32),
                Panel(0, f.panel, vectors, 0, taps, None),
                sums,
                pixels,
                taps,
                k.constant(3 * f.inputs),
            )
        sums.store(products + y * size * w.product_stride, w.product_stride)


def _finish_tile(k: Kernel, w: WinogradArgs, tile: Size, products: Pointer, first_channel: Size, direct: Value) -> None:
    f, lanes = w.filters, k.target.lanes(f32)
    side, size = f.side, f.side + 2
    image, line, column = w.corner(tile)
    halfway = stack_array(k, f32, side * size * lanes)
    channels = f.panel if f.outputs % f.panel == 0 else k.as_value(at_most(f.outputs - first_channel, f.panel))
    for span in spans(k, channels, lanes):
        placed = span._replace(start=first_channel + span.start)
        for x in k.loop(0, size):
            position = products + span.start + x * w.product_stride
            loaded = [(position + w.product_stride * (y * size))[Span(0, lanes)] for y in range(size)]
            for y, value in enumerate(_interpolate(loaded)):
                (halfway + x * lanes)[Span(y * size * lanes, lanes)] = value
        bias = f.bias[Span(placed.start, lanes)]
        for down in k.loop(0, k.as_value(at_most(w.down.outputs - line, side))):
            loaded = [(halfway + down * (size * lanes))[Span(x * lanes, lanes)] for x in range(size)]
            row = (image * w.down.outputs + line + down) * w.across.outputs + column
            whole = isinstance(w.across.outputs, int) and w.across.outputs % side == 0
            outputs = list(map(k.variable, _interpolate(loaded)))
            with k.when(direct):
                for x, output in enumerate(outputs):
                    output.value = (products + span.start + (down * size + x) * w.product_stride)[Span(0, lanes)]
            for x, output in enumerate(outputs):
                with k.when(whole or x == 0 or column + x < w.across.outputs):
                    w.expression.finish(row + x, placed, output.value + bias)


def _evaluate(inputs: Sequence[Value]) -> list[Value]:
    """For 0, each pair of opposites, and infinity: the inputs weighted by the polynomial of the other finite points."""
    points = POINTS[len(inputs) - 2]
    values = [_weighted(inputs[0::2], points)]
    for point in points:
        others = [other for other in points if other != point]
        even, odd = _weighted(inputs[2:-1:2], others), _weighted(inputs[1:-2:2], others)
        values += fma(odd, point, even), fma(odd, -point, even)
    return [*values, _weighted(inputs[1::2], points)]


def _weighted(terms: Sequence[Value], roots: Sequence[float]) -> Value:
    """The sum of the terms times the coefficients of the product of every (z - root**2), from the lowest power."""
    coefficients = [1.0]
    for root in roots:
        coefficients = [a - b * root**2 for a, b in zip([0, *coefficients], [*coefficients, 0], strict=True)]
    total = terms[-1]
    for term, coefficient in zip(terms[:-1], coefficients, strict=False):
        total = fma(term, coefficient, total)
    return total


def _interpolate(products: Sequence[Value]) -> list[Value]:
    """Output n is the sum of the products times the nth power of their points."""
    side, (zero, *finite, infinity) = len(products) - 2, products
    pairs = [(plus + minus, plus - minus) for plus, minus in zip(finite[::2], finite[1::2], strict=True)]
    outputs = []
    for power in range(side):
        total = zero if power == 0 else infinity if power == side - 1 else None
        for point, pair in zip(POINTS[side], pairs, strict=True):
            term, factor = pair[power % 2], point**power
            total = term * factor if total is None else fma(term, factor, total)
        assert total is not None
        outputs.append(total)
    return outputs
