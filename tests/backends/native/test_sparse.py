import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.simd import host
from tests import targets
from tests.buffers import fenced

RANDOM = np.random.default_rng(0)


def layer(shape, outputs, density=0.04, residual=False):
    weights = RANDOM.standard_normal((outputs, 1, 1, shape[-1]), np.float32)
    weights *= RANDOM.random(weights.shape) < density
    graph, bias = lw.Graph(), RANDOM.standard_normal(outputs, np.float32)
    x = graph.input("x", shape)
    y = ops.conv2d(x, weights, bias) if len(shape) == 4 else ops.fully_connected(x, weights[:, 0, 0], bias)
    graph.output("y", ops.relu(ops.add(y, x) if residual else y))
    return graph


def check(graph, runtime, shape):
    x = RANDOM.standard_normal(shape, np.float32)
    expected = lw.Runtime(graph, backends=["reference"]).run(x)["y"]
    runtime.reshape({"x": shape})
    runtime.setup({"x": fenced(x, "end"), "y": (y := fenced(np.full_like(expected, np.nan), "end"))})
    runtime.invoke()
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    assert [row.kernel for row in runtime.profile(x, runs=1)] == ["sparse_product"]


@pytest.mark.parametrize(
    ("shape", "outputs", "residual"),
    [
        ((1, 9, 9, 301), 301, True),
        pytest.param((1, 7, 7, 256), 256, False, marks=pytest.mark.sweep),
        pytest.param((1, 1024), 1001, False, marks=pytest.mark.sweep),
        pytest.param((128, 130), 134, False, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("target", targets.parameters(host.runnable()))
def test_sparse_layers(shape, outputs, residual, target):
    graph = layer(shape, outputs, residual=residual)
    check(graph, lw.Runtime(graph, backends=[NativeBackend(target)], threads=2), shape)


def test_any_number_of_pixels():
    graph = layer((1, None, None, 200), 150)
    runtime = lw.Runtime(graph, backends=["native"])
    for pixels in (1, 3, 16, 17, 47, 64, 65, 200):
        check(graph, runtime, (1, 1, pixels, 200))


def test_weights_that_are_all_zero():
    graph = layer((64, 200), 150, density=0)
    check(graph, lw.Runtime(graph, backends=["native"]), (64, 200))


def test_a_layer_that_would_not_gain_stays_dense(planned):
    for graph in layer((1, 9, 9, 256), 256, density=0.5), layer((1, 9, 9, 16), 16):
        assert planned(graph)[1].kernels == ["gemm"]
