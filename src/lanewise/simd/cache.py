"""Compiled objects on disk. The cache is disposable: any trouble with it costs a compilation and nothing else.

An entry is a SHA-256 of the key and the object, followed by the object, in a file named by a hash of the key. The
key holds the source that generated the object, the LLVM version and the target, so a stale entry is never asked for.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from lanewise import settings

_CHECKSUM_BYTES = 32


@functools.cache
def source_digest(*folders: Path) -> str:
    """A hash of the Python files under these folders, or "" if there is no source to tell versions apart by."""
    digest = hashlib.sha256()
    try:
        for folder in folders:
            if not (files := sorted(folder.rglob("*.py"))):
                return ""
            for path in files:
                digest.update(path.read_bytes())
    except OSError:
        return ""
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    try:
        with _path(key).open("rb") as file:
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    path = _path(key)
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(key, code) + code)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _path(key: str) -> Path:
    return settings.cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that will run, so it counts only if no other user can have written it."""
    return not hasattr(os, "geteuid") or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)
