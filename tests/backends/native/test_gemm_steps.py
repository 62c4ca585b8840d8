"""The ways in which one GEMM step is cut: into groups of channels, and into tiles of even heights."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.guards import guarded

sweep = pytest.mark.sweep
TARGETS = [pytest.param(t, id=t.name, marks=[sweep] * (t is not host.runnable()[0])) for t in host.runnable()]


def results(graph, inputs, target):
    return [lw.Runtime(graph, backends=[backend]).run(inputs)["y"] for backend in (guarded(target), "reference")]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "window"),
    [
        ("real", 5, 12, 3),
        ("static", 25, 30, 1),
        *(pytest.param(*case, marks=sweep) for case in [("dynamic", 4, 4, 3), ("static", 8, 8, 3), ("real", 3, 32, 1)]),
    ],
)
def test_groups_share_one_step(kind, inputs, outputs, window, target, planned, rng):
    groups, shape = 3, (2, 5, 6, 3 * inputs)
    weights = rng.standard_normal((groups * outputs, window, window, inputs), np.float32)
    bias, x = rng.standard_normal(len(weights), np.float32), rng.standard_normal(shape, np.float32)
    graph, options, quantization = lw.Graph(), {"quantize_input": kind == "dynamic"}, None
    if kind != "real":
        weights = lw.Quantized.from_float(weights, "int8", axis=0)
    if kind == "static":
        x, quantization = np.round(x * 25).astype(np.int8), lw.Quantization(0.04, 3)
        options = {"quantization": lw.Quantization(0.2)}
    given = graph.input("x", shape, x.dtype, quantization=quantization)
    y = ops.conv2d(given, weights, bias, groups=groups, padding="same", **options)
    graph.output("y", y if quantization else ops.gelu(ops.add(y, rng.standard_normal(y.shape, np.float32))))
    np.testing.assert_allclose(*results(graph, x, target), rtol=0, atol=1e-5)
    assert planned(graph)[1].kernels.count("gemm") == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", [ops.relu, ops.silu])
def test_any_number_of_rows_is_covered_once(activation, target, rng):
    weights, graph = rng.standard_normal((21, 130), np.float32), lw.Graph()
    graph.output("y", activation(ops.fully_connected(graph.input("x", (None, 130), "float32"), weights)))
    x, runtime = rng.standard_normal((51, 130), np.float32), lw.Runtime(graph, backends=[guarded(target)])
    whole = runtime.run(x)["y"]
    np.testing.assert_allclose(whole, activation(x @ weights.T), rtol=0, atol=5e-5)
    for rows in range(27):
        np.testing.assert_array_equal(runtime.run(x[:rows])["y"], whole[:rows])
