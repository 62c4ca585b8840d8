"""What each elementwise operator computes, as one expression over a small namespace `m`.

The reference back end passes `ArrayMaths`, which calls libraries in float64. The native one passes `simd.maths`,
which emits vector code for a kernel of its own or for the end of another's. A formula takes its operands and then
its parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.graph.dtypes import Array


def _hardswish(m: Any, x: Any) -> Any:
    bounded = m.at_least(x, -3.0)
    return bounded * (m.at_most(bounded + 3.0, 6.0) * (1 / 6))


def _gated(x: Array, gate: Array) -> Array:
    """x times a gate that closes to the left, where -inf must give 0 and not NaN."""
    return np.asarray(ArrayMaths.at_least(x, -1e30) * gate)


def _unsigned(x: Array) -> Array:
    return x.astype(f"u{x.itemsize}")


UNARY: dict[str, Callable[..., Any]] = {
    "abs": lambda m, x: m.abs(x),
    "negative": lambda m, x: -x,
    "square": lambda m, x: x * x,
    "sqrt": lambda m, x: m.sqrt(x),
    "rsqrt": lambda m, x: 1.0 / m.sqrt(x),
    "exp": lambda m, x: m.exp(x),
    "expm1": lambda m, x: m.expm1(x),
    "log": lambda m, x: m.log(x),
    "floor": lambda m, x: m.floor(x),
    "ceil": lambda m, x: m.ceil(x),
    "round": lambda m, x: m.round(x),
    "relu": lambda m, x: m.at_least(x, 0),
    "hardswish": _hardswish,
    "sigmoid": lambda m, x: m.sigmoid(x),
    "silu": lambda m, x: m.silu(x),
    "mish": lambda m, x: m.mish(x),
    "tanh": lambda m, x: m.tanh(x),
    "softplus": lambda m, x: m.softplus(x),
    "erf": lambda m, x: m.erf(x),
    "sin": lambda m, x: m.sin(x),
    "cos": lambda m, x: m.cos(x),
    "tan": lambda m, x: m.tan(x),
    "arcsin": lambda m, x: m.arcsin(x),
    "arccos": lambda m, x: m.arccos(x),
    "arctan": lambda m, x: m.arctan(x),
    "sinh": lambda m, x: m.sinh(x),
    "cosh": lambda m, x: m.cosh(x),
    "arcsinh": lambda m, x: m.arcsinh(x),
    "arccosh": lambda m, x: m.arccosh(x),
    "arctanh": lambda m, x: m.arctanh(x),
    "log1p": lambda m, x: m.log1p(x),
    "cbrt": lambda m, x: m.cbrt(x),
    "sign": lambda m, x: m.sign(x),
}
BINARY: dict[str, Callable[..., Any]] = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: m.divide(a, b),
    "floor_divide": lambda m, a, b: m.floor_divide(a, b),
    "remainder": lambda m, a, b: m.remainder(a, b),
    "fmod": lambda m, a, b: m.fmod(a, b),
    "power": lambda m, a, b: m.power(a, b),
    "arctan2": lambda m, a, b: m.arctan2(a, b),
    "copysign": lambda m, a, b: m.copysign(a, b),
    "minimum": lambda m, a, b: m.minimum(a, b),
    "maximum": lambda m, a, b: m.maximum(a, b),
    "squared_difference": lambda m, a, b: (a - b) * (a - b),
    "prelu": lambda m, x, alpha: m.where(x < 0.0, x * alpha, x),
}
PREDICATES: dict[str, Callable[..., Any]] = {
    "equal": lambda m, a, b: m.equal(a, b),
    "not_equal": lambda m, a, b: m.not_equal(a, b),
    "less": lambda m, a, b: a < b,
    "less_equal": lambda m, a, b: a <= b,
    "greater": lambda m, a, b: a > b,
    "greater_equal": lambda m, a, b: a >= b,
    "isnan": lambda m, x: m.not_equal(x, x),
    "isinf": lambda m, x: m.equal(m.abs(x), math.inf),
    "logical_and": lambda m, a, b: m.not_equal(a, 0) & m.not_equal(b, 0),
    "logical_or": lambda m, a, b: m.not_equal(a | b, 0),
    "logical_xor": lambda m, a, b: m.not_equal(a, 0) ^ m.not_equal(b, 0),
    "logical_not": lambda m, x: m.equal(x, 0),
}
BITWISE: dict[str, Callable[..., Any]] = {
    "bitwise_and": lambda m, a, b: a & b,
    "bitwise_or": lambda m, a, b: a | b,
    "bitwise_xor": lambda m, a, b: a ^ b,
    "bitwise_not": lambda m, x: ~x,
    "left_shift": lambda m, a, b: m.left_shift(a, b),
    "right_shift": lambda m, a, b: m.right_shift(a, b),
    "logical_right_shift": lambda m, a, b: m.logical_right_shift(a, b),
    "popcount": lambda m, x: m.popcount(x),
    "count_leading_zeros": lambda m, x: m.count_leading_zeros(x),
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **UNARY,
    **BINARY,
    **PREDICATES,
    **BITWISE,
    "clamp": lambda m, x, low, high: m.at_most(m.at_least(x, low), high),
    "leaky_relu": lambda m, x, alpha: m.where(x < 0.0, x * alpha, x),
    "elu": lambda m, x, alpha: m.where(x < 0.0, m.expm1(x) * alpha, x),
    "gelu": lambda m, x: m.gelu(x),
    "gelu_tanh": lambda m, x: m.gelu_tanh(x),
    "batch_norm": lambda m, x, a, b: x * a + b,
}


class ArrayMaths:
    """The namespace on NumPy arrays. `at_least` and `at_most` take a bound that is never NaN."""

    abs, sqrt, exp, expm1, log, tanh = np.abs, np.sqrt, np.exp, np.expm1, np.log, np.tanh
    floor, ceil, round = np.floor, np.ceil, np.rint
    minimum, maximum, where = np.minimum, np.maximum, staticmethod(np.where)
    sin, cos, sign, remainder, fmod = np.sin, np.cos, np.sign, np.remainder, np.fmod
    equal, not_equal, left_shift, right_shift = np.equal, np.not_equal, np.left_shift, np.right_shift
    tan, arcsin, arccos, arctan, arctan2 = np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2
    sinh, cosh, arcsinh, arccosh, arctanh = np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh
    log1p, cbrt, copysign = np.log1p, np.cbrt, np.copysign

    @staticmethod
    def logical_right_shift(a: Array, b: Array) -> Array:
        return np.asarray(_unsigned(a) >> _unsigned(b)).astype(a.dtype)

    @staticmethod
    def popcount(x: Array) -> Array:
        return np.asarray(sum(x >> bit & 1 for bit in range(8 * x.itemsize)), x.dtype)

    @staticmethod
    def count_leading_zeros(x: Array) -> Array:
        return np.asarray(sum(x >> bit == 0 for bit in range(8 * x.itemsize)), x.dtype)

    @staticmethod
    def at_least(x: Array, bound: float) -> Array:
        return np.where(x < bound, np.asarray(bound, x.dtype), x)

    @staticmethod
    def at_most(x: Array, bound: float) -> Array:
        return np.where(x > bound, np.asarray(bound, x.dtype), x)

    @staticmethod
    def sigmoid(x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    @staticmethod
    def normal_cdf(x: Array) -> Array:
        return np.asarray(0.5 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)))

    @staticmethod
    def gelu(x: Array) -> Array:
        return _gated(x, ArrayMaths.normal_cdf(x))

    @staticmethod
    def gelu_tanh(x: Array) -> Array:
        """0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative x."""
        scale = 2 * math.sqrt(2 / math.pi)
        return _gated(x, ArrayMaths.sigmoid(x * (x * x * (0.044715 * scale) + scale)))

    @staticmethod
    def silu(x: Array) -> Array:
        return _gated(x, ArrayMaths.sigmoid(x))

    @staticmethod
    def mish(x: Array) -> Array:
        return _gated(x, np.tanh(ArrayMaths.softplus(x)))

    @staticmethod
    def erf(x: Array) -> Array:
        return np.asarray(np.vectorize(math.erf, otypes=[np.float64])(x))

    @staticmethod
    def softplus(x: Array) -> Array:
        return np.asarray(np.logaddexp(x, 0.0))

    @staticmethod
    def power(a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            # Given one exponent of 0.5 NumPy takes the root, which differs for -0 and -inf.
            return np.asarray(np.power(np.where(b == 0.5, np.where(np.isinf(a), np.inf, a + 0.0), a), b))
        return np.asarray(np.power(a, np.where(b < 0, b & 1, b)) * ((b >= 0) | (np.abs(a) == 1)))

    @staticmethod
    def divide(a: Array, b: Array) -> Array:
        """Integers round towards zero, and give 0 for a zero divisor."""
        return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)

    @staticmethod
    def floor_divide(a: Array, b: Array) -> Array:
        return np.asarray(np.floor(a / b) if a.dtype.kind == "f" else a // b)
