from functools import reduce

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import graph_of, names, optimized
from tests.samples import weights

SHAPE, SIZES = ("n", "h", 7, 4), {"n": 2, "h": 6}


def conv(x, height, width, groups=1, **options):
    return ops.conv2d(x, weights(4, height, width, 4 // groups, seed=width), weights(4), groups=groups, **options)


def depthwise(x, side, multiplier=1, **options):
    return ops.depthwise_conv2d(
        x, weights(1, side, side, 4 * multiplier), weights(4 * multiplier, seed=side), **options
    )


def norm(x, seed=5):
    return ops.batch_norm(x, weights(4, seed=seed), weights(4, seed=seed + 1) ** 2 + 1)


def mixer(x):
    branches = ops.add(ops.add(depthwise(x, 1), norm(x)), depthwise(x, 3, padding="same"))
    return ops.add(x, ops.multiply(ops.subtract(branches, norm(x, 7)), weights(4)))


MERGED = {
    "RepVGG": lambda x: ops.add(ops.add(conv(x, 3, 3, padding=1), conv(x, 1, 1)), norm(x)),
    "groups": lambda x: norm(ops.add(conv(x, 3, 3, 2, padding="same"), x)),
    "strides": lambda x: ops.add(conv(x, 1, 1, stride=2), conv(x, 3, 3, stride=2, padding=1)),
    "a cross": lambda x: reduce(ops.add, (conv(x, *taps, padding="same") for taps in ((1, 3), (3, 1), (3, 3)))),
    "an even window": lambda x: ops.subtract(conv(x, 2, 4, padding="same"), conv(x, 1, 2, padding="same")),
    "a multiplier": lambda x: ops.add(depthwise(x, 5, 2, padding=2), depthwise(x, 3, 2, padding=1)),
    "a mixer": mixer,
}
KEPT = {
    "a residual": lambda x: ops.add(conv(x, 3, 3, padding=1), x),
    "two inputs": lambda x: ops.add(conv(x, 3, 3, padding=1), conv(ops.relu(x), 1, 1)),
    "an activation": lambda x: ops.add(ops.relu(conv(x, 3, 3, padding=1)), conv(x, 1, 1)),
    "crossed windows": lambda x: ops.add(conv(x, 1, 3, padding="same"), conv(x, 3, 1, padding="same")),
    "other groups": lambda x: ops.add(conv(x, 3, 3, 2, padding=1), conv(x, 1, 1)),
    "other kinds": lambda x: ops.add(depthwise(x, 3, padding=1), conv(x, 1, 1)),
    "dilation": lambda x: ops.add(conv(x, 3, 3, padding=2, dilation=2), conv(x, 3, 3, padding=1)),
    "padding by size": lambda x: ops.add(
        conv(x, 3, 3, stride=2, padding="same"), conv(x, 1, 1, stride=2, padding="same")
    ),
    "a shifted window": lambda x: ops.add(conv(x, 3, 3, padding=((2, 0), 1)), conv(x, 3, 3, padding=1)),
    "another reader": lambda x: (ops.add(y := conv(x, 1, 1), conv(x, 3, 3, padding=1)), y),
}


@pytest.mark.parametrize("case", MERGED)
def test_parallel_branches_become_one_convolution(case):
    assert names(optimized(MERGED[case], SHAPE, sizes=SIZES)) in ("conv2d", "depthwise_conv2d")


@pytest.mark.parametrize("case", KEPT)
def test_other_sums_stay(case):
    assert "add" in names(optimized(KEPT[case], SHAPE, sizes=SIZES))


def test_a_sum_of_no_channels_stays():
    assert "add" in names(optimized(lambda x: ops.add(ops.add(ops.conv2d(x, weights(0, 1, 1, 0)), x), x), (1, 2, 2, 0)))


def test_branches_with_no_bias_are_merged():
    def compute(x):
        return ops.add(*(ops.conv2d(x, weights(4, side, side, 4), padding="same") for side in (1, 3)))

    assert names(optimized(compute, SHAPE, sizes=SIZES)) == "conv2d"


def test_a_scale_that_would_make_denormal_weights_stays():
    nodes = optimized(lambda x: ops.multiply(MERGED["strides"](x), 2e-38), SHAPE, sizes=SIZES)
    assert names(nodes) == "conv2d multiply"


def test_an_empty_image_is_still_refused():
    runtime = lw.Runtime(graph_of(mixer, SHAPE), backends=["reference"])
    with pytest.raises(lw.InvalidParameterError, match="does not fit"):
        runtime.run(np.zeros((1, 0, 7, 4), np.float32))
