"""Local response normalization of an image seen as (pixels, channels). A task is one pixel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.primitives import at_least, at_most, fma, sqrt
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Size, Value

ROOTS: dict[int, Callable[[Value], Value]] = {
    2: sqrt,
    3: lambda x: sqrt(x) * sqrt(sqrt(x)),
    4: lambda x: x,
}
"""The usual powers, by their exponent in quarters."""


class Response(NamedTuple):
    source: Operand
    result: Operand
    channels: Size
    before: Size
    after: Size
    """How far the window reaches from its centre."""
    alpha: Number
    beta: Number
    bias: Number
    quarters: int | None
    """The key of `beta` in `ROOTS`, if it has one."""
    height: Size = 1
    width: Size = 1

    def finish(self, k: Kernel, pixel: Size, span: Span, squares: Value) -> None:
        base = fma(squares, self.alpha, self.bias)
        divisor = ROOTS[self.quarters](base) if self.quarters else maths.power(base, k.as_value(self.beta, f32))
        self.result.store(pixel, span, self.source.load(pixel, span) / divisor)


def across_channels(k: Kernel, work: Work, r: Response) -> None:
    """The scratch holds one pixel's squares, between margins of zeros."""
    lanes, squares = k.target.lanes(f32), work.scratch.to(f32)
    for span in spans(k, r.before + r.channels + r.after, lanes):
        squares[span] = k.constant(0, f32, span.lanes)
    for pixel in k.loop(work.first, work.stop):
        for span in spans(k, r.channels, lanes):
            x = r.source.load(pixel, span)
            (squares + r.before)[span] = x * x
        for span in spans(k, r.channels, lanes):
            total = k.variable(k.constant(0, f32, span.lanes))
            for tap in k.loop(0, r.before + r.after + 1):
                total.value += (squares + tap)[span]
            r.finish(k, pixel, span, total.value)


def within_channel(k: Kernel, work: Work, r: Response) -> None:
    def window(centre: Size, size: Size) -> tuple[Size, Size]:
        return at_least(centre - r.before, 0), at_most(centre + r.after + 1, size)

    for pixel in k.loop(work.first, work.stop):
        line = pixel // r.width
        rows, columns = window(line % r.height, r.height), window(pixel % r.width, r.width)
        for span in spans(k, r.channels, k.target.lanes(f32)):
            total = k.variable(k.constant(0, f32, span.lanes))
            for row in k.loop(*rows):
                for column in k.loop(*columns):
                    x = r.source.load((line - line % r.height + row) * r.width + column, span)
                    total.value = fma(x, x, total.value)
            r.finish(k, pixel, span, total.value)
