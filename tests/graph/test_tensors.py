import numpy as np
import pytest

import lanewise as lw
from lanewise.graph.dtypes import DTYPES
from lanewise.graph.tensors import cast_within_kind
from lanewise.plan.workspace import allocate


def test_types_are_values():
    assert len({lw.TensorType(np.float32, shape=[np.int64(2), None]), lw.TensorType("float32", shape=(2, None))}) == 1
    assert lw.TensorType("float32").shape is None
    assert lw.TensorType("float32", shape=()) != lw.TensorType("float32")


@pytest.mark.parametrize("shape", [(-1, 3), (2.0,), "nhwc", 4, (1,) * 9])
def test_bad_shapes_are_refused(shape):
    with pytest.raises(lw.InvalidParameterError, match=r"a shape lists sizes|at most 8 dimensions"):
        lw.TensorType("float32", shape=shape)


def test_values_under_a_byte_must_fit():
    assert lw.Quantized([-8, 7], lw.Quantization(1), dtype="int4").data.dtype == np.int8
    with pytest.raises(lw.InvalidParameterError, match="from -8 to 8 do not fit in int4"):
        lw.Quantized(np.array([-8, 8], np.int8), lw.Quantization(1), dtype="int4")


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (np.array([1.0, 0.0]), "float32"),
        (np.array([1, 0], ">f4"), "float32"),
        (np.array([1, 0], np.float32), "bfloat16"),
        (np.array([1, 0], np.uint64), "int8"),
        ([1, 0], "float16"),
        ((True, False), "bool"),
    ],
)
def test_casts_within_a_kind(given, name):
    array = cast_within_kind(given, DTYPES[name])
    assert (array.dtype, array.tolist()) == (DTYPES[name].numpy, [1, 0])


@pytest.mark.parametrize(
    ("given", "name", "rule"),
    [
        (np.ones(2, np.uint8), "float32", "expected float32, but the values are uint8"),
        ([1.0], "int8", "quantize or round them first"),
        ([200], "int8", "do not fit in int8"),
        ([1], "bool", "expected bool"),
        ([[1], [1, 2]], "int8", "cannot be read as an array"),
        ("1", "int8", "real numbers"),
        ([1j], "float32", "real numbers"),
    ],
)
def test_refuses_to_cast_across_kinds(given, name, rule):
    with pytest.raises(lw.InvalidParameterError, match=rule):
        cast_within_kind(given, DTYPES[name])


def test_an_impossible_allocation_is_our_error():
    with pytest.raises(lw.OutOfMemoryError):
        allocate((1 << 40, 1 << 40), np.dtype("float32"))
