"""Shapes that a model computes, and attributes that only a run can tell."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import options


def integer(m, name, inputs, table=None, shape=()):
    return m.operator(name, inputs, table, dtype="int32", shape=shape)


def shape_of(m, x):
    return integer(m, "SHAPE", [x], options("Shape", outType=2), shape=[4])


def size_of(m, x, axis):
    bounds = [m.constant([axis]), m.constant([axis + 1]), m.constant([1])]
    return integer(m, "STRIDED_SLICE", [shape_of(m, x), *bounds], options("StridedSlice", shrinkAxisMask=1))


def pack(m, *sizes):
    return integer(m, "PACK", sizes, options("Pack", valuesCount=len(sizes)), shape=[len(sizes)])


def image_size(m, x):
    return integer(m, "GATHER", [shape_of(m, x), m.constant([1, 2])], options("Gather"), shape=[2])


def flatten(m, x):
    pixels = integer(m, "REDUCE_PROD", [image_size(m, x), m.constant([0])], options("Reducer"))
    m.operator("RESHAPE", [x, pack(m, size_of(m, x, 0), pixels, m.constant(-1))])


def reshape_by_a_computed_minus_one(m, x):
    batch = size_of(m, x, 0)
    minus_one = integer(m, "SUB", [integer(m, "MINIMUM", [batch, m.constant(1)]), m.constant(2)])
    m.operator("ZEROS_LIKE", [m.operator("RESHAPE", [x, pack(m, minus_one, m.constant(2))])])


def scale_in_floats(m, x):
    scaled = m.operator("MUL", [m.operator("CAST", [image_size(m, x)]), m.constant(1.5, "float32")])
    m.operator("RESIZE_BILINEAR", [x, integer(m, "CAST", [scaled], shape=[2])], options("ResizeBilinear"))


def crop(m, x):
    half = integer(m, "FLOOR_DIV", [shape_of(m, x), m.constant([1, 2, 2, 1])])
    m.operator("SLICE", [x, integer(m, "SUB", [shape_of(m, x), half]), half])


def last_row(m, x):
    start = pack(m, m.constant(0), integer(m, "SUB", [size_of(m, x, 1), m.constant(1)]))
    table = options("StridedSlice", endMask=1, shrinkAxisMask=2)
    m.operator("STRIDED_SLICE", [x, start, m.constant([0, 0]), m.constant([1, 1])], table)


def pad_to_a_multiple(m, x):
    after = integer(m, "FLOOR_MOD", [integer(m, "NEG", [shape_of(m, x)]), m.constant([1, 4, 4, 1])])
    m.operator("PAD", [x, integer(m, "PACK", [m.constant([0] * 4), after], options("Pack", valuesCount=2, axis=1))])


def fill(m, x):
    shape = integer(m, "CONCATENATION", [image_size(m, x), m.constant([2])], options("Concatenation"))
    m.operator("FILL", [shape, m.constant(1.5, "float32")])


def positions(m, x):
    integer(m, "RANGE", [integer(m, "RANK", [x]), integer(m, "MUL", [size_of(m, x, 1)] * 2), m.constant(2)])


def tile(m, x):
    m.operator("TILE", [x, pack(m, m.constant(1), size_of(m, x, 0), m.constant(1), m.constant(2))])


def broadcast(m, x):
    shape = integer(m, "BROADCAST_ARGS", [shape_of(m, x), m.constant([2, 1, 1, 1, 1])])
    m.operator("BROADCAST_TO", [x, shape])


def divide_by_the_height(m, x):
    m.operator("DIV", [x, m.operator("CAST", [size_of(m, x, 1)])])


MODELS = [
    flatten,
    reshape_by_a_computed_minus_one,
    scale_in_floats,
    crop,
    last_row,
    pad_to_a_multiple,
    fill,
    positions,
    tile,
    broadcast,
    divide_by_the_height,
]


@pytest.mark.parametrize("on", ["reference", pytest.param("native", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("signature", [None, [-1, -1, -1, 2]], ids=["fixed", "varying"])
@pytest.mark.parametrize("build", MODELS)
def test_computed_shapes_follow_the_input(m, on, build, signature):
    build(m, m.input((1, 4, 6, 2), signature=signature))
    assert not {"deferred", "shape_of"} & {node.op for node in lw.read(m.content()).nodes}
    m.check(on)
    m.check(on, feeds=[m.random((3, 5, 7, 2))])


def test_shape_arithmetic_leaves_no_nodes(m):
    flatten(m, m.input((1, 4, 6, 2), signature=[-1, -1, -1, 2]))
    runtime = lw.Runtime(graph := lw.read(m.content()))
    assert [node.op for node in graph.nodes] == ["reshape"]
    assert [type.shape for type in runtime.outputs.values()] == [(None, None, 2)]


def test_a_stored_batch_is_followed_beside_computed_shapes(m):
    x = m.input((1, 3, 4, 2))
    zeros = m.operator("ZEROS_LIKE", [x])
    m.subgraph.outputs = [m.operator("RESHAPE", [x, m.constant([1, 12, 2])]), zeros]
    assert [y.shape for y in m.run(feeds=[m.random((5, 3, 4, 2))])] == [(5, 12, 2), (5, 3, 4, 2)]


@pytest.mark.parametrize("declared", [(), (1, 1)], ids=["no rank", "a rank"])
def test_a_shape_that_is_an_input(m, backend, declared):
    y = m.operator("RESHAPE", [m.input((12,)), m.input((2,), "int32", feed=[3, 4])], shape=declared)
    m.operator("MEAN", [y, m.constant([1])], options("Reducer"))
    m.check(backend)
    runtime, x = lw.load(m.content(), backends=[backend]), m.feeds[0]
    np.testing.assert_allclose(runtime.run(x, [2, 6])["t4"], x.reshape(2, 6).mean(1), rtol=1e-5)
    with pytest.raises(lw.InvalidParameterError, match="cannot become"):
        runtime.run(x, [5, 5])


def test_quantized_padding_that_is_an_input(m):
    stored = {"dtype": "int8", "quantization": (0.5, 3)}
    m.operator("PAD", [m.input((3,), **stored), m.input((1, 2), "int32", feed=[[1, 2]])], **stored)
    m.check()


def test_the_shape_of_a_selection(m):
    found = m.operator("WHERE", [m.input((5,), "bool", feed=[1, 0, 1, 1, 0])], dtype="int64")
    m.operator("FILL", [shape_of(m, found), m.constant(2, "float32")])
    assert not {"deferred", "shape_of"} & {node.op for node in lw.read(m.content()).nodes}
    m.check()


def test_squeezing_sizes_that_vary(m):
    m.operator("SQUEEZE", [m.input((1, 3, 1), signature=[-1, 3, 1])], options("Squeeze"))
    m.check()
    m.check(feeds=[m.random((2, 3, 1))])


def test_index_vectors_whose_length_varies(m):
    m.operator("GATHER_ND", [m.input((3, 4)), m.input((1, 2), "int32", signature=[1, -1], feed=[[2, 1]])])
    m.check()
    m.check(feeds=[m.feeds[0], np.int32([[1]])])
