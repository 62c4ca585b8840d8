"""Products and convolutions whose weights only the run has. Small whole numbers make every sum exact."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests import guards
from tests.backends.native.networks import graph_of

sweep = pytest.mark.sweep
TARGETS = [pytest.param(each, id=each.name, marks=[sweep] * bool(n)) for n, each in enumerate(host.runnable())]


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def results(graph, target, feeds, kernel):
    """For each of the feeds, the native result and the reference's."""
    guards.met.clear()
    runtimes = [lw.Runtime(graph, backends=[backend], threads=3) for backend in (guards.guarded(target), "reference")]
    pairs = [[runtime.run(*arrays)["y0"] for runtime in runtimes] for arrays in feeds]
    assert kernel in {generator.__name__ for generator in guards.met}
    return pairs


@sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_large_matrix_is_packed_by_blocks(transpose_b, target):
    def compute(a, b, c):
        return ops.add(ops.matmul(a, b, transpose_b=transpose_b), c)

    sizes = [
        (1, 1, 33, 403, 331),
        (2, 2, 37, 67, 2001),
        (1, 2, 35, 2050, 65),
        (1, 1, 271, 576, 384),
        (0, 0, 40, 400, 400),
    ]
    feeds = [
        (whole_numbers(a, m, k), whole_numbers(b, *((n, k) if transpose_b else (k, n))), whole_numbers(m, n))
        for a, b, m, k, n in sizes
    ]
    for got, wanted in results(graph_of(compute, [None] * 3, [None] * 3, [None] * 2), target, feeds, "multiply_fed"):
        np.testing.assert_array_equal(got, wanted, strict=True)


CONVOLUTIONS = {
    "strided": (ops.conv2d, (22, 3, 2, 7), {"stride": (2, 3), "groups": 2, "padding": "same"}),
    "dilated": (ops.conv2d, (41, 2, 3, 5), {"dilation": 2, "padding": ((3, 0), (1, 4))}),
    "deep": (ops.conv2d, (35, 1, 1, 4096), {}),
    "transposed": (ops.conv_transpose2d, (19, 3, 2, 6), {"stride": (2, 3)}),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["strided", *(pytest.param(name, marks=sweep) for name in list(CONVOLUTIONS)[1:])])
def test_convolutions(name, target):
    convolve, filters, options = CONVOLUTIONS[name]
    channels = filters[3] * options.get("groups", 1)
    graph = graph_of(lambda *all: convolve(*all, **options), (None, None, None, channels), filters, filters[:1])
    feeds = [
        (whole_numbers(*size, channels), whole_numbers(*filters) + size[0], whole_numbers(filters[0]))
        for size in [(2, 5, 7), (1, 1, 1), (0, 3, 3)]
    ]
    for got, wanted in results(graph, target, feeds, "pack_filters"):
        np.testing.assert_array_equal(got, wanted, strict=True)


@sweep
@pytest.mark.parametrize("target", TARGETS)
def test_winograd_takes_any_weights(target):
    """Those that would overflow in its transforms are convolved directly."""
    x, filters = whole_numbers(1, 22, 23, 35) + 10, whole_numbers(37, 3, 3, 35)
    feeds = [(x, filters), (x, filters * 0)]
    for special in 1e36, np.inf, np.nan:
        feeds.append((x, changed := filters.copy()))
        changed[5, 1, 1, 7] = special
    for got, wanted in results(graph_of(ops.conv2d, x.shape, filters.shape), target, feeds, "transform_filters"):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=0.05, strict=True)
