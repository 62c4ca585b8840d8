"""Running sums and products down the middle axis of (outer, length, inner). A task is one strip of columns."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span
from lanewise.simd.types import Type
from lanewise.simd.values import Size


class Scan(NamedTuple):
    source: Operand
    result: Operand
    compute: Type
    length: Size
    columns: Cut
    multiplies: bool
    exclusive: bool
    reverse: bool


def scan(k: Kernel, work: Work, s: Scan) -> None:
    for task in k.loop(work.first, work.stop):
        top = task // s.columns.blocks * s.length
        for start, lanes in k.tiles(*s.columns.part(task % s.columns.blocks), k.target.lanes(s.compute)):
            total, span = k.variable(k.constant(int(s.multiplies), s.compute, lanes)), Span(start, lanes)
            for step in k.loop(0, s.length):
                row, before = top + (s.length - 1 - step if s.reverse else step), total.value
                x = s.source.load(row, span, s.compute)
                total.value = before * x if s.multiplies else before + x
                s.result.store(row, span, before if s.exclusive else total.value)
