"""Literal answers for the stated semantics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw
from lanewise import ops

REFERENCE = {"backends": ["reference"]}


def floats(values, shape=-1):
    return np.array(values, np.float32).reshape(shape)


def test_space_to_depth_lists_a_block_in_reading_order(backend):
    x = floats(range(8), (1, 2, 2, 2))
    folded = ops.space_to_depth(x, 2, backends=[backend])
    assert folded.tolist() == [[[[0, 1, 2, 3, 4, 5, 6, 7]]]]
    assert_array_equal(ops.depth_to_space(folded, 2, backends=[backend]), x)


def test_argmax_indices_are_column_major_and_the_lowest_wins(backend):
    x = floats([[0, 9, 0, 0, 5, 0], [0, 0, 0, 5, 0, 5]], (1, 2, 6, 1))
    values, indices = ops.argmax_pool2d(x, (2, 3), backends=[backend])
    assert (values.ravel().tolist(), indices.ravel().tolist(), indices.dtype) == ([9, 5], [2, 1], np.uint32)


def test_argmax_padding_repeats_the_edge_and_unpooling_lands_on_it(backend):
    options = {"window": (1, 2), "padding": ((0, 0), (1, 0)), "backends": [backend]}
    values, indices = ops.argmax_pool2d(floats([-3, -2, -1], (1, 1, 3, 1)), **options)
    assert (values.ravel().tolist(), indices.ravel().tolist()) == ([-3, -1], [0, 1])
    assert ops.unpool2d(values, indices, **options).ravel().tolist() == [-3, 0, -1]


@pytest.mark.parametrize("index", [4, 2**32 - 1])
def test_unpooling_refuses_an_index_outside_the_window(index, backend):
    x = np.ones((1, 2, 2, 3), np.float32)
    indices = np.zeros(x.shape, np.uint32)
    indices[0, 1, 1, 2] = index
    with pytest.raises(lw.InvalidParameterError, match=r"unpool2d.*an index must be below 4"):
        ops.unpool2d(x, indices, (2, 2), backends=[backend])


def test_same_padding_puts_the_extra_pixel_after(backend):
    x = floats([1, 2, 4], (1, 1, 3, 1))
    options = {"window": (1, 2), "stride": 1, "padding": "same", "backends": [backend]}
    assert ops.average_pool2d(x, **options).ravel().tolist() == [1.5, 3, 4]
    assert ops.average_pool2d(x, count_padding=True, **options).ravel().tolist() == [1.5, 3, 2]


def test_resize_uses_half_pixel_centres_by_default(backend):
    assert ops.resize(floats([0, 4], (1, 1, 2, 1)), (1, 4), backends=[backend]).ravel().tolist() == [0, 1, 3, 4]


def test_integer_division_never_traps(backend):
    a, b = np.array([[7, -7, 7, -(2**31)], [2, 2, 0, -1]], np.int32)
    assert ops.divide(a, b, backends=[backend]).tolist() == [3, -3, 0, -(2**31)]


def test_conversion_rounds_to_even_and_saturates(backend):
    x = floats([0.5, 1.5, -2.5, 300, -np.inf, np.nan])
    assert ops.convert(x, "int8", backends=[backend]).tolist() == [0, 2, -2, 127, -128, 0]


@pytest.mark.parametrize(("rounding", "ties"), [("half_even", [1, 3, -1]), ("half_away", [2, 3, -2])])
def test_quantizing_rounds_before_it_adds_the_zero_point(rounding, ties, backend):
    x = floats([0.25, 0.75, -1.25, 300, np.nan])
    result = ops.convert(x, "int8", quantization=lw.Quantization(0.5, 1), rounding=rounding, backends=[backend])
    assert result.data.tolist() == [*ties, 127, 1]


def test_ten_steps_of_a_tenth_are_exactly_one(backend):
    x = lw.Quantized(np.array([10, -10, 11], np.int8), lw.Quantization(0.1))
    assert ops.ceil(x, quantization=x.quantization, backends=[backend]).data.tolist() == [10, -10, 20]
    assert ops.floor(x, quantization=x.quantization, backends=[backend]).data.tolist() == [10, -10, 10]


def test_weights_under_a_byte_have_a_scale_for_each_block():
    quantization = lw.Quantization([[1, 10], [0.5, 2]], axis=1, block_size=2)
    weights = lw.Quantized([[1, -8, 7, 0], [2, 2, -1, -1]], quantization, dtype="int4")
    assert ops.fully_connected(floats([1, 1, 1, 1]), weights, **REFERENCE).tolist() == [63, -2]
