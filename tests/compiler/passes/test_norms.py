import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import assert_same_results, graph_of, names, optimized
from tests.samples import weights

SHAPE, SIZES = ("n", 6, 6), {"n": 2, "h": 3}
GAIN, OFFSET = weights(6, seed=2), weights(6, seed=3)


def mean(x, axis=-1):
    return ops.mean(x, axis, keepdims=True)


def standardized(x, axis=-1, variance_axis=None, epsilon=1e-3):
    centred = ops.subtract(x, mean(x, axis))
    return ops.divide(centred, ops.sqrt(ops.add(mean(ops.square(centred), variance_axis or axis), epsilon)))


def keras(x):
    average = mean(x)
    factor = ops.multiply(ops.rsqrt(ops.add(mean(ops.squared_difference(x, average)), 1e-3)), GAIN)
    return ops.add(ops.multiply(x, factor), ops.subtract(OFFSET, ops.multiply(average, factor)))


def mean_square(x):
    return ops.add(1e-3, mean(ops.multiply(x, x)))


RECOGNIZED = {
    "plain": (standardized, "layer_norm"),
    "affine": (lambda x: ops.add(ops.multiply(standardized(x, 2), GAIN), OFFSET), "layer_norm"),
    "two axes": (lambda x: standardized(x, (2, 1)), "layer_norm"),
    "channels first": (lambda x: ops.transpose(standardized(ops.transpose(x, (0, 2, 1)), 1), (0, 2, 1)), "layer_norm"),
    "keras": (keras, "layer_norm"),
    "rms": (lambda x: ops.divide(x, ops.sqrt(mean_square(x))), "rms_norm"),
    "llama": (lambda x: ops.multiply(GAIN, ops.multiply(x, ops.divide(1, ops.sqrt(mean_square(x))))), "rms_norm"),
}


@pytest.mark.parametrize("form", RECOGNIZED)
def test_a_spelled_out_norm_is_one_node(form):
    compute, expected = RECOGNIZED[form]
    assert names(optimized(compute, SHAPE, sizes=SIZES)) == expected


KEPT = {
    "axes that differ": lambda x: standardized(x, 1, 2),
    "leading axes": lambda x: standardized(x, (0, 1)),
    "several epsilons": lambda x: standardized(x, epsilon=np.linspace(1, 2, 6)),
    "a negative epsilon": lambda x: standardized(x, epsilon=-1e-3),
    "more axes": lambda x: standardized(x, epsilon=np.ones((1, 1, 1, 1))),
    "another numerator": lambda x: ops.divide(ops.abs(x), ops.sqrt(mean_square(x))),
    "an output": lambda x: (root := ops.sqrt(mean_square(x)), ops.divide(x, root)),
}


@pytest.mark.parametrize("reason", KEPT)
def test_other_expressions_stay(reason):
    assert "mean" in names(optimized(KEPT[reason], SHAPE, sizes=SIZES))


def grouped(x, groups, rest=-1):
    rows = ops.transpose(ops.reshape(x, (None, groups, rest)), (0, 2, 1))
    normal = ops.instance_norm(rows, weights(groups), weights(groups, seed=4), epsilon=1e-3)
    return ops.reshape(ops.transpose(normal, (0, 2, 1)), x.sizes)


def test_pytorchs_group_norm_stays_channels_last():
    def compute(x):
        y = grouped(ops.transpose(x, (0, 3, 1, 2)), 3)
        return ops.transpose(ops.add(ops.multiply(y, GAIN.reshape(6, 1, 1)), OFFSET.reshape(6, 1, 1)), (0, 2, 3, 1))

    assert names(optimized(compute, ("n", "h", 4, 6), sizes=SIZES)) == "group_norm"


def test_a_group_norm_between_quantized_tensors_stays_channels_last():
    def between(x):
        rows = ops.transpose(ops.reshape(ops.transpose(x, (0, 3, 1, 2)), (None, 3, -1)), (0, 2, 1))
        normal = ops.instance_norm(ops.convert(rows, "float32"), weights(3), weights(3, seed=4))
        stored = ops.convert(ops.transpose(normal, (0, 2, 1)), x.dtype, quantization=x.quantization)
        return ops.transpose(ops.reshape(stored, (2, 6, 3, 4)), (0, 2, 3, 1))

    assert names(optimized(between, (2, 3, 4, 6), kind="quint8")) == "group_norm"


def test_groups_of_a_stated_size_still_refuse_other_images():
    graph = graph_of(lambda x: grouped(x, 3, 8), (1, 6, "length"))
    runtime = lw.Runtime(graph, backends=["reference"])
    assert "group_norm" in [placement.node.op for placement in runtime.placements]
    assert_same_results(graph, {"length": 4})
    with pytest.raises(lw.InvalidParameterError, match=r"\(1, 6, 5\) cannot become"):
        runtime.run(np.ones((1, 6, 5), np.float32))


def test_groups_that_cut_a_channel_stay():
    assert "instance_norm" in names(optimized(lambda x: grouped(x, 4), (2, 6, 2, 4)))


@pytest.mark.parametrize(("shape", "is_norm"), [((1, 4, 1), True), ((1, 1, 4), False)])
def test_a_mean_may_get_its_axis_back_from_a_reshape(shape, is_norm):
    def compute(x):
        return ops.multiply(x, ops.rsqrt(ops.reshape(ops.add(ops.mean(ops.multiply(x, x), 2), 1e-5), shape)))

    assert (names(optimized(compute, (1, 4, 4))) == "rms_norm") == is_norm
