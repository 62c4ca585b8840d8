"""The best few of a line, in order. A task is one line.

The thread's scratch holds a binary heap of (key, index) entries with the worst at its root, so most elements cost one
comparison. A key is an int64 that is greater for a better element, whatever the element's type.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.kernels.argmax import Order
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import at_most, cast, select
from lanewise.simd.types import BY_NAME, i64
from lanewise.simd.values import Size, Value

ENTRY_BYTES = 16


class Ranking(NamedTuple):
    """The source is (outer, length, inner), and both results are (outer, kept, inner)."""

    order: Order
    source: Pointer
    values: Pointer
    indices: Pointer
    length: Size
    inner: Size
    kept: Size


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
