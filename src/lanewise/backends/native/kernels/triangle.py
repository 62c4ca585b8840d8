"""Keeping one triangle of each matrix. A task is one row."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.primitives import at_least, at_most
from lanewise.simd.values import Size


class Triangles(NamedTuple):
    source: Pointer
    destination: Pointer
    zero: Pointer
    rows: Size
    columns: Size
    boundary: Size
    """The column at which row 0 changes between kept and zero."""
    upper: bool


def triangle(k: Kernel, work: Work, t: Triangles) -> None:
    zero, lanes = t.zero[0], k.target.lanes(t.source.type)
    for row in k.loop(work.first, work.stop):
        first, cut = row * t.columns, at_most(at_least(row % t.rows + t.boundary, 0), t.columns)
        for start, count, kept in (first, cut, not t.upper), (first + cut, t.columns - cut, t.upper):
            for at, width in k.tiles(start, count, lanes):
                t.destination[Span(at, width)] = t.source[Span(at, width)] if kept else zero
