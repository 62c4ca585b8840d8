"""Products in each number format that TFLite stores."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import SAME, VALID, litert_outputs, open_litert, options, schema

SCALES = np.array([0.001, 0.002, 0.004, 0.003])
WINDOW = {"padding": SAME, "strideH": 2, "strideW": 2}

# The input's shape, the weights' shape, their axis of output channels, and the options.
PRODUCTS = {
    "CONV_2D": ((2, 5, 6, 8), (4, 3, 3, 8), 0, options("Conv2D", **WINDOW)),
    "DEPTHWISE_CONV_2D": ((2, 5, 6, 4), (1, 3, 3, 4), 3, options("DepthwiseConv2D", depthMultiplier=1, **WINDOW)),
    "TRANSPOSE_CONV": ((2, 3, 4, 8), (4, 3, 3, 8), 0, options("TransposeConv", **WINDOW)),
    "FULLY_CONNECTED": ((3, 64), (4, 64), 0, options("FullyConnected", asymmetricQuantizeInputs=True)),
}
each_product = pytest.mark.parametrize("name", PRODUCTS)


def add_product(m, name, x, weights, bias, **result):
    inputs = [m.constant([2, 6, 8, 4]), weights, x, bias] if name == "TRANSPOSE_CONV" else [x, weights, bias]
    m.operator(name, inputs, PRODUCTS[name][3], **result)


def check_hybrid(m, backend, resolver="BUILTIN_REF"):
    """Each engine rounds the input to 8 bits in its own way, which moves a result by under 1% of the largest."""
    assert lw.read(m.content()).nodes[-1].attributes.quantize_input
    (got,), (want,) = m.run(backend), litert_outputs(open_litert(m.content(), resolver), m.feeds)
    np.testing.assert_allclose(got, want, rtol=0, atol=np.abs(want).max() / 100, strict=True)


@each_product
@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "bias_type"),
    [("int8", 0.05, -9, "int32"), ("uint8", 0.05, 110, "int32"), ("int16", 0.002, 0, "int64")],
)
def test_quantized_throughout(m, backend, name, dtype, scale, zero_point, bias_type):
    shape, weight_shape, axis, _ = PRODUCTS[name]
    stored = ("uint8", (0.002, 131)) if dtype == "uint8" else ("int8", (SCALES, 0, axis))
    x, weights = m.input(shape, dtype, (scale, zero_point)), m.weights(weight_shape, *stored)
    bias = m.weights((4,), bias_type, (stored[1][0] * scale, 0))
    add_product(m, name, x, weights, bias, dtype=dtype, quantization=(scale * 2, zero_point))
    m.check(backend, steps=1)


@each_product
def test_dynamic_range(m, backend, name):
    shape, weight_shape, axis, _ = PRODUCTS[name]
    weights = m.weights(weight_shape, "int8", (SCALES, 0, axis))
    add_product(m, name, m.input(shape), weights, m.weights((4,)))
    check_hybrid(m, backend, "AUTO")


@pytest.mark.parametrize(("name", "bits"), [("CONV_2D", 4), ("FULLY_CONNECTED", 4), ("FULLY_CONNECTED", 2)])
def test_weights_under_a_byte(m, backend, name, bits):
    shape, weight_shape, axis, _ = PRODUCTS[name]
    x = m.input(shape, "int8", (0.05, -9))
    weights = m.packed(m.random(weight_shape, "int8") >> 8 - bits, bits, (SCALES, 0, axis))
    add_product(m, name, x, weights, m.weights((4,), "int32", (SCALES * 0.05, 0)), dtype="int8", quantization=(0.01, 3))
    m.check(backend, steps=1)


@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("stored", [{}, {"dtype": "int8", "quantization": (0.05, -9)}], ids=["float", "int8"])
def test_a_bias_may_have_any_rank(m, name, stored):
    shape, weight_shape, axis, _ = PRODUCTS[name]
    weights = m.weights(weight_shape, *("int8", (SCALES, 0, axis)) if stored else ())
    bias = m.weights((1, 4), *("int32", (SCALES * 0.05, 0, 1)) if stored else ())
    add_product(m, name, m.input(shape, **stored), weights, bias, **stored)
    m.check(steps=1)


@pytest.mark.parametrize(("shape", "keep"), [((2, 2, 3), False), ((2, 4, 6), True)])
@pytest.mark.parametrize("stored", [{}, {"dtype": "int8", "quantization": (0.02, 0)}], ids=["float", "int8"])
def test_a_layer_whose_weights_are_activations(m, backend, stored, shape, keep):
    inputs = [m.input(shape, **stored), m.input((3, 6), **stored, signature=[-1, 6]), -1 if stored else m.weights((3,))]
    m.operator("FULLY_CONNECTED", inputs, options("FullyConnected", keepNumDims=keep), **stored)
    assert "matmul" in [node.op for node in lw.read(m.content()).nodes]
    m.check(backend, steps=1)


def test_weights_whose_shape_varies(m):
    x, weights = m.input((1, 2, 2, 6)), m.input((3, 1, 1, 6), signature=[-1, 1, 1, 6])
    m.operator("CONV_2D", [x, weights, m.weights((3,))], options("Conv2D", **WINDOW))
    m.check()


def test_groups_of_channels_that_are_declared_to_vary(m):
    x = m.input((1, 2, 2, 6), signature=[-1] * 4)
    m.operator("CONV_2D", [x, m.weights((4, 1, 1, 3)), m.weights((4,))], options("Conv2D", **WINDOW))
    m.check()


@pytest.mark.parametrize(
    ("padding", "taps", "margin"),
    [(SAME, 3, 0), (SAME, 4, 0), (SAME, 1, 0), (SAME, 5, -1), (VALID, 3, 1), (VALID, 2, 1)],
)
@pytest.mark.parametrize("signature", [[-1, 3, 4, 2], [-1, -1, -1, 2]])
def test_an_output_shape_as_keras_computes_it_needs_no_run(m, signature, padding, taps, margin):
    x, integers = m.input((1, 3, 4, 2), signature=signature), {"dtype": "int32", "shape": (4,)}
    shape = m.operator("SHAPE", [x], options("Shape", outType=schema.TensorType.INT32), **integers)
    shape = m.operator("MUL", [shape, m.constant([1, 2, 2, 0])], **integers)
    shape = m.operator("ADD", [shape, m.constant([0, margin, margin, 5])], **integers)
    table = options("TransposeConv", **WINDOW | {"padding": padding})
    m.operator("TRANSPOSE_CONV", [shape, m.weights((5, taps, taps, 2)), x], table)
    assert [node.op for node in lw.read(m.content()).nodes] == ["conv_transpose2d"]
    for size in [(2, 3, 4, 2), (1, 1, 7, 2)]:
        m.check(feeds=[m.random(size)])


@pytest.mark.parametrize("adj_y", [False, True])
def test_quantized_batch_matmul(m, backend, adj_y):
    a, b = m.input((2, 3, 9), "int8", (0.05, -9)), m.input((2, 4, 9) if adj_y else (2, 9, 4), "int8", (0.02, 5))
    m.operator("BATCH_MATMUL", [a, b], options("BatchMatMul", adjY=adj_y), dtype="int8", quantization=(0.4, 1))
    m.check(backend, steps=1)


def test_dynamic_range_batch_matmul(m, backend):
    inputs = [m.input((2, 3, 32)), m.weights((2, 32, 4), "int8", (0.01, 0))]
    m.operator("BATCH_MATMUL", inputs, options("BatchMatMul", asymmetricQuantizeInputs=True))
    check_hybrid(m, backend)


def add_blockwise(m, scales, /, **fields):
    """A fully connected layer with int4 weights, which are tensor 1. Gives their integers."""
    x, integers = m.input((3, 64)), m.random((4, 64), "int8") >> 4
    weights = m.packed(integers, 4)
    m.tensors[weights].quantization = parameters = schema.QuantizationParametersT()
    parameters.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    parameters.details = schema.BlockwiseQuantizationT(m.constant(scales, "float16"), zeroPoints=-1, blockSize=32)
    vars(parameters.details).update(fields)
    add_product(m, "FULLY_CONNECTED", x, weights, m.weights((4,)))
    return integers


BLOCK_SCALES = np.arange(1, 9).reshape(4, 2) / 16


@pytest.mark.parametrize("zero_points", [-1, 0], ids=["omitted", "never set"])
def test_weights_in_blocks(m, backend, zero_points):
    add_blockwise(m, BLOCK_SCALES, zeroPoints=zero_points)
    for x in m.feeds:  # LiteRT has one input scale for a row, and Lanewise one for a block. Both hold these exactly
        x[...] = 3 * (x > 0)
    check_hybrid(m, backend, "AUTO")


def test_blocks_with_a_shape_zero_points_and_a_scale_of_zero(m):
    scales, zero_points = BLOCK_SCALES - 1 / 16, np.arange(-4, 4).reshape(4, 2)
    integers = add_blockwise(m, scales.ravel(), blockSize=0, blockShape=[1, 32])
    m.tensors[1].quantization.details.zeroPoints = m.constant(zero_points)
    weights = lw.read(m.content()).nodes[0].inputs[1]
    real = lw.Quantized(weights.data, weights.quantization, dtype=weights.dtype).dequantize()
    np.testing.assert_allclose(real, (integers - zero_points.repeat(32, 1)) * scales.repeat(32, 1), atol=1e-30)


@pytest.mark.parametrize(
    ("given", "fields", "error", "message"),
    [
        (BLOCK_SCALES, {"blockSize": 24}, lw.ModelFormatError, "must divide"),
        (BLOCK_SCALES, {"blockSize": 0}, lw.ModelFormatError, "must divide"),
        (BLOCK_SCALES, {"blockShape": [32]}, lw.ModelFormatError, "must divide"),
        (BLOCK_SCALES, {"blockSize": 16}, lw.ModelFormatError, "one element for each"),
        (BLOCK_SCALES, {"scales": 1}, lw.ModelFormatError, "one element for each"),
        (BLOCK_SCALES, {"scales": 99}, lw.ModelFormatError, "no tensor 99"),
        (BLOCK_SCALES, {"zeroPoints": 2}, lw.ModelFormatError, "zero point must be an integer"),
        (-BLOCK_SCALES, {}, lw.ModelFormatError, "scale must be positive"),
        (BLOCK_SCALES, {"blockShape": [2, 16]}, lw.UnsupportedError, "along one axis"),
    ],
)
def test_impossible_blocks(m, given, fields, error, message):
    add_blockwise(m, given, **fields)
    with pytest.raises(error, match=f"tensor 1 't1': .*{message}"):
        lw.read(m.content())
