"""Sums and means of quantized tensors: the integers are added exactly, and the total is scaled once.

The result therefore depends on no order of summation, and every kernel and back end gives the same integers.
A `rounding` says where a result goes that lies halfway between two steps:

| "even" | To an even number of steps from the zero point |
| "stored_even" | To an even stored integer, as in XNNPACK's reductions |
| "stored_away" | To the stored integer that is farther from 0, as in LiteRT's pools |
"""

from __future__ import annotations

import numpy as np

from lanewise.graph.dtypes import Array
from lanewise.graph.quantization import saturate
from lanewise.graph.tensors import TensorType

ROUNDINGS = ("even", "stored_even", "stored_away")
JUST_OVER_HALF = 0.5 + 2.0**-32
"""The excess is more than float64's error in a mean, and less than any mean's distance from a tie."""


def sums_integers(x: TensorType) -> bool:
    return x.quantization is not None and x.quantization.axis is None and x.dtype.bits <= 16


def steps_of(stored: Array, x: TensorType) -> Array:
    """The stored integers less the zero point."""
    assert x.quantization
    return np.asarray(stored.astype(np.int64) - x.quantization.zero_point)


def requantize(total: Array, divisor: Array | int, x: TensorType, result: TensorType, rounding: str) -> Array:
    """The stored result for a `total` of steps of `x`, divided by `divisor`. The mean of nothing is zero."""
    assert x.quantization and result.quantization
    old, new = (float(np.float32(scale)) for scale in (x.quantization.scale, result.quantization.scale))
    steps, zero_point = total * (old / new / np.maximum(divisor, 1)), result.quantization.zero_point
    if rounding == "even":
        return saturate(np.rint(steps.astype(np.float32)).astype(np.float64) + zero_point, result.dtype)
    stored = steps + zero_point
    if rounding == "stored_even":
        return saturate(np.rint(stored.astype(np.float32)).astype(np.float64), result.dtype)
    return saturate(np.trunc(stored + np.copysign(JUST_OVER_HALF, stored)), result.dtype)
