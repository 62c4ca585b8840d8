import re

import numpy as np
import pytest

import lanewise as lw


def test_one_pair_is_plain_numbers():
    quantization = lw.Quantization(np.float32(0.5), np.int8(-3))
    assert (type(quantization.scale), type(quantization.zero_point)) == (float, int)
    assert repr(quantization) == "Quantization(scale=0.5, zero_point=-3)"


def test_equality_is_of_the_float32_scale():
    same = lw.Quantization(0.1), lw.Quantization(np.float32(0.1), 0)
    assert len(set(same)) == 1
    others = lw.Quantization(0.1, 1), lw.Quantization(0.2), lw.Quantization([0.1], axis=0)
    assert all(other != same[0] for other in others)


def test_arrays_are_snapshots():
    scale, zero_point = np.ones(2, np.float32), np.zeros(2, np.int64)
    quantization = lw.Quantization(scale, zero_point, axis=0)
    scale[0] = zero_point[0] = 5
    assert (quantization.scale.tolist(), quantization.zero_point.tolist()) == ([1, 1], [0, 0])
    assert not quantization.scale.flags.writeable
    assert not quantization.zero_point.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        *(({"scale": scale}, "positive and finite") for scale in (0, -1, np.nan, np.inf, 1e39, 1e-46)),
        ({"scale": "wide"}, "are numbers"),
        ({"scale": 1, "zero_point": 0.5}, "a zero point must be an integer, not 0.5"),
        ({"scale": [1, 2]}, "2 scales need an axis"),
        ({"scale": [1, 2], "zero_point": [0, 0, 0], "axis": 0}, "zero points of shape (3,) for scales of shape (2,)"),
        ({"scale": 1, "block_size": 2}, "come with an axis"),
        ({"scale": [1], "axis": 0.0}, "must be integers"),
    ],
)
def test_refusals(arguments, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        lw.Quantization(**arguments)


@pytest.mark.parametrize(
    ("dtype", "quantization", "rule"),
    [
        ("float32", lw.Quantization(1), "only integer types are quantized, not float32"),
        ("uint8", lw.Quantization(1, -1), "zero point -1 is outside uint8's range of 0 to 255"),
        ("int4", lw.Quantization(1, 8), "zero point 8 is outside int4's"),
        ("int8", (1.0, 0), "must be an lw.Quantization"),
        ("int8", lw.Quantization([1, 2], axis=2), "axis 2 is out of range"),
        ("int8", lw.Quantization([1, 2], axis=1), "needs scales of shape (6,), not (2,)"),
        ("int8", lw.Quantization([[1], [2]], axis=1, block_size=4), "block_size 4 must divide axis 1"),
        ("int8", lw.Quantization([[1], [2]], axis=1, block_size=3), "needs scales of shape (2, 2), not (2, 1)"),
    ],
)
def test_a_quantization_must_suit_its_tensor(dtype, quantization, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        lw.TensorType(dtype, quantization, shape=(2, 6))


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (lw.Quantization(0.5, 2), [[-0.5, 0], [0.5, 1]]),
        (lw.Quantization([1, 10], [0, 1], axis=0), [[1, 2], [20, 30]]),
        (lw.Quantization([1, 10], axis=-1), [[1, 20], [3, 40]]),
        (lw.Quantization([[2, 3]], axis=0, block_size=2), [[2, 6], [6, 12]]),
    ],
)
def test_dequantize(quantization, expected):
    real = lw.Quantized(np.array([[1, 2], [3, 4]], np.uint8), quantization).dequantize()
    assert (real.dtype, real.tolist()) == (np.float32, expected)
