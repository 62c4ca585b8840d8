"""The namespace of elementwise formulas, on float32 scalars and vectors.

Bounds are in units in the last place (ULP) of the exact result, and hold with and without FMA. NaN gives NaN.

Denormals count, as inputs and as results. The exceptions are the tails of `exp_nonpositive`, `sigmoid`, `softplus`,
`normal_cdf` and the gated activations, which end in zero near 2**-126: networks reach them, and denormals can be slow.

The exponentials share one reduction, e**x = 2**n * e**r with n whole and |r| <= ln(2) / 2. They compute
e**(rate * x) for a `rate` that goes into the constants, exactly if it is plus or minus a power of two.

Coefficients are listed from the lowest power up. Each set is a minimax fit of the relative error, rounded to float32
one coefficient at a time, with the others fitted again after each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise.simd.arithmetic import fmod, left_shift, logical_right_shift, power, remainder, right_shift, sign
from lanewise.simd.doubles import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cbrt,
    cos,
    cosh,
    log1p,
    sin,
    sinh,
    tan,
)
from lanewise.simd.numbers import floor_divide
from lanewise.simd.primitives import absolute as abs
from lanewise.simd.primitives import (
    at_least,
    at_most,
    bitcast,
    cast,
    ceil,
    copysign,
    count_leading_zeros,
    divide,
    floor,
    fma,
    fused_square,
    maximum,
    minimum,
    polynomial,
    popcount,
    sqrt,
)
from lanewise.simd.primitives import round_even as round
from lanewise.simd.primitives import select as where
from lanewise.simd.types import f32, i32
from lanewise.simd.values import Number, Value

__all__ = [
    "abs",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "at_least",
    "at_most",
    "cbrt",
    "ceil",
    "copysign",
    "cos",
    "cosh",
    "count_leading_zeros",
    "divide",
    "equal",
    "erf",
    "exp",
    "exp_nonpositive",
    "expm1",
    "floor",
    "floor_divide",
    "fmod",
    "gelu",
    "gelu_tanh",
    "left_shift",
    "log",
    "log1p",
    "logical_right_shift",
    "maximum",
    "minimum",
    "mish",
    "normal_cdf",
    "not_equal",
    "popcount",
    "power",
    "remainder",
    "right_shift",
    "round",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softplus",
    "sqrt",
    "tan",
    "tanh",
    "where",
]

equal, not_equal = Value.equals, Value.differs

_LN2 = math.log(2)
_LN2_HEAD = math.floor(_LN2 * 2**16) / 2**16
"""ln 2 cut to 16 bits, so that its product with any exponent is exact."""
_LN2_PARTS = (_LN2_HEAD, _LN2 - _LN2_HEAD)
_EXPONENT_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a float to a whole n, and leaves the exponent field of 2**n in the low bits."""
_LARGEST = 2.0**128 - 2.0**104
_ROOT_HALF_BITS = 0x3F3504F3
_UNDERFLOW, _OVERFLOW = -88.0, 89.0
"""Arguments of exp that give n = -127 and n = 128, whose powers of two come out as 0 and infinity."""
_VANISHING = -104.0
"""From here down, e**x rounds to zero."""

_EXP = (1.0, 1.0, 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
"""e**r for |r| <= ln(2) / 2. Less its first term, it is within 1.4e-8 of e**r - 1."""
_COTH = (0.16666618, -0.00276596)
"""With c = 2 + r**2 times this of r**2, (c + r) / (c - r) is within 6e-10 of e**r for |r| <= ln(2) / 2."""
_LOG = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
"""f + f**2 times this is within 3.1e-8 of log(1 + f), for 1 + f from sqrt(1/2) to sqrt(2)."""
_LOG1P = (-0.49999648, 0.3332133, -0.24857216, 0.19153835, -0.13754143, 0.07920812, -0.030067762, 0.005365264)
"""t + t**2 times this is within 3.4e-8 of log(1 + t), for t from 0 to 1."""
_ERF = (
    *(0.12837917, 0.63661957, 0.102776304, -0.01914782, -0.00016951168),
    *(0.0016756871, -0.00063737057, 0.000118863514, -9.388208e-06),
)
"""With u = a + a times this, 1 - e**-u is within 4.3e-9 of erf(a), for a from 0 to 4."""
_TAIL_RATE = -_LN2 / (2 * _LN2_HEAD)
"""Nearly -1/2, and such that the reduction is exact in one step."""
_TAIL_NUMERATOR = (15.190018, 9.968092, 3.0911076, 0.39824232, 2.9578698e-05)
_TAIL_DENOMINATOR = (30.380035, 44.175854, 26.240395, 7.7214355, 1.0)
"""The ratio of these polynomials is within 8.4e-8 of normal_cdf(-a) / e**(_TAIL_RATE * a**2), for a from 0 to 13."""
_GELU_TANH = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
"""x times this, of x**2, is the argument of the sigmoid in `gelu_tanh`."""
_GELU_TANH_CLOSED = -10.06
"""The x for which that argument is just above -_OVERFLOW."""


def exp(x: Value) -> Value:
    """e**x, within 2 ULP."""
    bounded = at_most(at_least(x, _VANISHING), _OVERFLOW)
    rounded = fma(bounded, 1 / _LN2, _EXPONENT_ROUNDER + 127)
    r = _subtract_multiple(bounded, rounded - (_EXPONENT_ROUNDER + 127))
    # 2**n is two factors, as it may lie outside the normal range. A factor of zero is faster than underflowing.
    fields = bitcast(rounded, i32)
    first, second = (bitcast(field << 23, f32) for field in (fields >> 1, fields - (fields >> 1)))
    return (_small_expm1(r) + 1.0) * first * where(x < _VANISHING, 0.0, second)


def exp_nonpositive(x: Value) -> Value:
    """e**x for an x that is not positive, as in softmax: within 2 ULP, and faster than `exp`."""
    scale, r = _reduce(at_least(x, _UNDERFLOW))
    return polynomial(r, _EXP) * scale


def expm1(x: Value) -> Value:
    """e**x - 1, within 2 ULP."""
    scale, r = _reduce(at_most(at_least(x, _UNDERFLOW), _OVERFLOW))
    return copysign(_expm1(_finite(scale), r), x)


def log(x: Value) -> Value:
    """The natural logarithm, within 2 ULP."""
    # The bits of a denormal are the integer x * 2**149, which converts to a normal float.
    bits = bitcast(x, i32)
    offset = where(bits < 1 << 23, bitcast(cast(bits, f32), i32) - (149 << 23), bits) - _ROOT_HALF_BITS
    f = bitcast((offset & 0x7FFFFF) + _ROOT_HALF_BITS, f32) - 1.0
    usual = fma(cast(offset >> 23, f32), _LN2, fma(f * f, polynomial(f, _LOG), f))
    return where(x < 0.0, math.nan, where(x.equals(0.0), -math.inf, where(x < math.inf, usual, x)))


def tanh(x: Value) -> Value:
    """The hyperbolic tangent, within 3 ULP, and never beyond 1."""
    # The quotient damps the error of a one-part ln 2, which grows with n.
    scale, r = _reduce(at_most(abs(x), 10.0), rate=2, ln2=(_LN2,))
    half = _expm1(scale, r, rate=2)
    return copysign(half / (half + 1.0), x)


def sigmoid(x: Value) -> Value:
    """1 / (1 + e**-x), within 3 ULP."""
    return _sigmoid(at_least(x, -_OVERFLOW))


def silu(x: Value) -> Value:
    """x * sigmoid(x), within 4 ULP."""
    bounded = at_least(x, -_OVERFLOW)
    return bounded * _sigmoid(bounded)


def gelu_tanh(x: Value) -> Value:
    """GELU's tanh form. 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative x."""
    bounded = at_least(x, _GELU_TANH_CLOSED)
    return bounded * _sigmoid(bounded * polynomial(bounded * bounded, _GELU_TANH))


def mish(x: Value) -> Value:
    """x * tanh(softplus(x)), within 5 ULP. The gate is g / (g + 2), where g = (1 + e**x)**2 - 1."""
    bounded = at_least(x, _UNDERFLOW)
    scale, r = _reduce(at_most(bounded, 20.0))
    growth = polynomial(r, _EXP) * scale
    g = growth * (growth + 2.0)
    return bounded * (g / (g + 2.0))


def softplus(x: Value) -> Value:
    """log(1 + e**x), within 3 ULP."""
    t = exp_nonpositive(-abs(x))
    factor = where(t < 2.0**-30, 0.0, t)  # its square would not count, and could be a slow denormal
    return at_least(x, 0.0) + fma(factor * factor, polynomial(t, _LOG1P), t)


def erf(x: Value) -> Value:
    """The error function, within 3 ULP, and never beyond 1."""
    a = at_most(abs(x), 4.0)
    u = fma(a, polynomial(a, _ERF), a)
    return copysign(_expm1(*_reduce(u, -1, ln2=(_LN2,)), -1), x)


def normal_cdf(x: Value) -> Value:
    """The standard normal distribution function, within 8 ULP, in the negative tail too."""
    factor, scale = _normal_tail(_tail_distance(x))
    tail = factor * scale
    return where(x > 0.0, 1.0 - tail, tail)


def gelu(x: Value) -> Value:
    """x * normal_cdf(x), within 8 ULP. On either side it falls short of relu(x) by |x| times the tail."""
    a = _tail_distance(x)
    factor, scale = _normal_tail(a, times=a)
    return fma(-factor, scale, at_least(x, -0.0))  # the tail by itself could be denormal


def _sigmoid(x: Value) -> Value:
    """The sigmoid of an x from -_OVERFLOW up, where it is zero."""
    scale, r = _reduce(at_most(x, -_UNDERFLOW), rate=-1)
    if not x.k.target.fma:
        return 1.0 / fma(polynomial(r, _exp_coefficients(-1)), scale, 1.0)
    # e**-r as a fraction takes fewer steps than the polynomial, and shares the division.
    below = fma(r * r, polynomial(r * r, _COTH), r + 2.0)
    above = fma(r, -2.0, below)  # most of the rounding of `below` is in both, and cancels
    return below / fma(above, scale, below)


def _tail_distance(x: Value) -> Value:
    """|x|, until the normal distribution's tail vanishes."""
    return at_most(abs(x), math.sqrt(_UNDERFLOW / _TAIL_RATE))


def _normal_tail(a: Value, times: Number = 1.0) -> tuple[Value, Value]:
    """normal_cdf(-a) * times, as a factor and a power of two."""
    scale, n = _nearest_power(a * a, _TAIL_RATE)
    r = fused_square(a, n * (2 * _LN2_HEAD))  # rounding the square first would cost up to 64 ULP
    numerator = polynomial(a, _TAIL_NUMERATOR)
    denominator = polynomial(a, _TAIL_DENOMINATOR)
    return times * numerator / denominator * polynomial(r, _exp_coefficients(_TAIL_RATE)), scale


def _exp_coefficients(rate: float) -> list[float]:
    return [coefficient * rate**degree for degree, coefficient in enumerate(_EXP)]


def _nearest_power(x: Value, rate: float) -> tuple[Value, Value]:
    """2**n and n, for the whole n nearest to log2(e**(rate * x)), which must be from -127 to 128."""
    rounded = fma(x, rate / _LN2, _EXPONENT_ROUNDER)
    return bitcast(bitcast(rounded, i32) << 23, f32), rounded - _EXPONENT_ROUNDER


def _reduce(x: Value, rate: float = 1, ln2: Sequence[float] = _LN2_PARTS) -> tuple[Value, Value]:
    """2**n and r such that e**(rate * x) = 2**n * e**(rate * r)."""
    scale, n = _nearest_power(x, rate)
    return scale, _subtract_multiple(x, n, rate, ln2)


def _subtract_multiple(x: Value, n: Value, rate: float = 1, ln2: Sequence[float] = _LN2_PARTS) -> Value:
    """x - n * ln(2) / rate."""
    for part in ln2:
        x = fma(n, -part / rate, x)
    return x


def _finite(scale: Value) -> Value:
    """The largest float in place of 2**128, so that an e**r below 1 does not overflow. It costs 1 ULP there."""
    return at_most(scale, _LARGEST)


def _expm1(scale: Value, r: Value, rate: float = 1) -> Value:
    """(scale * e**(rate * r) - 1) / rate, without cancellation."""
    return fma(scale, _small_expm1(r, rate), fma(scale, 1 / rate, -1 / rate))


def _small_expm1(r: Value, rate: float = 1) -> Value:
    """(e**(rate * r) - 1) / rate for a reduced r. Adding r last keeps the other roundings small."""
    return fma(r * r, polynomial(r, [coefficient / rate for coefficient in _exp_coefficients(rate)[2:]]), r)
