import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.buffers import Guarded
from tests.samples import bits
from tests.tolerances import BITS, assert_close

TYPES = ("int8", "uint8", "float16", "float32")
BLOCKS = range(2, 15)


def random_quantization(rng, dtype):
    if "float" in dtype:
        return None
    return lw.Quantization(rng.uniform(0.1, 10), int(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)))


def random_shape(rng, block):
    batch, rows, columns, channels = rng.integers(2, 5, 4).tolist()
    return batch, rows * block, columns * block, channels


def build(shape, dtype, quantization, block):
    graph = lw.Graph()
    graph.output("y", ops.space_to_depth(graph.input("x", shape, dtype, quantization), block_size=block))
    return graph


@pytest.mark.parametrize("dtype", TYPES)
def test_the_node_shows_its_definition(dtype, rng):
    for block in BLOCKS:
        shape, quantization = random_shape(rng, block), random_quantization(rng, dtype)
        graph = build(shape, dtype, quantization, block)
        (node,) = graph.nodes
        assert (node.op, node.attributes.block_size) == ("space_to_depth", block)
        assert (node.inputs, node.outputs) == ((graph.inputs["x"],), (graph.outputs["y"],))
        folded = (shape[0], shape[1] // block, shape[2] // block, shape[3] * block**2)
        assert node.outputs[0].type == lw.TensorType(dtype, quantization, shape=folded)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("dtype", TYPES)
def test_graph_and_operator_give_equal_bits(dtype, block, backend, rng):
    shape, quantization = random_shape(rng, block), random_quantization(rng, dtype)
    x = bits(shape, dtype)
    expected = answers.space_to_depth(x, block)
    runtime = lw.Runtime(build(shape, dtype, quantization, block), backends=[backend])
    assert_close(runtime.run({"x": x})["y"], expected, BITS)

    op = lw.Operator(ops.space_to_depth, [lw.TensorType(dtype, quantization)], block_size=block, backends=[backend])
    op.reshape(shape)
    y = Guarded(op.outputs[0].shape, dtype)
    op.setup(x, y.array)
    op.invoke()
    assert_close(y.array, expected, BITS)
    y.assert_margins_intact()


@pytest.mark.parametrize("dtype", TYPES)
def test_reshape_says_when_the_output_grew(dtype, backend, rng):
    block = int(rng.choice(BLOCKS))
    batch, height, width, channels = shape = random_shape(rng, block)
    runtime = lw.Runtime(build(shape, dtype, random_quantization(rng, dtype), block), backends=[backend])
    runtime.run(bits(shape, dtype))

    height, width = height + block, width + 2 * block
    for size, grew in [(batch + 2, True), (batch - 1, False)]:
        assert runtime.reshape({"x": (size, height, width, channels)}) is grew
        assert runtime.outputs["y"].shape == (size, height // block, width // block, channels * block**2)
        x, y = bits(runtime.inputs["x"].shape, dtype), np.empty(runtime.outputs["y"].shape, dtype)
        runtime.setup({"x": x, "y": y})
        runtime.invoke()
        assert_close(y, answers.space_to_depth(x, block), BITS)
