"""Attention for many rows, as two GEMMs in register tiles.

The keys arrive transposed, with room after them for a vector to run over. Rows of zeros fill the last tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.ops.attention.arguments import AttentionArgs, Block, strips
from lanewise.backends.native.ops.attention.softmax import softmax
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import fma
from lanewise.simd.system import flushing_denormals
from lanewise.simd.targets import Target
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value


def tiled_attention(k: Kernel, work: Work, args: AttentionArgs) -> None:
    with flushing_denormals(k):
        for task in k.loop(work.first, work.stop):
            block = Block(k, work, args, task)
            block.scale_queries()
            _score(k, block)
            softmax(k, block)
            _weigh_values(k, block)


def _tile(target: Target) -> tuple[int, int]:
    """A tile's rows and vectors."""
    return (6, 4) if target.registers >= 32 else (6 if target.fma else 4, 2)


def _score(k: Kernel, block: Block) -> None:
    lanes, channels, (height, vectors) = k.target.lanes(f32), block.args.channels, _tile(k.target)
    for row in k.loop(block.count, (block.count + (height - 1)) // height * height):
        for span in spans(k, channels, lanes):
            block.scaled_query(row)[span] = 0.0
    for vector, width in k.tiles(0, (block.keys_in_use + (lanes - 1)) // lanes, vectors):
        columns = [Span((vector + index) * lanes, lanes) for index in range(width)]
        for row, sums in _products(k, block.scaled_query, block.count, block.keys, channels, columns):
            for span, total in zip(columns, sums, strict=True):
                block.scores(row)[span] = total


def _weigh_values(k: Kernel, block: Block) -> None:
    for columns in strips(k, block.args.value_channels, _tile(k.target)[1]):
        for row, sums in _products(k, block.scores, block.count, block.values, block.keys_in_use, columns):
            with k.when(row < block.count):
                result = block.row_in(block.args.result, row)
                for span, total in zip(columns, sums, strict=True):
                    result.store(0, span, total * block.reciprocals[row])


def _products(
    k: Kernel, left: Callable[[Size], Pointer], count: Value, right: Operand, depth: Size, columns: list[Span]
) -> Iterator[tuple[Value, list[Value]]]:
    """Each of `count` rows of `left` times some columns of `right`, a register tile at a time."""
    height = _tile(k.target)[0]
    for first in map(k.as_value, k.loop(0, count, height)):
        sums = [[k.variable(k.constant(0, f32, span.lanes)) for span in columns] for _ in range(height)]
        rows = [left(first + row) for row in range(height)]
        for index in k.loop(0, depth):
            factors = [right.load(index, span) for span in columns]
            for row, row_sums in zip(rows, sums, strict=True):
                x = row[index]
                for total, factor in zip(row_sums, factors, strict=True):
                    total.value = fma(x, factor, total.value)
        for offset, row_sums in enumerate(sums):
            yield first + offset, [total.value for total in row_sums]
