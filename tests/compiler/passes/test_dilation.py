import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import graph_of, names, optimized
from tests.samples import numbers, weights
from tests.tolerances import SUMMED, assert_close

IMAGE = ("n", 7, 8, 3)
PADDING = ((2, 3), (3, 4))
CROPS = ((0, 1), (0, 1))


def conv(x, **arguments):
    return ops.conv2d(x, weights(4, 3, 3, 3), numbers((4,)), **arguments)


def around(layer, crops=CROPS, block=(2, 3)):
    return lambda x: ops.batch_to_space(layer(ops.space_to_batch(x, (2, 3), padding=PADDING)), block, crops=crops)


REWRITTEN = {
    "plain": (around(conv), "conv2d"),
    "depthwise": (around(lambda x: ops.depthwise_conv2d(x, weights(1, 2, 3, 6))), "depthwise_conv2d"),
    "bias and activation": (around(lambda x: ops.relu(ops.add(numbers((1, 1, 4)), conv(x)))), "conv2d relu"),
    "same padding": (around(lambda x: ops.conv2d(x, weights(4, 2, 4, 3), padding="same")), "conv2d"),
    "dilated already": (around(lambda x: conv(x, dilation=(2, 1), padding=((1, 0), (0, 2)))), "conv2d"),
    "crops beyond the padding": (around(conv, ((3, 0), (1, 5))), "conv2d pad"),
    "crops that leave nothing": (around(lambda x: conv(x, dilation=(2, 1)), ((2, 2), (0, 0))), "conv2d pad"),
}
KEPT = {
    "a stride": around(lambda x: conv(x, stride=2)),
    "another block": around(conv, block=(3, 2)),
    "an operand for each column": around(lambda x: ops.add(conv(x), numbers((3, 1)))),
    "a pool between": around(lambda x: ops.max_pool2d(conv(x), 2, stride=1)),
}


@pytest.mark.parametrize("form", REWRITTEN)
def test_the_pair_becomes_a_dilation(form):
    compute, left = REWRITTEN[form]
    assert names(optimized(compute, IMAGE, sizes={"n": 2})) == left


@pytest.mark.parametrize("reason", KEPT)
def test_the_pair_stays(reason):
    assert optimized(KEPT[reason], IMAGE, sizes={"n": 2})[0].op == "space_to_batch"


def test_a_convolution_that_others_read_is_not_computed_twice():
    def compute(x):
        y = conv(ops.space_to_batch(x, (2, 3), padding=PADDING))
        return y, ops.batch_to_space(y, (2, 3))

    assert names(optimized(compute, IMAGE, sizes={"n": 1})) == "space_to_batch conv2d batch_to_space"


def test_a_batch_norm_between_folds_into_the_weights():
    compute = around(lambda x: ops.batch_norm(conv(x), numbers((4,)), np.arange(1.0, 5), numbers((4,), seed=1)))
    assert names(optimized(compute, IMAGE, sizes={"n": 1})) == "conv2d"


def test_an_empty_image():
    def compute(x):
        return ops.batch_to_space(conv(ops.space_to_batch(x, (2, 2)), padding="same"), (2, 2))

    assert optimized(compute, (1, "height", 4, 3), sizes={"height": 0})[0].op == "space_to_batch"


@pytest.mark.parametrize("shape", [(1, "h", "w", 3), (1, 7, 8, 3)], ids=["open", "reshaped"])
def test_an_image_that_is_not_whole_blocks_is_still_refused(shape, backend):
    runtime = lw.Runtime(graph_of(around(conv), shape), backends=[backend])
    assert "space_to_batch" not in [placement.node.op for placement in runtime.placements]
    assert runtime.run(numbers((1, 7, 8, 3)))["y0"].shape == (1, 7, 8, 4)
    with pytest.raises(lw.InvalidParameterError, match=r"space_to_batch.*\(1, 7, 9, 3\)"):
        runtime.reshape({"x0": (1, 7, 9, 3)})


def test_same_padding_follows_weights_that_are_reshaped():
    graph = graph_of(lambda x, w: around(lambda x: ops.conv2d(x, w, padding="same"))(x), (1, 7, 8, 3), (4, 3, 3, 3))
    feeds = {"x0": numbers((1, 7, 8, 3)), "x1": weights(4, 1, 2, 3)}
    runtimes = [lw.Runtime(graph, backends=["reference"], skip_passes=skip) for skip in ((), ["recognize_dilation"])]
    for runtime in runtimes:
        runtime.reshape({name: array.shape for name, array in feeds.items()})
    assert_close(*(runtime.run(feeds)["y0"] for runtime in runtimes), SUMMED)
