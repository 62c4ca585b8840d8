"""Quantized tensors get the meaning that LiteRT gives them."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import SAME, Activation, options, schema, small_network

SCALES = np.array([0.001, 0.002, 0.004])


def test_small_network():
    small_network().check(steps=1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantize_rounds_halves_away_from_zero(m, backend, dtype):
    x = m.input((6,), feed=[-1.25, -0.25, 0.25, 0.75, 1.25, 1e5])
    m.operator("QUANTIZE", [x], dtype=dtype, quantization=(0.5, 0 if dtype == "int16" else 9))
    m.check(backend)


def test_requantize(m, backend):
    m.operator("QUANTIZE", [m.input((50,), "uint8", (0.1, 120))], dtype="int8", quantization=(0.07, -3))
    m.check(backend, steps=1)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_dequantize(m, backend, dtype):
    m.operator("DEQUANTIZE", [m.input((50,), dtype, (0.1, 20))])
    m.check(backend)


@pytest.mark.parametrize(
    ("dtype", "quantization", "weights", "bias"),
    [
        ("int8", (0.05, -9), ("int8", (SCALES, 0, 3)), ("int32", (SCALES * 0.05, 0, 0))),
        ("uint8", (0.05, 110), ("uint8", (0.002, 131)), ("int32", (0.0001, 0))),
        ("int16", (0.002, 0), ("int8", (SCALES, 0, 3)), ("int64", (SCALES * 0.002, 0, 0))),
    ],
)
def test_convolution(m, dtype, quantization, weights, bias):
    table = options("DepthwiseConv2D", padding=SAME, strideH=1, strideW=2, fusedActivationFunction=Activation.RELU6)
    inputs = [m.input((1, 5, 6, 3), dtype, quantization), m.weights((1, 2, 3, 3), *weights), m.weights((3,), *bias)]
    m.operator("DEPTHWISE_CONV_2D", inputs, table, dtype=dtype, quantization=quantization)
    m.check(steps=1)


@pytest.mark.parametrize("declared", [None, (0.0, 0), ([1, 2, 3], 0, 3)])
def test_a_bias_has_the_scale_of_the_sums_whatever_it_declares(declared):
    m = small_network()
    m.operators[0].inputs[2] = m.weights((3,), "int32", declared)
    np.testing.assert_allclose(lw.read(m.content()).nodes[0].inputs[2].quantization.scale, [0.0005, 0.001, 0.0015])


def test_float_input_with_int8_weights(m):
    weights = m.random((3, 8), "int8")
    inputs = [m.input((2, 8)), m.constant(weights, "int8", (SCALES, 0, 0)), m.constant([1, 2, 3], "float32")]
    m.operator("FULLY_CONNECTED", inputs, options("FullyConnected"))
    np.testing.assert_allclose(m.run()[0], m.feeds[0] @ weights.T * SCALES + [1, 2, 3], atol=0.05)


@pytest.mark.parametrize(
    ("dtype", "packed", "elements"),
    [("INT4", [0x8F, 0x07], [-1, -8, 7]), ("UINT4", [0x8F, 0x07], [15, 8, 7]), ("INT2", [0b011011], [-1, -2, 1])],
)
def test_elements_under_a_byte_are_unpacked(m, dtype, packed, elements):
    stored = m.constant(packed, "uint8", (0.5, 0))
    m.tensors[stored].type, m.tensors[stored].shape = getattr(schema.TensorType, dtype), [3]
    m.operator("DEQUANTIZE", [stored])
    assert lw.read(m.content()).nodes[0].inputs[0].data.tolist() == elements


def test_concatenation_rescales(m, backend):
    inputs = [m.input((2, 9), "uint8", quantization) for quantization in [(0.1, 100), (0.23, 7)]]
    m.operator("CONCATENATION", inputs, options("Concatenation", axis=1), dtype="uint8", quantization=(0.1, 100))
    m.check(backend, steps=1)
    assert [node.op for node in lw.read(m.content()).nodes] == ["convert", "concat"]


@pytest.mark.parametrize("name", ["PAD", "PADV2"])
def test_padding_is_a_real_number(m, backend, name):
    stored = {"dtype": "int8", "quantization": (0.3, -7)}
    value = [m.constant(41, **stored)] if name == "PADV2" else []
    m.operator(name, [m.input((2, 3), **stored), m.constant([[1, 0], [0, 2]]), *value], **stored)
    m.check(backend)


def test_add_takes_the_declared_quantization(m):
    inputs = [m.input((40,), "int8", (0.1, 3)), m.input((40,), "int8", (0.05, -8))]
    m.operator("ADD", inputs, options("Add"), dtype="int8", quantization=(0.17, 11))
    m.check(steps=1)
    assert lw.read(m.content()).outputs["t2"].quantization == lw.Quantization(0.17, 11)


@pytest.mark.parametrize(("dtype", "stray"), [("float32", (0.5, 3)), ("int32", (0.0, 0))])
def test_stray_parameters_are_ignored(m, dtype, stray):
    m.operator("NEG", [m.input((3,), dtype, stray)], dtype=dtype, quantization=stray)
    assert lw.read(m.content()).inputs["t0"].quantization is None
    m.check()
