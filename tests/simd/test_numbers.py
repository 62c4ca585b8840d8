"""`convert` between every pair of types."""

import functools

import numpy as np
import pytest

from lanewise.simd.doubles import arccos
from lanewise.simd.memory import Span
from lanewise.simd.numbers import convert, round_and_offset
from lanewise.simd.system import ieee_mode
from lanewise.simd.types import BY_NAME, bf16, f16, f32, i8, i32
from tests.simd.harness import assert_identical, build, elementwise, storage

TYPES = list(BY_NAME.values())
PATTERNS = np.arange(1 << 16, dtype=np.uint16)


def as_float32(x, type):
    return (x.astype(np.uint32) << 16).view("f4") if type is bf16 else x.astype("f4")


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf))])


@functools.cache
def samples(type):
    """Every value of a narrow type. For a wide one, every limit and tie of the others, and their neighbours."""
    if type.bits <= 16:
        return PATTERNS[: 1 << type.bits].astype(f"u{type.size}").view(storage(type))
    powers = [sign * 2**bit for bit in range(65) for sign in (1, -1)]
    if type is not f32:
        low, high = type.limits
        near = [centre + step for centre in [*powers, 65520] for step in range(-3, 4)]
        return np.array([number for number in near if low <= number <= high], storage(type))
    halves = PATTERNS[:0x7C00].view("f2").astype("f4")
    half_ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    brain_ties = (PATTERNS[:0x8000].astype(np.uint32) << 16 | 0x8000).view("f4")
    whole_ties = np.float32([power + step / 2 for power in powers for step in range(-5, 6)])
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF]).view("f4")
    x = np.concatenate(
        [with_neighbours(np.concatenate([half_ties, brain_ties, whole_ties, np.float32([np.inf])])), nans]
    )
    return np.concatenate([x, -x])


def nearest_bfloat16(x):
    """Round to 8 significant bits by arithmetic, and give a float32."""
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 8)
    return (np.rint(x / step) * step).astype("f4")


def saturated(x, type):
    low, high = type.limits
    if x.dtype.kind != "f":
        return np.array([min(max(number, low), high) for number in x.tolist()], storage(type))
    whole = np.rint(np.nan_to_num(x.astype("f8")))
    fitting = np.where(whole >= high + 1.0, 0, np.maximum(whole, low)).astype(storage(type))
    fitting[whole >= high + 1.0] = high
    return fitting


@functools.cache
def expected(source, type):
    """Integers reach the 16-bit floats by way of float32. A bfloat16 is given as a float32."""
    x = samples(source)
    if type.kind in "iu":
        return saturated(x if source.kind in "iu" else as_float32(x, source), type)
    real = as_float32(x, source)
    return nearest_bfloat16(real) if type is bf16 else real.astype(storage(type))


@pytest.mark.parametrize("source", TYPES, ids=str)
@pytest.mark.parametrize("scalar", [False, True], ids=["vector", "scalar"])
@np.errstate(all="ignore")
def test_convert_to_every_type(source, scalar, target):
    lanes = 1 if scalar else target.lanes(f32)

    def body(k, x, *rest):
        *results, count = rest
        with ieee_mode(k):
            for start in k.loop(0, count, lanes):
                for result in results:
                    result[Span(start, lanes)] = convert(x[Span(start, lanes)], result.type)

    count = len(samples(source))
    x = np.pad(samples(source), (0, -count % lanes))
    results = [np.empty(len(x), storage(type)) for type in TYPES]
    build(target, body, [source, *TYPES], 1)(x, *results, count)
    for type, result in zip(TYPES, results, strict=True):
        if type.kind in "iu":
            np.testing.assert_array_equal(result[:count], expected(source, type), f"to {type}")
        else:
            assert_identical(as_float32(result[:count], type), expected(source, type))


def test_float16_overflows_from_the_tie_above_its_largest_value(target):
    y = elementwise(target, lambda x: convert(x, f16), output=f16)(
        [65504, 65519.996, 65520, -65520, 2**-25, 3 * 2**-25]
    )
    assert_identical(y, [65504, 65504, np.inf, -np.inf, 0, 2**-23])


def test_round_and_offset_rounds_before_it_adds(target):
    function = elementwise(target, lambda x: round_and_offset(x, -131, 124, x.k.constant(3, i32), i8), output=i8)
    assert function([0.5, 1.5, -0.5, -2.5, 124.4, 1e30, -np.inf]).tolist() == [3, 5, 3, 1, 127, 127, -128]


def test_a_scalar_from_float64_to_float16_needs_no_library(target):
    function = elementwise(target, lambda x: convert(arccos(x), f16), output=f16, lanes=1)
    assert function(np.float32([0.5, -1])).tolist() == np.float16([np.pi / 3, np.pi]).tolist()
