import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import names, optimized
from tests.samples import weights

IMAGE = (2, 4, 4, 4)
GAIN, OFFSET = weights(4, seed=2) + 3, weights(4, seed=3)
INT8 = lw.Quantized.from_float(weights(4, 4), "int8", axis=0)


def dense(x):
    return ops.fully_connected(x, weights(4, 4))


LAYERS = {
    "conv2d": lambda x: ops.conv2d(x, weights(4, 3, 2, 2), weights(4), groups=2),
    "depthwise_conv2d": lambda x: ops.depthwise_conv2d(x, weights(1, 3, 2, 4), padding="same"),
    "conv_transpose2d": lambda x: ops.conv_transpose2d(x, weights(4, 3, 2, 4), stride=2),
    "fully_connected": dense,
    "layer_norm": lambda x: ops.layer_norm(x, None, weights(4)),
    "group_norm": lambda x: ops.group_norm(x, weights(4), groups=2),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_chain_joins_the_layer(layer):
    def compute(x):
        y = ops.add(OFFSET, ops.multiply(LAYERS[layer](x), GAIN.reshape(1, 1, 4)))
        return ops.relu(ops.subtract(ops.divide(ops.subtract(2, y), GAIN), OFFSET))

    assert names(optimized(compute, IMAGE)) == f"{layer} relu"


@pytest.mark.parametrize("quantize_input", [False, True])
def test_quantized_weights_take_a_bias_only(quantize_input):
    def compute(x):
        return ops.multiply(ops.add(ops.fully_connected(x, INT8, quantize_input=quantize_input), OFFSET), GAIN)

    assert names(optimized(compute, IMAGE)) == "fully_connected multiply"


def test_layers_that_share_weights_keep_their_own_scales():
    def compute(x):
        shared = x.graph.constant(weights(4, 4))
        return ops.multiply(ops.fully_connected(x, shared), GAIN), ops.fully_connected(x, shared)

    assert names(optimized(compute, IMAGE)) == "fully_connected fully_connected"


KEPT = {
    "an output": lambda x: (y := dense(x), ops.add(y, OFFSET)),
    "another reader": lambda x: ops.maximum(y := dense(x), ops.add(y, OFFSET)),
    "both operands": lambda x: ops.multiply(y := dense(x), y),
    "another axis": lambda x: ops.multiply(dense(x), GAIN.reshape(4, 1)),
    "more axes": lambda x: ops.add(dense(x), OFFSET.reshape(1, 1, 1, 1, 4)),
    "more channels": lambda x: ops.add(ops.fully_connected(x, weights(1, 4)), OFFSET),
    "a divisor": lambda x: ops.divide(GAIN, dense(x)),
    "by zero": lambda x: ops.divide(dense(x), 0),
    "overflow": lambda x: ops.multiply(ops.fully_connected(x, np.full((4, 4), 1e30)), 1e30),
    "weights that vary": lambda x: ops.multiply(ops.fully_connected(x, ops.sum(x, (0, 1))), GAIN),
    "a bias for rms_norm": lambda x: ops.add(ops.rms_norm(x), OFFSET),
    "a norm of two axes": lambda x: ops.add(ops.layer_norm(x, axis=2), OFFSET),
}


@pytest.mark.parametrize("reason", KEPT)
def test_other_arithmetic_stays(reason):
    assert {"add", "multiply", "divide"} & {node.op for node in optimized(KEPT[reason], IMAGE)}
