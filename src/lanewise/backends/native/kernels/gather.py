"""Following indices, to read a tensor or to update it. Each index is checked before anything is touched."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.nests import Cut, Nest, blocks
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.primitives import cast, maximum, minimum, select
from lanewise.simd.types import i64
from lanewise.simd.values import Size, Value

COMBINATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "replace": lambda _, update: update,
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
}


class Transfer(NamedTuple):
    """Between the tensor that the indices point into, and one that is visited in order."""

    indexed: Pointer
    dense: Pointer
    update: str | None = None
    """One of `COMBINATIONS` to write to the indexed tensor, or None to read it."""

    def move(self, k: Kernel, indexed_at: Size, dense_at: Size, elements: Size) -> None:
        indexed, dense = self.indexed + indexed_at, self.dense + dense_at
        for start, count in k.tiles(0, elements, k.target.lanes(dense.type)):
            span = Span(start, count)
            if self.update:
                indexed[span] = COMBINATIONS[self.update](indexed[span], dense[span])
            else:
                dense[span] = indexed[span]


def _checked(k: Kernel, given: Value, size: Size) -> Value:
    index = cast(given, i64)
    index = select(index < 0, index + size, index)
    k.fail((index < 0) | (index >= size), 1)
    return index


class Lookups(NamedTuple):
    """The source is (outer, length, elements), and the destination (outer, indices, elements)."""

    source: Pointer
    indices: Pointer
    destination: Pointer
    length: Size
    cut: Cut
    """Of the indices. A task is one block of them, for one outer position."""
    elements: Size


def take(k: Kernel, work: Work, t: Lookups) -> None:
    for task in k.loop(work.first, work.stop):
        outer, (first, count) = task // t.cut.blocks, t.cut.part(task % t.cut.blocks)
        transfer = Transfer(t.source + outer * t.length * t.elements, t.destination + outer * t.cut.size * t.elements)
        for at in k.loop(first, first + count):
            transfer.move(k, _checked(k, t.indices[at], t.length) * t.elements, at * t.elements, t.elements)


class Slices(NamedTuple):
    transfer: Transfer
    indices: Pointer
    sizes: Pointer
    """Of the `depth` axes that one index covers."""
    depth: Size
    elements: Size
    """In one slice."""
    per_batch: Size | None
    """The slices that come from each item of a batch, if there is one."""


def move_slices(k: Kernel, work: Work, s: Slices) -> None:
    for task in k.loop(work.first, work.stop):
        position = k.variable(0 if s.per_batch is None else task // s.per_batch)
        for axis in k.loop(0, s.depth):
            size = s.sizes[axis]
            position.value = position.value * size + _checked(k, s.indices[task * s.depth + axis], size)
        s.transfer.move(k, position.value * s.elements, task * s.elements, s.elements)


class Elements(NamedTuple):
    transfer: Transfer
    indices: Pointer
    nest: Nest
    """Its tensors are the indexed one, which stands still along the indexed axis, the indices and the dense one."""
    pitches: tuple[Size, ...]
    steps: tuple[Size, ...]
    length: Size
    stride: Size
    """The size and the stride of the indexed axis."""


def move_elements(k: Kernel, work: Work, e: Elements) -> None:
    for block in blocks(k, work, e.nest, 3):
        for row in k.loop(block.first_row, block.first_row + block.rows):
            starts = [offset + row * pitch for offset, pitch in zip(block.offsets, e.pitches, strict=True)]
            for column in k.loop(block.first_column, block.first_column + block.columns):
                line, index, dense = (start + column * step for start, step in zip(starts, e.steps, strict=True))
                e.transfer.move(k, line + _checked(k, e.indices[index], e.length) * e.stride, dense, 1)
