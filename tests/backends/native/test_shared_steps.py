import numpy as np

import lanewise as lw
from lanewise import ops


def test_layers_share_the_quantizing_of_an_input_but_not_of_another(rng):
    graph = lw.Graph()
    a, b = graph.input("a", (None, 24)), graph.input("b", (None, 24))
    for index, (x, columns) in enumerate([(a, 8), (a, 16), (b, 16), (b, 8), (a, 8)]):
        weights = lw.Quantized.from_float(rng.standard_normal((columns, 24)), "int8", axis=0)
        graph.output(f"y{index}", ops.fully_connected(x, weights, quantize_input=True))
    feeds = rng.standard_normal((2, 5, 24), "f")
    native, reference = (lw.Runtime(graph, backends=[name]).run(*feeds) for name in ("native", "reference"))
    for name, wanted in reference.items():
        np.testing.assert_allclose(native[name], wanted, atol=1e-5)
