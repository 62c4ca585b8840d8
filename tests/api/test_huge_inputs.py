"""An input that cannot be copied raises Lanewise's own error, whichever way it comes in."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

SHAPE = (1 << 24, 1 << 24)  # beyond any address space
OPEN = lw.TensorType("float32", shape=(None, None))


def run(x):
    graph = lw.Graph()
    graph.output("y", ops.relu(graph.input("x", (None, None))))
    lw.Runtime(graph).run(x)


def reset(x):
    graph = lw.Graph()
    graph.output("y", ops.relu(graph.variable("v", [1.0])))
    lw.Runtime(graph).reset({"v": x})


ENTRIES = {
    "eager": ops.relu,
    "eager weights": lambda x: ops.fully_connected(np.ones((1, 2), "f"), x),
    "folded weights": lambda x: ops.batch_norm(np.ones((1, 1), "f"), x, 1.0),
    "operator": lambda x: lw.Operator(ops.relu, [OPEN]).run(x),
    "run": run,
    "reset": reset,
    "constant": lambda x: lw.Graph().constant(x),
    "variable": lambda x: lw.Graph().variable("v", x),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_an_input_too_large_to_copy(entry, dtype):
    with pytest.raises(lw.OutOfMemoryError):
        ENTRIES[entry](np.broadcast_to(np.ones((), dtype), SHAPE))


def test_a_quantized_input_too_large_to_copy():
    x = lw.Quantized(np.broadcast_to(np.int8(1), SHAPE), lw.Quantization(0.5))
    for use in ops.relu, lw.Quantized.dequantize, lw.Graph().constant:
        with pytest.raises(lw.OutOfMemoryError):
            use(x)
