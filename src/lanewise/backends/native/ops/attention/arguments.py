"""The arguments of the attention kernels, and the block of rows that is one task.

The query heads that share a head of the keys and values are a *group*. A group's *rows* are its queries, ordered by
position and then by head, so that a task reads the keys and values once for all the heads that use them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from lanewise.backends.native.arguments import Word, Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.scratch import ScratchPart
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_least, at_most
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value

BLOCK_ROWS = 24
"""The most rows in a task: a multiple of every tile's height."""


class Heads(NamedTuple):
    """Matrices, one for each head of each item of the batch."""

    rows: Operand
    batch_stride: Word
    head_stride: Word

    def of(self, item: Size, head: Size) -> Operand:
        return self.rows.moved(item * self.batch_stride + head * self.head_stride)


class AttentionArgs(NamedTuple):
    queries: Heads
    keys: Heads
    values: Heads
    mask: Heads | None
    mask_step: Word
    """1 if the mask has an entry for each key, and 0 if it has one for all."""
    lengths: Pointer | None
    result: Heads
    weights: Heads | None
    """The second result, if there is one."""
    groups: Word
    group_size: Word
    query_count: Word
    key_count: Word
    channels: Word
    value_channels: Word
    scale: Any
    causal: bool
    zero_weights: str
    scaled_queries: ScratchPart
    reciprocals: ScratchPart
    """Of the sum of each row's powers."""
    sums: ScratchPart
    """Each row's weighted sum of the values so far, where registers do not hold it."""
    scores: ScratchPart
    score_pitch: Word
    """A whole number of vectors."""


class Block:
    """One task: up to `BLOCK_ROWS` rows of one group. Only the scores of these rows are ever stored."""

    def __init__(self, k: Kernel, work: Work, args: AttentionArgs, task: Size) -> None:
        self.k, self.args, self._work = k, args, work
        rows = args.query_count * args.group_size
        blocks = (rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS
        self._item, self._group = task // blocks // args.groups, task // blocks % args.groups
        self._first = task % blocks * BLOCK_ROWS
        self.count = k.as_value(at_most(rows - self._first, BLOCK_ROWS))
        self.keys, self.values = (heads.of(self._item, self._group) for heads in (args.keys, args.values))
        self.reciprocals = args.reciprocals.of(work)
        length = at_most(at_least(args.lengths[self._item], 0), args.key_count) if args.lengths else args.key_count
        self._length = k.as_value(length)
        self.keys_in_use = self.keys_seen_by(self.count - 1)
        """No row sees a later key, so those and their values are never read."""

    def keys_seen_by(self, row: Size) -> Value:
        return at_most(self._length, self._position(row) + 1) if self.args.causal else self._length

    def row_in(self, heads: Heads, row: Size) -> Operand:
        """A row's place in the queries, the mask or a result, as row 0 of an operand."""
        head = self._group * self.args.group_size + (self._first + row) % self.args.group_size
        return heads.of(self._item, head).moved(self._position(row) * heads.rows.pitch)

    def scaled_query(self, row: Size) -> Pointer:
        return self._scratch_row(self.args.scaled_queries, row, self.args.channels)

    def scores(self, row: Size) -> Pointer:
        return self._scratch_row(self.args.scores, row, self.args.score_pitch)

    def sums(self, row: Size) -> Pointer:
        return self._scratch_row(self.args.sums, row, self.args.value_channels)

    def scale_queries(self) -> None:
        for row in self.k.loop(0, self.count):
            query = self.row_in(self.args.queries, row)
            for span in spans(self.k, self.args.channels, self.k.target.lanes(f32)):
                self.scaled_query(row)[span] = query.load(0, span) * self.args.scale

    def _scratch_row(self, part: ScratchPart, row: Size, pitch: Size) -> Pointer:
        return part.of(self._work) + row * pitch

    def _position(self, row: Size) -> Size:
        position: Size = (self._first + row) // self.args.group_size
        return position


def strips(k: Kernel, channels: Size, vectors: int) -> Iterator[list[Span]]:
    """Cover a row with strips of up to so many vectors, all of the full width."""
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
