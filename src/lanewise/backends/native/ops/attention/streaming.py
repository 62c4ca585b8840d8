"""Attention for a few rows, as in decoding, where memory sets the pace.

The keys and then the values are read once, where they lie, a *chunk* of positions at a time. A chunk stays in the L1
cache while each row uses it, and later chunks are prefetched meanwhile. A score is a dot product along the channels,
and no row's arithmetic depends on the others, so the result is the same however rows are shared among tasks.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.ops.attention.arguments import AttentionArgs, Block, strips
from lanewise.backends.native.ops.attention.softmax import softmax
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import CACHE_LINE, Span, spans
from lanewise.simd.primitives import at_most, fma
from lanewise.simd.shuffles import part, transpose_groups
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value

KEY_CHUNK = 8
"""Scores are stored in whole chunks."""
_VALUE_CHUNK = 16
_SUMS = 8
"""Independent vectors of sums, which hide the latency of a multiply-add."""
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


def _score(k: Kernel, block: Block) -> None:
    lanes, channels = k.target.lanes(f32), block.args.channels
    for first in k.loop(0, block.keys_in_use, KEY_CHUNK):
        keys = [at_most(first + index, block.keys_in_use - 1) for index in range(KEY_CHUNK)]  # the last one repeats
        for row in k.loop(0, block.count):
            sums = [k.variable(k.constant(0, f32, lanes)) for _ in keys]
            for strip in strips(k, channels, 2):
                _prefetch(block.keys, keys, strip)
                for span in strip:
                    query = block.scaled_query(row)[span]
                    for total, key in zip(sums, keys, strict=True):
                        total.value = fma(query, block.keys.load(key, span), total.value)
            for at in range(0, KEY_CHUNK, _SQUARE):
                totals = _lane_sums([total.value for total in sums[at : at + _SQUARE]])
                block.scores(row)[Span(first + at, _SQUARE)] = totals


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`, for `_SQUARE` of them."""
    a, b, c, d = transpose_groups(vectors)
    total = (a + b) + (c + d)
    while (half := total.lanes // 2) >= _SQUARE:
        total = operator.add(part(total, 0, half), part(total, half, half))
    return total


def _weigh_values(k: Kernel, block: Block) -> None:
    channels = block.args.value_channels
    for span in spans(k, block.count * channels, k.target.lanes(f32)):
        block.sums(0)[span] = 0.0
    for first in k.loop(0, block.keys_in_use, _VALUE_CHUNK):
        stop = at_most(first + _VALUE_CHUNK, block.keys_in_use)
        for row in k.loop(0, block.count):
            for strip in strips(k, channels, _SUMS):
                sums = [k.variable(block.sums(row)[span]) for span in strip]
                for key in k.loop(first, stop):
                    _prefetch(block.values, [key], strip)
                    power = block.scores(row)[key]
                    for total, span in zip(sums, strip, strict=True):
                        total.value = fma(power, block.values.load(key, span), total.value)
                for total, span in zip(sums, strip, strict=True):
                    block.sums(row)[span] = total.value


def _store_results(k: Kernel, block: Block) -> None:
    for row in k.loop(0, block.count):
        result = block.row_in(block.args.result, row)
        for span in spans(k, block.args.value_channels, k.target.lanes(f32)):
            result.store(0, span, block.sums(row)[span] * block.reciprocals[row])


def _prefetch(matrix: Operand, positions: Sequence[Size], strip: list[Span]) -> None:
    """Ask for this strip of the rows that come `_PREFETCH_POSITIONS` after these."""
    spans_per_line = max(CACHE_LINE // (matrix.pointer.type.size * strip[0].lanes), 1)
    for position in positions:
        for span in strip[::spans_per_line]:
            (matrix.row(position + _PREFETCH_POSITIONS) + span.start).prefetch()
