"""Quantized tensors that LiteRT's kernels do not take at their word, and types that no operator mixes."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import SAME, litert_outputs, open_litert, options, schema

ONE, OTHER, PLAIN = ({"dtype": "int8", "quantization": given} for given in ((0.1, 3), (0.2, -5), None))
WIDE = {"dtype": "int16", "quantization": (0.001, 0)}
WINDOW = {"padding": SAME, "strideH": 1, "strideW": 1}
POOL = options("Pool2D", filterHeight=2, filterWidth=2, **WINDOW)

# The inputs after the first, and the options.
ON_STORED_INTEGERS = {
    "RESHAPE": (lambda m: [m.constant([-1])], None),
    "GATHER": (lambda m: [m.constant([1, 0])], options("Gather", axis=1)),
    "PAD": (lambda m: [m.constant([[0, 0], [1, 1], [0, 0], [0, 1]])], None),
    "CAST": (lambda m: [], None),
    "MAX_POOL_2D": (lambda m: [], POOL),
    "AVERAGE_POOL_2D": (lambda m: [], POOL),
    "RESIZE_BILINEAR": (lambda m: [m.constant([8, 8])], options("ResizeBilinear")),
    "RESIZE_NEAREST_NEIGHBOR": (lambda m: [m.constant([7, 5])], options("ResizeNearestNeighbor")),
    "MAXIMUM": (lambda m: [m.input((4,), "int8", (0.3, 9))], None),
}


@pytest.mark.parametrize("name", ON_STORED_INTEGERS)
@pytest.mark.parametrize(("given", "result"), [(ONE, OTHER), (ONE, PLAIN), (PLAIN, ONE), (PLAIN, PLAIN)])
def test_the_stored_integers_are_not_rescaled(m, name, given, result):
    others, table = ON_STORED_INTEGERS[name]
    m.operator(name, [m.input((1, 4, 4, 4), **given), *others(m)], table, **result)
    m.check(steps=int(name in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")))
    (y,) = lw.read(m.content()).outputs.values()
    assert y.quantization == (result["quantization"] and lw.Quantization(*result["quantization"]))


def test_the_next_operator_reads_the_declared_quantization(m, backend):
    m.operator("DEQUANTIZE", [m.operator("RESHAPE", [m.input((2, 3), **ONE), m.constant([6])], **OTHER)])
    m.check(backend)


def test_select_copies_the_stored_integers(m):
    m.operator("SELECT_V2", [m.input((2,), "bool", feed=[0, 1]), m.input((2,), **ONE), m.input((2,), **OTHER)], **ONE)
    m.check()


def test_the_greatest_stored_integer(m):
    m.operator("REDUCE_MAX", [m.input((3, 4), **ONE), m.constant([1])], options("Reducer"), **OTHER)
    m.check(resolver="AUTO")


@pytest.mark.parametrize("scale", [0, 1e-40])
@pytest.mark.parametrize("stored", [ONE, {}], ids=["static", "dynamic"])
def test_a_channel_of_zeros_may_have_no_scale(m, backend, stored, scale):
    x = m.input((1, 1, 1, 4), **stored, feed=[[[[127, 0, 127, 0]]]])
    weights = m.constant(np.reshape([3, 1, 4, 1, 0, 0, 0, 0], (2, 1, 1, 4)), "int8", ([0.01, scale], 0, 0))
    bias = m.constant([7, 9], "int32", ([0.001, 0], 0, 0)) if stored else m.weights((2,))
    m.operator("CONV_2D", [x, weights, bias], options("Conv2D", **WINDOW), **stored)
    (got,), (want,) = m.run(backend), litert_outputs(open_litert(m.content()), m.feeds)
    np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D", "RNN"])
def test_old_converters_marked_int8_weights_as_uint8(m, name):
    shape = (1, 1) if name == "CONV_2D" else ()
    inputs = [m.input((2, *shape, 16)), m.weights((3, *shape, 16), "int8", (0.001, 0)), m.weights((3,))]
    if name == "RNN":
        inputs = [*inputs[:2], m.weights((3, 3), "int8", (0.001, 0)), inputs[2], state := m.tensor((2, 3))]
        m.tensors[state].isVariable = True
    m.operator(name, inputs, options("Conv2D", **WINDOW) if shape else None)
    as_int8 = m.run()
    for tensor in m.tensors:
        tensor.type = schema.TensorType.UINT8 if tensor.quantization else tensor.type
    np.testing.assert_array_equal(m.run(), as_int8)
    np.testing.assert_allclose(as_int8, litert_outputs(open_litert(m.content()), m.feeds), atol=0.03)


def _layer(m, x, weights):
    bias = m.weights((3,), "int32", (x[1][0] * 0.001, 0)) if x[0] != "int16" else -1
    return [m.input((2, 16), *x), m.weights((3, 16), weights, (0.001, 128 * (weights == "uint8"))), bias]


@pytest.mark.parametrize(
    ("name", "inputs", "table", "result"),
    [
        ("FULLY_CONNECTED", lambda m: _layer(m, ("uint8", (0.1, 128)), "uint8"), None, WIDE),
        ("FULLY_CONNECTED", lambda m: _layer(m, ("int16", (0.001, 0)), "int16"), options("FullyConnected"), WIDE),
        ("BATCH_MATMUL", lambda m: [m.input((2, 3, 4), **WIDE), m.input((2, 4, 3), **WIDE)], None, WIDE),
        (
            "MUL",
            lambda m: [m.input((30,), "int16", (2**-15, 0), feed=np.arange(-15, 15) * 2000), 0],
            None,
            {"dtype": "int8", "quantization": (2**-7, 0)},
        ),
        ("PRELU", lambda m: [m.input((30,), **WIDE), m.weights((30,), "int8", (0.01, 0))], None, WIDE),
        (
            "SOFTMAX",
            lambda m: [m.input((3, 4), "int8", (0.02, 3))],
            options("Softmax", beta=1),
            {"dtype": "int16", "quantization": (2**-16, -32768)},
        ),
    ],
)
def test_mixed_types(m, backend, name, inputs, table, result):
    m.operator(name, inputs(m), table, **result)
    m.check(backend, steps=1)


def test_gather_from_a_table_under_a_byte(m, backend):
    table, stored = m.packed([[1, -2], [3, 4]], 4, (0.1, 0)), {"dtype": "int8", "quantization": (0.1, 0)}
    m.operator("GATHER", [table, m.input((2,), "int32", feed=[1, 0])], options("Gather"), **stored)
    assert m.run(backend)[0].tolist() == [[3, 4], [1, -2]]
