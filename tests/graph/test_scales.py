import re

import numpy as np
import pytest

import lanewise as lw
from tests.samples import numpy_type

from_float = lw.Quantized.from_float

DTYPES = ["int2", "int4", "uint4", "int8", "uint8", "int16", "uint16"]
GROUPINGS = [{}, {"axis": 0}, {"axis": -2}, {"block_size": 8}, {"axis": 1, "block_size": 3}]


def steps_of(quantized):
    """The scale of each element."""
    quantization = quantized.quantization
    unit = lw.Quantization(quantization.scale, axis=quantization.axis, block_size=quantization.block_size)
    return lw.Quantized(np.ones(quantized.shape, np.int8), unit).dequantize()


@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_is_off_by_more_than_half_a_step_and_zero_is_exact(dtype, grouping, rng):
    real = (rng.normal(0.3, 1, (5, 6, 16)) * 10.0 ** rng.integers(-3, 3, (5, 6, 1))).astype(np.float32)
    real.flat[::7] = 0
    for symmetric in (None, True, False):
        quantized = from_float(real, dtype, symmetric=symmetric, **grouping)
        low, high = quantized.dtype.limits
        assert (quantized.dtype, quantized.shape, quantized.data.dtype) == (dtype, real.shape, quantized.dtype.numpy)
        assert low <= quantized.data.min() <= quantized.data.max() <= high
        rounding = 2 * np.spacing(np.abs(real))
        assert (np.abs(quantized.dequantize() - real) <= steps_of(quantized) / 2 + rounding).all()
        assert not quantized.dequantize().flat[::7].any()


@pytest.mark.parametrize(
    ("real", "dtype", "options", "data", "quantization"),
    [
        ([-63.5, 1, 20], "int8", {}, [-127, 2, 40], lw.Quantization(0.5)),
        ([-10, 0, 500], "uint8", {}, [0, 5, 255], lw.Quantization(2, 5)),
        ([2, 510], "uint8", {}, [1, 255], lw.Quantization(2)),
        ([-10, 500], "int8", {"symmetric": False}, [-128, 127], lw.Quantization(2, -123)),
        ([-127, 3], "uint8", {"symmetric": True}, [1, 131], lw.Quantization(1, 128)),
        ([-4, 0.5, 3.5], "int4", {}, [-8, 1, 7], lw.Quantization(0.5)),
        ([-6, -3, 0, 3], "int2", {}, [-2, -1, 0, 1], lw.Quantization(3)),
        ([-3, 0, 3], "int2", {}, [-1, 0, 1], lw.Quantization(3)),
        ([[127, 1], [2, -254]], "int8", {"axis": 0}, [[127, 1], [1, -127]], lw.Quantization([1, 2], axis=0)),
        ([[7, 1, -16, 2]], "int4", {"block_size": 2}, [[7, 1, -8, 1]], lw.Quantization([[1, 2]], axis=1, block_size=2)),
        (254.0, "int8", {}, 127, lw.Quantization(2)),
        ([-(2.0**31), 2.0**31], "int32", {}, [-(2**31), 2**31 - 1], lw.Quantization(1)),
    ],
)
def test_known_answers(real, dtype, options, data, quantization):
    quantized = from_float(real, dtype, **options)
    assert (quantized.data.tolist(), quantized.quantization) == (data, quantization)


@pytest.mark.parametrize(("dtype", "most", "share"), [("int4", 7, 0.85), ("int2", 1, 0.5)])
def test_few_bits_lose_less_than_with_the_largest_magnitude_as_the_greatest_integer(dtype, most, share, rng):
    real = rng.normal(size=(500, 32))
    scale = np.abs(real).max(1, keepdims=True) / most
    usual = np.square(np.rint(real / scale) * scale - real).mean()
    assert np.square(from_float(real, dtype, block_size=32).dequantize() - real).mean() < share * usual


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_get_a_scale_like_the_others(dtype):
    quantized = from_float([[0, 0], [0.001, -0.002]], dtype, axis=0)
    assert quantized.quantization.scale[0] == quantized.quantization.scale[1]
    assert not quantized.dequantize()[0].any()
    assert from_float(np.zeros(3), dtype).quantization.scale == 1


@pytest.mark.parametrize("size", [1e-45, 1e-38, 1e-30, 2e38])
@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8"])
def test_ranges_at_the_ends_of_float32(dtype, size):
    real = np.float32([-size, size])
    quantized = from_float(real, dtype)
    assert (np.abs(quantized.dequantize() - real) <= quantized.quantization.scale * 0.5001).all()


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float64", "int32"])
def test_any_array_of_numbers_serves_and_is_left_alone(kind):
    real = np.array([[254, 8], [-4, 127]]).astype(numpy_type(kind)).T
    assert from_float(real, np.int8, axis=1).data.tolist() == [[127, -4], [4, 127]]
    assert real.astype(int).tolist() == [[254, -4], [8, 127]]


@pytest.mark.parametrize("grouping", [{}, {"axis": 0}, {"axis": 1}, {"block_size": 2}], ids=str)
@pytest.mark.parametrize("dtype", ["int4", "uint8"])
def test_empty_arrays(dtype, grouping):
    assert from_float(np.zeros((0, 4)), dtype, **grouping).dequantize().shape == (0, 4)


@pytest.mark.parametrize(
    ("real", "dtype", "options", "rule"),
    [
        *(([1, bad], "int8", {}, f"can be quantized, not {bad}") for bad in (np.nan, np.inf, -np.inf, 1e300)),
        ([1], "float16", {}, "integer types of up to 32 bits, not float16"),
        ([1], "int64", {}, "integer types of up to 32 bits, not int64"),
        ([1], "int3", {}, "is not a tensor type"),
        (["one"], "int8", {}, "expected an array of real numbers"),
        ([1], "int8", {"axis": 1}, "axis 1 is out of range"),
        ([1], "int8", {"axis": 0.0}, "must be integers"),
        ([1, 2, 3], "int4", {"block_size": 2}, "block_size 2 must divide axis 0 of the shape (3,)"),
        ([1], "int4", {"block_size": 0}, "block_size 0 must divide"),
        ([1], "int8", {"symmetric": "no"}, "symmetric must be True or False"),
    ],
)
def test_refusals(real, dtype, options, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        from_float(real, dtype, **options)
