import pytest

import lanewise as lw
from lanewise.graph import shapes
from lanewise.graph.dims import Dim, substitute
from lanewise.graph.guards import recording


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


@pytest.mark.parametrize("m", range(4))
@pytest.mark.parametrize("n", range(4))
def test_sizes_that_vary_broadcast_as_fixed_ones_do(m, n):
    a, b = Dim.new(), Dim.new()
    with recording() as recorder:
        (size,) = shapes.broadcast((a,), (b,))
    (guard,) = recorder.take()
    if substitute(guard.condition, {a.atom: m, b.atom: n}):
        assert (substitute(size, {a.atom: m, b.atom: n}),) == shapes.broadcast((m,), (n,))
    else:
        with pytest.raises(lw.InvalidParameterError, match="do not broadcast"):
            shapes.broadcast((m,), (n,))
