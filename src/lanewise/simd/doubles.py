"""Functions of float32 lanes that need more bits on the way, and so work in float64.

Bounds and coefficients are as in `maths`. A float32 has 24 significant bits, so its product with a number of 29 is
exact here, and none is denormal.
"""

from __future__ import annotations

import math

from lanewise.simd.primitives import (
    absolute,
    any_lane,
    at_least,
    at_most,
    bitcast,
    cast,
    copysign,
    fma,
    polynomial,
    round_even,
    select,
)
from lanewise.simd.types import f32, f64, u64
from lanewise.simd.values import Value, unify

_ROUNDER = 1.5 * 2**52
"""Adding this to a number below 2**51 rounds it to a whole one, and leaves that in the low bits."""
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_ONE_BITS = 1023 << 52

_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF2
"""2**204 / pi."""
_INVERSE_PI_PARTS = [(_INVERSE_PI >> shift & (1 << 29) - 1) * 2.0 ** (shift - 204) for shift in range(174, -1, -29)]
_FAR_ANGLE = 2.0**20

_SINE = (3.1415926368927507, -5.1677096842104895, 2.550069711901853, -0.5982420189786634, 0.07756014316543225)
"""In f**2. Times f, it is within 5.4e-9 of sin(pi f), for |f| <= 1/2."""
_LOG2 = (2.885390081790106, 0.9617966733186228, 0.5770835896892363, 0.4116724196275668, 0.34073592260472735)
"""In s**2. Times s, it is within 4.3e-12 of log2(m), for s = (m - 1) / (m + 1) and m from sqrt(1/2) to sqrt(2)."""
_EXP2 = (1.0, 0.69314720286, 0.24022647913, 0.05550332450, 0.00961843735, 0.00133988834, 0.00015353387)
"""Within 2e-9 of 2**f, for |f| <= 1/2."""


def sin(x: Value) -> Value:
    """The sine of any angle, within 1 ULP."""
    return select(x.equals(0.0), x, _sine(x, 0.0))


def cos(x: Value) -> Value:
    """The cosine of any angle, within 1 ULP."""
    return _sine(x, 0.5)


def float_power(a: Value, b: Value) -> Value:
    """a**b within 1 ULP, with the special cases of C's `pow`."""
    a, b = unify(a, b)
    size = absolute(a)
    logarithm = select(size.equals(0.0), -math.inf, select(size < math.inf, _log2(cast(size, f64)), cast(size, f64)))
    result = select(size.equals(1.0) & b.equals(b), 1.0, cast(_exp2(logarithm * cast(b, f64)), f32))
    fractional, half = round_even(b).differs(b), b * 0.5
    result = select(~fractional & round_even(half).differs(half), copysign(result, a), result)
    result = select(fractional & (a < 0.0) & (size < math.inf), math.nan, result)
    return select(b.equals(0.0) | a.equals(1.0), 1.0, result)


def float_fmod(a: Value, b: Value) -> Value:
    """The exact remainder, with the sign of a: a long division, 26 bits at a time."""
    a, b = unify(a, b)
    defined = (absolute(a) < math.inf) & (absolute(b) > 0.0)
    divides = defined & (absolute(b) < math.inf)
    divisor = cast(select(divides, absolute(b), 1.0), f64)
    rest = a.k.variable(cast(select(divides, absolute(a), 0.0), f64))
    with a.k.repeat() as again:
        lead = at_least(rest.value * 2.0**-26, divisor)
        step = bitcast(bitcast(lead, u64) & 0x7FF << 52 | bitcast(divisor, u64) & (1 << 52) - 1, f64)
        left = rest.value - _nearest(rest.value / step) * step
        rest.value = select(left < 0.0, left + step, left)
        again.value = any_lane(rest.value >= divisor)
    return select(divides, copysign(cast(rest.value, f32), a), select(defined, a, math.nan))


def _sine(x: Value, phase: float) -> Value:
    """sin(x + pi * phase). The angle is taken in half turns, as a whole n and a fraction."""
    k, wide, (head, *others) = x.k, cast(x, f64), _INVERSE_PI_PARTS
    rounded = wide * head + phase + _ROUNDER
    fraction = k.variable(fma(wide, sum(others), wide * head - (rounded - _ROUNDER - phase)))
    sign = k.variable(bitcast(rounded, u64) << 63)
    far = absolute(x) > _FAR_ANGLE
    with k.when(any_lane(far)):
        total, flips = k.constant(phase, f64, x.lanes), k.constant(0, u64, x.lanes)
        for part in _INVERSE_PI_PARTS:
            total += _modulo_two(wide * part)
            rounded = total + _ROUNDER
            total, flips = total - (rounded - _ROUNDER), flips ^ bitcast(rounded, u64) << 63
        fraction.value, sign.value = select(far, total, fraction.value), select(far, flips, sign.value)
    sine = fraction.value * polynomial(fraction.value * fraction.value, _SINE)
    return cast(bitcast(bitcast(sine, u64) ^ sign.value, f64), f32)


def _modulo_two(x: Value) -> Value:
    """x less an even number, which leaves at most 1. From 2**53 up, every finite number is even."""
    rounder = copysign(2.0**53, x)
    return x - select(absolute(x) < 2.0**53, x + rounder - rounder, x)


def _nearest(x: Value) -> Value:
    return x + _ROUNDER - _ROUNDER


def _log2(x: Value) -> Value:
    """For a positive, finite x."""
    offset = bitcast(x, u64) + (_ONE_BITS - _ROOT_HALF_BITS)
    exponent = bitcast(offset >> 52 | (1023 + 52) << 52, f64) - (2.0**52 + 1023)
    m = bitcast((offset & (1 << 52) - 1) + _ROOT_HALF_BITS, f64)
    s = (m - 1.0) / (m + 1.0)
    return fma(s, polynomial(s * s, _LOG2), exponent)


def _exp2(x: Value) -> Value:
    """As far as a float32 reaches."""
    x = at_most(at_least(x, -200.0), 200.0)
    rounded = x + (_ROUNDER + 1023)
    return polynomial(x - (rounded - (_ROUNDER + 1023)), _EXP2) * bitcast(bitcast(rounded, u64) << 52, f64)
