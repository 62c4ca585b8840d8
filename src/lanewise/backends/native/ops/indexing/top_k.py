"""The best few of a line, in order. A task is one line.

The thread's scratch holds a binary heap of (key, index) entries with the worst at its root, so most elements cost one
comparison. A key is an int64 that is greater for a better element, whatever the element's type.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.indexing.argmax import Order
from lanewise.backends.native.ops.layout import Movement
from lanewise.backends.native.steps import Steps
from lanewise.graph import dims
from lanewise.operators import indexing
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import at_most, cast, select
from lanewise.simd.types import BY_NAME, i64
from lanewise.simd.values import Size, Value

_ENTRY_BYTES = 16
_USUAL_LENGTH_BITS = 10
"""Stands for the logarithm of a length that varies, in the estimate of the cost."""


class Ranking(NamedTuple):
    """The source is (outer, length, inner), and both results are (outer, kept, inner)."""

    order: Order
    source: Pointer
    values: Pointer
    indices: Pointer
    length: Word
    inner: Word
    kept: Word


class Entry(NamedTuple):
    key: Value
    position: Value

    def is_worse(self, other: Entry) -> Value:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.position > other.position))


class Heap:
    def __init__(self, k: Kernel, memory: Pointer) -> None:
        self._k, self._words = k, memory.to(i64)

    def __getitem__(self, at: Size) -> Entry:
        return Entry(self._words[at * 2], self._words[at * 2 + 1])

    def __setitem__(self, at: Size, entry: Entry) -> None:
        self._words[at * 2], self._words[at * 2 + 1] = entry

    def sink(self, entry: Entry, start: Size, size: Size) -> None:
        """Put `entry` at `start`, and move it down past every worse one."""
        k = self._k
        hole = k.variable(start)
        with k.repeat() as again:
            left = hole.value * 2 + 1
            with k.when(left < size):
                right = at_most(left + 1, size - 1)
                child = select(self[right].is_worse(self[left]), right, left)
                again.value = (below := self[child]).is_worse(entry)
                with k.when(again.value):
                    self[hole.value] = below
                    hole.value = child
        self[hole.value] = entry


def top_k(k: Kernel, work: Work, r: Ranking) -> None:
    heap = Heap(k, work.scratch)
    for task in k.loop(work.first, work.stop):
        outer, column = task // r.inner, task % r.inner
        line, first = r.source + (outer * r.length * r.inner + column), outer * r.kept * r.inner + column
        for done in k.loop(0, r.kept):
            at = k.as_value(r.kept - 1 - done)
            heap.sink(Entry(_key(r.order, line[at * r.inner]), at), at, r.kept)
        for later in k.loop(r.kept, r.length):
            key = _key(r.order, line[later * r.inner])
            with k.when(key > heap[0].key):
                heap.sink(Entry(key, k.as_value(later)), 0, r.kept)
        for done in k.loop(0, r.kept):
            rank, worst = r.kept - 1 - done, heap[0].position
            r.values[first + rank * r.inner], r.indices[first + rank * r.inner] = line[worst * r.inner], worst
            heap.sink(heap[rank], 0, rank)


def _key(order: Order, bits: Value) -> Value:
    least, unsigned, infinity = order
    key = cast(bits, i64) ^ -(1 << 63) if unsigned else cast(cast(bits, BY_NAME[f"int{bits.type.bits}"]), i64)
    if infinity is not None:
        size = key & (1 << bits.type.bits - 1) - 1
        key = select(size > infinity, infinity + 1, select(key < 0, -size, size))
    return ~key if least else key


@lowers(indexing.TopK)
class TopK(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x, values, indices = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        axis, dtype, count = self.attributes.axis % len(x.shape), self.node.inputs[0].dtype, self.attributes.k
        length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        order = Order.of(dtype, least_wins=not self.attributes.largest)
        tree = Ranking(order, x.raw, values.raw, indices.pointer, passed(length), passed(inner), passed(count))
        lines = math.prod(x.shape[:axis]) * inner * dims.smaller(count, 1)
        cycles = x.size * 3 + values.size * 30 * (
            length.bit_length() if isinstance(length, int) else _USUAL_LENGTH_BITS
        )
        steps.add(top_k, tree, tasks=lines, cycles=cycles, scratch_bytes=count * _ENTRY_BYTES * dims.smaller(lines, 1))
