"""Where LiteRT decides a tie, or rounds in a way of its own, an imported model gives the very same integers."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import lanewise as lw
from tests.formats.builder import SAME, VALID, Activation, litert_outputs, open_litert, options

STORED = [("int8", (0.037, -7)), ("uint8", (0.5, 131)), ("int16", (0.01, 0))]
MODES = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]


def check_against_default(m, backend):
    """XNNPACK takes an operator only if its result's shape is declared."""
    (result,) = litert_outputs(open_litert(m.content()), m.feeds)
    m.tensors[m.subgraph.outputs[0]].shape = list(result.shape)
    m.check(backend, resolver="AUTO")


@pytest.mark.parametrize(("dtype", "quantization"), STORED)
@pytest.mark.parametrize(
    ("window", "padding", "activation"),
    [((2, 2), VALID, Activation.NONE), ((3, 4), SAME, Activation.RELU), ((6, 7), VALID, Activation.NONE)],
)
def test_average_pool(m, backend, dtype, quantization, window, padding, activation):
    table = options("Pool2D", padding=padding, strideH=1, strideW=2, fusedActivationFunction=activation)
    table.filterHeight, table.filterWidth = window
    x = m.input((9, 6, 7, 19), dtype, quantization)
    m.operator("AVERAGE_POOL_2D", [x], table, dtype=dtype, quantization=quantization)
    m.check(backend)


def test_average_pool_tells_a_tie_from_what_float32_takes_for_one(m, backend):
    x, stored = np.full((1, 40, 40, 4), 30000), {"dtype": "int16", "quantization": (0.1, 0)}
    x[0, 0, 0] += [799, 800, 801, -800]
    table = options("Pool2D", padding=VALID, strideH=1, strideW=1, filterHeight=40, filterWidth=40)
    m.operator("AVERAGE_POOL_2D", [m.input(x.shape, **stored, feed=x)], table, **stored)
    assert m.run(backend)[0].ravel().tolist() == [30000, 30001, 30001, 30000]
    m.check(backend)


@pytest.mark.parametrize(("dtype", "quantization"), STORED[:2])
@pytest.mark.parametrize(("name", "axes"), [("MEAN", [1, 2]), ("MEAN", [3]), ("SUM", [1])])
def test_means_and_sums(m, backend, dtype, quantization, name, axes):
    x, result = m.input((20, 2, 2, 6), dtype, quantization), (2 * quantization[0], quantization[1])
    m.operator(name, [x, m.constant(axes)], options("Reducer"), dtype=dtype, quantization=result)
    check_against_default(m, backend)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_nearest_pixels(m, backend, mode):
    size = m.input((2,), "int32", feed=[1, 1])
    m.operator("RESIZE_NEAREST_NEIGHBOR", [m.input((1, 1, 1, 1)), size], options("ResizeNearestNeighbor", **mode))
    for old, new in [((416, 26), (320, 22)), ((14, 2), (46, 83)), ((27, 28), (45, 1)), ((2, 30), (41, 58))]:
        m.operators[0].inputs[1] = m.constant(new)
        m.check(backend, feeds=[m.feeds[0], np.arange(np.prod(old), dtype="float32").reshape(1, *old, 1)])


@pytest.mark.parametrize(("dtype", "quantization"), STORED)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_bilinear_halves(m, backend, dtype, quantization, mode):
    x, size = m.input((1, 5, 5, 9), dtype, quantization), [9, 17] if "alignCorners" in mode else [10, 20]
    table = options("ResizeBilinear", **mode)
    m.operator("RESIZE_BILINEAR", [x, m.constant(size)], table, dtype=dtype, quantization=quantization)
    check_against_default(m, backend)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_bilinear_positions_in_int16(m, backend, mode):
    stored, table = {"dtype": "int16", "quantization": (0.01, 0)}, options("ResizeBilinear", **mode)
    m.operator("RESIZE_BILINEAR", [m.input((1, 16, 16, 3), **stored), m.constant([21, 23])], table, **stored)
    m.check(backend, steps=1)


@pytest.mark.parametrize("scales", [(1 / 32, 1 / 16), (1 / 16, 1 / 4), (0.05, 0.137), (0.093, 0.021)])
@pytest.mark.parametrize(
    "name", ["QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "ABS", "HARD_SWISH", "LEAKY_RELU", "SQRT", "LOG"]
)
def test_functions_of_a_byte(m, backend, name, scales):
    x = m.input((256,), "int8", (scales[0], -128 if name == "SQRT" else -9), feed=np.arange(-128, 128))
    table = options("LeakyRelu", alpha=0.25) if name == "LEAKY_RELU" else None
    m.operator(name, [x], table, dtype="int8", quantization=(scales[1], 5))
    check_against_default(m, backend)


@pytest.mark.parametrize("name", ["ELU", "GELU"])
def test_halves_on_the_straight_part_of_an_activation(m, backend, name):
    x = m.input((100,), "int8", (0.25, -30), feed=np.arange(100))
    m.operator(name, [x], dtype="int8", quantization=(0.5, 5))
    m.check(backend)


def test_a_function_that_litert_rounds_as_usual_needs_no_table(m):
    x = m.operator("QUANTIZE", [m.input((4,), "uint8", (0.1, 130))], dtype="int8", quantization=(0.1, 2))
    m.operator("RELU6", [x], dtype="int8", quantization=(0.1, 2))
    assert [node.op for node in lw.read(m.content()).nodes] == ["convert", "clamp"]


def add_layer_with_spec(m, spec, shape=(2, 3, 64), **fields):
    x = m.random(shape) * 2.0 ** m.rng.integers(-6, 6, (*shape[:-1], 1))
    x[0, 0, :32], x[1, 0, :32] = 0, np.arange(-16, 16) / 16 * 7
    weights = m.packed(m.rng.integers(-2, 2, (5, 64)), 2, (np.arange(1, 6) / 8, 0, 0))
    table = options("FullyConnected", quantSpec=list(flexbuffers.Dumps(spec)), **fields)
    m.operator("FULLY_CONNECTED", [m.input(shape, feed=x), weights, m.weights((5,))], table)


@pytest.mark.parametrize(
    ("dilation", "fields"), [(0.0, {}), (1.5, {"keepNumDims": True, "fusedActivationFunction": Activation.RELU})]
)
def test_quant_spec(m, backend, dilation, fields):
    add_layer_with_spec(m, {"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": dilation}, **fields)
    m.check(backend)


@pytest.mark.parametrize(
    ("spec", "error"),
    [({"spec": "another"}, lw.UnsupportedError), ({"spec": "cint2_fp32_int4_e8m0_drq"}, lw.ModelFormatError)],
)
def test_a_quant_spec_that_litert_refuses(m, spec, error):
    add_layer_with_spec(m, spec)
    with pytest.raises(error, match="quant_spec"):
        lw.read(m.content())
