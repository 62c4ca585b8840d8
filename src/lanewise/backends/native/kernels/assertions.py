"""Failing a run on a condition that is false."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.types import u8
from lanewise.simd.values import Size


class Flags(NamedTuple):
    flags: Pointer
    """One byte each, 0 or 1."""
    size: Size


def require_all(k: Kernel, work: Work, f: Flags) -> None:
    """There is one task."""
    every = k.variable(k.constant(1, u8))
    for at in k.loop(0, f.size):
        every.value = every.value & f.flags[at]
    k.fail(every.value < 1, 1)
