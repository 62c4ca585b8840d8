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
