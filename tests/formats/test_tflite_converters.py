"""Each converter against LiteRT's reference kernels."""

import struct

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import SAME, VALID, Activation, options, schema

PADDINGS = pytest.mark.parametrize("padding", [SAME, VALID], ids=["same", "valid"])
STRIDES = {"strideH": 2, "strideW": 3}


@pytest.mark.parametrize(
    "name",
    [
        *("ABS", "CEIL", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "ROUND", "SQUARE", "TANH"),
        *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"),
    ],
)
def test_unary(m, backend, name):
    m.operator(name, [m.input((9,), feed=[-7, -2.5, -1.5, -0.3, 0, 0.5, 1.5, 2.7, 7])])
    m.check(backend)


@pytest.mark.parametrize("name", ["LOG", "RSQRT", "SQRT"])
def test_unary_of_positive_numbers(m, backend, name):
    m.operator(name, [m.input((3,), feed=[0.3, 1, 7])])
    m.check(backend)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("GELU", options("Gelu")),
        ("GELU", options("Gelu", approximate=True)),
        ("LEAKY_RELU", options("LeakyRelu", alpha=0.3)),
        ("SOFTMAX", options("Softmax", beta=0.7)),
    ],
)
def test_unary_with_options(m, backend, name, table):
    m.operator(name, [m.input((2, 3, 11))], table)
    m.check(backend)


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE"])
def test_binary(m, backend, name):
    m.operator(name, [m.input((2, 3, 4, 5)), m.weights((3, 1, 5))])
    m.check(backend)


@pytest.mark.parametrize(
    ("kind", "activation"), [("Add", "RELU"), ("Sub", "RELU6"), ("Mul", "RELU_N1_TO_1"), ("Div", "RELU6")]
)
def test_fused_activation(m, backend, kind, activation):
    table = options(kind, fusedActivationFunction=getattr(Activation, activation))
    m.operator(kind.upper(), [m.input((40, 1)), m.input((5,))], table)
    m.check(backend)


def test_fused_tanh(m, backend):
    """LiteRT's kernels skip it, so NumPy judges."""
    m.operator("ADD", [m.input((5,)), m.input((5,))], options("Add", fusedActivationFunction=Activation.TANH))
    np.testing.assert_allclose(m.run(backend)[0], np.tanh(sum(m.feeds)), atol=1e-5)


@PADDINGS
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("geometry", [STRIDES, {"strideH": 1, "strideW": 1, "dilationHFactor": 3}])
def test_conv2d(m, backend, padding, groups, geometry):
    table = options("Conv2D", padding=padding, fusedActivationFunction=Activation.RELU, **geometry)
    m.operator("CONV_2D", [m.input((2, 9, 8, 4)), m.weights((6, 2, 3, 4 // groups)), m.weights((6,))], table)
    m.check(backend)


@PADDINGS
@pytest.mark.parametrize("geometry", [STRIDES, {"strideH": 1, "strideW": 1, "dilationWFactor": 2}])
def test_depthwise_conv2d(m, backend, padding, geometry):
    table = options(
        "DepthwiseConv2D", padding=padding, depthMultiplier=2, fusedActivationFunction=Activation.RELU6, **geometry
    )
    m.operator("DEPTHWISE_CONV_2D", [m.input((2, 9, 8, 3)), m.weights((1, 2, 3, 6)), m.weights((6,))], table)
    m.check(backend)


@pytest.mark.parametrize(
    ("padding", "window", "size"),
    [
        (SAME, (3, 5), (6, 12)),
        (SAME, (4, 5), (5, 10)),
        (SAME, (1, 2), (6, 11)),
        (VALID, (3, 4), (7, 13)),
        (VALID, (3, 4), (8, 15)),
    ],
)
@pytest.mark.parametrize("signature", [None, [-1, -1, -1, 2]])
def test_transpose_conv(m, backend, padding, window, size, signature):
    table = options("TransposeConv", padding=padding, fusedActivationFunction=Activation.RELU, **STRIDES)
    x, weights = m.input((1, 3, 4, 2), signature=signature), m.weights((5, *window, 2))
    bias = [m.weights((5,))] if signature else []
    m.operator("TRANSPOSE_CONV", [m.constant([1, *size, 5]), weights, x, *bias], table)
    m.check(backend)


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 9)), (2, (9, 10))], ids=["same", "valid"])
def test_mediapipe_transposed_convolution(m, backend, padding, size):
    """Only LiteRT's XNNPACK delegate has this operator."""
    inputs = [m.input((1, 4, 3, 2)), m.weights((5, 3, 4, 2)), m.weights((5,))]
    m.operator("Convolution2DTransposeBias", inputs, struct.pack("<3i", padding, 3, 2), shape=(1, *size, 5))
    m.check(backend, resolver="AUTO")


@pytest.mark.parametrize(
    ("shape", "keep"), [((3, 6), False), ((2, 2, 3), False), ((4, 3), False), ((6,), False), ((2, 3, 6), True)]
)
def test_fully_connected(m, backend, shape, keep):
    table = options("FullyConnected", keepNumDims=keep, fusedActivationFunction=Activation.RELU)
    m.operator("FULLY_CONNECTED", [m.input(shape), m.weights((5, 6)), -1 if keep else m.weights((5,))], table)
    m.check(backend)


def test_float16_weights_are_folded(m, backend):
    weights = m.operator("DEQUANTIZE", [m.weights((5, 6), "float16")], shape=(5, 6))
    m.operator("FULLY_CONNECTED", [m.input((2, 6)), weights], options("FullyConnected"))
    m.check(backend)
    assert [node.op for node in lw.read(m.content()).nodes] == ["convert", "fully_connected"]
    assert [entry.node.op for entry in lw.load(m.content(), backends=[backend]).placements] == ["fully_connected"]


@PADDINGS
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pooling(m, backend, name, padding):
    window = {"filterHeight": 3, "filterWidth": 4}
    table = options("Pool2D", padding=padding, fusedActivationFunction=Activation.RELU, **window, **STRIDES)
    m.operator(name, [m.input((2, 8, 10, 3))], table)
    m.check(backend)


@pytest.mark.parametrize("size", [(11, 3), (1, 14)])
@pytest.mark.parametrize("flags", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
@pytest.mark.parametrize(
    ("name", "kind"), [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")]
)
def test_resize(m, backend, name, kind, flags, size):
    m.operator(name, [m.input((2, 4, 7, 3)), m.constant(size)], options(kind, **flags))
    m.check(backend)


@pytest.mark.parametrize(("axes", "keep"), [([1, 2], True), ([-1, 0, 3], False), (2, False), ([], False)])
@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MIN", "REDUCE_MAX"])
def test_reduction(m, backend, name, axes, keep):
    m.operator(name, [m.input((2, 3, 4, 5)), m.constant(axes)], options("Reducer", keepDims=keep))
    m.check(backend)


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_a_scalar_is_reduced_along_any_axis(m, name):
    m.operator(name, [m.input(()), m.constant([0])], options("Reducer"))
    m.check()


@pytest.mark.parametrize("signature", [None, [-1, -1, -1]])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_mean_of_integers(m, backend, dtype, signature):
    x = m.input((9, 3, 2), dtype, signature=signature)
    m.operator("MEAN", [x, m.constant([1, 2])], options("Reducer", keepDims=True), dtype=dtype)
    m.check(backend)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_pad(m, backend, dtype):
    m.operator("PAD", [m.input((2, 3, 4)), m.constant([[0, 1], [2, 0], [1, 3]], dtype)])
    m.check(backend)


@pytest.mark.parametrize("stored", ["float32", "float16"])
def test_pad_with_a_value(m, backend, stored):
    value = m.constant(-1.5, stored)
    value = value if stored == "float32" else m.operator("DEQUANTIZE", [value])
    m.operator("PADV2", [m.input((2, 3)), m.constant([[0, 1], [2, 0]]), value])
    m.check(backend)


def test_slice(m, backend):
    m.operator("SLICE", [m.input((3, 4, 5)), m.constant([1, 0, 2]), m.constant([2, 3, -1])])
    m.check(backend)


@pytest.mark.parametrize(
    ("begin", "end", "strides", "masks"),
    [
        ([1, -3, 0], [3, 99, -1], [1, 1, 2], {}),
        ([2, 3, -1], [0, -99, 1], [-1, -2, -3], {}),
        ([1, 1, 1], [2, 2, 2], [1, -1, 1], {"beginMask": 3, "endMask": 6}),
        ([1, 0, -1], [2, 3, 0], [1, 1, 1], {"shrinkAxisMask": 5}),
        ([1, 2, 3], [2, 3, 4], [1, 1, 1], {"shrinkAxisMask": 7}),
        ([1], [2], [1], {}),
        ([0, 1], [0, 4], [1, 2], {"ellipsisMask": 1}),
        ([1, 0, 1, 0], [3, 0, 3, 5], [1, 1, 1, 1], {"newAxisMask": 2}),
        ([1, 1, 2], [2, 2, 2], [1, 1, 1], {"offset": True}),
        ([-2, -9, 9], [2, 2, -2], [1, 1, -1], {"offset": True}),
        ([2, 2, 1], [2, -2, 2], [1, -1, 1], {"offset": True, "beginMask": 3}),
    ],
)
def test_strided_slice(m, backend, begin, end, strides, masks):
    bounds = map(m.constant, (begin, end, strides))
    m.operator("STRIDED_SLICE", [m.input((3, 4, 5)), *bounds], options("StridedSlice", **masks))
    m.check(backend)


def test_offsets_after_an_ellipsis_and_a_new_axis(m):
    table = options("StridedSlice", ellipsisMask=1, newAxisMask=4, offset=True)
    bounds = map(m.constant, ([0, -3, 0, -2], [0, 2, 0, 2], [1, 1, 1, 1]))
    m.operator("STRIDED_SLICE", [m.input((2, 3, 4, 5), signature=[-1] * 4), *bounds], table)
    np.testing.assert_array_equal(m.run()[0], m.feeds[0][..., 1:3, None, 3:], strict=True)


def test_an_offset_may_run_back_past_the_front(m):
    m.operator(
        "STRIDED_SLICE", [m.input((5,)), *map(m.constant, ([2], [-3], [-1]))], options("StridedSlice", offset=True)
    )
    np.testing.assert_array_equal(m.run()[0], m.feeds[0][2::-1], strict=True)


def test_strided_slice_with_every_kind_of_index(m, backend):
    table = options("StridedSlice", shrinkAxisMask=1, newAxisMask=2 | 16, ellipsisMask=4)
    bounds = map(m.constant, ([1, 0, 0, 1, 0], [2, 0, 0, 4, 0], [1, 1, 1, 2, 1]))
    m.operator("STRIDED_SLICE", [m.input((2, 3, 4, 5)), *bounds], table)
    np.testing.assert_array_equal(m.run(backend)[0], m.feeds[0][1, None, ..., 1:4:2, None], strict=True)


@pytest.mark.parametrize(("axis", "count"), [(1, 3), (-1, 2), (0, 1)])
def test_split(m, backend, axis, count):
    m.operator("SPLIT", [m.constant(axis), m.input((2, 6, 4))], options("Split", numSplits=count), count=count)
    m.check(backend)


@pytest.mark.parametrize("sizes", [[1, 2, 4], [2, -1, 1], [-1, 2, 3], [3, -1], [-1, 0], [7]])
def test_split_v(m, backend, sizes):
    inputs = [m.input((2, 7, 3)), m.constant(sizes), m.constant(-2)]
    m.operator("SPLIT_V", inputs, options("SplitV", numSplits=len(sizes)), count=len(sizes))
    m.check(backend)


def test_concatenation(m, backend):
    x = m.input((2, 3, 4))
    m.operator("CONCATENATION", [x, m.weights((2, 1, 4)), x], options("Concatenation", axis=-2))
    m.check(backend)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_pack(m, backend, axis):
    m.operator("PACK", [m.input((2, 4)) for _ in range(3)], options("Pack", valuesCount=3, axis=axis))
    m.check(backend)


@pytest.mark.parametrize(("axis", "count"), [(0, 2), (1, 3), (-1, 4)])
def test_unpack(m, backend, axis, count):
    m.operator("UNPACK", [m.input((2, 3, 4))], options("Unpack", num=count, axis=axis), count=count)
    m.check(backend)


@pytest.mark.parametrize(
    ("shape", "new"), [((2, 3, 4), [2, -1]), ((2, 3, 4), [4, 6]), ((1, 1), []), ((0, 4, 3), [0, -1, 2])]
)
@pytest.mark.parametrize("where", ["tensor", "options"])
def test_reshape(m, backend, shape, new, where):
    if where == "tensor":
        m.operator("RESHAPE", [m.input(shape), m.constant(new)])
    else:
        m.operator("RESHAPE", [m.input(shape)], options("Reshape", newShape=new or [0]))
    m.check(backend)


@pytest.mark.parametrize("axes", [[], [0], [-1, 2]])
def test_squeeze(m, backend, axes):
    m.operator("SQUEEZE", [m.input((1, 3, 1, 4, 1))], options("Squeeze", squeezeDims=axes))
    m.check(backend)


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_expand_dims(m, backend, axis):
    m.operator("EXPAND_DIMS", [m.input((3, 4)), m.constant(axis)])
    m.check(backend)


def test_transpose(m, backend):
    m.operator("TRANSPOSE", [m.input((2, 3, 4, 5)), m.constant([3, 0, 2, 1])])
    m.check(backend)


@pytest.mark.parametrize("block_size", [1, 2])
@pytest.mark.parametrize(("name", "kind"), [("SPACE_TO_DEPTH", "SpaceToDepth"), ("DEPTH_TO_SPACE", "DepthToSpace")])
def test_blocks(m, backend, name, kind, block_size):
    m.operator(name, [m.input((2, 4, 6, 8))], options(kind, blockSize=block_size))
    m.check(backend)


@pytest.mark.parametrize(
    ("source", "result"), [("uint8", "float32"), ("float32", "int32"), ("int32", "uint8"), ("int64", "float32")]
)
def test_cast(m, backend, source, result):
    m.operator("CAST", [m.input((40,), source)], dtype=result)
    m.check(backend)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "int32") for name in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "MAXIMUM")), ("FLOOR_DIV", "float32")],
)
def test_arithmetic_that_rounds_to_integers(m, backend, name, dtype):
    m.operator(name, [m.input((9, 4), dtype), m.constant([48, -7, 1, 3], dtype)], dtype=dtype)
    m.check(backend)


@pytest.mark.parametrize(
    ("axis", "stored", "dtype"),
    [(1, ("int8", (0.5, 3)), "int32"), (-1, ("uint8", (0.5, 3)), "int64"), (0, (), "int32")],
)
@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_index_of_an_extreme(m, backend, kind, axis, stored, dtype):
    table = options(f"Arg{kind}", outputType=getattr(schema.TensorType, dtype.upper()))
    m.operator(f"ARG_{kind.upper()}", [m.input((3, 90, 21), *stored), m.constant(axis)], table, dtype=dtype)
    m.check(backend)


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_gather_nd(m, backend, dtype):
    indices = m.input((2, 1, 2), dtype, feed=[[[1, 2]], [[0, 3]]])
    m.operator("GATHER_ND", [m.input((2, 4, 5), "int8", (0.5, 3)), indices], dtype="int8", quantization=(0.5, 3))
    m.check(backend)


@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
def test_batch_matmul(m, backend, adj_x, adj_y):
    a, b = m.input((2, 1, 5, 3) if adj_x else (2, 1, 3, 5)), m.input((4, 6, 5) if adj_y else (4, 5, 6))
    m.operator("BATCH_MATMUL", [a, b], options("BatchMatMul", adjX=adj_x, adjY=adj_y))
    m.check(backend)
