import operator

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph import shapes
from lanewise.graph.dims import is_computable, same
from lanewise.graph.graph import add_node
from lanewise.graph.unported import Unknown, evaluate
from lanewise.operators.sources import Arange, Sizes

A, B = Unknown.of(None, "a"), Unknown.of(None, "b")


def test_what_cancels_is_a_plain_int():
    assert [A * B * 384 // (B * A * 32), A - A, (A + 3) - A, 6 * A % 3] == [12, 0, 3, 0]


def test_equal_expressions_are_the_same():
    assert same((2 * A + 1) // 2, A)
    assert same((A + 1) // 2, (1 + A) // 2)
    assert not same((A + 1) // 2 * 2, A + 1)


def test_an_opaque_size_is_only_itself():
    size = Unknown()
    assert same(size, size + 0)
    assert not same(size, Unknown())
    assert not is_computable(shapes.smaller(size * A, 3))


def test_random_expressions_have_the_values_of_plain_arithmetic(rng):
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, shapes.smaller]
    for _ in range(300):
        a, b = map(int, rng.integers(1, 30, 2))
        pairs = [(A, a), (B, b), (2, 2), (3, 3), (-4, -4)]
        for _ in range(6):
            (x, m), (y, n) = (pairs[index] for index in rng.integers(len(pairs), size=2))
            operation = operations[rng.integers(len(operations))]
            if n:
                pairs.append((operation(x, y), operation(m, n)))
        for size, number in pairs:
            assert (evaluate(size, {A.atom: a, B.atom: b}) if isinstance(size, Unknown) else size) == number


def test_attributes_follow_the_shapes_of_the_inputs(backend):
    graph = lw.Graph()
    x = graph.input("x", ("rows", None))
    rows, columns = x.sizes
    graph.output("turned", ops.reshape(x, (columns, rows)))
    graph.output("half", ops.slice(x, (0, columns // 2), (None, None)))
    graph.output("ones", ops.broadcast_to(graph.constant(1.0), (rows + 1,)))
    graph.output("sizes", add_node(graph, Sizes.of("int64", (rows * columns, 7), (2,)), []).outputs[0])
    graph.output("range", add_node(graph, Arange.of("int32", 1, columns, 2), []).outputs[0])
    runtime = lw.Runtime(graph, backends=[backend])
    assert runtime.outputs["turned"].shape == (None, "rows")
    for m, n in (2, 6), (1, 1), (5, 3):
        data = np.arange(m * n, dtype=np.float32).reshape(m, n)
        wanted = data.reshape(n, m), data[:, n // 2 :], np.ones(m + 1), [m * n, 7], np.arange(1, n, 2)
        for got, expected in zip(runtime.run(data).values(), wanted, strict=True):
            np.testing.assert_array_equal(got, expected)


def test_an_attribute_cannot_be_a_size_that_only_a_run_knows():
    with pytest.raises(lw.InvalidParameterError, match="must follow from the shapes"):
        ops.reshape(lw.Graph().input("x", (4,)), (Unknown(), -1))
