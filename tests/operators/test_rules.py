"""What each operator refuses, and how it says so."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.operators.cases import CASES

IMAGE = (1, 8, 8, 3)
HALVES = lw.Quantization(0.5)
BY_CHANNEL = lw.Quantization([1, 2, 3], axis=3)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, QUANTIZED = ones(*IMAGE), lw.Quantized(ones(*IMAGE, dtype="int8"), HALVES)

REFUSALS = [
    (ops.space_to_depth, X, {"block_size": 3}, "block_size 3 must divide the height and width of (1, 8, 8, 3)"),
    (ops.space_to_depth, X, {"block_size": 1}, "block_size must be at least 2, not 1"),
    (ops.space_to_depth, X, {"block_size": 2.0}, "block_size must be an integer, not 2.0"),
    (ops.space_to_depth, ones(8, 8), {"block_size": 2}, "must have 4 dimensions, not the shape (8, 8)"),
    (ops.depth_to_space, X, {"block_size": 2}, "block_size 2, squared, must divide the channels of (1, 8, 8, 3)"),
    (ops.transpose, X, {"perm": (0, 1, 1, 2)}, "perm must name each axis once, not (0, 1, 1, 2)"),
    (ops.transpose, X, {"perm": (0, 1, 2, 4)}, "perm must name each axis once, not (0, 1, 2, 4)"),
    (ops.transpose, X, {"perm": (1, 0)}, "perm (1, 0) must have one entry for each axis of the shape (1, 8, 8, 3)"),
    (ops.transpose, QUANTIZED, {"quantization": lw.Quantization(2.0)}, "needs one type and quantization throughout"),
    (ops.reshape, X, {"shape": (5, -1)}, "the shape (1, 8, 8, 3) cannot become (5, -1)"),
    (ops.reshape, X, {"shape": (191,)}, "cannot become (191,)"),
    (ops.reshape, X, {"shape": (0, -1)}, "cannot become (0, -1)"),
    (ops.reshape, X, {"shape": (-1, -1)}, "one -1, not (-1, -1)"),
    (ops.reshape, ones(4), {"shape": (4, None)}, "has no size to keep"),
    (ops.slice, X, {"start": (0,), "stop": (1, 1)}, "must have one length"),
    (ops.slice, X, {"start": (0,), "stop": (1,), "step": (0,)}, "a step must not be 0"),
    (ops.slice, ones(4), {"start": (0, 0), "stop": (1, 1)}, "2 ranges are too many for the shape (4,)"),
    (ops.split, X, {"sections": 3, "axis": 1}, "3 sections must divide axis 1"),
    (ops.split, X, {"sections": (5, 2), "axis": 1}, "the cuts (5, 2) must rise"),
    (ops.split, X, {"sections": 1, "axis": 4}, "axis 4 is out of range for the shape (1, 8, 8, 3)"),
    (ops.pad, X, {"padding": ((1, 1),)}, "must have one pair for each axis"),
    (ops.pad, ones(4), {"padding": ((-6, 1),)}, "crops more than all of the shape (4,)"),
    (ops.pad, ones(0), {"padding": ((1, 1),), "mode": "edge"}, "finds nothing to repeat"),
    (ops.top_k, ones(4), {"k": 5}, "more than axis 0 of the shape (4,) holds"),
    (ops.tril, ones(4), {}, "at least 2 dimensions"),
    (ops.take, ones(4), {"indices": ones(1)}, "must be plain signed integers"),
    (ops.take_along_axis, ones(4, 2), {"indices": [0]}, "must have the rank of (4, 2)"),
    (ops.pad, ones(4, dtype="uint8"), {"padding": (1,), "value": -1}, "value -1 is not one of uint8's"),
    (ops.pad, lw.Quantized(QUANTIZED.data, BY_CHANNEL), {"padding": (1,) * 4}, "one scale for the whole tensor"),
    (ops.add, X, {"b": ones(4)}, "the shapes (1, 8, 8, 3) and (4,) do not broadcast"),
    (ops.add, X, {"b": ones(3, dtype="int32")}, "the operands must have one type"),
    (ops.add, X, {"b": None}, "expected an array of real numbers, not a NoneType"),
    (ops.add, ones(3, dtype="int8"), {"b": 300}, "do not fit in int8"),
    (ops.add, ones(3, dtype="int8"), {"b": 0.5}, "expected int8, but the values are float64"),
    (ops.sqrt, ones(3, dtype="int32"), {}, "takes float or quantized tensors, not plain int32"),
    (ops.abs, ones(3, dtype="bool"), {}, "not plain bool"),
    (ops.abs, X, {"quantization": HALVES}, "a quantized result needs a quantized input, not float32"),
    (ops.abs, X, {"axis": 1}, "axis is not one of its arguments"),
    (ops.clamp, X, {"min": 2, "max": 1}, "min must not exceed max"),
    (ops.clamp, X, {"min": np.nan}, "neither be NaN"),
    (ops.clamp, X, {"max": 10**400}, "max is too large"),
    (ops.elu, X, {"alpha": np.inf}, "alpha must be finite, not inf"),
    (ops.softmax, X, {"beta": -1e39}, "beta must be finite in float32, not -1e+39"),
    (ops.gelu, X, {"approximate": True}, "approximate must be one of 'none', 'tanh', not True"),
    (ops.convert, X, {"dtype": "complex64"}, "'complex64' is not a tensor type"),
    (ops.convert, X, {"dtype": "int4"}, "int4 is a type for weights only"),
    (ops.convert, X, {"dtype": "float16", "quantization": HALVES}, "only integer types are quantized, not float16"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 5)}, "need 5 input channels, not the shape (1, 8, 8, 3)"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3)}, "must be laid out as OHWI, not with the shape (4, 3, 3)"),
    (ops.conv2d, X, {"weights": ones(4, 9, 3, 3)}, "a window of (9, 3) with dilation (1, 1) does not fit"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 1), "groups": 3}, "groups 3 must divide the 4 output channels"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 3), "bias": ones(3)}, "the bias must have the shape (4,), not (3,)"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 3), "stride": 0}, "stride must be at least 1, not 0"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 3), "stride": (1, 1, 1)}, "stride must have 2 entries"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 3), "padding": "SAME"}, "one of 'valid', 'same', not 'SAME'"),
    (ops.conv2d, X, {"weights": ones(4, 3, 3, 3, dtype="int8")}, "the weights must be float or quantized"),
    (ops.conv2d, X, {"weights": None, "bias": ones(4)}, "not a NoneType"),
    (ops.conv2d, X, {}, "missing a required argument: 'weights'"),
    (ops.depthwise_conv2d, X, {"weights": ones(1, 3, 3, 4)}, "needs weights of (1, H, W, channels * M)"),
    (ops.conv_transpose2d, X, {"weights": ones(4, 2, 2, 3), "padding": 5}, "crops more than the whole result"),
    (ops.fully_connected, X, {"weights": ones(4, 5)}, "need an input that ends in 5, not (1, 8, 8, 3)"),
    (ops.max_pool2d, X, {"window": (2, 0)}, "window must be at least 1, not 0"),
    (ops.average_pool2d, X, {"window": 2, "count_padding": "no"}, "count_padding must be True or False, not 'no'"),
    (ops.argmax_pool2d, ones(1, 0, 4, 1), {"window": 2, "padding": 2}, "must have at least one pixel"),
    (ops.unpool2d, X, {"indices": ones(*IMAGE, dtype="int32"), "window": 2}, "the indices must be plain uint32"),
    (ops.unpool2d, X, {"indices": ones(3, dtype="uint32"), "window": 2}, "must have one shape"),
    (ops.resize, X, {}, "give either size or scale"),
    (ops.resize, X, {"scale": 0.01}, "cannot resize (1, 8, 8, 3) to (0, 0)"),
    (ops.resize, X, {"scale": 1e30}, "scale must be positive and at most"),
    (ops.resize, X, {"size": 4, "mode": "cubic"}, "not 'cubic'"),
    (ops.sum, X, {"axis": (1, -3)}, "names an axis of the shape (1, 8, 8, 3) twice"),
    (ops.max, ones(2, 0), {"axis": 1}, "an empty axis of the shape (2, 0) has no max"),
    (ops.argmax, ones(2, 0), {"axis": 1}, "an empty axis of the shape (2, 0) has no argmax"),
    (ops.argmax, X, {"dtype": "float32"}, "indices are plain integers, not float32"),
    (ops.argmax, lw.Quantized(QUANTIZED.data, BY_CHANNEL), {}, "which need one scale"),
    (ops.argmin, X, {"dtype": "int8"}, "int8 cannot hold an index into 192 elements"),
    (ops.argmin, X, {"axis": (1, 2)}, "axis must be an integer, not (1, 2)"),
    (ops.gather_nd, X, {"indices": [0.5]}, "the indices must be plain signed integers, not float32"),
    (ops.gather_nd, X, {"indices": [0] * 5}, "up to the rank of (1, 8, 8, 3), not the shape (5,)"),
    (ops.gather_nd, X, {"indices": 0}, "the indices need a last axis"),
    (ops.gather_nd, X, {"indices": ones(*[1] * 7, dtype="int32")}, "at most 8 dimensions, not 9"),
    (ops.squeeze, X, {"axis": 1}, "axis 1 of the shape (1, 8, 8, 3) must have the size 1"),
    (ops.squeeze, X, {"axis": (0, -4)}, "names an axis of the shape (1, 8, 8, 3) twice"),
    (ops.expand_dims, X, {"axis": 5}, "axis 5 cannot be added to the shape (1, 8, 8, 3)"),
    (ops.expand_dims, X, {"axis": (0, -6)}, "adds an axis to the shape (1, 8, 8, 3) twice"),
    (ops.expand_dims, X, {"axis": range(5)}, "cannot gain 5 axes"),
    (ops.unstack, X, {"axis": 1, "count": 4}, "axis 1 of the shape (1, 8, 8, 3) must have the size 4"),
    (ops.unstack, X, {"axis": 4}, "axis 4 is out of range"),
    (ops.unstack, ones(0, 2), {}, "the count of slices must be at least 1, not 0"),
    (ops.mean, ones(3, dtype="int32"), {}, "not plain int32"),
    (ops.softmax, ones(), {}, "axis -1 is out of range for the shape ()"),
]


@pytest.mark.parametrize(("function", "x", "arguments", "rule"), REFUSALS, ids=[entry[3] for entry in REFUSALS])
def test_refusal_gives_the_node_the_rule_and_the_values(function, x, arguments, rule):
    graph = lw.Graph()
    value = graph.input("x", x.shape, x.dtype, getattr(x, "quantization", None))
    label = function.__name__ + ("" if rule.startswith("missing") else ' "stem"')
    with pytest.raises(lw.InvalidParameterError, match=f"^{label}: .*{re.escape(rule)}"):
        function(value, name="stem", **arguments)
    assert not graph.nodes
    with pytest.raises(lw.InvalidParameterError, match=f"^{function.__name__}"):
        function(x, backends=["reference"], **arguments)


@pytest.mark.parametrize(
    ("others", "rule"),
    [
        ([ones(2, 4)], "the shapes (2, 3), (2, 4) may differ along axis 0 only"),
        ([ones(3)], "may differ along axis 0 only"),
        ([ones(2, 3, dtype="float16")], "needs one type and quantization throughout"),
        ([None], "not a NoneType"),
    ],
)
def test_concat_refuses_parts_that_do_not_match(others, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        ops.concat([lw.Graph().input("x", (2, 3)), *others])


def test_numbers_follow_the_data_where_only_the_condition_or_the_indices_are_values():
    graph = lw.Graph()
    condition, indices = graph.input("condition", (2,), "bool"), graph.input("indices", (1, 1), "int32")
    assert ops.where(condition, 0, -1e9).dtype == ops.where(condition, -1e9, 0).dtype == "float32"
    assert ops.where(condition, 0.5, ones(2, dtype="float16")).dtype == "float16"
    assert ops.scatter_nd(ones(2, dtype="float16"), indices, [5]).dtype == "float16"


def test_declared_shapes_never_contradict_the_results():
    for case in CASES:
        graphs = case.graph("fixed"), case.graph("fixed" if case.needs_sizes else "open")
        for fixed, partial in zip(*(graph.outputs.values() for graph in graphs), strict=True):
            assert all(isinstance(size, int) for size in fixed.shape), case
            assert all(size in (None, known) for size, known in zip(partial.shape, fixed.shape, strict=True)), case


def test_every_operator_is_documented_and_typed():
    for name, function in vars(ops).items():
        if not name.startswith("_"):
            assert function.__doc__, name
            assert "return" in function.__annotations__, name


@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 4)])
def test_weights_of_another_rank_are_refused_before_they_are_packed(shape):
    with pytest.raises(lw.InvalidParameterError, match="laid out as OI"):
        ops.fully_connected(np.ones((2, 4), np.float32), np.ones(shape, np.float32))
