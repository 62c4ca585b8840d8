"""The elementwise kernel: any expression of strided, broadcast operands. With no instructions it copies or fills.

Rows too short to fill vectors can be run together, a chunk of them at a time. An operand that does not lie end to end
as the result does is first written out that way in the thread's scratch: once if it is the same in every row.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Expression, Operand
from lanewise.backends.native.elementwise.nests import Block, Nest, blocks
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_most, cast
from lanewise.simd.types import i32
from lanewise.simd.values import Size, Stored


class Vectorization(NamedTuple):
    """How a kernel goes along a row: `wide` lanes at a time while they last, and then `lanes`."""

    lanes: int
    wide: int
    unroll: int

    def spans(self, k: Kernel, count: Size, start: Size = 0) -> Iterator[Span]:
        if self.wide > self.lanes:
            whole = count // self.wide * self.wide
            for offset in k.loop(0, whole, self.wide):
                yield Span(start + offset, self.wide)
            start, count = start + whole, count - whole
        yield from spans(k, count, self.lanes, start=start, unroll=self.unroll)


class Chunk(NamedTuple):
    rows: int
    scratch_offsets: tuple[int | None, ...]
    """Where each operand is written out, if it is."""


class ElementwiseArgs(NamedTuple):
    nest: Nest
    """The loop nest. Its tensors are the expression's operands and then its result."""
    expression: Expression
    vectorization: Vectorization
    chunk: Chunk | None
    by_columns: bool
    """Whether to go down each span of a block's columns, with the operands that all rows share in registers."""


def elementwise(k: Kernel, work: Work, args: ElementwiseArgs) -> None:
    tensors = (*args.expression.operands, args.expression.result)
    load_ahead(args.expression)
    if args.expression.instructions and args.vectorization.wide > k.target.lanes(i32):
        args.expression.hoist(k, args.vectorization.wide)
    for block in blocks(k, work, args.nest, len(tensors)):
        *operands, result = (tensor.moved(offset) for tensor, offset in zip(tensors, block.offsets, strict=True))
        expression = args.expression._replace(operands=tuple(operands), result=result)
        if args.chunk:
            _run_together(k, work.scratch, block, expression, args.vectorization, args.chunk)
        elif args.by_columns:
            for span in args.vectorization.spans(k, block.columns, block.first_column):
                expression.finish_rows(k, block.first_row, block.first_row + block.rows, span)
        else:
            for row in k.loop(block.first_row, block.first_row + block.rows):
                along = expression.along(row)
                for span in args.vectorization.spans(k, block.columns, block.first_column):
                    along.finish(0, span)


def load_ahead(tree: Any) -> None:
    """Load a tree's float arguments here, and as integers too: LLVM moves neither step out of a loop."""
    if isinstance(tree, tuple):
        for leaf in tree:
            load_ahead(leaf)
    elif isinstance(tree, Stored):
        cast(tree, i32)


def _run_together(
    k: Kernel, scratch: Pointer, block: Block, expression: Expression, vectorization: Vectorization, chunk: Chunk
) -> None:
    def write_out(operand: Operand, offset: int, first: Size, rows: Size) -> None:
        copy = (scratch + offset).to(operand.format.type)
        for row in k.loop(0, rows):
            for span in spans(k, block.columns, k.target.lanes(copy.type)):
                (copy + row * block.columns)[span._replace(used=None)] = operand.stored(first + row, span)

    places = list(zip(expression.operands, chunk.scratch_offsets, strict=True))
    flat = tuple(
        operand if offset is None else Operand((scratch + offset).to(operand.format.type), operand.format, 0)
        for operand, offset in places
    )
    for operand, offset in places:
        if offset is not None and operand.pitch == 0:
            write_out(operand, offset, 0, at_most(block.rows, chunk.rows))
    stop = block.first_row + block.rows
    for first in k.loop(block.first_row, stop, chunk.rows):
        rows = at_most(stop - first, chunk.rows)
        for operand, offset in places:
            if offset is not None and operand.pitch != 0:
                write_out(operand, offset, first, rows)
        along = expression._replace(operands=flat).along(first)
        for span in vectorization.spans(k, rows * block.columns):
            along.finish(0, span)
