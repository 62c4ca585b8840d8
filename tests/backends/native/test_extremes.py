"""Sizes and attributes that random graphs of small tensors do not reach."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.simd import host
from tests.runtime.graphs import graph_of
from tests.samples import numbers

NATIVE = {"backends": ["native"]}


@pytest.mark.parametrize("rows", [8_000_001, None], ids=["fixed", "open"])
def test_a_mean_of_millions_does_not_drift(rows):
    runtime = lw.Runtime(graph_of(lambda x: ops.mean(x, 0), x=(rows, 2)), **NATIVE)
    x = np.full((8_000_001, 2), 0.1, np.float32)
    x[-1] = 8000
    np.testing.assert_allclose(runtime.run(x)["y"], 0.101, rtol=5e-5)


def test_a_huge_window_counts_its_last_pixels():
    x = lw.Quantized(np.full((1, 2048, 2049, 1), 200, np.uint8), lw.Quantization(1.0))
    for pool in ops.average_pool2d, ops.l2_pool2d:
        assert pool(x, 2048, stride=1, **NATIVE).data.ravel().tolist() == [200, 200]


@pytest.mark.parametrize(("beta", "offset"), [(3.4e38, 0), (-3.4e38, 0), (0.3, 1e5), (-0.3, 1e5)])
def test_softmax_scales_distances_rather_than_inputs(beta, offset):
    x = numbers((3, 70)) * 9 + np.float32(offset)
    expected = ops.softmax(x, beta=beta, backends=["reference"])
    np.testing.assert_allclose(ops.softmax(x, beta=beta, **NATIVE), expected, rtol=1e-5, atol=1e-7)


def test_a_quantized_norm_of_zero_over_zero_gives_the_zero_point():
    graph = graph_of(
        lambda x: ops.layer_norm(x, epsilon=0.0, quantization=x.quantization),
        "int8",
        lw.Quantization(0.5, 5),
        x=(1, 32),
    )
    y = lw.Runtime(graph, backends=[NativeBackend(host.runnable()[-1])]).run(np.full((1, 32), 3, np.int8))["y"]
    assert y.tolist() == [[5] * 32]


def test_negative_int4_indices_count_from_the_end():
    graph = graph_of(lambda x: ops.take(x, x.graph.constant(np.int8([-1, 2]), dtype="int4")), x=(300,))
    with pytest.warns(lw.FallbackWarning, match="int4 indices"):
        runtime = lw.Runtime(graph)
    assert runtime.run(np.arange(300, dtype=np.float32))["y"].tolist() == [299, 2]


def test_layers_with_no_channels():
    graph = graph_of(lambda x: ops.conv2d(x, np.ones((0, 3, 3, 17), np.float32)), x=(1, 9, 9, 17))
    assert lw.Runtime(graph, **NATIVE).run(numbers((1, 9, 9, 17)))["y"].shape == (1, 7, 7, 0)
    blocks = lw.Quantized.from_float(np.ones((2, 0)), "uint4", block_size=1)
    assert ops.fully_connected(numbers((1, 0)), blocks, np.float32([1, 2]), **NATIVE).tolist() == [[1, 2]]
