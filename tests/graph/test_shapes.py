import math

import pytest

from lanewise.graph import shapes
from lanewise.graph.unported import Unknown

ARITHMETIC = [
    lambda size: 3 + size - 1,
    lambda size: 100 // size * 2,
    lambda size: -size % 4,
    lambda size: math.prod((2, size)),
    lambda size: sum((2, size)),
    lambda size: shapes.round_up(size, 4),
    lambda size: shapes.smaller(size, 2),
    lambda size: shapes.larger(9, size),
    lambda size: shapes.dense_strides((2, size, 3))[0],
]


@pytest.mark.parametrize("compute", ARITHMETIC)
def test_arithmetic_keeps_the_kind_of_size(compute):
    assert type(compute(7)) is int
    assert type(compute(Unknown.of(None, "n"))) is Unknown
    assert (type(compute(Varying(7))), compute(Varying(7))) == (Varying, compute(7))


def test_every_comparison_with_an_unknown_size_is_false():
    size = Unknown()
    assert not any([size == 0, size != 0, size < 1, size <= 0, size > -1, size >= 0, 1 > size])  # noqa: SIM300


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (("n", 1), (1, 3), ("n", 3)),
        (("n",), ("n",), ("n",)),
        (("n",), ("m",), (None,)),
        ((None, 3), (5, 1), (5, 3)),
        ((0,), (1,), (0,)),
        ((), (2, 1), (2, 1)),
    ],
)
def test_broadcasting_keeps_what_is_known(a, b, expected):
    assert shapes.as_declared(shapes.broadcast(shapes.with_symbols(a), shapes.with_symbols(b))) == expected


def test_a_varying_one_stays_varying_unless_a_fixed_size_decides():
    assert not shapes.is_fixed(*shapes.broadcast((Varying(1),), (1,)))
    assert shapes.is_fixed(*shapes.broadcast((Varying(1), Varying(5)), (5, 5)))
