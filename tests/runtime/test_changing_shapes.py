"""Shapes that only a run can tell, and graphs that rely on a fixed size."""

import gc
import tracemalloc

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops


def test_a_shape_may_depend_on_the_data():
    graph = lw.Graph()
    x = graph.input("x", (6,))
    found = ops.nonzero(ops.relu(x))
    graph.output("y", ops.negative(ops.take(x, found[0] if isinstance(found, tuple) else found, 0)))
    runtime = lw.Runtime(graph)
    for data in [1, -2, 3, 0, 5, -6], [0] * 6, [1] * 6:
        np.testing.assert_array_equal(runtime.run(data)["y"].ravel(), [-number for number in data if number > 0])
    with pytest.raises(lw.InvalidStateError, match="depends on the data"):
        runtime.setup({"x": np.ones(6, "f"), "y": np.ones(6, "f")})


def test_a_rewrite_for_fixed_sizes_is_redone_when_reshape_changes_them(rng):
    graph = lw.Graph()
    q, k = graph.input("q", (2, 3, 4)), graph.input("k", (2, 3, 4))
    graph.output("y", ops.matmul(ops.softmax(ops.matmul(q, k, transpose_b=True)), k))
    runtime = lw.Runtime(graph)
    assert "attention" in [placement.node.op for placement in runtime.placements]
    runtime.reshape({"k": (1, 3, 4)})  # which matmul broadcasts, and attention does not
    a, b = rng.standard_normal((2, 3, 4), "f"), rng.standard_normal((1, 3, 4), "f")
    weights = np.exp(a @ b[0].T)
    np.testing.assert_allclose(runtime.run(a, b)["y"], weights / weights.sum(2, keepdims=True) @ b, atol=1e-6)


def test_new_shapes_leave_nothing_behind():
    graph = lw.Graph()
    graph.output("y", ops.softmax(ops.fully_connected(graph.input("x", (None, 4)), np.ones((4, 4), "f"))))
    runtime = lw.Runtime(graph, threads=1)

    def held_after(lengths):
        for length in lengths:
            runtime.run(np.ones((length, 4), "f"))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after([1000])
    tracemalloc.start()
    try:
        early, later = held_after(range(300, 310)), held_after(range(310, 1000))
    finally:
        tracemalloc.stop()
    assert later < early + 2000
