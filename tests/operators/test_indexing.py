"""What the tables of cases cannot show of indexing, stacking and joining: failures at run time, and open sizes."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import jit
from tests.buffers import fenced

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
FINE, COARSE = lw.Quantization(0.5, 1), lw.Quantization(1.0, -2)


@pytest.mark.parametrize("index", [[2, 0], [0, 3], [-3, 0], [1, -4], [2**63 - 1, 0], [0, -(2**63)], [2**32, 0]])
def test_an_index_out_of_range_is_refused(backend, index):
    with pytest.raises(lw.InvalidParameterError, match=r"^gather_nd .*out of range for the shape \(2, 3, 4\)"):
        ops.gather_nd(fenced(X, "end"), np.array([[0, 0], index]), backends=[backend])


@pytest.mark.parametrize("function", [ops.take, ops.take_along_axis])
@pytest.mark.parametrize("index", [3, -4, 2**63 - 1, -(2**63), 2**32])
def test_an_index_beyond_an_axis_is_refused(backend, function, index):
    with pytest.raises(lw.InvalidParameterError, match=r"out of range for the shape \(2, 3, 4\)"):
        function(fenced(X, "end"), np.array([[[0], [index]]]), axis=1, backends=[backend])


def test_nonzero_follows_the_data(backend):
    for x in X % 5 == 0, X - 7, np.zeros((2, 3, 4), np.float32), np.float32([np.nan, -0.0, 1]):
        np.testing.assert_array_equal(ops.nonzero(x, backends=[backend]), np.nonzero(x), strict=True)
    assert ops.nonzero(lw.Quantized(np.int8([0, 1, 2]), FINE), backends=[backend])[0].tolist() == [0, 2]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_indices_into_an_empty_tensor_are_checked(backend, shape):
    with pytest.raises(lw.InvalidParameterError, match="out of range"):
        ops.gather_nd(np.empty(shape, np.float32), [[3]], backends=[backend])


def test_an_operator_runs_again_after_a_bad_index(backend):
    types = [lw.TensorType("float32"), lw.TensorType("int32")]
    op, indices = lw.Operator(ops.gather_nd, types, backends=[backend], threads=2), np.ones((50_000, 2), np.int32)
    indices[40_000, 1] = 3
    with pytest.raises(lw.InvalidParameterError, match="out of range"):
        op.run(X, indices)
    indices[40_000, 1] = -2
    assert (op.run(X, indices) == X[1, 1]).all()


def test_lists_keep_their_own_types(backend):
    assert ops.gather_nd(X, [[1, -1, 2]], backends=[backend]).tolist() == [22]
    assert ops.gather_nd([0.5, 1.5], np.int32([[1]]), backends=[backend]).tolist() == [1.5]
    graph = lw.Graph()
    graph.output("looked_up", ops.gather_nd([0.5, 1.5], graph.input("indices", (None, 1), "int32")))
    graph.output("picked", ops.gather_nd(graph.input("x", X.shape), [1, -1, 2]))
    assert [y.tolist() for y in lw.Runtime(graph, backends=[backend]).run([[1]], X).values()] == [[1.5], 22]


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (ops.squeeze, "the axes must be named"),
        (ops.unstack, "needs count"),
        (lambda x: ops.gather_nd(X, ops.transpose(x)), "a last axis of a fixed size"),
    ],
)
def test_a_varying_size_cannot_decide_a_rank_or_a_count(function, rule):
    with pytest.raises(lw.InvalidParameterError, match=rule):
        function(lw.Graph().input("x", ("batch", 1), "int32"))


def test_eager_calls_follow_the_shape(backend):
    for count in 2, 3, 1, 2:
        x = X[0, :count]
        np.testing.assert_array_equal(ops.unstack(x, backends=[backend]), x)
        np.testing.assert_array_equal(ops.squeeze(x, backends=[backend]), x.squeeze(), strict=True)


def test_an_operator_is_told_the_count(backend):
    op = lw.Operator(ops.unstack, [lw.TensorType("float32")], axis=1, count=3, backends=[backend])
    np.testing.assert_array_equal(op.run(X), X.swapaxes(0, 1))


def test_an_operator_joins_differing_scales(backend):
    types = [lw.TensorType("int8", FINE), lw.TensorType("int8", COARSE)]
    op = lw.Operator(ops.concat, types, quantization=FINE, backends=[backend])
    assert op.outputs[0].quantization == FINE
    assert op.run([5], [-2, 0, 127]).tolist() == [5, 1, 5, 127]


def test_a_constant_is_joined_with_another_scale(backend):
    graph = lw.Graph()
    parts = [lw.Quantized(np.int8([3]), FINE), graph.input("x", (1,), "int8", COARSE)]
    graph.output("y", ops.stack(parts, quantization=FINE))
    assert lw.Runtime(graph, backends=[backend]).run([0])["y"].tolist() == [[3], [5]]


@pytest.mark.parametrize(
    ("shape", "dtype", "rule"), [((3,), "int8", "must have one shape, not (2,), (3,)"), ((2,), "int16", "one type")]
)
def test_a_refused_join_leaves_no_conversions(shape, dtype, rule):
    graph = lw.Graph()
    with pytest.raises(lw.InvalidParameterError, match=f'^stack "stem": .*{re.escape(rule)}'):
        ops.stack([graph.input("a", (2,), "int8", FINE), graph.input("b", shape, dtype, COARSE)], name="stem")
    assert not graph.nodes


@pytest.mark.parametrize("axis", [1, 2])
def test_argmax_of_new_shapes_compiles_nothing(rng, axis):
    counts, argmax = [], lw.Operator(ops.argmax, [lw.TensorType("uint8")], axis=axis, backends=["native"], threads=2)
    for _ in range(60):
        x = rng.integers(0, 256, np.exp(rng.uniform(0, [2, 6, 6])).astype(int), np.uint8)
        np.testing.assert_array_equal(argmax.run(x), x.argmax(axis))
        counts.append(jit.counts.compiled + jit.counts.from_disk)
    assert counts[0] == counts[-1]


@pytest.mark.sweep
def test_following_and_padding_new_shapes_compiles_nothing(rng):
    counts, native = [], {"backends": ["native"], "threads": 2}
    for _ in range(80):
        x = rng.random(rng.integers(2, 40, 3), np.float32)
        indices, margins = rng.integers(-2, 2, x.shape), ((0, 0), (5, 1), (2, 3))
        np.testing.assert_array_equal(ops.take(x, indices[0], 1, **native), x.take(indices[0], 1))
        np.testing.assert_array_equal(ops.take_along_axis(x, indices, 1, **native), np.take_along_axis(x, indices, 1))
        np.testing.assert_array_equal(ops.top_k(x, 2, largest=False, **native)[0], np.sort(x)[..., :2])
        for mode in "edge", "reflect", "wrap":
            np.testing.assert_array_equal(ops.pad(x, margins, mode=mode, **native), np.pad(x, margins, mode))
        counts.append(jit.counts.compiled + jit.counts.from_disk)
    assert counts[40] == counts[-1]
