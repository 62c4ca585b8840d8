"""Winograd's method on 8-bit tensors, which must give the very integers of the direct convolution."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.backends.native.ops.products import winograd
from lanewise.simd.targets import TARGETS as ALL_TARGETS
from tests.backends.native.test_winograd import TARGETS, side  # noqa: F401
from tests.guards import GuardedBackend
from tests.samples import bits, raw

sweep = pytest.mark.sweep


def layer(shape, dtype, zero_point, filters, bias=None, scale=0.1, padding="same"):
    graph = lw.Graph()
    x = graph.input("x", shape, dtype, quantization=lw.Quantization(1.0, zero_point))
    result = lw.Quantization(scale, 3)
    graph.output("y", ops.conv2d(x, filters, bias, padding=padding, quantization=result))
    return graph


def kernel_of_exact_run(graph, x, backend="native", threads=1):
    runtime = lw.Runtime(graph, threads=threads, backends=[backend])
    expected = raw(lw.Runtime(graph, backends=["reference"]).run(x)["y"])
    np.testing.assert_array_equal(raw(runtime.run(x)["y"]), expected)
    assert len(np.unique(expected)) > 1
    return lw.Runtime(graph, backends=["native"]).profile(x, runs=1)[0].kernel


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "outputs", "dtype", "zero_point", "padding"),
    [
        ((2, 9, 14, 19), 45, "int8", -128, "same"),
        pytest.param((1, 1, 3, 16), 3, "uint8", 255, "same", marks=sweep),
        pytest.param((1, 30, 27, 64), 80, "uint8", 121, "valid", marks=sweep),
        pytest.param((3, 5, 4, 131), 72, "int8", 127, ((0, 4), (3, 1)), marks=sweep),
        pytest.param((None, None, None, 24), 20, "int8", 5, "same", marks=sweep),
    ],
    ids=str,
)
def test_layers_equal_the_reference(shape, outputs, dtype, zero_point, padding, side, target):  # noqa: F811
    scales = np.linspace(1, 2, outputs, dtype=np.float32) / 2**16
    filters = lw.Quantized(bits((outputs, 3, 3, shape[3]), "int8"), lw.Quantization(scales, 0, axis=0))
    graph = layer(shape, dtype, zero_point, filters, bits((outputs,), "int32") >> 16, padding=padding)
    x = bits([size or 7 for size in shape], dtype)
    assert kernel_of_exact_run(graph, x, GuardedBackend(target), threads=2) == "winograd"


@pytest.mark.parametrize(
    ("weight", "inputs", "bias", "tile"),
    [
        (227, 64, 0, 4),  # both the int16 filters and the 26 bits of the sums are nearly full
        pytest.param(227, 65, 0, 2, marks=sweep),
        pytest.param(228, 64, 0, 2, marks=sweep),
        pytest.param(255, 918, 0, None, marks=sweep),
        pytest.param(227, 64, 2**31 - 2**24, None, marks=sweep),
    ],
)
def test_the_extremes_of_each_range(weight, inputs, bias, tile, monkeypatch):
    """The filters have every pattern of signs that a transform has, and so have the images."""
    monkeypatch.setattr(winograd, "_cycles", lambda node, transform, target: -float(transform.side))
    taps, lines = [(1, 1, 1), (1, -1, 1)], [(0,) * 6, (1,) * 6, (0, 1, 1, 0, 0, 0), (1, 0) * 3, (1, 1, 0, 0, 1, 1)]
    signs = np.array([np.outer(a, b) for a, b in itertools.product(taps, repeat=2)]).clip(min=0)
    filters = np.repeat(signs[..., None] * weight, inputs, axis=3).astype(np.uint8)
    images = np.array([np.equal.outer(a, b) for a, b in itertools.product(lines, repeat=2)])
    x = np.repeat(images[..., None] * 255, inputs, axis=3).astype(np.uint8)
    stored = lw.Quantized(filters, lw.Quantization(1.0))
    graph = layer(x.shape, "uint8", 0, stored, np.full(4, bias, np.int32), weight * inputs * 10.0 + bias / 128, "valid")
    transform = winograd.best_transform(graph.nodes[0], ALL_TARGETS["avx2"])
    assert (transform and transform.side) == tile
    assert kernel_of_exact_run(graph, x, NativeBackend()) == ("winograd" if tile else "gemm")


def test_the_choice_follows_the_target():
    filters = lw.Quantized(bits((64, 3, 3, 64), "int8"), lw.Quantization(0.01))
    (node,) = layer((1, 56, 56, 64), "int8", 0, filters).nodes
    chosen = {name for name, target in ALL_TARGETS.items() if winograd.WinogradConvolution.is_faster(node, target)}
    assert {"avx2", "sse4.1"} <= chosen and not chosen & {"aarch64-dotprod", "aarch64-i8mm"}


@pytest.mark.parametrize(("channels", "size", "tile"), [(256, None, 4), (512, None, 2), (512, 14, 2), (512, 28, 4)])
def test_large_filters_grow_eightfold_only_for_a_large_image(channels, size, tile):
    filters = lw.Quantized(np.full((channels, 3, 3, channels), 1, np.int8), lw.Quantization(0.01))
    (node,) = layer((1, size, size, channels), "int8", 0, filters).nodes
    assert winograd.best_transform(node, ALL_TARGETS["avx2"]).side == tile
