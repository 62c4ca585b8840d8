import pytest

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.tolerances import BITS, assert_close


@pytest.mark.parametrize("window", [(2, 2), (2, 5), (3, 4), (4, 2), (5, 3), (5, 5)], ids=str)
def test_graph_and_operator_agree_on_values_and_indices(window, backend, rng):
    x = rng.uniform(-1, 1, rng.integers(10, 16, 4)).astype("float32")
    padding = tuple(map(tuple, rng.integers(10, 16, (2, 2)).tolist()))

    graph = lw.Graph()
    values, indices = ops.argmax_pool2d(graph.input("x", x.shape), window=window, padding=padding)
    graph.output("values", values)
    graph.output("indices", indices)
    (node,) = graph.nodes
    assert (node.op, node.attributes.window, node.attributes.padding) == ("argmax_pool2d", window, padding)
    assert (node.inputs, node.outputs) == ((graph.inputs["x"],), (values, indices))
    size = [(x.shape[1 + axis] + sum(padding[axis])) // window[axis] for axis in (0, 1)]
    assert indices.type == lw.TensorType("uint32", shape=(x.shape[0], *size, x.shape[3]))

    op = lw.Operator(ops.argmax_pool2d, [lw.TensorType("float32")], window=window, padding=padding, backends=[backend])
    expected = answers.argmax_pool2d(x, window, padding)
    for results in (lw.Runtime(graph, backends=[backend]).run(x).values(), op.run(x)):
        for result, answer in zip(results, expected, strict=True):
            assert_close(result, answer, BITS)
