"""Layer and group normalization.

A variance is never the difference of two large sums. One pass finds a rough mean, the *centre*. A second one sums the
distances from it and their squares, and the first of those sums gives the *rest* of the mean.

Layer normalization does all this for one line at a time. Group normalization is three kernels: `channel_moments` for
each channel of each chunk of pixels, `group_moments` to combine those, and `normalize_channels`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Expression, Operand
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.kernels.folds import STRIP_VECTORS, SUM
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.primitives import at_least, cast, fma, sqrt
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Size, Value


class Affine(NamedTuple):
    scale: Operand | None
    bias: Operand | None

    def apply(self, row: Size, span: Span, x: Value) -> Value:
        if self.scale and self.bias:
            return fma(x, self.scale.load(row, span), self.bias.load(row, span))
        return x * self.scale.load(row, span) if self.scale else x + self.bias.load(row, span) if self.bias else x


class Lines(NamedTuple):
    """A task is one line, which is `rows` rows of the tensor's last axis."""

    source: Operand
    affine: Affine
    expression: Expression
    rows: Size
    channels: Size
    epsilon: Number
    centred: bool


def layer_norm(k: Kernel, work: Work, lines: Lines) -> None:
    source, length = lines.source, lines.rows * lines.channels
    count = _real(k, length)

    def normalize(first: Size) -> None:
        def moments(span: Span) -> list[Value]:
            distance = source.load(first, span) - centre
            return [distance, distance * distance]

        if lines.centred:
            centre = SUM.row(k, length, lambda span: source.load(first, span)) / count
            rest, square = (total / count for total in SUM.rows(k, length, 2, moments))
            factor = _factor(square - rest * rest, lines.epsilon)
        else:
            total = SUM.row(k, length, lambda span: _square(source.load(first, span)))
            factor = _factor(total / count, lines.epsilon)
        for row in k.loop(0, lines.rows):
            for span in spans(k, lines.channels, k.target.lanes(f32)):
                x = source.load(first + row, span)
                x = x - centre - rest if lines.centred else x
                lines.expression.finish(first + row, span, lines.affine.apply(row, span, x * factor))

    for line in k.loop(work.first, work.stop):
        normalize(line * lines.rows)


class Chunks(NamedTuple):
    """A task is one chunk of one image's pixels. `moments` has three rows for each: centres, sums and squares."""

    source: Operand
    moments: Operand
    pixels: Cut
    channels: Size


def channel_moments(k: Kernel, work: Work, chunks: Chunks) -> None:
    lanes = k.target.lanes(f32)
    width = lanes * STRIP_VECTORS

    def measure(task: Size, first: Size, count: Size, strip: list[Span]) -> None:
        def load(pixel: Size) -> list[Value]:
            return [chunks.source.load(first + pixel, span) for span in strip]

        def moments(pixel: Size) -> list[Value]:
            distances = [x - centre for x, centre in zip(load(pixel), centres, strict=True)]
            return [*distances, *map(_square, distances)]

        widths = [span.lanes for span in strip]
        centres = [total / _real(k, count) for total in SUM.block(k, 0, count, widths, load)]
        for index, value in enumerate([*centres, *SUM.block(k, 0, count, widths * 2, moments)]):
            chunks.moments.store(task * 3 + index // len(strip), strip[index % len(strip)], value)

    for task in k.loop(work.first, work.stop):
        first, count = _chunk(chunks.pixels, task)
        whole = chunks.channels // width * width
        for start in k.loop(0, whole, width):
            measure(task, first, count, [Span(start + at, lanes) for at in range(0, width, lanes)])
        for span in spans(k, chunks.channels - whole, lanes, start=whole):
            measure(task, first, count, [span])


class Groups(NamedTuple):
    """A task is one group of one image. `terms` gets three rows for each image: centres, rests and factors."""

    moments: Operand
    terms: Operand
    pixels: Cut
    groups: Size
    width: Size
    """The channels in a group."""
    epsilon: Number


def group_moments(k: Kernel, work: Work, groups: Groups) -> None:
    pixels, total_count = groups.pixels, _real(k, groups.pixels.size * groups.width)

    def combine(image: Size, first: Size) -> None:
        def means(count: int, terms: Callable[..., list[Value]]) -> list[Value]:
            """Of `terms(pixels, centre, sum, squares)` over the group's channels in all chunks."""

            def of_chunk(chunk: Size) -> list[Value]:
                row, size = (image * pixels.blocks + chunk) * 3, _real(k, pixels.part(chunk)[1])

                def of_channel(channel: Size) -> list[Value]:
                    return terms(size, *(groups.moments.load(row + each, Span(channel, 1)) for each in range(3)))

                return SUM.block(k, first, first + groups.width, [1] * count, of_channel)

            return [total / total_count for total in SUM.strip(k, pixels.blocks, [1] * count, of_chunk)]

        def moved(size: Value, own_centre: Value, total: Value, squares: Value) -> list[Value]:
            shift = own_centre - centre
            return [size * shift + total, (size * shift + total * 2.0) * shift + squares]

        (centre,) = means(1, lambda size, own_centre, *_: [size * own_centre])
        rest, square = means(2, moved)
        factor = _factor(square - rest * rest, groups.epsilon)
        for channel in k.loop(first, first + groups.width):
            for row, term in enumerate((centre, rest, factor)):
                groups.terms.store(image * 3 + row, Span(channel, 1), term)

    for task in k.loop(work.first, work.stop):
        combine(task // groups.groups, task % groups.groups * groups.width)


class Channels(NamedTuple):
    """The tasks are those of `Chunks`."""

    source: Operand
    terms: Operand
    affine: Affine
    expression: Expression
    pixels: Cut
    channels: Size


def normalize_channels(k: Kernel, work: Work, layer: Channels) -> None:
    for task in k.loop(work.first, work.stop):
        (first, count), image = _chunk(layer.pixels, task), task // layer.pixels.blocks
        for pixel in k.loop(first, first + count):
            for span in spans(k, layer.channels, k.target.lanes(f32)):
                centre, rest, factor = (layer.terms.load(image * 3 + row, span) for row in range(3))
                x = (layer.source.load(pixel, span) - centre - rest) * factor
                layer.expression.finish(pixel, span, layer.affine.apply(0, span, x))


def _chunk(pixels: Cut, task: Size) -> tuple[Size, Size]:
    """A task's first pixel, counted through the whole batch, and how many it has."""
    first, count = pixels.part(task % pixels.blocks)
    return task // pixels.blocks * pixels.size + first, count


def _real(k: Kernel, size: Size) -> Value:
    return cast(k.as_value(size), f32)


def _square(x: Value) -> Value:
    return x * x


def _factor(variance: Value, epsilon: Number) -> Value:
    return 1.0 / sqrt(at_least(variance, 0.0) + epsilon)
