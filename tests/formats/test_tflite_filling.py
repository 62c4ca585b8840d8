"""The converters that fill, rearrange and normalize, against LiteRT's reference kernels."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler.passes import optimize
from tests.formats.builder import VALID, Activation, options

INT8 = {"dtype": "int8", "quantization": (0.5, 3)}
STORED = pytest.mark.parametrize("stored", [{}, INT8], ids=["float32", "int8"])


@STORED
@pytest.mark.parametrize(
    ("name", "shape", "constants", "table"),
    [
        ("SPACE_TO_BATCH_ND", (2, 5, 4, 3), [[2, 3], [[1, 0], [2, 3]]], None),
        ("SPACE_TO_BATCH_ND", (2, 5, 3), [[2], [[1, 0]]], None),
        ("BATCH_TO_SPACE_ND", (12, 3, 3, 2), [[2, 3], [[1, 0], [2, 3]]], None),
        ("MIRROR_PAD", (3, 4), [[[2, 1], [0, 3]]], options("MirrorPad", mode=0)),
        ("MIRROR_PAD", (3, 4), [[[3, 1], [0, 4]]], options("MirrorPad", mode=1)),
        ("TILE", (2, 3, 4), [[2, 1, 3]], None),
        ("REVERSE_V2", (2, 3, 4), [[1, 2]], None),
    ],
)
def test_movement(m, backend, stored, name, shape, constants, table):
    m.operator(name, [m.input(shape, **stored), *map(m.constant, constants)], table, **stored)
    m.check(backend)


@STORED
def test_fill(m, backend, stored):
    m.operator("FILL", [m.constant([2, 3]), m.input((), **stored)], **stored)
    m.check(backend)


@pytest.mark.parametrize("stored", [{}, INT8, {"dtype": "bool"}], ids=["float32", "int8", "bool"])
def test_scatter_nd_adds_updates_that_meet(m, backend, stored):
    indices = m.input((3, 2), "int32", feed=[[1, 2], [0, 0], [1, 2]])
    updates = m.input((3, 2), **stored, feed=[[1, 0], [-4, 5], [7, 0]])
    m.operator("SCATTER_ND", [indices, updates, m.constant([2, 3, 2])], **stored)
    m.check(backend)


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float32"), (1, "int32")])
def test_one_hot(m, backend, axis, dtype):
    indices = m.input((2, 3), "int32", feed=[[0, 3, -1], [4, 2, 1]])
    inputs = [indices, m.constant(4), m.input((), dtype), m.constant(-2, dtype)]
    m.operator("ONE_HOT", inputs, options("OneHot", axis=axis), dtype=dtype)
    m.check(backend)


@pytest.mark.parametrize("name", ["REDUCE_ANY", "REDUCE_ALL"])
def test_truth_values(m, backend, name):
    x = m.input((3, 2), "bool", feed=[[0, 0], [0, 1], [1, 1]])
    m.operator(name, [x, m.constant([-1])], options("Reducer", keepDims=True), dtype="bool")
    m.check(backend)


def test_atan2(m, backend):
    m.operator("ATAN2", [m.input((3, 7)), m.input((3, 7))])
    m.check(backend)


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_right_shift(m, backend, dtype):
    m.operator("RIGHT_SHIFT", [m.input((3, 8), dtype), m.constant(np.arange(8), dtype)], dtype=dtype)
    m.check(backend)


def test_l2_normalization(m, backend):
    m.operator("L2_NORMALIZATION", [m.input((3, 2), feed=[[3, -4], [0, 0], [1e-7, 2e-7]])], options("L2Norm"))
    m.check(backend)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 128)])
def test_quantized_l2_normalization(m, backend, dtype, zero):
    x = m.input((2, 3, 9), dtype, (0.1, zero + 5))
    m.operator("L2_NORMALIZATION", [x], options("L2Norm"), dtype=dtype, quantization=(1 / 128, zero))
    m.check(backend, steps=1)


def test_local_response_normalization(m, backend):
    table = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.6)
    m.operator("LOCAL_RESPONSE_NORMALIZATION", [m.input((2, 2, 3, 9))], table)
    # LiteRT's reference kernel leaves the window's last channel out. Its usual kernel does not.
    m.check(backend, resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES")


@STORED
def test_a_convolution_between_blocks_runs_as_a_dilated_one(m, backend, stored):
    block = m.constant([2, 3])
    y = m.operator(
        "SPACE_TO_BATCH_ND", [m.input((1, 7, 8, 2), **stored), block, m.constant([[2, 3], [3, 4]])], **stored
    )
    weights = m.weights((3, 3, 3, 2), *(("int8", (0.001, 0)) if stored else ()))
    bias = m.weights((3,), *(("int32", (0.0005, 0)) if stored else ()))
    table = options("Conv2D", padding=VALID, strideH=1, strideW=1, fusedActivationFunction=Activation.RELU)
    y = m.operator("CONV_2D", [y, weights, bias], table, **stored)
    m.operator("BATCH_TO_SPACE_ND", [y, block, m.constant([[0, 1], [0, 1]])], **stored)
    m.check(backend, steps=1)
    assert [node.op for node in optimize(lw.read(m.content())).nodes] == ["conv2d", "relu"]


def test_negative_margins_are_refused(m):
    m.operator("MIRROR_PAD", [m.input((3,)), m.constant([[-1, 1]])], options("MirrorPad"))
    with pytest.raises(lw.ModelFormatError, match="must not be negative"):
        lw.read(m.content())
