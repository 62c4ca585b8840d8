import numpy as np
import pytest

from lanewise import ops
from tests.compiler.passes.checking import names, optimized

SIZES = {"batch": 2, "length": 5, "other": 1}


def channels(x, start, stop, step=1):
    whole = [None] * (len(x.shape) - 1)
    return ops.slice(x, [*whole, start], [*whole, stop], [*[1] * len(whole), step])


def split(x, interleaved):
    return (channels(x, 0, None, 2), channels(x, 1, None, 2)) if interleaved else ops.split(x, 2, -1)


def join(a, b, interleaved):
    if interleaved:
        return ops.reshape(ops.concat([ops.expand_dims(a, -1), ops.expand_dims(b, -1)], -1), (*a.sizes[:-1], -1))
    return ops.concat([a, b], -1)


def rotated(x, cos, sin, interleaved=False):
    a, b = split(x, interleaved)
    return ops.add(ops.multiply(x, cos), ops.multiply(sin, join(ops.negative(b), a, interleaved)))


def tables(angles):
    return [ops.expand_dims(ops.multiply(function(angles), 1.25), 1) for function in (ops.cos, ops.sin)]


def result(compute, width=8, angles=("batch", "length", 4), x=("batch", 3, "length")):
    return names(optimized(compute, (*x, width), angles, sizes=SIZES)).split()


@pytest.mark.parametrize("table_is_interleaved", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_must_be_doubled_as_the_channels_are_paired(interleaved, table_is_interleaved):
    found = result(lambda x, f: rotated(x, *tables(join(f, f, table_is_interleaved)), interleaved))
    assert ("rope" in found) == (interleaved == table_is_interleaved) == ("negative" not in found)


def test_a_table_may_be_interleaved_by_a_tile():
    def compute(x, f):
        angles = ops.reshape(ops.tile(ops.expand_dims(f, -1), (1, 1, 1, 2)), (None, None, 8))
        return rotated(x, *tables(angles), True)

    assert result(compute)[-1] == "rope"


UNPROVED = {
    "halves differ": lambda f: ops.concat([f, ops.abs(f)], -1),
    "scaled by channel": lambda f: ops.multiply(join(f, f, False), np.arange(8, dtype="f")),
    "channels taken": lambda f: ops.take(join(f, f, False), [1, 0, 2, 3, 4, 5, 6, 7], 2),
}


@pytest.mark.parametrize("form", UNPROVED)
def test_tables_that_are_not_proved_doubled_stay(form):
    assert "rope" not in result(lambda x, f: rotated(x, *tables(UNPROVED[form](f))))


@pytest.mark.parametrize("is_doubled", [False, True])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_constant_tables_are_compared(rng, is_doubled, is_sliced):
    angles = np.tile(rng.standard_normal((9 if is_sliced else 5, 4), "f"), 2)
    angles[-1, -1] += not is_doubled

    def compute(x, _):
        both = [x.graph.constant(function(angles)) for function in (np.cos, np.sin)]
        return rotated(x, *(ops.slice(table, [0], [x.sizes[2]]) if is_sliced else table for table in both))

    assert ("rope" in result(compute, x=("batch", 3, "length" if is_sliced else 5))) == is_doubled


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_both_halves_may_be_rotated_apart(interleaved, is_swapped):
    def compute(x, f):
        (a, b), (cos, sin) = split(x, interleaved), tables(f)
        first = ops.subtract(ops.multiply(a, cos), ops.multiply(b, sin))
        cos, sin = (sin, cos) if is_swapped else (cos, sin)
        return join(first, ops.add(ops.multiply(a, sin), ops.multiply(cos, b)), interleaved)

    assert (result(compute)[-1] == "rope") != is_swapped


@pytest.mark.parametrize(("first", "rest", "is_one_node"), [(0, 8, True), (4, 8, False), (0, 6, False)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_channels_after_the_rotated_ones_pass_through(interleaved, first, rest, is_one_node):
    def compute(x, f):
        part = rotated(channels(x, first, first + 8), *tables(join(f, f, interleaved)), interleaved)
        return ops.concat([part, channels(x, rest, rest + 4)], -1)

    found = result(compute, width=12)
    assert "rope" in found
    assert (found[-1] == "rope") == is_one_node


def test_the_opposite_turn_stays():
    def compute(x, f):
        (a, b), (cos, sin) = split(x, False), tables(join(f, f, False))
        return ops.add(ops.multiply(x, cos), ops.multiply(join(ops.negative(a), b, False), sin))

    assert "rope" not in result(compute)


def test_tables_may_widen_what_they_rotate():
    assert result(lambda x, f: rotated(x, *tables(join(f, f, False))), x=("other", 3, "length"))[-1] == "rope"
