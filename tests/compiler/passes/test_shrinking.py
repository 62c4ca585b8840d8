import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes.shrinking import slice_before_products
from tests.compiler.passes.checking import graph_of, names, optimized
from tests.samples import weights


@pytest.mark.parametrize(
    ("side", "layer", "pool", "moves"),
    [
        (1, {}, {}, True),
        (1, {"groups": 2}, {"stride": (1, 2)}, True),
        (3, {}, {}, False),
        (1, {"padding": 1}, {}, False),
        (1, {"stride": 2}, {}, False),
        (1, {}, {"stride": 1}, False),
        (1, {}, {"padding": 1, "count_padding": True}, False),
    ],
)
def test_an_average_moves_before_a_pointwise_convolution(side, layer, pool, moves):
    def compute(x):
        y = ops.conv2d(x, weights(6, side, side, 4 // layer.get("groups", 1)), weights(6), **layer)
        return ops.average_pool2d(y, 2, **pool)

    assert (optimized(compute, (1, "h", 7, 4), sizes={"h": 6})[0].op == "average_pool2d") == moves


def block(x):
    hidden = ops.gelu(ops.fully_connected(ops.layer_norm(x, weights(4), weights(4, seed=2)), weights(8, 4)))
    return ops.add(x, ops.multiply(ops.fully_connected(hidden, weights(4, 8), weights(4)), weights(4, seed=3)))


def first(x):
    return ops.slice(x, (0, 0), (None, 1))


@pytest.mark.parametrize("shape", [(2, 6, 4), ("n", "length", 4)])
@pytest.mark.parametrize("cut", [first, lambda x: ops.slice(x, (None, -1, 0), (None, None, 4))])
def test_a_block_computes_only_the_token_that_is_read(shape, cut):
    nodes = optimized(lambda x: cut(block(x)), shape, sizes={"n": 2, "length": 5})
    assert names(nodes) == "slice layer_norm fully_connected gelu fully_connected add"


def test_rows_are_followed_through_reshapes():
    def compute(x):
        rows = ops.fully_connected(ops.reshape(x, (12, 4)), weights(5, 4))
        return first(ops.reshape(ops.relu(rows), (2, 6, 5)))

    (product,) = (node for node in optimized(compute, (2, 6, 2, 2)) if node.op == "fully_connected")
    assert product.outputs[0].shape == (2, 1, 5)


def test_a_reshaped_constant_that_is_not_folded_is_sliced_too():
    def compute(x):
        table = ops.reshape(x.graph.constant(weights(6, 4)), (1, 6, 4))
        return first(ops.add(ops.fully_connected(x, weights(4, 4)), table))

    graph = slice_before_products(graph_of(compute, (1, 6, 4)))
    assert [value.shape for value in graph.nodes[-1].inputs] == [(1, 1, 4)] * 2


def product(x, **options):
    return ops.fully_connected(x, lw.Quantized.from_float(weights(4, 4), "int8", axis=0), **options)


KEPT = {
    "most rows": lambda x: ops.slice(product(x), (0, 1), (None, None)),
    "columns": lambda x: ops.slice(product(x), (0, 0, 0), (None, 1, 2)),
    "reversed columns": lambda x: ops.slice(product(x), (0, 0, None), (None, 1, None), (1, 1, -1)),
    "an output": lambda x: (first(y := product(x)), y),
    "another reader": lambda x: (first(y := product(x)), ops.relu(y)),
    "a constant for each row": lambda x: first(ops.multiply(product(x), weights(6, 1))),
    "a norm over rows": lambda x: first(ops.layer_norm(product(x), axis=1)),
    "a broadcast": lambda x: first(ops.multiply(product(x), ops.mean(x, 1, keepdims=True))),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_slices_stay_after_the_product(case):
    (node,) = (node for node in optimized(KEPT[case], (2, 6, 4)) if node.op == "fully_connected")
    assert node.outputs[0].shape == (2, 6, 4)
