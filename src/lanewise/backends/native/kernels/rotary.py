"""Rotary position embedding. A row is the last axis, and the nest's columns are not cut."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.nests import Nest, blocks
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.primitives import fma
from lanewise.simd.shuffles import shuffle
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value


class Rotation(NamedTuple):
    nest: Nest
    tensors: tuple[Operand, ...]
    """x, cos, sin and the result."""
    pairs: Size
    channels: Size
    interleaved: bool


def rope(k: Kernel, work: Work, rotation: Rotation) -> None:
    lanes, pairs = k.target.lanes(f32), rotation.pairs
    for block in blocks(k, work, rotation.nest, len(rotation.tensors)):
        x, cos, sin, y = map(Operand.moved, rotation.tensors, block.offsets)
        for row in k.loop(block.first_row, block.first_row + block.rows):
            for span in spans(k, pairs, lanes // 2 if rotation.interleaved else lanes):
                c, s = cos.load(row, span), sin.load(row, span)
                if rotation.interleaved:
                    both = Span(span.start * 2, span.lanes * 2, None if span.used is None else span.used * 2)
                    own = x.load(row, both)
                    partners = shuffle(own, own, [lane ^ 1 for lane in range(both.lanes)])
                    y.store(row, both, fma(own, _doubled(c), partners * _doubled(s) * _signs(k, both.lanes)))
                else:
                    second = span._replace(start=span.start + pairs)
                    a, b = x.load(row, span), x.load(row, second)
                    y.store(row, span, fma(a, c, -(b * s)))
                    y.store(row, second, fma(b, c, a * s))
            for span in spans(k, rotation.channels - pairs * 2, lanes, start=pairs * 2):
                y.store(row, span, x.load(row, span))


def _doubled(x: Value) -> Value:
    return x if x.lanes == 1 else shuffle(x, x, [lane // 2 for lane in range(2 * x.lanes)])


def _signs(k: Kernel, lanes: int) -> Value:
    return k.vector([-1.0, 1.0] * (lanes // 2), f32)
