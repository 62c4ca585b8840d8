"""A quantization that does not suit its tensor is refused, under the tensor's name."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

SHAPE = (2, 6)
UNIT = lw.Quantization(1)
WEIGHTS = lw.Quantized(np.ones(SHAPE, np.int8), UNIT)

misfits = pytest.mark.parametrize(
    ("quantization", "rule"),
    [
        (lw.Quantization(1, 128), "zero point 128 is outside int8's range"),
        (lw.Quantization([1, 1], [0, -129], axis=0), "zero point -129 is outside int8's range"),
        (lw.Quantization([1, 1, 1], axis=0), "axis 0 of the shape (2, 6) needs scales of shape (2,), not (3,)"),
        (lw.Quantization([[1], [1]], axis=1, block_size=4), "block_size 4 must divide axis 1"),
    ],
    ids=["zero point", "zero points", "scale count", "block"],
)


def refused(*parts):
    return pytest.raises(lw.InvalidParameterError, match=re.escape(": ".join(parts)))


@pytest.mark.parametrize("scale", [0, -0.5, np.inf, np.nan])
def test_a_bad_scale_is_refused_before_any_tensor_can_have_it(scale):
    with refused(f"a scale must be positive and finite in float32, not {float(scale)}"):
        lw.Quantization([1, scale], axis=0)


@misfits
def test_an_input(quantization, rule):
    with refused('input "image"', rule):
        lw.Graph().input("image", SHAPE, "int8", quantization)


@misfits
def test_a_constant(quantization, rule):
    with refused('constant "dense/kernel"', rule):
        lw.Graph().constant(WEIGHTS.data, quantization=quantization, name="dense/kernel")


@misfits
def test_an_array(quantization, rule):
    with refused(rule):
        lw.Quantized(WEIGHTS.data, quantization)


def test_a_constant_has_one_quantization():
    assert lw.Graph().constant([1, -8], dtype="int4", quantization=UNIT).type == lw.TensorType("int4", UNIT, shape=[2])
    with refused('constant "w"', f"has {UNIT} already"):
        lw.Graph().constant(WEIGHTS, quantization=lw.Quantization(2), name="w")


def test_weights_whose_shape_comes_later():
    types = [lw.TensorType("int8", UNIT), lw.TensorType("int8", lw.Quantization([1, 1, 1], axis=0))]
    operator = lw.Operator(ops.fully_connected, types, quantization=UNIT, backends=["reference"])
    with refused('"weights"', "axis 0 of the shape (2, 6) needs scales of shape (2,), not (3,)"):
        operator.reshape((1, 6), SHAPE)


def test_weights_with_scales_along_the_inputs():
    weights = lw.Quantized(WEIGHTS.data, lw.Quantization(np.ones(6), axis=1))
    with refused('fully_connected "dense"', "the weights need one scale, or one for each output channel"):
        ops.fully_connected(WEIGHTS, weights, name="dense")


def test_a_result_at_every_level():
    options = {"quantization": lw.Quantization(1, 200), "name": "dense"}
    message = 'fully_connected "dense"', "the result", "zero point 200 is outside int8's range"
    with refused(*message):
        ops.fully_connected(lw.Graph().input("x", SHAPE, "int8", UNIT), WEIGHTS, **options)
    with refused(*message):
        lw.Operator(ops.fully_connected, [lw.TensorType("int8", UNIT)], weights=WEIGHTS, **options)
    with refused(*message):
        ops.fully_connected(WEIGHTS, WEIGHTS, **options)
