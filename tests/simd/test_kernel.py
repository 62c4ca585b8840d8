"""Control flow, with sizes that are ints and sizes that arrive at run time."""

import itertools

import numpy as np
import pytest

from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span
from lanewise.simd.types import f32, i32, i64
from tests.simd.harness import build


def recorder(target, visit, sizes=0):
    """A function that lists the numbers that `visit(k, *sizes)` yields, in the order in which the kernel meets them."""

    def body(k, out, *arguments):
        count = k.variable(0)
        for number in visit(k, *arguments):
            out[count.value + 1] = number
            count.value += 1
        out[0] = count.value

    function = build(target, body, [i64], sizes)

    def run(*arguments):
        out = np.zeros(4096, np.int64)
        function(out, *arguments)
        return out[1 : 1 + out[0]].tolist()

    return run


@pytest.mark.parametrize(("step", "unroll"), [(1, 1), (3, 1), (1, 4), (2, 3)])
def test_loop_is_range(step, unroll, target):
    bounds = list(itertools.product([0, 5], [0, 1, 5, 6, 8, 12, 13, 24, 31]))
    expected = [list(range(start, stop, step)) for start, stop in bounds]
    varying = recorder(target, lambda k, start, stop: k.loop(start, stop, step, unroll=unroll), 2)
    assert [varying(*pair) for pair in bounds] == expected
    from_zero = recorder(target, lambda k, stop: k.loop(0, stop, step, unroll=unroll), 1)
    assert [from_zero(stop) for stop in range(20)] == [list(range(0, stop, step)) for stop in range(20)]
    fixed = recorder(target, lambda k: (i for pair in bounds for i in k.loop(*pair, step, unroll=unroll)))
    assert fixed() == list(itertools.chain(*expected))


def test_loops_nest(target):
    def visit(k, rows):
        return (row * 100 + column for row in k.loop(0, rows) for column in k.loop(row, rows, unroll=2))

    expected = [row * 100 + column for row in range(7) for column in range(row, 7)]
    assert recorder(target, visit, 1)(7) == recorder(target, lambda k: visit(k, 7))() == expected


@pytest.mark.parametrize("size", [1, 4, 6])
def test_tiles_cover_each_item_once_and_in_order(size, target):
    def visit(k, count):
        for first, number in k.tiles(3, count, size):
            assert 0 < number <= size
            yield from (first + offset for offset in range(number))

    expected = [list(range(3, 3 + count)) for count in range(20)]
    assert list(map(recorder(target, visit, 1), range(20))) == expected
    assert recorder(target, lambda k: (i for n in range(20) for i in visit(k, n)))() == list(itertools.chain(*expected))


def test_a_fixed_rest_is_one_tile_and_a_varying_rest_is_powers_of_two(target):
    def visit(k, count):
        return (number for _, number in k.tiles(0, count, 6))

    assert recorder(target, lambda k: visit(k, 17))() == [6, 6, 5]
    assert recorder(target, visit, 1)(17) == [6, 6, 4, 1]


def test_when_changes_variables_only_if_it_runs(target):
    def visit(k, n):
        x = k.variable(1)
        with k.when(n > 2):
            x.value += 10
            with k.when(n > 4):
                x.value *= 2
        with k.when(False):
            x.value += 100
        with k.when(True):
            x.value += 1000
        yield x.value

    assert [recorder(target, visit, 1)(n) for n in (0, 3, 5)] == [[1001], [1011], [1022]]


def test_an_expression_from_a_skipped_body_is_computed_again(target):
    def visit(k, n):
        with k.when(n > 5):
            yield n * n
        for _ in k.loop(5, n):
            yield n * n
        yield n * n

    assert [recorder(target, visit, 1)(n) for n in (3, 6)] == [[9], [36, 36, 36]]


def test_variables_that_swap_in_a_loop(target):
    def visit(k, n):
        a, b, untouched = k.variable(0), k.variable(1), k.variable(n + 7)
        for _ in k.loop(0, n):
            a.value, b.value = b.value, a.value + b.value
        yield from (a.value, b.value, untouched.value)

    assert [recorder(target, visit, 1)(n) for n in (0, 1, 10)] == [[0, 1, 7], [1, 1, 8], [55, 89, 17]]


def test_repeat_runs_at_least_once(target):
    def visit(k, n):
        x = k.variable(n)
        with k.repeat() as again:
            yield x.value
            x.value //= 2
            again.value = x.value > 0

    assert [recorder(target, visit, 1)(n) for n in (0, 9)] == [[0], [9, 4, 2, 1]]


def test_a_vector_variable_accumulates(target):
    lanes = target.lanes(f32)

    def body(k, x, out, rows):
        total = k.variable(k.constant(0, f32, lanes))
        for row in k.loop(0, rows, unroll=2):
            total.value += x[Span(row * lanes, lanes)]
        out[Span(0, lanes)] = total.value

    x, out = np.arange(7 * lanes, dtype="f4").reshape(7, lanes), np.empty(lanes, "f4")
    build(target, body, [f32, f32], 1)(x, out, 7)
    np.testing.assert_array_equal(out, x.sum(0))


def test_fail_stops_with_its_status(target):
    def body(k, out, n):
        for i in k.loop(0, n):
            k.fail(i.equals(2), 7)
            out[i] = 1

    function, out = build(target, body, [i64], 1), np.zeros(4, np.int64)
    assert (function(out, 2), function(out, 4), out.tolist()) == (0, 7, [1, 1, 0, 0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda real, whole: real + whole, "different types"),
        (lambda real, whole: whole * 0.5, "not a constant of int32"),
        (lambda real, whole: real & real, "float32 has no and"),
        (lambda real, whole: bool(whole > 0), "k.when or select"),
        (lambda real, whole: real.broadcast(4) + real.broadcast(8), "4 lanes meets one of 8"),
    ],
)
def test_mistakes_are_refused_while_generating(mistake, message, target):
    with pytest.raises(TypeError, match=message):
        mistake(*Kernel(target, [f32, i32]).parameters)
