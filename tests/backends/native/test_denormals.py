"""Denormals count everywhere but in the sums of a float product."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd.targets import HOST_FAMILY
from tests.backends.native.networks import graph_of
from tests.samples import numbers, weights

TINY = np.float32(1e-40)
only_x86 = pytest.mark.skipif(HOST_FAMILY != "x86", reason="only x86 flushes")


def run(compute, *arrays, backend="native"):
    return lw.Runtime(graph_of(compute, *(x.shape for x in arrays)), threads=2, backends=[backend]).run(*arrays)["y0"]


def assert_as_the_reference(compute, *arrays):
    expected = run(compute, *arrays, backend="reference")
    assert np.isfinite(expected).all()
    assert expected.any()
    np.testing.assert_allclose(run(compute, *arrays), expected, rtol=1e-4, atol=3e-45)


OPERATORS = {
    "log": ops.log,
    "rsqrt": ops.rsqrt,
    "exp": lambda x: ops.exp(ops.log(x)),
    "power": lambda x: ops.power(x, 0.25),
    "divide": lambda x: ops.divide(x, ops.add(x, TINY)),
    "sign": ops.sign,
    "compare": lambda x: ops.greater(x, 0.0),
    "cast": lambda x: ops.cast(x, "bool"),
    "sum": lambda x: ops.sum(x, axis=3),
    "argmax": lambda x: ops.argmax(x, axis=3),
    "max_pool": lambda x: ops.max_pool2d(x, 2),
    "average_pool": lambda x: ops.average_pool2d(x, 2),
    "norm": lambda x: ops.rms_norm(x, epsilon=1e-38),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_count_them(name):
    assert_as_the_reference(OPERATORS[name], numbers((1, 4, 6, 11), low=1, high=9) * TINY)


def layers(scale=1.0):
    """By kernel and length of sum: the input's shape, and the layer."""

    def some(*shape):
        return np.abs(weights(*shape)) * np.float32(scale)

    sparse = some(128, 128) * (numbers((128, 128), low=0, high=1) < 0.05)
    return {
        "short": ((7, 20), lambda x: ops.fully_connected(x, some(19, 20))),
        "long": ((7, 600), lambda x: ops.fully_connected(x, some(19, 600))),
        "depthwise": ((1, 5, 9, 11), lambda x: ops.depthwise_conv2d(x, some(1, 3, 3, 11), padding="same")),
        "winograd": ((1, 16, 16, 32), lambda x: ops.conv2d(x, some(32, 3, 3, 32), padding="same")),
        "sparse": ((256, 128), lambda x: ops.fully_connected(x, sparse)),
    }


ENDINGS = {
    "add": lambda y: ops.log(ops.add(y, TINY)),
    "clamp": lambda y: ops.clamp(y, float(TINY), 6.0),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", layers())
def test_operators_fused_into_a_product_count_them(name, ending):
    shape, layer = layers()[name]
    assert_as_the_reference(lambda x: ENDINGS[ending](layer(x)), np.zeros(shape, np.float32))


def test_a_tiny_factor_is_not_folded_into_weights():
    shape, layer = layers()["short"]
    assert_as_the_reference(lambda x: ops.multiply(layer(x), TINY), numbers(shape, low=1, high=2))


def test_the_step_after_a_product_counts_them():
    shape, layer = layers()["long"]
    x, tiny = np.zeros((300, shape[1]), np.float32), np.full((300, 19), TINY)
    assert_as_the_reference(lambda x, tiny: ops.sum(ops.concat([layer(x), tiny], axis=1), axis=1), x, tiny)


@only_x86
@pytest.mark.parametrize("ending", [ops.relu, ops.abs])
@pytest.mark.parametrize("name", layers())
def test_denormal_weights_take_no_slow_path(name, ending):
    shape, layer = layers(1e-42)[name]
    assert not run(lambda x: ending(layer(x)), np.full(shape, 1e15, np.float32)).any()


@only_x86
@pytest.mark.parametrize("name", layers())
def test_denormal_inputs_take_no_slow_path(name):
    shape, layer = layers(1e6)[name]
    assert not run(layer, np.full(shape, TINY)).any()


@pytest.mark.parametrize("function", [ops.sigmoid, ops.gelu, ops.silu, ops.mish, ops.softplus, ops.softmax])
def test_far_tails_make_none(function):
    assert not run(function, np.float32([0, -90, -100, -1e9]))[1:].any()
