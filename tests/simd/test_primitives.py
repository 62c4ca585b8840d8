import itertools
import math
import operator

import numpy as np
import pytest

from lanewise.simd import llvm, primitives
from lanewise.simd.doubles import wide_exp
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.targets import TARGETS
from lanewise.simd.types import BY_NAME, address, f32, f64, i32, i64
from tests.simd.harness import assert_identical, build, elementwise

INTEGERS = [type for type in BY_NAME.values() if type.kind in "iu"]
ROUNDINGS = {
    "round_even": np.rint,
    "round_away": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "floor": np.floor,
    "ceil": np.ceil,
}


def pairs(numbers):
    return zip(*itertools.product(numbers, repeat=2), strict=True)


@pytest.mark.parametrize("lanes", [1, None], ids=["scalar", "vector"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding(name, lanes, target):
    x = np.float32([centre + step / 4 for centre in (2, 2**22, 2**23, 2**24, 2**31) for step in range(-7, 8)])
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))])
    x = np.concatenate([x, np.float32([0, 1e-30, 3e38, np.inf, np.nan])])
    x = np.concatenate([x, -x])
    assert_identical(elementwise(target, getattr(primitives, name), lanes=lanes)(x), ROUNDINGS[name](x.astype("f8")))


@pytest.mark.parametrize("lanes", [1, None], ids=["scalar", "vector"])
@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_integer_division_truncates_and_never_traps(type, lanes, target):
    low, high = type.limits

    def quotient(a, b):
        exact = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0
        return (exact - low) % (1 << type.bits) + low

    a, b = pairs([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, high - 1, high) if n >= low])
    actual = elementwise(target, primitives.divide, (type, type), type, lanes=lanes)(a, b)
    assert actual.tolist() == list(map(quotient, a, b))


@pytest.mark.parametrize("type", [BY_NAME[name] for name in ("int8", "uint8", "int32", "uint64")], ids=str)
def test_integer_operators_wrap_and_respect_the_sign(type, target):
    low, high = type.limits
    a, b = (np.array(side, type.name) for side in pairs([low, low + 1, 0, 1, 5, high // 2 + 1, high]))
    for ours, numpys in [
        (lambda a, b: (a + b) * b - ~a,) * 2,
        (lambda a, b: (a >> 2) ^ (b << 1) | a & -b,) * 2,
        (primitives.minimum, np.minimum),
        (primitives.maximum, np.maximum),
        (lambda a, b: primitives.absolute(a), lambda a, b: np.abs(a)),
    ]:
        np.testing.assert_array_equal(elementwise(target, ours, (type, type), type)(a, b), numpys(a, b))


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_nan_passes_through_from_either_side(name, target):
    a, b = pairs([-np.inf, -1.0, 2.0, np.inf, np.nan])
    assert_identical(elementwise(target, getattr(primitives, name), (f32, f32))(a, b), getattr(np, name)(a, b))


def test_only_differs_holds_for_nan(target):
    a, b = map(np.float32, pairs([-1.0, -0.0, 0.0, np.nan]))
    orders = [(order, order) for order in (operator.lt, operator.le, operator.gt, operator.ge)]
    for ours, numpys in [*orders, (lambda a, b: a.equals(b), operator.eq), (lambda a, b: a.differs(b), operator.ne)]:
        function = elementwise(target, lambda a, b, test=ours: primitives.cast(test(a, b), i32), (f32, f32), i32)
        np.testing.assert_array_equal(function(a, b), numpys(a, b))


def test_fma_rounds_once_only_where_the_target_has_it(target):
    x = [1 + 2.0**-12]
    assert elementwise(target, lambda x: primitives.fma(x, x, -1.0))(x) == 2.0**-11 + target.fma * 2.0**-24


def test_fused_square_recovers_what_rounding_drops(target, rng):
    x = rng.uniform(1, 2, 1000).astype("f4")
    residue = elementwise(target, primitives.fused_square, (f32, f32))(x, -(x * x))
    np.testing.assert_allclose(residue, x.astype("f8") ** 2 - x * x, rtol=0, atol=2.0**-32)


@pytest.mark.parametrize("lanes", [1, 4, 64])
def test_lane_bits_and_the_first_of_them(target, lanes):
    def body(k, result, x):
        result[0] = bits = primitives.lane_bits(x[Span(0, lanes)] > 0)
        result[1] = primitives.count_trailing_zeros(bits)

    function, result = build(target, body, [i64, i32]), np.zeros(2, np.uint64)
    for first, row in enumerate(np.triu(np.ones((lanes + 1, lanes), np.int32))):
        function(result, row)
        assert result.tolist() == [(1 << lanes) - (1 << first), first if first < lanes else 64]


def test_wide_exp(target):
    def body(k, result, x, count):
        for at in k.loop(0, count):
            result[at] = wide_exp(x[at])

    x = np.concatenate(
        [np.linspace(-708, 709, 20_001), np.linspace(-2, 2, 20_001), [-np.inf, -800, 710, np.inf, np.nan]]
    )
    build(target, body, [f64, f64], 1)(result := np.empty_like(x), x, len(x))
    np.testing.assert_array_max_ulp(result[:-5], np.array(list(map(math.exp, x[:-5]))), 2)
    np.testing.assert_array_equal(result[-5:], [0, 0, np.inf, np.inf, np.nan])


def test_any_lane(target):
    lanes = target.lanes(i32)
    function = build(target, lambda k, x: k.fail(primitives.any_lane(x[Span(0, lanes)] > 0), 1), [i32])
    assert [function(row) for row in np.eye(lanes + 1, lanes, dtype=np.int32)] == [1] * lanes + [0]


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "portable"])
def test_a_value_of_any_width_can_be_pinned(name):
    k = Kernel(TARGETS[name], [address])
    for type, lanes in itertools.product([*INTEGERS, f32, f64], (1, 2, 3, 4, 8, 16, 32)):
        memory = Pointer(type, k.parameters[0])
        memory[Span(0, lanes)] = primitives.pinned(memory[Span(64, lanes)])
    assert llvm.emit_object(k.finish("test"), TARGETS[name])
