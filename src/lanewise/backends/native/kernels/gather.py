"""Copying the slices that indices name. A task is one slice, and its index is checked before anything is read."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.primitives import cast, select
from lanewise.simd.types import i64
from lanewise.simd.values import Size


class Slices(NamedTuple):
    source: Pointer
    indices: Pointer
    destination: Pointer
    sizes: Pointer
    """Of the source's first `depth` axes, which one index covers."""
    depth: Size
    elements: Size
    """In one slice."""


def gather(k: Kernel, work: Work, s: Slices) -> None:
    for task in k.loop(work.first, work.stop):
        position = k.variable(0)
        for axis in k.loop(0, s.depth):
            index, size = cast(s.indices[task * s.depth + axis], i64), s.sizes[axis]
            index = select(index < 0, index + size, index)
            k.fail((index < 0) | (index >= size), 1)
            position.value = position.value * size + index
        source, destination = s.source + position.value * s.elements, s.destination + task * s.elements
        for start, count in k.tiles(0, s.elements, k.target.lanes(s.source.type)):
            destination[Span(start, count)] = source[Span(start, count)]
