"""Transposed convolutions whose windows overlap, with few output channels in a group."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize
from lanewise.graph.graph import add_node
from lanewise.operators.columns import Col2Im
from lanewise.simd import host
from tests.guards import guarded

GEOMETRIES = [
    ((6, 2), {"stride": (3, 2), "padding": ((1, 2), (0, 1)), "output_padding": (1, 3)}),
    ((1, 8), {"stride": (1, 4)}),
    ((4, 3), {"stride": 2, "padding": ((1, 2), (0, 1)), "output_padding": (1, 3)}),
    ((3, 5), {"stride": (3, 2), "padding": "same"}),
    ((2, 3), {"stride": (3, 1), "dilation": (1, 2)}),
]
KINDS = {"narrow": (2, 16, 1), "one channel": (1, 1, 1), "depthwise": (9, 1, 9)}
"""Output channels, input channels of a group, and groups."""


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(("window", "options"), GEOMETRIES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_results_stay_the_same(kind, window, options, is_open, backend, rng):
    def whole_numbers(*shape):
        return rng.integers(-9, 10, shape).astype(np.float32)

    (outputs, inputs, groups), graph = KINDS[kind], lw.Graph()
    sizes = [(2, 3, 11), (1, 1, 1), (0, 2, 2), (1, 2, 0), (1, 70, 600)] if is_open else [(2, 3, 11)]
    x = graph.input("x", (*([None] * 3 if is_open else sizes[0]), inputs * groups))
    weights, bias = whole_numbers(outputs, *window, inputs), whole_numbers(outputs)
    graph.output("y", ops.negative(ops.conv_transpose2d(x, weights, bias, groups=groups, **options)))
    assert "conv_transpose2d" not in [node.op for node in optimize(graph).nodes]
    plain = lw.Runtime(graph, backends=["reference"], skip_passes=["widen_upsampling"])
    rewritten = lw.Runtime(graph, backends=[guarded(host.current()) if backend == "native" else backend])
    for size in sizes[: None if backend == "native" else -1]:
        image = whole_numbers(*size, inputs * groups)
        np.testing.assert_array_equal(rewritten.run(image)["y"], plain.run(image)["y"], strict=True)


@pytest.mark.parametrize(("stride", "is_rewritten"), [(1, False), (255, True)])
def test_the_products_of_a_long_filter_are_stored_only_if_few_overlap(stride, is_rewritten):
    graph, taps = lw.Graph(), np.ones((1, 1, 1024, 1), np.float32)
    graph.output("y", ops.negative(ops.conv_transpose2d(graph.input("x", (1, 1, None, 1)), taps, stride=(1, stride))))
    assert ("col2im" in [node.op for node in optimize(graph).nodes]) == is_rewritten


@pytest.mark.parametrize("kind", KINDS)
def test_padding_that_crops_too_much_is_still_refused(kind):
    (outputs, inputs, groups), graph = KINDS[kind], lw.Graph()
    x, weights = graph.input("x", (1, None, None, inputs * groups)), np.ones((outputs, 3, 3, inputs), np.float32)
    graph.output("y", ops.negative(ops.conv_transpose2d(x, weights, stride=2, padding=3, groups=groups)))
    with pytest.raises(lw.InvalidParameterError):
        lw.Runtime(graph, backends=["reference"]).run(np.ones((1, 1, 9, inputs * groups), np.float32))


def test_empty_columns_cannot_have_endless_taps():
    graph = lw.Graph()
    with pytest.raises(lw.UnsupportedError, match="past the limit"):
        add_node(graph, Col2Im((1, 1), 1, 1, 0), [graph.input("x", (1, 1 << 20, 1 << 20, 0, 0))])
