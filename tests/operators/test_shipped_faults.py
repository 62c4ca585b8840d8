"""Kinds of fault that other engines have shipped, each with a small input and a literal answer.

That of old TFLite files is `test_the_larger_code_counts`, in `formats/test_tflite_structure.py`.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.gemm.storing import Layout, store_elements
from lanewise.simd.targets import HOST_FAMILY
from lanewise.simd.types import f32
from tests import answers
from tests.runtime.graphs import graph_of
from tests.samples import weights

WHOLE = lw.Quantization(1.0)
DENORMAL = np.float32(1e-40)


def floats(values, shape=-1):
    return np.array(values, np.float32).reshape(shape)


@pytest.fixture
def result(backend):
    """What `compute` gives for an array, in a graph that has been through the passes."""

    def run(compute, x, quantization=None):
        graph = graph_of(compute, x.dtype, quantization, x=x.shape)
        return lw.Runtime(graph, threads=1, backends=[backend]).run(x)["y"]

    return run


def test_one_tensor_as_both_operands_of_a_product(result):
    y = result(lambda x: ops.matmul(r := ops.transpose(x, (0, 3, 1, 2)), r), floats(range(1, 9), (1, 2, 2, 2)))
    assert y.ravel().tolist() == [16, 24, 40, 64, 28, 40, 60, 88]


def test_no_rewrite_drops_a_broadcast(result):
    y = result(lambda x: ops.minimum(floats([-2, -1, 0, 1, 2], (1, 5)), ops.multiply(x, 0)), floats(range(20), (4, 5)))
    assert y.tolist() == [[-2, -1, 0, 0, 0]] * 4


def test_axes_of_size_one_are_merged_rightly(result):
    y = result(lambda x: ops.transpose(x, (0, 2, 3, 1)), floats([1, 2, 3, 4], (2, 2, 1, 1)))
    assert (y.shape, y.ravel().tolist()) == ((2, 1, 1, 2), [1, 2, 3, 4])


def test_zero_padding_is_not_folded_into_max_pooling(result):
    y = result(lambda x: ops.max_pool2d(ops.pad(x, (0, 1, 1, 0)), 3, stride=2), floats([-1] * 16, (1, 4, 4, 1)))
    assert y.ravel().tolist() == [0, 0, 0, -1]


@pytest.mark.parametrize(
    ("x", "depth", "total"), [(np.uint8(255), 64, 2_072_640), (np.int16(32767), 1024, 4_261_282_816)]
)
def test_integer_sums_neither_saturate_nor_wrap(x, depth, total, result):
    matrix, steps = lw.Quantized(np.full((depth, 2), 127, np.int8), WHOLE), lw.Quantization(total / 200)
    y = result(lambda x: ops.matmul(x, matrix, quantization=steps), np.full((2, depth), x), WHOLE)
    assert y.tolist() == [[200, 200]] * 2


@pytest.mark.parametrize("side", [33, 34], ids=["as a mean", "as a window"])
def test_a_large_average_of_bytes(side, result):
    y = result(lambda x: ops.average_pool2d(x, 33, stride=1), np.full((1, side, side, 1), 255, np.uint8), WHOLE)
    assert y.ravel().tolist() == [255] * (side - 32) ** 2


def test_a_mean_over_the_channels_is_not_one_over_the_image(result):
    y = result(lambda x: ops.mean(x, 3, keepdims=True), np.arange(27, dtype=np.int8).reshape(1, 3, 3, 3), WHOLE)
    assert (y.shape, y.ravel().tolist()) == ((1, 3, 3, 1), list(range(1, 27, 3)))


def test_an_input_that_is_set_once_serves_twice(backend):
    graph = graph_of(lambda x: ops.negative(ops.cumsum(ops.square(x))), x=(4,))
    runtime, x, y = lw.Runtime(graph, backends=[backend]), floats([1, 2, 3, 4]), floats([0] * 4)
    runtime.setup({"x": x, "y": y})
    for _ in range(2):
        runtime.invoke()
        assert (x.tolist(), y.tolist()) == ([1, 2, 3, 4], [-1, -5, -14, -30])


def test_a_variance_does_not_cancel(result):
    assert_array_equal(result(ops.layer_norm, floats([1234] * 256)), np.zeros(256))


def test_a_tie_across_lanes_goes_to_the_first(result):
    assert result(ops.argmin, floats([0] * 4 + [-1] * 12)) == 4


OBLONG = {"stride": (2, 3), "padding": ((1, 0), (2, 3))}
WINDOWS = {
    "conv2d": {"weights": weights(4, 2, 5, 3), "dilation": (3, 1), **OBLONG},
    "depthwise_conv2d": {"weights": weights(1, 2, 5, 3), "dilation": (3, 1), **OBLONG},
    "conv_transpose2d": {"weights": weights(4, 2, 5, 3), "stride": (1, 2), "padding": ((1, 0), (2, 3))},
    "max_pool2d": {"window": (2, 5), **OBLONG},
    "average_pool2d": {"window": (2, 5), **OBLONG},
}


@pytest.mark.parametrize("name", WINDOWS)
def test_height_and_width_are_not_swapped(name, result, rng):
    x = rng.standard_normal((1, 7, 10, 3), np.float32)
    y = result(lambda x: getattr(ops, name)(x, **WINDOWS[name]), x)
    assert_allclose(y, getattr(answers, name)(x, **WINDOWS[name]), atol=1e-5)


@pytest.mark.skipif(HOST_FAMILY != "x86", reason="only x86 flushes")
def test_denormal_weights_count_as_zero_and_so_take_no_slow_path():
    """A CPU that took the slow path would give 1e-10 for each product."""
    matrix = np.full((5, 7), DENORMAL)
    y = ops.fully_connected(np.full((3, 7), 1e30, np.float32), matrix, backends=["native"])
    assert not y.any()


@pytest.mark.parametrize("garbage", [DENORMAL, np.float32(np.nan)])
def test_what_an_arena_held_before_reaches_no_lane(garbage, rng):
    def layers(x):
        return ops.softmax(ops.conv2d(ops.conv2d(x, weights(5, 3, 3, 3), padding=1), weights(3, 1, 1, 5)))

    workspace, x = lw.Workspace(), rng.standard_normal((1, 5, 5, 3), np.float32)
    runtime = lw.Runtime(graph_of(layers, x=x.shape), threads=1, backends=["native"], workspace=workspace)
    (arena,) = workspace._idle
    arena[...] = 0
    expected = runtime.run(x)["y"]
    arena.view(np.float32)[...] = garbage
    assert runtime.run(x)["y"].tobytes() == expected.tobytes()


def test_the_lanes_that_pad_packed_weights_are_zeros():
    constants = Constants(0)
    constants._free = np.full(1024, 0xFF, np.uint8)
    packed = store_elements(np.ones((3, 2), np.float32), [f32], Layout(8, 8), constants).base.data.view(np.float32)
    assert packed.tolist() == [1, 1, 1, 0, 0, 0, 0, 0] * 2
