"""Moving lanes within and between vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from lanewise.simd.values import Value

GROUP_BYTES = 16
"""Shuffles that stay within groups of this size are cheap on every CPU."""


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """Lane i of the result is lane `picks[i]` of a followed by b."""
    mask = [f"i32 {pick}" for pick in picks]
    ref = a.k.pure(f"shufflevector {a.llvm} {a.ref}, {b.llvm} {b.ref}, <{len(mask)} x i32> <{', '.join(mask)}>")
    return Value(a.k, a.type, len(mask), ref)


def part(x: Value, first: int, lanes: int) -> Value:
    """Some neighbouring lanes; a scalar if there is one."""
    if lanes == x.lanes:
        return x
    if lanes == 1:
        return x.k.value(x.type, 1, x.k.pure(f"extractelement {x.llvm} {x.ref}, i64 {first}"))
    return shuffle(x, x, range(first, first + lanes))


def widened(x: Value, lanes: int) -> Value:
    """x followed by zeros."""
    if x.lanes == 1:
        zeros = x.k.constant(0, x.type, lanes)
        return zeros.like(x.k.pure(f"insertelement {zeros.llvm} {zeros.ref}, {x.llvm} {x.ref}, i64 0"))
    return (
        x if x.lanes == lanes else shuffle(x, x.k.constant(0, x.type, x.lanes), (min(i, x.lanes) for i in range(lanes)))
    )


def vector_of(scalars: Sequence[Value]) -> Value:
    """A vector with one of these in each lane."""
    vector = widened(scalars[0], len(scalars))
    for lane, x in enumerate(scalars[1:], 1):
        vector = vector.like(x.k.pure(f"insertelement {vector.llvm} {vector.ref}, {x.llvm} {x.ref}, i64 {lane}"))
    return vector


def joined(vectors: Sequence[Value]) -> Value:
    """One vector with the lanes of all."""
    if len(vectors) == 1:
        return vectors[0]
    middle = (len(vectors) + 1) // 2
    a, b = joined(vectors[:middle]), joined(vectors[middle:])
    return shuffle(a, widened(b, a.lanes), range(a.lanes + b.lanes))


def deinterleave(vectors: Sequence[Value]) -> list[Value]:
    """n vectors that hold rows of n elements end to end, as one vector for each column."""
    whole = joined(vectors)
    return [shuffle(whole, whole, range(column, whole.lanes, len(vectors))) for column in range(len(vectors))]


def interleave(columns: Sequence[Value]) -> list[Value]:
    """Undo `deinterleave`."""
    whole, lanes = joined(columns), columns[0].lanes
    picks = [column * lanes + row for row in range(lanes) for column in range(len(columns))]
    return [shuffle(whole, whole, picks[first : first + lanes]) for first in range(0, whole.lanes, lanes)]


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all the lanes, of which there are a power of two, into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(part(x, 0, half), part(x, half, half))
    return x


def transpose_groups(rows: Sequence[Value]) -> list[Value]:
    """Transpose n vectors as n-by-n squares that lie side by side, where n is a power of two."""
    count, lanes = len(rows), rows[0].lanes
    picks = [
        [group + half + lane // 2 + lane % 2 * lanes for group in range(0, lanes, count) for lane in range(count)]
        for half in (0, count // 2)
    ]
    for _ in range(count.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + count // 2], half) for row in range(count // 2) for half in picks]
    return list(rows)
