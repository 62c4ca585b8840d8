"""A quantized result does not depend on the kernel that computes it, nor on the batch or on which sizes vary."""

from functools import partial

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.guards import guarded

GIVEN = lw.Quantization(0.037, 3)
RESULTS = {"same": GIVEN, "halved": lw.Quantization(0.074, -4)}
EXACT = {
    "whole average": partial(ops.average_pool2d, window=(2, 3)),
    "padded average": partial(ops.average_pool2d, window=2, stride=1, padding="same"),
    "average with padding": partial(ops.average_pool2d, window=2, padding="same", count_padding=True),
    "whole maximum": partial(ops.max_pool2d, window=(2, 3)),
    "global average": ops.global_average_pool2d,
    "mean of rows": partial(ops.mean, axis=3),
    "sum of two runs": partial(ops.sum, axis=(1, 3)),
    "bilinear": partial(ops.resize, size=(12, 9)),
    "nearest": partial(ops.resize, size=(3, 4), mode="nearest"),
}


def run(function, x, *, varying=False, backend="native"):
    graph = lw.Graph()
    graph.output("y", function(graph.input("x", [None] * x.ndim if varying else x.shape, x.dtype, GIVEN)))
    return lw.Runtime(graph, backends=[backend], threads=1).run(x)["y"]


def integers(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(("dtype", "result"), [("int8", "same"), ("int8", "halved"), ("int16", "halved")])
@pytest.mark.parametrize("name", EXACT)
def test_every_kernel_gives_the_reference_s_integers(rng, name, dtype, result):
    function, x = partial(EXACT[name], quantization=RESULTS[result]), integers(rng, (200, 2, 3, 6), dtype)
    want = run(function, x, backend="reference")
    np.testing.assert_array_equal(run(function, x), want)
    np.testing.assert_array_equal(run(function, x, varying=True), want)
    np.testing.assert_array_equal(run(function, x[:1]), want[:1])


def test_a_mean_is_the_nearest_step_and_a_half_goes_to_the_even_one():
    x = np.int8([[4, 5], [5, 6], [3, 2], [127, 127]])
    assert run(partial(ops.mean, axis=1), x).tolist() == [5, 5, 3, 127]


@pytest.mark.parametrize("varying", [False, True])
def test_a_sum_of_more_than_32_bits(varying):
    assert run(ops.mean, np.full((300, 300), 32001, np.int16), varying=varying) == 32001


@pytest.mark.parametrize(
    ("function", "scale"), [(ops.softmax, 2.0**-15), (ops.log_softmax, 2.0**-13), (ops.l2_normalize, 2.0**-15)]
)
def test_short_rows_do_not_depend_on_the_batch(rng, function, scale):
    function, x = partial(function, quantization=lw.Quantization(scale)), rng.integers(-40, 40, (3000, 7), "int16")
    graph = lw.Graph()
    graph.output("y", function(graph.input("x", (1, 7), "int16", GIVEN)))
    single = lw.Runtime(graph, threads=1)
    want = np.concatenate([single.run(row[None])["y"] for row in x])
    np.testing.assert_array_equal(run(function, x), want)
    np.testing.assert_array_equal(run(function, x, varying=True), want)


@pytest.mark.parametrize(("dtype", "beta"), [("uint8", 2.0), ("int16", -0.01)])
def test_softmax_gives_the_same_integers_in_each_layout_and_on_each_target(rng, dtype, beta):
    along = partial(ops.softmax, beta=beta, quantization=lw.Quantization(0.3 / np.iinfo(dtype).max))
    x = integers(rng, (3000, 49), dtype)
    got = run(along, x)
    assert np.abs(got.astype(int) - run(along, x, backend="reference")).max() <= 1
    np.testing.assert_array_equal(run(partial(along, axis=0), x.T.copy()).T, got)
    np.testing.assert_array_equal(run(along, x, varying=True, backend=guarded(host.runnable()[-1])), got)


@pytest.mark.parametrize("length", [1 << 16, pytest.param(1 << 19, marks=pytest.mark.sweep)])
def test_softmax_counts_many_small_powers(length):
    x = np.full(length, -128, np.int8)
    x[5] = 127
    function = partial(ops.softmax, beta=2.06, quantization=lw.Quantization(1 / 255, -128))
    np.testing.assert_array_equal(run(function, x), run(function, x, backend="reference"))


@pytest.mark.parametrize("function", [ops.multiply, ops.squared_difference, ops.maximum, ops.prelu, ops.divide])
@pytest.mark.parametrize(("scale", "result"), [(0.1, 0.074), (0.037, 0.074), (0.1, 0.111)])
def test_a_table_gives_the_integers_of_the_direct_kernel(function, scale, result):
    x, other = np.arange(-128, 128, dtype="int8"), lw.Quantization(scale)
    for stored in (1, 5, 10, 15):
        scalar, vector = (lw.Quantized(np.full(shape, stored, "int8"), other) for shape in [(), (256,)])
        by_table, direct = (
            run(lambda x, b=b: function(x, b, quantization=lw.Quantization(result)), x) for b in (scalar, vector)
        )
        np.testing.assert_array_equal(by_table, direct)


@pytest.mark.parametrize("result", [0.05, 1e-5, 1e-12])
@pytest.mark.parametrize("channels", [17, 105])
def test_a_scale_for_each_channel_saturates_however_far_out(rng, channels, result):
    x, scales = integers(rng, (2, 200, channels), "int8"), integers(rng, (2, 1, channels), "int8")

    def scaled(x):
        y = ops.multiply(x, lw.Quantized(scales, lw.Quantization(0.01, -5)), quantization=lw.Quantization(result, 7))
        return ops.tanh(y, quantization=lw.Quantization(result, -3)) if channels == 17 else y

    for target in host.runnable()[0], host.runnable()[-1]:
        np.testing.assert_array_equal(run(scaled, x, backend=guarded(target)), run(scaled, x, backend="reference"))


@pytest.mark.parametrize("extreme", [1.0, 1e12, np.inf, np.nan])
def test_floats_between_quantized_tensors_saturate_and_nan_is_the_zero_point(extreme):
    factors, x = np.float32([extreme, *np.linspace(-2, 2, 63)]), np.resize(np.arange(-9, 8, dtype="int8"), (17, 64))

    def scaled(x):
        return ops.convert(ops.multiply(ops.convert(x, "float32"), factors), "int8", quantization=RESULTS["halved"])

    np.testing.assert_array_equal(run(scaled, x), run(scaled, x, backend="reference"))


@pytest.mark.parametrize("result", [1.0, 1e-4, 1e-12])
def test_a_product_saturates_however_far_out(rng, result):
    weights = lw.Quantized(integers(rng, (32, 16), "int8"), lw.Quantization(0.01))
    function = partial(ops.fully_connected, weights=weights, quantization=lw.Quantization(result, 7))
    x = integers(rng, (12, 16), "int8")
    np.testing.assert_array_equal(run(function, x), run(function, x, backend="reference"))
