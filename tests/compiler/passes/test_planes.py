import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize
from tests.samples import numbers

SHAPE = 2, 3, 9, 20


def first(x):
    return ops.transpose(x, (0, 3, 1, 2))


@pytest.mark.parametrize("shape", [SHAPE, (None,) * 4])
@pytest.mark.parametrize(
    ("compute", "transposes"),
    [
        (lambda x: first(ops.max_pool2d(x, 3, stride=2, padding="same")), False),
        (lambda x: first(ops.average_pool2d(x, (2, 3), padding=1)), False),
        (lambda x: ops.global_average_pool2d(x), False),
        (lambda x: ops.global_max_pool2d(x, keepdims=False), False),
        (lambda x: ops.max_pool2d(x, 2), True),
        (lambda x: ops.transpose(ops.max_pool2d(x, 2), (0, 3, 2, 1)), True),
        (lambda x: first(ops.l2_pool2d(x, 2)), True),
        (lambda x: ops.add(ops.global_average_pool2d(x), ops.max_pool2d(x, 2)), True),
    ],
)
def test_a_lone_pool_leaves_the_channels_first(compute, transposes, shape):
    graph, x = lw.Graph(), numbers(SHAPE)
    graph.output("y", compute(ops.transpose(graph.input("x", shape, "float32"), (0, 2, 3, 1))))
    assert ("transpose" in [node.op for node in optimize(graph).nodes]) == transposes
    actual, expected = (
        lw.Runtime(graph, backends=["reference"], skip_passes=skipped).run(x)["y"] for skipped in ([], ["pool_planes"])
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, strict=True)


SCALE, BIAS = numbers((2, 8))


@pytest.mark.parametrize("shape", [(1, 8, 5, 7), (None, 8, None, None)])
@pytest.mark.parametrize(
    ("compute", "transposes"),
    [
        (lambda x: first(ops.instance_norm(x, SCALE, BIAS)), False),
        (lambda x: first(ops.instance_norm(x, bias=BIAS, epsilon=0.5)), False),
        (lambda x: ops.tanh(first(ops.relu(ops.group_norm(x, SCALE, groups=4)))), False),
        (lambda x: first(ops.add(ops.multiply(ops.group_norm(x, groups=4), SCALE), BIAS)), False),
        (lambda x: first(ops.group_norm(x, groups=2)), True),
        (lambda x: ops.instance_norm(x), True),
        (lambda x: ops.transpose(ops.instance_norm(x), (0, 3, 2, 1)), True),
        (lambda x: first(ops.add(ops.instance_norm(x), x)), True),
    ],
)
def test_a_lone_norm_leaves_the_channels_first(compute, transposes, shape):
    graph, x = lw.Graph(), numbers((shape[0] or 2, 8, 5, 7))
    graph.output("y", compute(ops.transpose(graph.input("x", shape, "float32"), (0, 2, 3, 1))))
    assert ("transpose" in [node.op for node in optimize(graph).nodes]) == transposes
    expected = lw.Runtime(graph, backends=["reference"], skip_passes=["normalize_planes"]).run(x)["y"]
    actual = lw.Runtime(graph, backends=["reference" if transposes else "native"]).run(x)["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
