"""Attention for a few rows, as in decoding, where memory sets the pace.

The keys and then the values are read once, where they lie, a *chunk* of positions at a time. A chunk stays in the L1
cache while each tile of rows uses it, and later chunks are prefetched meanwhile. A score is a dot product along the
channels. No row's arithmetic depends on the others, so the result is the same however rows are shared among tasks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.ops.attention.arguments import AttentionArgs, Block, strips
from lanewise.backends.native.ops.attention.softmax import softmax
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import CACHE_LINE, Span, spans
from lanewise.simd.primitives import at_most, fma
from lanewise.simd.shuffles import part, transpose_groups
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value

KEY_CHUNK = 8
"""Scores are stored in whole chunks."""
_VALUE_CHUNK = 16
_SQUARE = 4
_PREFETCH_POSITIONS = 16


def streaming_attention(k: Kernel, work: Work, args: AttentionArgs) -> None:
    with flushing_denormals(k):
        for task in k.loop(work.first, work.stop):
            block = Block(k, work, args, task)
            block.scale_queries()
            _score(k, block)
            softmax(k, block)
            _weigh_values(k, block)
            _store_results(k, block)


def _tiles(k: Kernel, block: Block) -> Iterator[tuple[list[Size], int]]:
    """The rows of each register tile, and how many vectors of sums each of them has room for."""
    most = 4 if k.target.registers >= 32 else 3 if k.target.fma else 2
    for first, height in k.tiles(0, block.count, most):
        yield [first + row for row in range(height)], _SQUARE if height > 1 else 2 * _SQUARE


def _score(k: Kernel, block: Block) -> None:
    for chunk in k.loop(0, block.keys_in_use, KEY_CHUNK):
        for rows, width in _tiles(k, block):
            for first in k.loop(chunk, chunk + KEY_CHUNK, width):
                _score_tile(k, block, rows, first, width)


def _score_tile(k: Kernel, block: Block, rows: list[Size], first: Size, width: int) -> None:
    """The scores of `width` keys from `first` on. The last key in use stands in for any later ones."""
    lanes = k.target.lanes(f32)
    keys = [at_most(first + index, block.keys_in_use - 1) for index in range(width)]
    sums = [[k.variable(k.constant(0, f32, lanes)) for _ in keys] for _ in rows]
    for strip in strips(k, block.args.channels, 2):
        if len(rows) > 1:
            _prefetch(block.keys, block.args.channels, first, strip[0].start * width, len(strip) * lanes * width)
        for span in strip:
            k.keep_order()
            queries = [block.scaled_query(row)[span] for row in rows]
            for index, key in enumerate(keys):
                _multiply_add(sums, index, queries, block.keys.load(key, span))
    for row, totals in zip(rows, sums, strict=True):
        for at in range(0, width, _SQUARE):
            block.scores(row)[Span(first + at, _SQUARE)] = _lane_sums([x.value for x in totals[at : at + _SQUARE]])


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`, for `_SQUARE` of them."""
    a, b, c, d = transpose_groups(vectors)
    total = (a + b) + (c + d)
    while (half := total.lanes // 2) >= _SQUARE:
        total = part(total, 0, half) + part(total, half, half)
    return total


def _weigh_values(k: Kernel, block: Block) -> None:
    channels = block.args.value_channels
    for span in spans(k, block.count * channels, k.target.lanes(f32)):
        block.sums(0)[span] = 0.0
    for first in k.loop(0, block.keys_in_use, _VALUE_CHUNK):
        for rows, width in _tiles(k, block):
            for strip in strips(k, channels, width):
                _weigh_tile(k, block, rows, first, strip)


def _weigh_tile(k: Kernel, block: Block, rows: list[Size], first: Size, strip: list[Span]) -> None:
    """Add a strip of the chunk of values from `first` on, times their powers, to the rows' sums."""
    width = len(strip) * k.target.lanes(f32)
    sums = [[k.variable(block.sums(row)[span]) for span in strip] for row in rows]
    for key in k.loop(first, at_most(first + _VALUE_CHUNK, block.keys_in_use)):
        if len(rows) > 1:
            done = strip[0].start * _VALUE_CHUNK + (key - first) * width
            _prefetch(block.values, block.args.value_channels, first, done, width)
        powers = [block.scores(row)[key] for row in rows]
        for index, span in enumerate(strip):
            _multiply_add(sums, index, powers, block.values.load(key, span))
    for row, totals in zip(rows, sums, strict=True):
        for span, total in zip(strip, totals, strict=True):
            block.sums(row)[span] = total.value


def _multiply_add(sums: list[list[Variable]], column: int, factors: list[Value], vector: Value) -> None:
    """Add a vector, times each row's factor, to one column of a tile."""
    for totals, factor in zip(sums, factors, strict=True):
        totals[column].value = fma(factor, vector, totals[column].value)


def _store_results(k: Kernel, block: Block) -> None:
    for row in k.loop(0, block.count):
        result = block.row_in(block.args.result, row)
        for span in spans(k, block.args.value_channels, k.target.lanes(f32)):
            result.store(0, span, block.sums(row)[span] * block.reciprocals[row])


def _prefetch(matrix: Operand, channels: Size, first: Size, done: Size, count: int) -> None:
    """Ask for `count` more elements of a later chunk, now that `done` elements of the one from `first` on are used.

    Tiles read strips, but this goes in the order of addresses, which the CPU's own prefetcher then follows. A tile of
    one row reads in nearly that order, and is quicker with no hints.
    """
    for offset in range(0, count, CACHE_LINE // matrix.pointer.type.size):
        position, channel = (done + offset) // channels, (done + offset) % channels
        (matrix.row(first + position + _PREFETCH_POSITIONS) + channel).prefetch()
