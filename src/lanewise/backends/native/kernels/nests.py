"""Loops over tensors of any rank and strides.

Two axes, the rows and the columns, are the kernel's own loops, and are cut into blocks. The others are a table that
is read once per task, so that one kernel serves every rank and permutation.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import at_most
from lanewise.simd.values import Size


class Cut(NamedTuple):
    """An axis of `size` elements, in `blocks` blocks of `block`."""

    size: Word
    block: Word
    blocks: Word

    def part(self, index: Size) -> tuple[Size, Size]:
        """The first element of a block, and how many it has."""
        if self.blocks == 1:
            return 0, self.size
        return index * self.block, at_most(self.size - index * self.block, self.block)


class Nest(NamedTuple):
    rows: Cut
    columns: Cut
    outer: Pointer
    """For each other axis, from the innermost: its size, and its stride in each tensor."""
    outer_axes: Size


class Block(NamedTuple):
    offsets: list[Size]
    """In each tensor, of row 0 and column 0."""
    first_row: Size
    rows: Size
    first_column: Size
    columns: Size


def blocks(k: Kernel, work: Work, nest: Nest, tensors: int) -> Iterator[Block]:
    for task in k.loop(work.first, work.stop):
        row_block = task // nest.columns.blocks
        rest, offsets = k.variable(row_block // nest.rows.blocks), [k.variable(0) for _ in range(tensors)]
        for axis in k.loop(0, nest.outer_axes):
            entry = nest.outer + axis * (tensors + 1)
            size = entry[0]
            index, rest.value = rest.value % size, rest.value // size
            for tensor, offset in enumerate(offsets, 1):
                offset.value += index * entry[tensor]
        rows, columns = nest.rows.part(row_block % nest.rows.blocks), nest.columns.part(task % nest.columns.blocks)
        yield Block([offset.value for offset in offsets], *rows, *columns)
