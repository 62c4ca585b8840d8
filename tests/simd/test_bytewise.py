"""Narrowing to bytes and looking bytes up, at every width."""

import numpy as np
import pytest

from lanewise.simd.bytewise import look_up, narrow, packs, saturate, table_layout
from lanewise.simd.memory import Span
from lanewise.simd.numbers import round_and_offset
from lanewise.simd.primitives import cast
from lanewise.simd.types import f32, i8, i32, u8
from tests.simd.harness import build, elementwise

LIMITS = [(i8, -131, 124, 3), (u8, -20, 55, 200)]


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16, 24, 32, 48, 64, 128])
def test_narrowing_gives_the_same_integers_at_every_width(lanes, target, rng):
    real = rng.permutation(np.float32([*np.arange(-300, 300) / 2, 4e4, -4e4, 3e9, -3e9, np.inf, -np.inf]))
    whole = rng.permutation(np.int32([*range(-150, 150), 1 << 15, 1 << 16, -(1 << 16), 2**31 - 1, -(2**31)]))
    for type, low, high, offset in LIMITS:

        def rounded(x, type=type, low=low, high=high, offset=offset):
            return round_and_offset(x, low, high, x.k.constant(offset, i32), type)

        def narrowed(x, limits=(low, high, offset, type)):
            return narrow(x, *limits)

        for formula, x, source in ((rounded, real, f32), (narrowed, whole, i32)):
            result = elementwise(target, formula, (source,), type, lanes=lanes)(x)
            np.testing.assert_array_equal(result, np.rint(x.clip(low, high)) + offset)


@pytest.mark.parametrize("lanes", [4, 8, 24, 32, 128])
@pytest.mark.parametrize(("source", "type", "offset"), [(f32, i8, -100), (i32, u8, 200)])
def test_saturating_is_narrowing_to_the_whole_type(source, type, offset, lanes, target, rng):
    x = rng.permutation([*np.arange(-700, 700) / 2, 32700, -32700, 2**30, -(2**30)]).astype(source.name)
    low, high = (limit - offset for limit in type.limits)

    def formula(x):
        return (
            saturate(x, offset, type)
            if packs(x)
            else round_and_offset(cast(x, f32), low, high, x.k.constant(offset, i32), type)
        )

    result = elementwise(target, formula, (source,), type, lanes=lanes)(x)
    np.testing.assert_array_equal(result, np.rint(x.clip(low, high)) + offset)


@pytest.mark.parametrize("lanes", [1, 4, 16, None])
def test_every_entry_of_a_table_is_found(lanes, target, rng):
    lanes = lanes or target.lanes(u8)

    def body(k, table, x, y):
        for start in k.loop(0, 256, lanes):
            y[Span(start, lanes)] = look_up(table, x[Span(start, lanes)])

    entries, x, y = (rng.permutation(256).astype(np.uint8) for _ in range(3))
    build(target, body, [u8, i8, u8])(table_layout(entries, target), x, y)
    np.testing.assert_array_equal(y, entries[x])
