"""Attention. A task is one block of queries of one head, and only that block's scores are ever stored.

The scratch holds the block's scaled queries, its scores, and the reciprocal of each row's sum. Queries past the end
are zeros, so every tile is whole. The keys arrive transposed, with room after them for a vector to run over.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.numbers import convert
from lanewise.simd.primitives import at_least, at_most, fma, select
from lanewise.simd.shuffles import fold
from lanewise.simd.system import flushing_denormals
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Size, Value


class Heads(NamedTuple):
    """Matrices, one for each head of each item of the batch."""

    rows: Operand
    batch_stride: Size
    head_stride: Size

    def of(self, item: Size, head: Size) -> Operand:
        return self.rows.moved(item * self.batch_stride + head * self.head_stride)


class Attending(NamedTuple):
    queries: Heads
    transposed_keys: Heads
    values: Heads
    mask: Heads | None
    lengths: Pointer | None
    result: Heads
    heads: Size
    heads_per_key: Size
    query_count: Size
    key_count: Size
    channels: int
    value_channels: int
    scale: Number
    causal: bool
    zero_weights: str
    block: int
    tile_rows: int
    tile_vectors: int


def attention(k: Kernel, work: Work, a: Attending) -> None:
    with flushing_denormals(k):
        _attend(k, work, a)


def _attend(k: Kernel, work: Work, a: Attending) -> None:
    lanes = k.target.lanes(f32)
    blocks, pitch = (a.query_count + (a.block - 1)) // a.block, (a.key_count + (lanes - 1)) // lanes * lanes
    scores = work.scratch.to(f32)
    queries = scores + pitch * a.block
    reciprocals = queries + a.block * a.channels
    for task in k.loop(work.first, work.stop):
        item, head, first = task // blocks // a.heads, task // blocks % a.heads, task % blocks * a.block
        count = k.as_value(at_most(a.query_count - first, a.block))
        seen = at_most(first + count, a.key_count) if a.causal else a.key_count
        if a.lengths:
            seen = at_most(at_least(a.lengths[item], 0), seen)
        source, result = a.queries.of(item, head), a.result.of(item, head)
        keys, values = (heads.of(item, head // a.heads_per_key) for heads in (a.transposed_keys, a.values))

        for row in k.loop(0, (count + (a.tile_rows - 1)) // a.tile_rows * a.tile_rows):
            for span in spans(k, a.channels, lanes):
                scaled = source.load(first + at_most(row, count - 1), span) * a.scale
                (queries + row * a.channels)[span] = select(row < count, scaled, 0.0)
        for vector, width in k.tiles(0, (seen + (lanes - 1)) // lanes, a.tile_vectors):
            columns = [Span((vector + index) * lanes, lanes) for index in range(width)]
            for row, sums in _products(k, queries, a.channels, count, a.tile_rows, keys, a.channels, columns):
                for span, total in zip(columns, sums, strict=True):
                    (scores + row * pitch)[span] = total
        for row in k.loop(0, count):
            mask = a.mask.of(item, head) if a.mask else None
            own = at_most(first + row + 1, seen) if a.causal else seen
            total = _exponentiate(k, scores + row * pitch, own, seen, mask, first + row)
            reciprocals[row] = _reciprocal(k, total, scores + row * pitch, seen, a.zero_weights)
        for start, width in k.tiles(0, a.value_channels, a.tile_vectors * lanes):
            columns = [
                Span(start + at, lanes, None if width - at >= lanes else width - at) for at in range(0, width, lanes)
            ]
            for row, sums in _products(k, scores, pitch, count, a.tile_rows, values, seen, columns):
                with k.when(row < count):
                    for span, total in zip(columns, sums, strict=True):
                        result.store(first + row, span, total * reciprocals[row])


def _products(
    k: Kernel, left: Pointer, pitch: Size, count: Value, height: int, right: Operand, depth: Size, columns: list[Span]
) -> Iterator[tuple[Value, list[Value]]]:
    """Each row of `left` times some columns of `right`, a register tile at a time."""
    for first in map(k.as_value, k.loop(0, count, height)):
        sums = [[k.variable(k.constant(0, f32, span.lanes)) for span in columns] for _ in range(height)]
        rows = [left + (first + row) * pitch for row in range(height)]
        for index in k.loop(0, depth):
            factors = [convert(right.row(index)[span], f32) for span in columns]
            for row, row_sums in zip(rows, sums, strict=True):
                x = row[index]
                for total, factor in zip(row_sums, factors, strict=True):
                    total.value = fma(x, factor, total.value)
        for offset, row_sums in enumerate(sums):
            yield first + offset, [total.value for total in row_sums]


def _exponentiate(k: Kernel, scores: Pointer, own: Size, seen: Size, mask: Operand | None, query: Size) -> Value:
    """Turn a row's first `own` scores into powers, and the rest into zeros. Gives their sum."""
    lanes = k.target.lanes(f32)
    tops, totals = k.variable(k.constant(-math.inf, f32, lanes)), k.variable(k.constant(0, f32, lanes))
    for span in spans(k, k.as_value(own), lanes):
        whole = Span(span.start, lanes)
        score = scores[whole]
        if mask:
            bias = mask.load(query, span)
            score = score + bias if mask.pointer.type.kind != "u" else select(bias > 0.0, score, -math.inf)
        score = score if span.used is None else select(span.mask(k), score, -math.inf)
        scores[whole], tops.value = score, at_least(tops.value, score)
    top = at_least(fold(tops.value, at_least), -3.4028234663852886e38)  # so that a row of -inf gives zeros
    for start in k.loop(0, k.as_value(seen), lanes):
        power = maths.exp_nonpositive(scores[Span(start, lanes)] - top)
        power = power if own is seen else select(k.as_value(start) < own, power, 0.0)
        scores[Span(start, lanes)], totals.value = power, totals.value + power
    return fold(totals.value, operator.add)


def _reciprocal(k: Kernel, total: Value, powers: Pointer, seen: Size, zero_weights: str) -> Value:
    """What makes weights of a row's powers. See the operator's `zero_weights`."""
    if zero_weights == "none":
        return select(k.as_value(seen) > 0, 1.0 / total, 0.0)
    if zero_weights == "no_key":
        return select(total.equals(0.0), 0.0, 1.0 / total)
    lanes = k.target.lanes(f32)
    with k.when(total.differs(total)):
        for start in k.loop(0, k.as_value(seen), lanes):
            powers[Span(start, lanes)] = k.constant(0, f32, lanes)
    return select(total > 0.0, 1.0 / total, 0.0)
