"""Instruction sets, as data."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass

from lanewise import settings
from lanewise.errors import InvalidParameterError, UnsupportedError
from lanewise.simd.types import Type

_MACHINE = platform.machine().lower()
HOST_FAMILY = {"x86_64": "x86", "amd64": "x86", "arm64": "aarch64"}.get(_MACHINE, _MACHINE)


@dataclass(frozen=True)
class Target:
    """What kernels may ask about a CPU. A primitive that the CPU lacks is expanded into ones that it has."""

    name: str
    family: str
    cpu: str
    """LLVM's name for the baseline that `needs` guarantees."""
    needs: frozenset[str]
    vector_bytes: int
    registers: int
    fma: bool = False
    rounding: bool = False
    """Whether it has floor, ceil and round to even."""
    halves: bool = False
    """Whether it converts between float16 and float32."""
    masked_bits: int = 128
    """The narrowest lane that it loads and stores under a mask."""
    mask_registers: bool = False
    """Whether a masked load or store costs no more than a whole one."""

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.size


_V3 = frozenset({"sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ARM = HOST_FAMILY == "aarch64"

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86", "x86-64-v4", _V4, 64, 32, True, True, True, masked_bits=8, mask_registers=True),
        Target("avx2", "x86", "x86-64-v3", _V3, 32, 16, fma=True, rounding=True, halves=True, masked_bits=32),
        Target("portable", HOST_FAMILY, "", frozenset(), 16, 32 if _ARM else 16, _ARM, _ARM, _ARM),
    )
}
"""The best first."""


@functools.cache
def runnable() -> tuple[Target, ...]:
    """The targets that this CPU and operating system can run, the best first."""
    from lanewise.simd import llvm

    features = llvm.host_features() if HOST_FAMILY == "x86" else frozenset()
    return tuple(target for target in TARGETS.values() if target.family == HOST_FAMILY and target.needs <= features)


def current() -> Target:
    """The target that `LANEWISE_TARGET` names, or else the best for this CPU."""
    name = settings.target_name()
    if name == "host":
        return runnable()[0]
    if name not in TARGETS:
        raise InvalidParameterError(f"LANEWISE_TARGET must be one of host, {', '.join(TARGETS)}, not {name!r}")
    if TARGETS[name] not in runnable():
        raise UnsupportedError(f"LANEWISE_TARGET is {name}, but this CPU runs {', '.join(t.name for t in runnable())}")
    return TARGETS[name]
