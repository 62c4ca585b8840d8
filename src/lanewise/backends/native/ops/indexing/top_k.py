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
from lanewise.backends.native.ops.heap import Entry, Heap
from lanewise.backends.native.ops.indexing.argmax import Order
from lanewise.backends.native.ops.layout import Movement
from lanewise.backends.native.steps import Steps
from lanewise.graph import dims
from lanewise.operators import indexing
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import cast, select
from lanewise.simd.types import BY_NAME, i64
from lanewise.simd.values import Value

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


def _is_worse(a: Entry, b: Entry) -> Value:
    return (a.key < b.key) | (a.key.equals(b.key) & (a.position > b.position))


def top_k(k: Kernel, work: Work, r: Ranking) -> None:
    for task in k.loop(work.first, work.stop):
        outer, column = task // r.inner, task % r.inner
        line, first = r.source + (outer * r.length * r.inner + column), outer * r.kept * r.inner + column
        heap = Heap(k, work.scratch.to(i64), _is_worse)
        for at in k.loop(0, r.kept):
            heap.append(Entry(_key(r.order, line[at * r.inner]), k.as_value(at)))
        heap.heapify()
        for later in k.loop(r.kept, r.length):
            key = _key(r.order, line[later * r.inner])
            with k.when(key > heap[0].key):
                heap.replace_root(Entry(key, k.as_value(later)))
        for done in k.loop(0, r.kept):
            rank, worst = r.kept - 1 - done, heap.pop().position
            r.values[first + rank * r.inner], r.indices[first + rank * r.inner] = line[worst * r.inner], worst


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
