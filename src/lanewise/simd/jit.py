"""From a kernel's generator to the address of its code, by way of the cache."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import SimpleNamespace

import llvmlite

from lanewise import process, settings
from lanewise.cache import digests
from lanewise.errors import OutOfMemoryError
from lanewise.simd import cache, loader
from lanewise.simd.cache import Request as Request
from lanewise.simd.targets import HOST_FAMILY, Target

_LIBRARY_BYTES, _COMPILING_BYTES = 176 << 20, 48 << 20
_SIMD = Path(__file__).parent
_loaded: dict[Hashable, int] = {}

counts = SimpleNamespace(compiled=0, from_disk=0)
"""The kernels that this process has compiled, and has read from the cache."""


def address_of(
    name: str, key: Hashable, target: Target, generate: Callable[[], str], sources: tuple[Path, ...] = ()
) -> int:
    return addresses_of([Request(name, key, generate, sources)], target)[0]


def addresses_of(requests: Sequence[Request], target: Target) -> list[int]:
    """The address of each kernel. Those that are not loaded yet are compiled together, on all the cores."""
    identities = [(request.name, request.key, target.name) for request in requests]
    if all(known := [_loaded.get(identity, 0) for identity in identities]):
        return known
    with process.compiling:
        if new := {key: request for key, request in zip(identities, requests, strict=True) if key not in _loaded}:
            _loaded.update(zip(new, _load(list(new.values()), target), strict=True))
    return [_loaded[identity] for identity in identities]


def compile_ahead(request: Request, target: Target) -> None:
    """Have another core start on a kernel that will soon be asked for, if it is new."""
    name, key, _, sources = request
    if (name, key, target.name) in _loaded or settings.debug_level() >= 3:
        return
    if not cache.read(disk_key(name, key, target, sources)) and settings.most_threads() > 1:
        with process.compiling:
            _check_room_to_compile()
            from lanewise.simd import compiling

            compiling.compile_ahead(request, target)


def disk_key(name: str, key: Hashable, target: Target, sources: tuple[Path, ...]) -> str:
    """What a kernel is known by in the cache, or "" if it must stay out."""
    versions = [digests.of_sources(folder) for folder in (_SIMD, *sources)]
    if not (sources and all(versions)):
        return ""
    return f"{' '.join(versions)} {llvmlite.__version__} {sys.platform} {HOST_FAMILY} {target.name} {name} {key!r}"


def objects_of(requests: Sequence[Request], target: Target) -> list[bytes]:
    """The machine code of each, for any target. It is not loaded."""
    with process.compiling:
        return _objects(requests, target)


def _load(requests: Sequence[Request], target: Target) -> list[int]:
    return loader.load(list(zip(_objects(requests, target), (request.name for request in requests), strict=True)))


def _objects(requests: Sequence[Request], target: Target) -> list[bytes]:
    entries = [disk_key(name, key, target, sources) for name, key, _, sources in requests]
    objects = cache.read_all(entries if settings.debug_level() < 3 else [""] * len(entries))
    missing = [index for index, code in enumerate(objects) if not code]
    counts.from_disk += len(requests) - len(missing)
    if missing:
        _check_room_to_compile()
        from lanewise.simd.compiling import compile_all

        compiled = dict(zip(missing, compile_all([requests[index] for index in missing], target), strict=True))
        for index, code in compiled.items():
            objects[index] = code
        counts.compiled += len(compiled)
        cache.write_all({entries[index]: code for index, code in compiled.items() if entries[index]})
    return [code or b"" for code in objects]


def _check_room_to_compile() -> None:
    """LLVM would abort the process if an allocation failed."""
    needed = _COMPILING_BYTES + (0 if "llvmlite.binding" in sys.modules else _LIBRARY_BYTES)
    if (left := settings.unmapped_bytes()) < needed:
        raise OutOfMemoryError(f"compiling needs {needed:,} bytes of address space, and `ulimit -v` leaves {left:,}")
