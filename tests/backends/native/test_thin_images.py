"""Lowerings take short cuts where a size, a stride or a window is 1. These are all the ways in which those meet."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.guards import guarded

CHANNELS = 5
AXES = [
    (size, taps, stride, dilation)
    for size, (taps, dilation), stride in itertools.product((1, 4), ((1, 1), (2, 1), (3, 2)), (1, 2, 3))
]


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def bytes_of(*shape):
    return lw.Quantized(whole_numbers(*shape).astype(np.int8), lw.Quantization(1.0))


LAYERS = {
    "conv2d": lambda x, taps, **given: ops.conv2d(x, whole_numbers(3, *taps, CHANNELS), **given),
    "conv2d of bytes": lambda x, taps, **given: ops.conv2d(
        ops.convert(x, "int8", quantization=lw.Quantization(1.0)),
        bytes_of(3, *taps, CHANNELS),
        quantization=lw.Quantization(1.0),
        **given,
    ),
    "depthwise_conv2d": lambda x, taps, **given: ops.depthwise_conv2d(x, whole_numbers(1, *taps, CHANNELS), **given),
    "conv_transpose2d": lambda x, taps, **given: ops.conv_transpose2d(x, whole_numbers(3, *taps, CHANNELS), **given),
    "max_pool2d": ops.max_pool2d,
}
"""On small whole numbers, each is exact."""


def check(layer, down, across, padding):
    size, taps, stride, dilation = zip(down, across, strict=True)
    x, graph = whole_numbers(2, *size, CHANNELS), lw.Graph()
    graph.output("y", layer(graph.input("x", x.shape), taps, stride=stride, dilation=dilation, padding=padding))
    expected, actual = (lw.Runtime(graph, backends=[b]).run(x)["y"] for b in ("reference", guarded(host.current())))
    np.testing.assert_array_equal(actual, expected, f"{down} by {across}, {padding}", strict=True)


@pytest.mark.parametrize("name", ["conv2d", "conv2d of bytes"])
def test_a_stride_across_an_image_that_is_one_pixel_wide(name):
    check(LAYERS[name], (7, 1, 1, 1), (1, 1, 3, 1), "valid")


@pytest.mark.sweep
@pytest.mark.parametrize("down", AXES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_pair_of_axes(name, down):
    for across in AXES:
        check(LAYERS[name], down, across, "same")
