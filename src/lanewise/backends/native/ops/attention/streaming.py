"""Attention for a few rows, as in decoding, which is bound by memory.

A piece's keys and then its values are read once, where they lie. The CPU's prefetcher keeps more cache lines in flight
for several sequences of addresses than for one, so the piece is cut into four *runs*, and a *step* takes one position
from each. A *chunk* of steps stays in the L1 cache while each tile of rows uses it. A score is a dot product along the
channels. All the scores of a piece are held.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.transposition import transposed_tile
from lanewise.backends.native.ops.attention.arguments import AttentionArgs, Sizes
from lanewise.backends.native.ops.attention.blocks import Block, Piece, blocks
from lanewise.backends.native.ops.attention.results import Sums
from lanewise.backends.native.ops.attention.scores import as_factor, capped, mask_steps, masked
from lanewise.backends.native.scratch import Scratch, ScratchPart
from lanewise.graph import dims
from lanewise.operators.checks import LARGEST_FLOAT
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import CACHE_LINE, Pointer, Span, spans
from lanewise.simd.primitives import at_least, at_most, fma, select
from lanewise.simd.shuffles import fold, part, transpose_groups
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value

BLOCK_ROWS = 12
_CHUNK_BYTES = 8
"""The bytes of a chunk for each channel of a run: two steps of float32, or four of 16 bits."""
_SQUARE = _RUNS = 4


class StreamingScratch(NamedTuple):
    score_pitch: Word
    tops: ScratchPart
    totals: ScratchPart
    queries: ScratchPart
    sums: ScratchPart
    scores: ScratchPart

    @classmethod
    def reserved(cls, scratch: Scratch, sizes: Sizes, keys: dims.Size) -> StreamingScratch:
        """Reserve for pieces of up to `keys` keys. Scores have a spare row, and room for whole vectors of steps."""
        line = CACHE_LINE // f32.size
        pitch = dims.round_up(keys, _RUNS * line) + line
        counts = [BLOCK_ROWS * width for width in (1, 1, sizes.channels, sizes.value_channels)]
        return cls(passed(pitch), *map(scratch.reserve, [*counts, (BLOCK_ROWS + 1) * pitch]))


def streaming_attention(k: Kernel, work: Work, args: AttentionArgs) -> None:
    for block in blocks(k, work, args):
        for row in k.loop(0, block.count):
            query = block.row_in(args.queries, row)
            scaled = args.scratch.queries.of(work) + row * args.sizes.channels
            for span in spans(k, args.sizes.channels, k.target.lanes(f32)):
                scaled[span] = query.load(0, span) * args.scale
        for piece in block.pieces():
            stream = _Stream(k, work, block, piece)
            stream.score()
            for row in k.loop(0, block.count):
                stream.softmax(row)
            stream.weigh_values()
            for row in k.loop(0, block.count):
                block.finish(piece, row, Sums(stream.tops[row], stream.totals[row], stream.sums(row)))


class _Stream:
    """The work on one piece. Keys are counted from its first."""

    def __init__(self, k: Kernel, work: Work, block: Block, piece: Piece) -> None:
        self.k = k
        self.block = block
        self.args = block.args
        self.lanes = k.target.lanes(f32)
        self.first, self.count = piece.first, piece.stop - piece.first
        self.steps = (self.count + (_RUNS - 1)) // _RUNS
        self.chunk_steps = _CHUNK_BYTES // block.keys.pointer.type.size
        self.keys, self.values = (matrix.moved(piece.first * matrix.pitch) for matrix in (block.keys, block.values))
        own: StreamingScratch = block.args.scratch
        self.tops, self.totals = own.tops.of(work), own.totals.of(work)
        self._queries = own.queries.of(work)
        self._sums = own.sums.of(work)
        self._scores = own.scores.of(work)

    def query(self, row: Size) -> Pointer:
        return _row(self._queries, row, self.args.sizes.channels)

    def sums(self, row: Size) -> Pointer:
        return _row(self._sums, row, self.args.sizes.value_channels)

    def scores(self, row: Size) -> Pointer:
        return _row(self._scores, row, self.args.scratch.score_pitch)

    def score(self) -> None:
        for chunk in self.k.loop(0, self.steps, self.chunk_steps):
            for rows, width in self._tiles():
                for step in self.k.loop(0, self.chunk_steps, width // _RUNS):
                    self._score_tile(rows, chunk + step, width)
        for row in self.k.loop(0, self.block.count):
            self._order_scores(row)

    def softmax(self, row: Size) -> None:
        """Replace a row's scores by their exponentials, or by zeros where it does not see the key."""
        k, lanes, scores = self.k, self.lanes, self.scores(row)
        bounds = self.block.firsts[row], self.block.stops[row]
        first, stop = (at_most(at_least(bound - self.first, 0), self.count) for bound in bounds)
        top = self._adjust_scores(row, first, stop)
        totals = k.variable(k.constant(0, f32, lanes))
        for start in k.loop(first, stop, lanes):
            exponential = maths.exp_nonpositive(scores[Span(start, lanes)] - top)
            scores[Span(start, lanes)] = as_factor(exponential, self.args.results.zero_weights)
            totals.value += exponential
        for span in spans(k, first, lanes):
            scores[span] = 0.0
        for start in k.loop(stop, self.count, lanes):
            scores[Span(start, lanes)] = 0.0
        self.tops[row], self.totals[row] = top, fold(totals.value, operator.add)
        if self.args.weights:
            self._store_weights(row, self.block.row_in(self.args.weights, row))

    def weigh_values(self) -> None:
        channels = self.args.sizes.value_channels
        for span in spans(self.k, self.block.count * channels, self.lanes):
            self._sums[span] = 0.0
        for chunk in self.k.loop(0, self.steps, self.chunk_steps):
            for rows, width in self._tiles():
                for strip in _strips(self.k, channels, width):
                    self._weigh_tile(rows, chunk, strip)

    def _tiles(self) -> Iterator[tuple[list[Size], int]]:
        """The rows of each register tile, and how many vectors of sums each of them has room for."""
        most = 4 if self.k.target.registers >= 32 else 3 if self.k.target.fma else 2
        for first, height in self.k.tiles(0, self.block.count, most):
            yield [first + row for row in range(height)], _SQUARE if height > 1 else 2 * _SQUARE

    def _score_tile(self, rows: list[Size], step: Size, width: int) -> None:
        """The scores of `width` keys, from this step on. The piece's last key stands in for any later ones."""
        k, lanes = self.k, self.lanes
        keys = [at_most(self.steps * (at % _RUNS) + step + at // _RUNS, self.count - 1) for at in range(width)]
        sums = [[k.variable(k.constant(0, f32, lanes)) for _ in keys] for _ in rows]
        for strip in _strips(k, self.args.sizes.channels, max(CACHE_LINE // self.keys.pointer.type.size // lanes, 2)):
            for key in keys:
                self._prefetch_next_chunk(self.keys, key, strip)
            for span in strip:
                k.keep_order()
                queries = [self.query(row)[span] for row in rows]
                for index, key in enumerate(keys):
                    _multiply_add(sums, index, queries, self.keys.load(key, span))
        for row, totals in zip(rows, sums, strict=True):
            for at in range(0, width, _SQUARE):
                scores = _lane_sums([total.value for total in totals[at : at + _SQUARE]])
                self._scores_by_step(row)[Span(step * _RUNS + at, _SQUARE)] = scores

    def _scores_by_step(self, row: Size) -> Pointer:
        """A row's scores in step order. They lie a row past the ordered ones, which overwrite only what was read."""
        return self.scores(row + 1)

    def _order_scores(self, row: Size) -> None:
        """Put a row's scores in key order. The last steps go first, as their vectors may overrun into the next run."""
        lanes, vectors = self.lanes, (self.steps + (self.lanes - 1)) // self.lanes
        for vector in self.k.loop(0, vectors):
            step = (vectors - 1 - vector) * lanes
            tile = transposed_tile(self._scores_by_step(row) + step * _RUNS, _RUNS, lanes, _RUNS)
            for run, scores in enumerate(tile):
                self.scores(row)[Span(self.steps * run + step, lanes)] = scores

    def _adjust_scores(self, row: Size, first: Value, stop: Value) -> Value:
        """Cap and mask a range of a row's scores, and fill its last vector with -inf. Returns the row's top."""
        k, scores, mask = self.k, self.scores(row), self.args.mask
        tops = k.variable(k.constant(-LARGEST_FLOAT, f32, self.lanes))
        for step in mask_steps(k, mask.step if mask else 0):
            entries = mask and self.block.row_in(mask.heads, row)._replace(step=step)
            for span in spans(k, stop - first, self.lanes, start=first):
                whole = Span(span.start, self.lanes)
                score = capped(scores[whole], self.args.soft_cap)
                if entries:
                    score = masked(score, entries.load(0, span._replace(start=self.first + span.start)), entries)
                score = score if span.used is None else select(span.mask(k), score, -math.inf)
                scores[whole], tops.value = score, at_least(tops.value, score)
        return fold(tops.value, at_least)

    def _store_weights(self, row: Size, weights: Operand) -> None:
        """Store a row's softmax weights. The piece must be the block's only one."""
        k, stop = self.k, self.first + self.count
        factor = self.block.reciprocal(row, self.tops[row], self.totals[row])
        for span in spans(k, self.count, self.lanes):
            weights.moved(self.first).store(0, span, self.scores(row)[span] * factor)
        for start, count in (0, self.first), (stop, self.args.sizes.keys - stop):
            for span in spans(k, count, self.lanes, start=start):
                weights.store(0, span, factor * 0.0)

    def _weigh_tile(self, rows: list[Size], chunk: Size, strip: list[Span]) -> None:
        """Add a strip of a chunk's values, times their exponentials, to the rows' sums."""
        k = self.k
        sums = [[k.variable(self.sums(row)[span]) for span in strip] for row in rows]
        for step in k.loop(chunk, at_most(self.steps, chunk + self.chunk_steps)):
            for key in self._keys_of(step):
                self._prefetch_next_chunk(self.values, key, strip)
                exponentials = [self.scores(row)[key] for row in rows]
                for index, span in enumerate(strip):
                    _multiply_add(sums, index, exponentials, self.values.load(key, span))
        for row, totals in zip(rows, sums, strict=True):
            for span, total in zip(strip, totals, strict=True):
                self.sums(row)[span] = total.value

    def _keys_of(self, step: Size) -> Iterator[Value]:
        """A loop over a step's positions. The last runs may have none."""
        key = self.k.variable(step)
        with self.k.repeat() as again:
            yield key.value
            key.value += self.steps
            again.value = key.value < self.count

    def _prefetch_next_chunk(self, matrix: Operand, key: Size, strip: list[Span]) -> None:
        """Dense rows of float32 come sooner if the CPU's own prefetcher is left to fetch them."""
        if self.args.has_dense_rows and matrix.pointer.type is f32:
            return
        ahead = matrix.row(key) + matrix.pitch * self.chunk_steps
        for span in strip[:: CACHE_LINE // ahead.type.size // self.lanes]:
            (ahead + span.start).prefetch()


def _row(matrix: Pointer, row: Size, pitch: Size) -> Pointer:
    return matrix + row * pitch


def _strips(k: Kernel, channels: Size, vectors: int) -> Iterator[list[Span]]:
    """Cover a row with strips of up to `vectors` vectors, all of the full width."""
    lanes = k.target.lanes(f32)
    if isinstance(channels, int):
        for start, width in k.tiles(0, channels, vectors * lanes):
            yield [
                Span(start + at, lanes, None if width - at >= lanes else width - at) for at in range(0, width, lanes)
            ]
        return
    for first, count in k.tiles(0, channels // lanes, vectors):
        yield [Span((first + index) * lanes, lanes) for index in range(count)]
    with k.when((rest := channels % lanes) > 0):
        yield [Span(channels - rest, lanes, rest)]


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`, for `_SQUARE` of them."""
    a, b, c, d = transpose_groups(vectors)
    total = (a + b) + (c + d)
    while (half := total.lanes // 2) >= _SQUARE:
        total = part(total, 0, half) + part(total, half, half)
    return total


def _multiply_add(sums: list[list[Variable]], column: int, factors: list[Value], vector: Value) -> None:
    """Add a vector, times each row's factor, to one column of a tile."""
    for totals, factor in zip(sums, factors, strict=True):
        totals[column].value = fma(factor, vector, totals[column].value)
