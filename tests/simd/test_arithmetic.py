"""Functions of two floats, over every kind of bit pattern."""

import itertools
import math

import numpy as np
import pytest

from lanewise.operators.formulas import ArrayMaths
from lanewise.simd import maths
from lanewise.simd.types import f32
from tests.samples import bits, numbers
from tests.simd.harness import assert_identical, elementwise
from tests.tolerances import Tolerance, assert_close

EDGES = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 2.0**23 + 1, 2.0**24, 2.0**-126, 1e-40, 2.0**-149, 3e38, math.inf, math.nan]
COUNT = (100_000,)


def pairs(*further):
    edges = np.float32(list(itertools.product([*EDGES, *np.negative(EDGES)], repeat=2))).T
    patterns = bits(COUNT, "float32"), bits(COUNT, "float32", 1)
    return [np.concatenate(side) for side in zip(edges, patterns, *further, strict=True)]


@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_remainders_are_exact(name, target):
    with np.errstate(all="ignore"):
        a, b = pairs((numbers(COUNT, low=-1e9, high=1e9), numbers(COUNT)))
        expected = getattr(np, name)(a, b)
    assert_identical(elementwise(target, getattr(maths, name), (f32, f32))(a, b), expected)


def test_power_is_within_one_ulp_up_to_the_ends_of_the_range(target):
    with np.errstate(all="ignore"):
        bases = np.concatenate([np.abs(bits(COUNT, "float32", 2)), numbers(COUNT, low=0.7, high=1.4)])
        exponents = numbers(bases.shape, low=-130, high=130) / np.log2(bases)
        a, b = pairs((bases, exponents), (numbers(COUNT), np.rint(numbers(COUNT, seed=1) * 9)))
        exact = ArrayMaths.power(a.astype(np.float64), b.astype(np.float64))
        power = elementwise(target, maths.power, (f32, f32))(a, b)
        assert_close(power, exact.astype(np.float32), Tolerance(ulps=1, zero_signs=True))
        normal = (np.abs(exact) > 2.0**-125) & (np.abs(exact) < 3e38)
        assert (np.abs(power - exact) / np.spacing(np.abs(power)))[normal].max() <= 1


def test_arctan2_is_within_one_ulp(target):
    with np.errstate(all="ignore"):
        y, x = pairs((numbers(COUNT), numbers(COUNT, seed=1)))
        exact, angle = np.arctan2(np.float64(y), np.float64(x)), elementwise(target, maths.arctan2, (f32, f32))(y, x)
        assert_close(angle, exact.astype(np.float32), Tolerance(ulps=1, zero_signs=True))
        assert (np.abs(angle - exact) / np.spacing(np.abs(angle)))[np.abs(exact) > 2.0**-125].max() <= 1


def test_the_cube_root_of_a_cube_is_exact(target):
    roots = np.arange(-256, 257, dtype=np.float32)
    assert_identical(elementwise(target, maths.cbrt)(roots * roots * roots), roots)
