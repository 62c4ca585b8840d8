"""Shapes, bounds and counts that are fed. Each converts at load, and one runtime serves all their numbers."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import SAME, VALID, litert_outputs, open_litert, options

pytestmark = pytest.mark.filterwarnings("error::lanewise.FallbackWarning")

FED = object()


class Case(NamedTuple):
    """`operands` are arrays that are inputs, lists that are constants, or `FED` from each of the feeds."""

    operands: list[Any]
    good: list[Any]
    bad: list[Any]
    table: Any = None
    dtype: str = "float32"
    fed_as: str = "int32"
    count: int = 1


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def transposing(padding, *sizes):
    table = options("TransposeConv", padding=padding, strideH=2, strideW=2)
    *good, bad = ([[1, *size, 2]] for size in sizes)
    return Case([FED, ramp(2, 3, 3, 1).tolist(), ramp(1, 3, 3, 1), [0.5, 2.0]], good, [bad], table)


ONE, MOST = np.float32(1.5), 2**31 - 1
CASES = {
    "RESHAPE": Case(
        [ramp(2, 6), FED], [[[3, 4]], [[-1, 2]], [[12, -1]]], [[[5, -1]], [[-1, -1]], [[-3, -4]], [[0, -1]]]
    ),
    "RESHAPE of nothing": Case([ramp(0, 6), FED], [[[0, -1, 2]], [[-1, 2, 3]], [[4, 0, 1]]], [[[1, 1, 1]]]),
    "SLICE": Case(
        [ramp(3, 4), FED, FED],
        [([1, 0], [2, -1]), ([3, 1], [0, 1]), ([0, 3], [-1, -1])],
        [([1, 0], [3, 1]), ([0, 0], [-2, 1]), ([0, 5], [1, -1]), ([1, 0], [MOST - 1, 1])],
    ),
    "STRIDED_SLICE": Case(
        [ramp(5, 4), FED, FED, FED],
        [([1, 0], [4, MOST], [2, 1]), ([-1, 9], [-MOST, 0], [-1, -2]), ([3, 0], [1, 1], [1, 1])],
        [([0, 0], [1, 1], [0, 1])],
        options("StridedSlice"),
    ),
    "STRIDED_SLICE by offsets": Case(
        [ramp(6), FED, FED, FED],
        [([1], [3], [1]), ([-2], [-3], [-1]), ([-4], [2], [2])],
        [],
        options("StridedSlice", offset=True),
    ),
    "PAD": Case([ramp(2, 3), FED], [[[[1, 0], [0, 2]]], [[[0, 0], [0, 0]]]], [[[[0, 0], [1, -1]]]]),
    "PADV2": Case([ramp(3), FED, ONE], [[[[1, 2]]], [[[0, 0]]]], [[[[-1, 2]]]]),
    "MIRROR_PAD": Case([ramp(3), FED], [[[[1, 2]]], [[[0, 0]]]], [], options("MirrorPad")),
    "SPACE_TO_BATCH_ND": Case([ramp(1, 3, 1), [2], FED], [[[[1, 0]]], [[[1, 2]]]], [[[[0, 0]]]]),
    "BATCH_TO_SPACE_ND": Case([ramp(2, 3, 1), [2], FED], [[[[1, 0]]], [[[1, 2]]]], [[[[-1, 0]]]]),
    "FILL": Case([FED, ONE], [[[2, 3]], [[0, 1]]], [[[2, -1]]]),
    "TILE": Case([ramp(2, 3), FED], [[[2, 1]], [[1, 3]], [[0, 1]]], []),
    "BROADCAST_ARGS": Case([FED, [3, 1]], [[[1, 4]], [[3, 1]]], [], dtype="int32"),
    "RANGE": Case([FED] * 3, [(0, 5, 2), (4, -3, -3), (1, 1, 1)], [(0, 5, -1), (0, 5, 0)], dtype="int32"),
    "RANGE of floats": Case(
        [FED] * 3, [(0, 1, 0.1), (2, -1, -0.7), (1, 1, 1)], [(0, 1, -1), (0, 1, 0), (1, 1, 0)], fed_as="float32"
    ),
    "ONE_HOT": Case([np.int32([0, 2]), FED, ONE, -ONE], [[3], [1]], [[-1]], options("OneHot", axis=-1)),
    "TOPK_V2": Case([ramp(2, 4), FED], [[2], [4], [1]], [[5]], count=2),
    "SPLIT_V": Case(
        [ramp(6), FED, [0]],
        [[[1, 2, 3]], [[2, -1, 0]], [[-1, 1, 1]]],
        [[[1, 2, 2]], [[-1, -1, 1]], [[-1, 7, 0]]],
        options("SplitV", numSplits=3),
        count=3,
    ),
    "RESIZE_BILINEAR": Case([ramp(1, 2, 3, 2), FED], [[[4, 5]], [[1, 1]]], [[[0, 2]]], options("ResizeBilinear")),
    "SCATTER_ND": Case([np.int32([[2], [0]]), ramp(2), FED], [[[3]], [[5]]], [[[2]]]),
    "SPARSE_TO_DENSE": Case([np.int32([0, 2]), FED, ramp(2), ONE], [[[3]], [[5]]], [], options("SparseToDense")),
    "SEGMENT_SUM": Case([ramp(3, 2), FED], [[[0, 0, 1]], [[0, 1, 2]]], [[[1, 1, 2]], [[0, 1, 0]], [[0, 0, 2]]]),
    "UNSORTED_SEGMENT_SUM": Case([ramp(3), np.int32([1, -1, 0]), FED], [[2], [4]], [[1]]),
    "DYNAMIC_UPDATE_SLICE": Case([ramp(4, 3), -ramp(2, 2), FED], [[[1, 0]], [[9, -1]]], []),
    "TRANSPOSE_CONV": transposing(SAME, (5, 6), (6, 5), (7, 6)),
    "TRANSPOSE_CONV without padding": transposing(VALID, (7, 8), (8, 7), (7, 6)),
}


def stored(m, numbers):
    return m.constant(numbers, "float32" if np.array(numbers).dtype.kind == "f" else "int32")


def feeds_of(case, numbers):
    fed = (np.array(each, case.fed_as) for each in numbers)
    return [next(fed) if x is FED else np.asarray(x) for x in case.operands if not isinstance(x, list)]


@pytest.mark.parametrize("name", CASES)
def test_one_runtime_serves_every_feed(m, backend, name):
    case = CASES[name]
    first = iter(feeds_of(case, case.good[0]))
    inputs = [
        stored(m, x) if isinstance(x, list) else m.input((feed := next(first)).shape, feed.dtype) for x in case.operands
    ]
    m.operator(name.split()[0], inputs, case.table, dtype=case.dtype, count=case.count)
    if name == "TOPK_V2":
        m.tensors[-1].type = m.tensors[1].type
    if name.startswith("TRANSPOSE_CONV"):
        m.model.operatorCodes[0].version = 3
    assert "deferred" not in {node.op for node in lw.read(m.content()).nodes}
    runtime = lw.load(m.content(), backends=[backend], threads=1)
    for numbers in case.bad:
        with pytest.raises(RuntimeError):
            litert_outputs(open_litert(m.content()), feeds_of(case, numbers))
        with pytest.raises(lw.InvalidParameterError):
            runtime.run(*feeds_of(case, numbers))
    for numbers in case.good:
        expected = litert_outputs(open_litert(m.content()), feeds := feeds_of(case, numbers))
        for got, want in zip(runtime.run(*feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_fed_shapes_must_broadcast(m, backend):
    m.operator("BROADCAST_ARGS", [m.input((2,), "int32", feed=[2, 4]), m.constant([3, 1])], dtype="int32")
    with pytest.raises(lw.InvalidParameterError, match="do not broadcast"):
        m.run(backend)


def test_broadcasting_to_a_fed_shape(m, backend):
    m.operator("BROADCAST_TO", [m.input((2, 1)), m.input((2,), "int32", feed=[2, 3])])
    m.check(backend)
    for shape in [1, 3], [3, 3], [2, -1]:
        with pytest.raises(lw.InvalidParameterError):
            m.run(backend, [m.feeds[0], np.int32(shape)])


def test_the_stored_sizes_beside_a_fed_one_stay_fixed(m, backend):
    sizes = [m.input((), "int32", feed=3), m.constant(4)]
    m.operator(
        "RESHAPE", [m.input((12,)), m.operator("PACK", sizes, options("Pack", valuesCount=2), dtype="int32", shape=[2])]
    )
    assert [value.shape for value in lw.read(m.content()).outputs.values()] == [(None, 4)]
    m.check(backend)


@pytest.mark.parametrize("name", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_a_divisor_that_follows_from_a_size(m, backend, name):
    size = m.operator("SHAPE", [m.input((5,), signature=[-1])], options("Shape", outType=2), dtype="int32")
    divisor = m.operator("SUB", [size, m.constant(3)], dtype="int32")
    m.operator("FILL", [m.operator(name, [m.constant([7]), divisor], dtype="int32"), m.constant(1, "float32")])
    m.check(backend)
    with pytest.raises(lw.InvalidParameterError, match="division by zero"):
        m.run(backend, [ramp(3)])


def test_a_diagonal_of_matrices_whose_sizes_vary(m, backend):
    m.operator("MATRIX_SET_DIAG", [m.input((2, 3), signature=[-1, -1]), m.input((2,), signature=[-1])])
    assert "deferred" not in {node.op for node in lw.read(m.content()).nodes}
    m.check(backend)
    m.check(backend, feeds=[ramp(4, 3), -ramp(3)])
    with pytest.raises(lw.InvalidParameterError, match="the diagonal must fit"):
        m.run(backend, [ramp(4, 3), ramp(4)])


def test_a_padding_value_that_is_fed(m, backend):
    stored = {"dtype": "int8", "quantization": (0.5, 3)}
    m.operator("PADV2", [m.input((2, 3), **stored), m.constant([[1, 0], [0, 2]]), m.input((), **stored)], **stored)
    m.check(backend)
