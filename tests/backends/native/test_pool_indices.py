"""The indices of a max pool are the reference's, with ties, NaN, and windows that lie wholly in the padding."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.graph.graph import add_node
from lanewise.operators.pooling import MaxPoolIndices
from lanewise.simd import host
from tests.guards import GuardedBackend

sweep = pytest.mark.sweep
TARGETS = [pytest.param(t, id=t.name, marks=[sweep] * (t is not host.runnable()[0])) for t in host.runnable()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=sweep)])
@pytest.mark.parametrize(
    ("dtype", "size", "window", "stride", "dilation", "padding", "column_major"),
    [
        ("float32", (7, 45), (3, 3), (2, 2), (1, 1), ((1, 1), (1, 1)), False),
        ("int8", (41,), (2,), (1,), (3,), ((6, 5),), False),
        ("float16", (3, 4, 60), (2, 1, 3), (1, 2, 3), (2, 1, 1), ((0, 3), (1, 0), (0, 2)), True),
        pytest.param("uint8", (5, 90), (2, 2), (1, 5), (1, 1), ((0, 0), (0, 0)), True, marks=sweep),
        pytest.param("int64", (2, 32), (2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)), False, marks=sweep),
        pytest.param("float32", (1, 2), (3, 3), (1, 1), (1, 1), ((1, 1), (4, 1)), False, marks=sweep),
    ],
    ids=str,
)
def test_indices(dtype, size, window, stride, dilation, padding, column_major, is_open, target, rng):
    numbers = [-np.inf, np.nan, -1, 0, 1, 2] if "float" in dtype else [*np.iinfo(dtype).min + np.arange(2), 7, 100]
    data, graph = rng.choice(np.array(numbers, dtype), (2, 3, *size)), lw.Graph()
    x = graph.input("x", (None,) * data.ndim if is_open else data.shape, dtype)
    graph.output(
        "y", add_node(graph, MaxPoolIndices.of(window, stride, dilation, padding, column_major), [x]).outputs[0]
    )
    expected = lw.Runtime(graph, backends=["reference"]).run(data)["y"]
    np.testing.assert_array_equal(
        lw.Runtime(graph, threads=2, backends=[GuardedBackend(target)]).run(data)["y"], expected
    )
