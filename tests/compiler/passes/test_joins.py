import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import PASSES
from tests.compiler.passes.checking import graph_of, names, optimized
from tests.samples import numbers, weights
from tests.tolerances import SUMMED, assert_close

SHAPE = (1, 3, 4, 8)


def conv(x, outputs, seed=1):
    return ops.conv2d(x, weights(outputs, 1, 1, x.shape[3], seed=seed))


def norm(x):
    return ops.batch_norm(x, weights(x.shape[3], seed=5), weights(x.shape[3], seed=6) ** 2 + 1)


@pytest.mark.parametrize("kind", ["float32", "qint8"])
@pytest.mark.parametrize(
    ("side", "width", "stride", "layers"), [(12, 32, 1, 2), (4, 32, 1, 1), (48, 8, 1, 1), (24, 32, 2, 1)]
)
def test_wide_groups_are_convolved_apart(kind, side, width, stride, layers):
    def compute(x):
        filters = weights(2 * width, 3, 3, width)
        filters = lw.Quantized.from_float(filters, x.dtype, axis=0) if x.quantization else filters
        return ops.relu(
            ops.conv2d(x, filters, weights(2 * width), groups=2, stride=stride, quantization=x.quantization)
        )

    assert names(optimized(compute, (1, side, side, 2 * width), kind=kind)).count("conv2d") == layers


def test_each_part_of_a_join_gets_its_norm_and_activation():
    def compute(x):
        y = norm(ops.concat([conv(x, 3), conv(x, 5, 2)], -1))
        return ops.minimum(y, ops.multiply(ops.tanh(y), weights(4, 1)))

    assert names(optimized(compute, SHAPE)) == "conv2d tanh multiply minimum " * 2 + "concat"


KEPT = {
    "a part that is no convolution": lambda x: norm(ops.concat([conv(x, 3), x], -1)),
    "another axis": lambda x: norm(ops.concat([conv(x, 3), conv(x, 3, 2)], 1)),
    "another reader": lambda x: (y := ops.concat([conv(x, 3), conv(x, 5, 2)], -1), norm(y)),
    "another operand": lambda x: ops.multiply(ops.concat([conv(x, 3), conv(x, 5, 2)], -1), x),
    "a larger result": lambda x: ops.multiply(ops.concat([conv(x, 3), conv(x, 5, 2)], -1), weights(2, 1, 1, 8)),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_work_stays_after_the_join(case):
    assert optimized(KEPT[case], SHAPE)[-2].op == "concat"


def dense_block(x):
    parts = [conv(x, 8)]
    for seed in range(3):
        parts.append(conv(ops.relu(ops.concat(parts, -1) if seed else parts[0]), 8, seed))
    return ops.relu(ops.concat(parts, -1))


def test_a_dense_block_extends_one_join():
    joins = [node for node in optimized(dense_block, SHAPE) if node.op == "concat"]
    assert [join.inputs[0] for join in joins[1:]] == [join.outputs[0] for join in joins[:-1]]
    assert [len(join.inputs) for join in joins] == [2, 2, 2]


def test_a_dense_block_copies_nothing():
    graph, x = graph_of(dense_block, SHAPE), np.asarray(numbers(SHAPE))
    runtime = lw.Runtime(graph, threads=1)
    assert {row.kernel for row in runtime.profile(x, runs=1) if row.node.op == "concat"} == {"view"}
    assert_close(
        runtime.run(x)["y0"], lw.Runtime(graph, backends=["reference"], skip_passes=PASSES).run(x)["y0"], SUMMED
    )
