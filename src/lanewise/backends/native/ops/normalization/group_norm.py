"""Group and instance normalization, in three steps: `channel_moments` for each channel of each chunk of pixels,
`group_moments` to combine those, and `normalize_channels`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.elementwise.expressions import Expression, Operand
from lanewise.backends.native.elementwise.groups import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.elementwise.nests import Cut, cut
from lanewise.backends.native.folds import STRIP_VECTORS, SUM
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.normalization.moments import (
    Affine,
    AffineNormalization,
    as_float,
    inverse_deviation,
    source_and_epsilon,
    squared,
)
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide
from lanewise.operators import normalization as normalization_operators
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Value

_CHUNK_PIXELS = 128


class ChannelMomentsArgs(NamedTuple):
    """A task is one chunk of one image's pixels. `moments` has three rows for each: centres, sums and squares."""

    source: Operand
    moments: Operand
    pixels: Cut
    channels: Word


def channel_moments(k: Kernel, work: Work, chunks: ChannelMomentsArgs) -> None:
    lanes = k.target.lanes(f32)
    width = lanes * STRIP_VECTORS

    def measure(task: Word, first: Word, count: Word, strip: list[Span]) -> None:
        def load(pixel: Word) -> list[Value]:
            return [chunks.source.load(first + pixel, span) for span in strip]

        def moments(pixel: Word) -> list[Value]:
            distances = [x - centre for x, centre in zip(load(pixel), centres, strict=True)]
            return [*distances, *map(squared, distances)]

        widths = [span.lanes for span in strip]
        centres = [total / as_float(k, count) for total in SUM.block(k, 0, count, widths, load)]
        for index, value in enumerate([*centres, *SUM.block(k, 0, count, widths * 2, moments)]):
            chunks.moments.store(task * 3 + index // len(strip), strip[index % len(strip)], value)

    for task in k.loop(work.first, work.stop):
        first, count = _chunk(chunks.pixels, task)
        whole = chunks.channels // width * width
        for start in k.loop(0, whole, width):
            measure(task, first, count, [Span(start + at, lanes) for at in range(0, width, lanes)])
        for span in spans(k, chunks.channels - whole, lanes, start=whole):
            measure(task, first, count, [span])


class GroupMomentsArgs(NamedTuple):
    """A task is one group of one image. `terms` gets three rows for each image: centres, rests and factors."""

    moments: Operand
    terms: Operand
    pixels: Cut
    groups: Word
    width: Word
    """The channels in a group."""
    epsilon: Number


def group_moments(k: Kernel, work: Work, groups: GroupMomentsArgs) -> None:
    pixels, total_count = groups.pixels, as_float(k, groups.pixels.size * groups.width)

    def combine(image: Word, first: Word) -> None:
        def means(count: int, terms: Callable[..., list[Value]]) -> list[Value]:
            """Of `terms(pixels, centre, sum, squares)` over the group's channels in all chunks."""

            def of_chunk(chunk: Word) -> list[Value]:
                row, size = (image * pixels.blocks + chunk) * 3, as_float(k, pixels.part(chunk)[1])

                def of_channel(channel: Word) -> list[Value]:
                    return terms(size, *(groups.moments.load(row + each, Span(channel, 1)) for each in range(3)))

                return SUM.block(k, first, first + groups.width, [1] * count, of_channel)

            return [total / total_count for total in SUM.strip(k, pixels.blocks, [1] * count, of_chunk)]

        def moved(size: Value, own_centre: Value, total: Value, squares: Value) -> list[Value]:
            shift = own_centre - centre
            return [size * shift + total, (size * shift + total * 2.0) * shift + squares]

        (centre,) = means(1, lambda size, own_centre, *_: [size * own_centre])
        rest, square = means(2, moved)
        factor = inverse_deviation(square - rest * rest, groups.epsilon)
        for channel in k.loop(first, first + groups.width):
            for row, term in enumerate((centre, rest, factor)):
                groups.terms.store(image * 3 + row, Span(channel, 1), term)

    for task in k.loop(work.first, work.stop):
        combine(task // groups.groups, task % groups.groups * groups.width)


class NormalizeChannelsArgs(NamedTuple):
    """The tasks are those of `ChannelMomentsArgs`."""

    source: Operand
    terms: Operand
    affine: Affine
    expression: Expression
    pixels: Cut
    channels: Word


def normalize_channels(k: Kernel, work: Work, layer: NormalizeChannelsArgs) -> None:
    for task in k.loop(work.first, work.stop):
        (first, count), image = _chunk(layer.pixels, task), task // layer.pixels.blocks
        for pixel in k.loop(first, first + count):
            for span in spans(k, layer.channels, k.target.lanes(f32)):
                centre, rest, factor = (layer.terms.load(image * 3 + row, span) for row in range(3))
                x = (layer.source.load(pixel, span) - centre - rest) * factor
                layer.expression.finish(pixel, span, layer.affine.apply(0, span, x))


def _chunk(pixels: Cut, task: Word) -> tuple[Word, Word]:
    """A task's first pixel, counted through the whole batch, and how many it has."""
    first, count = pixels.part(task % pixels.blocks)
    return task // pixels.blocks * pixels.size + first, count


@lowers(normalization_operators.GroupNorm)
class GroupNorm(AffineNormalization):
    def lower(self, steps: Steps, group: Group) -> None:
        x, epsilon = source_and_epsilon(self, steps)
        images, area, channels, source = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1], operand_of(x)
        pixels, groups = cut(area, _CHUNK_PIXELS), self.attributes.groups or channels
        width = channels // groups if self.attributes.groups else 1
        chunks, vectors = images * ceil_divide(area, _CHUNK_PIXELS), x.size // self.lanes
        moments, terms = (operand_of(steps.temporary((count * 3, channels))) for count in (chunks, images))

        measuring = ChannelMomentsArgs(source, moments, pixels, channels)
        steps.add(channel_moments, measuring, tasks=chunks, cycles=vectors * 3)
        moments, any_terms = (each._replace(pitch=passed(channels)) for each in (moments, terms))
        combining = GroupMomentsArgs(moments, any_terms, pixels, passed(groups), passed(width), epsilon)
        steps.add(group_moments, combining, tasks=images * groups, cycles=chunks * channels * 10)
        expression = epilogue(steps, group)
        layer = NormalizeChannelsArgs(source, terms, self.affine(steps), expression, pixels, channels)
        cycles = vectors * (3 + cycles_per_vector(expression))
        steps.add(normalize_channels, layer, tasks=chunks, cycles=cycles, in_place=in_place(steps, group))
