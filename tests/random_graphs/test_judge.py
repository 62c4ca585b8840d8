"""Results that the judge must reject or allow. Each is the reference's, with its first element changed."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.backends.native.networks import convolved, graph_of
from tests.random_graphs import judge
from tests.samples import numbers

SMALL, IMAGE, ZEROS = numbers((1, 2, 2, 3)), numbers((1, 8, 8, 16)), np.zeros(2, np.float32)
TINY = IMAGE * np.float32(1e-5)
OUTLIER = IMAGE.copy()
OUTLIER[0, -1, -1] = 1e9
FILTERS = numbers((4, 3, 3, 16)) * np.float32(0.1)


def judged(compute, x, by):
    graph = graph_of(compute, x.shape)
    expected = lw.Runtime(graph, backends=["reference"]).run(x)
    actual = expected["y0"].copy()
    actual.flat[0] = by(actual.flat[0])
    judge.assert_right(graph, {"x0": x}, {"y0": actual}, expected)


def nearly_zero(x):
    return ops.subtract(ops.exp(x), 1.0)


def root(x):
    return ops.sqrt(nearly_zero(x))


def pole(x):
    return ops.divide(1.0, nearly_zero(x))


def stepped(x):
    return ops.floor(ops.exp(x))


def convolution(**options):
    return lambda x: ops.conv2d(x, FILTERS, **options)


def slightly_more(y):
    return y * 1.001


WRONG = {
    "one ULP in data movement": (ops.transpose, SMALL, lambda y: np.nextafter(y, np.float32(9))),
    "one ULP in nearest resizing": (
        lambda x: ops.resize(x, scale=2, mode="nearest"),
        SMALL,
        lambda y: np.nextafter(y, np.float32(9)),
    ),
    "a small error in a product": (lambda x: convolved(x, 2), SMALL, lambda y: y + 3e-5),
    "NaN from a product": (lambda x: convolved(x, 2), SMALL, lambda y: np.nan),
    "a step far from its edge": (stepped, np.log(np.float32([2.5, 1.0])), lambda y: y - 1),
    "a huge number where NaN is possible": (root, ZEROS, lambda y: 1e30),
    "a modest number where NaN is possible": (root, ZEROS, lambda y: 0.1),
    "infinity where NaN is possible": (root, ZEROS, lambda y: np.inf),
    "a number where NaN is certain": (root, ZEROS - 1, lambda y: 0),
    "zero at a pole": (pole, ZEROS, lambda y: 0),
    "NaN at a pole": (pole, ZEROS, lambda y: np.nan),
    "the other infinity": (lambda x: ops.log(ops.abs(nearly_zero(x))), ZEROS, lambda y: np.inf),
    "a small number near overflow": (ops.exp, np.float32([88.72283]), lambda y: 1),
    "a flushed denormal": (lambda x: ops.add(x, 1e-38), ZEROS, lambda y: 0),
    "a tiny product doubled": (lambda x: ops.multiply(x, 1.1e-37), SMALL, lambda y: 2 * y),
    "tiny strided convolution": (convolution(stride=2), TINY, slightly_more),
    "tiny Winograd convolution": (convolution(), TINY, slightly_more),
    "Winograd's error with a stride": (convolution(stride=2), IMAGE, lambda y: y + 6e-5),
    "Winograd's error with dilation": (convolution(dilation=2), IMAGE, lambda y: y + 6e-5),
    "Winograd beside an outlier": (convolution(), OUTLIER, slightly_more),
    "zero from a product beside an outlier": (convolution(stride=5), OUTLIER, lambda y: 0),
    "tiny resizing": (lambda x: ops.resize(x, scale=2), TINY, slightly_more),
    "resizing far from an outlier": (lambda x: ops.resize(x, scale=2), OUTLIER, slightly_more),
    "tiny attention": (lambda x: ops.attention(x, x, x), TINY, slightly_more),
    "attention beside another head's outlier": (lambda x: ops.attention(x, x, x), OUTLIER, slightly_more),
    "a norm of large numbers": (ops.layer_norm, IMAGE * np.float32(1e6), slightly_more),
    "a norm beside another row's outlier": (ops.layer_norm, OUTLIER, slightly_more),
}
RIGHT = {
    "a step at its edge": (stepped, np.log(np.float32([1.0, 2.5])), lambda y: y - 1),
    "NaN where it is possible": (root, ZEROS, lambda y: np.nan),
    "the root of one ULP": (root, ZEROS, lambda y: 2**-11.5),
    "a huge number at a pole": (pole, ZEROS, lambda y: -(2.0**23)),
    "Winograd's error": (convolution(), IMAGE, lambda y: y + 6e-5),
}


@pytest.mark.parametrize("case", WRONG)
def test_it_rejects(case, monkeypatch):
    monkeypatch.setattr(judge, "_TRIALS", 150)  # a rejection takes them all
    with pytest.raises(AssertionError, match=r"1 of \d+ are wrong"):
        judged(*WRONG[case])


@pytest.mark.parametrize("case", RIGHT)
def test_it_allows(case):
    judged(*RIGHT[case])
