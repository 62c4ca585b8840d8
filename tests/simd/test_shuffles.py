import operator

import numpy as np
import pytest

from lanewise.simd import shuffles
from lanewise.simd.memory import Span
from lanewise.simd.primitives import maximum
from lanewise.simd.types import RAW, i32
from tests.simd.harness import build, storage


def apply(target, function, rows, type=i32):
    """The lanes of each value in `function(*vectors)`, where the vectors hold `rows`."""
    rows, widths = np.ascontiguousarray(rows, storage(type)), []

    def body(k, x, out):
        lanes = rows.shape[1]
        for value in function(*(x[Span(row * lanes, lanes)] for row in range(len(rows)))):
            out[Span(sum(widths), value.lanes)] = value
            widths.append(value.lanes)

    out = np.zeros(4096, storage(type))
    build(target, body, [type, type])(rows, out)
    return [lanes.tolist() for lanes in np.split(out, np.cumsum(widths))[:-1]]


@pytest.mark.parametrize("type", RAW.values(), ids=str)
def test_shuffle_picks_from_both_vectors(type, target, rng):
    rows = rng.integers(0, 256, (2, target.lanes(type)))
    picks = [rng.integers(0, rows.size, count).tolist() for count in (2, 3, rows.shape[1], rows.size)]
    actual = apply(target, lambda a, b: [shuffles.shuffle(a, b, pick) for pick in picks], rows, type)
    assert actual == [rows.ravel()[pick].tolist() for pick in picks]


def test_part_and_widened(target):
    def pieces(x):
        parts = [shuffles.part(x, 5, 1), shuffles.part(x, 2, 3), shuffles.part(x, 0, 8)]
        return [*parts, shuffles.widened(parts[0], 4), shuffles.widened(parts[1], 4)]

    assert apply(target, pieces, [range(8)]) == [[5], [2, 3, 4], list(range(8)), [5, 0, 0, 0], [2, 3, 4, 0]]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_joined(count, target):
    rows = np.arange(count * 4).reshape(count, 4)
    assert apply(target, lambda *vectors: [shuffles.joined(vectors)], rows) == [rows.ravel().tolist()]


def test_fold(target, rng):
    rows = rng.integers(-1000, 1000, (1, target.lanes(i32)))
    actual = apply(target, lambda x: [shuffles.fold(x, operator.add), shuffles.fold(x, maximum)], rows)
    assert actual == [[rows.sum()], [rows.max()]]


@pytest.mark.parametrize("type", RAW.values(), ids=str)
def test_transpose_groups(type, target, rng):
    for count in {1, 2, shuffles.GROUP_BYTES // type.size}:
        rows = rng.integers(0, 256, (count, target.lanes(type)))
        expected = rows.reshape(count, -1, count).transpose(2, 1, 0).reshape(count, -1)
        assert apply(target, lambda *vectors: shuffles.transpose_groups(vectors), rows, type) == expected.tolist()
