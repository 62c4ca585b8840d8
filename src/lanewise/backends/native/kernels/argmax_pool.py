"""Pooling that remembers where each maximum was, and its inverse. A task is one line of the result."""

from __future__ import annotations

import math
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.operators.windows import WindowAxis
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import spans
from lanewise.simd.primitives import any_lane, at_least, at_most, cast, select
from lanewise.simd.types import f32, u32
from lanewise.simd.values import Size


class Cells(NamedTuple):
    """An image cut into windows. `pooled` and `indices` have one pixel for each."""

    image: Operand
    pooled: Operand
    indices: Operand
    channels: Size
    down: WindowAxis
    across: WindowAxis


def argmax_pool(k: Kernel, work: Work, c: Cells) -> None:
    def nearest(along: WindowAxis, output: Size, tap: Size) -> Size:
        return at_most(at_least(output * along.stride + tap - along.before, 0), along.size - 1)

    for line in k.loop(work.first, work.stop):
        image, y = line // c.down.outputs, line % c.down.outputs
        for x in k.loop(0, c.across.outputs):
            for span in spans(k, c.channels, k.target.lanes(f32)):
                best = k.variable(k.constant(-math.inf, f32, span.lanes))
                where = k.variable(k.constant(0, u32, span.lanes))
                for column in k.loop(0, c.across.taps):
                    for row in k.loop(0, c.down.taps):
                        input_line = image * c.down.size + nearest(c.down, y, row)
                        value = c.image.load(input_line * c.across.size + nearest(c.across, x, column), span)
                        wins = ~(value <= best.value) & best.value.equals(best.value)  # the first NaN stays
                        best.value = select(wins, value, best.value)
                        where.value = select(wins, cast(k.as_value(column * c.down.taps + row), u32), where.value)
                c.pooled.store(line * c.across.outputs + x, span, best.value)
                c.indices.store(line * c.across.outputs + x, span, where.value)


def unpool(k: Kernel, work: Work, c: Cells) -> None:
    """Each pixel gathers from the positions that land on it, so no index can direct a store."""

    def landing_on(along: WindowAxis, index: Size) -> tuple[Size, Size]:
        own = index + along.before
        return select(index > 0, own, 0), select(index < along.size - 1, own + 1, along.outputs * along.taps)

    for line in k.loop(work.first, work.stop):
        image, y = line // c.down.size, line % c.down.size
        for x in k.loop(0, c.across.size):
            for span in spans(k, c.channels, k.target.lanes(f32)):
                result = k.variable(k.constant(0, f32, span.lanes))
                for row in k.loop(*landing_on(c.down, y)):
                    for column in k.loop(*landing_on(c.across, x)):
                        cell = (
                            image * c.down.outputs + row // c.down.taps
                        ) * c.across.outputs + column // c.across.taps
                        index = c.indices.load(cell, span, u32)
                        k.fail(any_lane(index >= c.down.taps * c.across.taps), 1)
                        own = cast(k.as_value(column % c.across.taps * c.down.taps + row % c.down.taps), u32)
                        result.value = select(index.equals(own), c.pooled.load(cell, span), result.value)
                c.image.store(line * c.across.size + x, span, result.value)
