import numpy as np

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.lowering import products


def test_repeated_layers_are_lowered_once_and_keep_their_own_numbers(monkeypatch, rng):
    graph = lw.Graph()
    x = graph.input("x", (None, 24))
    for index, slope in enumerate([0.1, 0.1, 0.1, 0.1, 0.5]):
        weights, bias = rng.standard_normal((24, 24), "f") / 5, rng.standard_normal(24, "f")
        own = x if index != 2 else ops.slice(ops.concat([x, x]), (1,), (1 + x.sizes[0],))
        y = ops.fully_connected(own, lw.Quantized.from_float(weights, "int8", axis=0), bias)
        x = ops.leaky_relu(ops.add(y, ops.negative(own)), slope)
        graph.output(f"y{index}", x)
    native, reference = (lw.Runtime(graph, backends=[name]) for name in ("native", "reference"))
    lowered, lower = [], products.FullyConnected.lower
    monkeypatch.setattr(products.FullyConnected, "lower", lambda *args: lowered.append(lower(*args)))
    data = rng.standard_normal((7, 24), "f")
    for got, wanted in zip(native.run(data).values(), reference.run(data).values(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert len(lowered) < 4


def test_repeated_layers_quantize_their_own_inputs(rng):
    graph = lw.Graph()
    a, b = graph.input("a", (None, 24)), graph.input("b", (None, 24))
    for index, (x, columns) in enumerate([(a, 8), (a, 16), (b, 16), (b, 8), (a, 8)]):
        weights = lw.Quantized.from_float(rng.standard_normal((columns, 24)), "int8", axis=0)
        graph.output(f"y{index}", ops.fully_connected(x, weights, quantize_input=True))
    feeds = rng.standard_normal((2, 5, 24), "f")
    native, reference = (lw.Runtime(graph, backends=[name]).run(*feeds) for name in ("native", "reference"))
    for name, wanted in reference.items():
        np.testing.assert_allclose(native[name], wanted, atol=1e-5)
