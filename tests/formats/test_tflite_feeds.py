"""A feed that LiteRT refuses raises an `lw.Error`, and the same model runs one that LiteRT accepts."""

from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import litert_outputs, open_litert, options

pytestmark = pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")


class Fed(NamedTuple):
    good: np.ndarray
    bad: np.ndarray


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def kept(array):
    return Fed(array, array)


def integers(good, bad, dtype="int32"):
    return Fed(np.array(good, dtype), np.array(bad, dtype))


LENGTHS = options("ReverseSequence", seqDim=1, batchDim=0)
BATCHED = options("Gather", axis=1, batchDims=1)
NUMBERS = {
    "GATHER": ([kept(ramp(3)), integers([2, 0], [2, -1])], options("Gather")),
    "GATHER in batches": ([kept(ramp(1, 3)), integers([[2]], [[-1]], "int64")], BATCHED),
    "GATHER_ND": ([kept(ramp(3, 3)), integers([[1, 2]], [[1, -1]])], None),
    "EMBEDDING_LOOKUP": ([integers([2], [-1]), ramp(3, 2)], None),
    "SCATTER_ND": ([integers([[2]], [[-1]]), kept(ramp(1)), np.int32([3])], None),
    "SPARSE_TO_DENSE": ([integers([2], [-1]), np.int32([3]), ramp(1), np.float32(0)], options("SparseToDense")),
    "SEGMENT_SUM": ([kept(ramp(2)), integers([0, 1], [0, 2])], None),
    "UNSORTED_SEGMENT_SUM": ([kept(ramp(2)), integers([-1, 2], [0, 3]), np.int32(3)], None),
    "DIV": ([np.int32([7, 7]), integers([2, -2], [2, 0])], options("Div")),
    "FLOOR_DIV": ([np.int16([7]), integers([-2], [0], "int16")], None),
    "FLOOR_DIV of floats": ([ramp(1), integers([0.3], [-0.0], "float32")], None),
    "FLOOR_MOD": ([np.int64([7]), integers([-2], [0], "int64")], None),
    "POW": ([np.int32([2]), integers([0], [-1])], None),
    "REVERSE_SEQUENCE": ([ramp(1, 3), integers([3], [2**32 + 1], "int64")], LENGTHS),
    "PAD": ([ramp(3), integers([[1, 0]], [[-1, 0]])], None),
    "RANGE": ([integers(0, 9), np.int32(5), np.int32(1)], None),
}
SHAPES = {
    "SPLIT_V": ([Fed(ramp(5), ramp(7)), np.int32([2, 3]), np.int32(0)], options("SplitV", numSplits=2)),
    "SPLIT_V of too little": ([Fed(ramp(5), ramp(4)), np.int32([2, 3]), np.int32(0)], options("SplitV", numSplits=2)),
    "SLICE": ([Fed(ramp(5), ramp(4)), np.int32([1]), np.int32([4])], None),
    "SLICE to the end": ([Fed(ramp(5), ramp(2)), np.int32([3]), np.int32([-1])], None),
}
VARYING_SHAPES = {
    "MIRROR_PAD": ([Fed(ramp(3), ramp(2)), np.int32([[0, 2]])], options("MirrorPad")),
    "BROADCAST_TO": ([Fed(ramp(1, 1), ramp(2, 1)), np.int32([1, 3])], None),
    "ADD_N": ([kept(ramp(2)), Fed(ramp(2), ramp(1))], None),
    "SELECT": ([integers([1, 0], [1], "bool"), kept(ramp(2, 3)), kept(-ramp(2, 3))], None),
    "GATHER": ([kept(ramp(2, 3)), integers([[1], [0]], [[1]])], BATCHED),
    "REVERSE_SEQUENCE": ([kept(ramp(2, 3)), integers([2, 3], [2])], LENGTHS),
}
FLOAT_RESULTS = ("EMBEDDING_LOOKUP", "SCATTER_ND", "SPARSE_TO_DENSE", "SELECT")


def check(m, backend, case, operands, table, *, varying=False):
    name, fed = case.split()[0], [x for x in operands if isinstance(x, Fed)]
    inputs = [
        m.input(x.good.shape, x.good.dtype, signature=[-1] * x.good.ndim if varying else None, feed=x.good)
        if isinstance(x, Fed)
        else m.constant(x, x.dtype)
        for x in operands
    ]
    dtype = "float32" if name in FLOAT_RESULTS else getattr(operands[0], "good", operands[0]).dtype
    m.operator(name, inputs, table, dtype=dtype, count=1 + (name == "SPLIT_V"))
    m.check(backend)
    assert_both_refuse(m, backend, [x.bad for x in fed])


def assert_both_refuse(m, backend, feeds):
    with pytest.raises(RuntimeError):
        litert_outputs(open_litert(m.content()), feeds)
    with pytest.raises(lw.InvalidParameterError):
        m.run(backend, feeds)


@pytest.mark.parametrize("case", NUMBERS)
def test_numbers(m, backend, case):
    check(m, backend, case, *NUMBERS[case])


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("case", SHAPES)
def test_shapes(m, backend, case, varying):
    check(m, backend, case, *SHAPES[case], varying=varying)


@pytest.mark.parametrize("case", VARYING_SHAPES)
def test_varying_shapes(m, backend, case):
    check(m, backend, case, *VARYING_SHAPES[case], varying=True)


@pytest.mark.parametrize(("name", "bad"), [("DIV", 3), ("SQRT", 2), ("RSQRT", 2)])
def test_quantized_numbers(m, backend, name, bad):
    stored = {"dtype": "int8", "quantization": (0.25, 3)}
    x = m.input((2,), **stored, feed=[7, 19])
    m.operator(name, [m.constant([9], **stored), x] if name == "DIV" else [x], **stored)
    m.check(backend, steps=1)
    assert_both_refuse(m, backend, [np.int8([7, bad])])


def test_a_padding_that_follows_from_a_size(m, backend):
    x = m.input((3,), signature=[-1])
    size = m.operator("SHAPE", [x], options("Shape", outType=2), dtype="int32")
    margins = m.operator("SUB", [m.constant([[9, 4]]), size], options("Sub"), dtype="int32")
    m.operator("PAD", [x, margins])
    m.check(backend)
    assert_both_refuse(m, backend, [ramp(5)])


def test_constants_are_checked_at_load_and_leave_no_node(m):
    x = m.input((3,), "int32")
    m.operator("FLOOR_DIV", [x, m.constant(2)], dtype="int32")
    assert [node.op for node in lw.read(m.content()).nodes] == ["floor_divide"]
    m.operators[0].inputs[1] = m.constant(0)
    with pytest.raises(lw.ModelFormatError, match="division by zero"):
        lw.read(m.content())


@pytest.mark.parametrize("name", ["REDUCE_MAX", "REDUCE_MIN"])
@pytest.mark.parametrize(("dtype", "quantization"), [("float32", None), ("int32", None), ("int8", (0.5, 3))])
def test_the_extreme_of_nothing(m, backend, name, dtype, quantization):
    x = m.input((1, 2), dtype, quantization, signature=[-1, 2])
    m.operator(name, [x, m.constant([0])], options("Reducer"), dtype=dtype, quantization=quantization)
    m.check(backend, feeds=[m.random((0, 2), dtype)], resolver="AUTO")
