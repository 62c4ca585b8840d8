"""The functions that add other operators' nodes, and `flatten`."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import names, optimized
from tests.samples import numbers

REFERENCE = {"backends": ["reference"]}
BOXES = np.float32([[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6], [0, 0, 2, 1.9]])
SCORES = np.float32([0.8, 0.7, 0.9, 0.1])
X, WEIGHTS = numbers((2, 9, 4)), numbers((6, 3, 4))


def test_suppression_keeps_the_best_boxes_in_order(backend):
    def kept(count, threshold, **limits):
        indices = ops.non_max_suppression(BOXES[:count], SCORES[:count], threshold, **limits, backends=[backend])
        assert indices.dtype == np.int64
        return indices.tolist()

    assert kept(4, 0.4) == [2, 0]
    assert kept(4, 0.5) == [2, 0, 1]  # an overlap that equals the threshold does not suppress
    assert kept(0, 0.5) == []
    assert kept(4, 1, max_output_size=2) == [2, 0]


def test_suppression_of_quantized_boxes_with_a_least_score():
    boxes, scores = (lw.Quantized.from_float(array, "uint8") for array in (BOXES, SCORES))
    assert ops.non_max_suppression(boxes, scores, 1, score_threshold=0.5, **REFERENCE).tolist() == [2, 0, 1]


def test_suppression_of_constant_boxes_selects_them():
    graph = lw.Graph()
    graph.output("y", ops.take(BOXES, ops.non_max_suppression(BOXES, graph.input("scores", (None,)), 0.4), 0))
    np.testing.assert_array_equal(lw.Runtime(graph, **REFERENCE).run(SCORES)["y"], BOXES[[2, 0]])


@pytest.mark.parametrize("is_value", [False, True])
def test_conv1d_takes_a_scale_for_each_output_channel(is_value):
    weights, graph = lw.Quantized.from_float(WEIGHTS, "int8", axis=0), lw.Graph()
    graph.output("y", ops.conv1d(graph.input("x", (None, None, 4)), graph.constant(weights) if is_value else weights))
    expected = ops.conv1d(X, weights.dequantize(), **REFERENCE)
    np.testing.assert_allclose(lw.Runtime(graph, **REFERENCE).run(X)["y"], expected, rtol=1e-5, atol=1e-4)


def test_lists_of_integers_follow_lists_of_floats():
    assert ops.non_max_suppression([[0, 0, 1, 1], [0, 0, 1, 1]], [0.1, 0.9], 0.5, **REFERENCE).tolist() == [1]
    assert ops.add([1, 2], [0.5, 0.5], **REFERENCE).tolist() == [1.5, 2.5]


def test_what_follows_conv1d_can_fuse_with_it():
    found = optimized(lambda x: ops.relu6(ops.multiply(ops.conv1d(x, WEIGHTS), 2)), X.shape)
    assert "conv2d clamp" in names(found)


@pytest.mark.parametrize(
    ("function", "arguments", "named", "message"),
    [
        (ops.conv1d, [X[0], WEIGHTS], {}, r"conv1d: .*\(batch, length, channels\), not the shape \(9, 4\)"),
        (ops.conv1d, [X, WEIGHTS[0]], {}, r"\(outputs, taps, channels\), not the shape \(3, 4\)"),
        (ops.conv1d, [X.swapaxes(1, 2), WEIGHTS], {}, r"\(2, 4, 9\); channels come last"),
        (ops.conv1d, [X, WEIGHTS], {"stride": (1, 2)}, "conv1d: stride"),
        (ops.conv1d, [X, lw.Quantized.from_float(WEIGHTS, "int8", axis=1)], {}, "each output channel"),
        (ops.flatten, [X, 2, 1], {}, "start_dim 2 comes after end_dim 1"),
        (ops.flatten, [X, 3], {}, "axis 3"),
        (ops.non_max_suppression, [BOXES, SCORES[:3], 0.5], {}, r"shape \(\d+, 4\) do not go with scores of \(3,\)"),
        (ops.conv1d, [X[:, :2], WEIGHTS], {"dilation": 2, "padding": 1}, r"span 5 .* input \(2, 2, 4\) has 4"),
        (ops.non_max_suppression, [BOXES, SCORES, 0.5], {"out": np.zeros(4, int)}, "non_max_suppression: takes no out"),
        (ops.non_max_suppression, [BOXES, SCORES, -1], {}, "iou_threshold must be at least 0"),
    ],
)
def test_refusals(function, arguments, named, message):
    with pytest.raises(lw.InvalidParameterError, match=message):
        function(*arguments, **named, **REFERENCE)
