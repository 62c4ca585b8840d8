"""Bilinear and nearest resizing, from tables of sample positions. A task is one line of the result."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.kernels.expressions import Expression, Operand
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, spans
from lanewise.simd.primitives import fma
from lanewise.simd.values import Size, Value


class Samples(NamedTuple):
    """For each of `new` positions: the two of the `old` ones around it, and the weight of the second."""

    old: Size
    new: Size
    first: Pointer
    second: Pointer
    weight: Pointer


class Resizing(NamedTuple):
    source: Operand
    channels: Size
    down: Samples
    across: Samples
    bilinear: bool
    expression: Expression


def resize(k: Kernel, work: Work, r: Resizing) -> None:
    def between(a: Value, b: Value, weight: Value) -> Value:
        return fma(b - a, weight, a)

    compute = r.expression.compute
    for line in k.loop(work.first, work.stop):
        image, y = line // r.down.new, line % r.down.new
        starts = [(image * r.down.old + side[y]) * r.across.old for side in (r.down.first, r.down.second)]
        downward = r.down.weight[y]
        for x in k.loop(0, r.across.new):
            left, right, rightward = r.across.first[x], r.across.second[x], r.across.weight[x]
            for span in spans(k, r.channels, k.target.lanes(compute)):
                if r.bilinear:
                    upper, lower = (
                        between(r.source.load(start + left, span), r.source.load(start + right, span), rightward)
                        for start in starts
                    )
                value = (
                    between(upper, lower, downward) if r.bilinear else r.source.load(starts[0] + left, span, compute)
                )
                r.expression.finish(line * r.across.new + x, span, value)
