"""Compiled objects on disk. The cache is disposable: any trouble with it costs a compilation and nothing else.

An entry is a BLAKE2 hash of the key and the object, followed by the object, in a file named by a hash of the key. The
key holds the source that generated the object, the version of llvmlite and the target, so a stale entry is never
asked for. It is written under another name and then renamed, so a reader finds all of it or none.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from lanewise import drafts, process, settings
from lanewise.errors import warn_once
from lanewise.simd.ownership import first_exposed, is_private_file

try:
    from _blake2 import blake2b  # what `hashlib` gives, without the wait for OpenSSL
except ImportError:
    from hashlib import blake2b

MOST_BYTES = 64 << 20
"""Room for the kernels of some hundreds of models."""
_WRITES_PER_TRIM = 64
"""On average. Listing a full cache takes as long as compiling a kernel."""
_DAY = 24 * 60 * 60
"""An entry's time says when it was last used, to within this."""
_CHECKSUM_BYTES = 32
_hash = functools.partial(blake2b, digest_size=_CHECKSUM_BYTES)


@functools.cache
def source_digest(folder: Path) -> str:
    """A hash of the Python files under a folder, or "" if there is no source to tell versions apart by.

    Nor is there one if a file has changed under this process, as in an upgrade: it may not be the code that runs.
    """
    files = sorted(
        os.path.join(place, name) for place, _, names in os.walk(folder) for name in names if name.endswith(".py")
    )
    digest = _hash()
    try:
        for path in files:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read())
                if process.IMPORTED_AT < os.fstat(file.fileno()).st_ctime <= time.time():
                    return ""
    except OSError:
        return ""
    return digest.hexdigest()[:32] if files else ""


def read(key: str) -> bytes | None:
    return read_all([key])[0]


def read_all(keys: Sequence[str]) -> list[bytes | None]:
    """The object of each key that has a sound one. An empty key has none."""
    folder = _private_folder() if any(keys) else None
    return [_read(os.path.join(folder, _name(key)), key) if folder and key else None for key in keys]


def _read(path: str, key: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0, opener=_open_plainly) as file:
            status = os.fstat(file.fileno())
            if not (is_private_file(status) and status.st_size <= MOST_BYTES):
                return None
            entry = file.read()
    except OSError:
        return None
    if time.time() - status.st_mtime > _DAY:
        with contextlib.suppress(OSError):
            os.utime(path)
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    write_all({key: code})


def write_all(objects: Mapping[str, bytes]) -> None:
    """Store the object of each key. They share one draft, since making a draft lists the folder."""
    if not (objects and (folder := _private_folder(create=True))):
        return
    with contextlib.suppress(OSError), drafts.draft_in(folder) as draft:
        for key, code in objects.items():
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)
                with open(draft, "xb", opener=_open_plainly) as file:
                    file.write(_checksum(key, code) + code)
                draft.replace(Path(folder, _name(key)))
    if any(int(_name(key)[:4], 16) % _WRITES_PER_TRIM == 0 for key in objects):
        trim(MOST_BYTES)


def is_writable() -> bool:
    return (folder := _private_folder()) is not None and os.access(folder, os.W_OK | os.X_OK)


def entries() -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, the least recently used first. Whatever else is in the folder is left alone."""
    if not (folder := settings.cache_directory()):
        return []
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if re.fullmatch(r"[0-9a-f]{40}\.kernel", entry.name):
                with contextlib.suppress(OSError):
                    found.append((Path(entry.path), entry.stat(follow_symlinks=False)))
    return sorted(found, key=lambda pair: pair[1].st_mtime)


def trim(most_bytes: int) -> None:
    """If the entries take more than this, remove the oldest until a quarter of it is free."""
    if folder := settings.cache_directory():
        drafts.remove_abandoned(folder)
    listed = entries()
    total = sum(status.st_size for _, status in listed)
    for path, status in listed if total > most_bytes or not most_bytes else ():
        if most_bytes and total <= most_bytes * 3 // 4:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        total -= status.st_size


def _private_folder(*, create: bool = False) -> str | None:
    """The folder's path without links, if it is there and no other user can change what it holds."""
    if not (chosen := settings.cache_directory()):
        return None
    try:
        folder = os.path.realpath(chosen)
        if create:
            _create(folder)
        exposed = first_exposed(folder)
    except OSError:
        return None
    if exposed:
        message = f"the kernel cache is off, as another user can write to {exposed}; set LANEWISE_CACHE_DIR"
        warn_once(message, RuntimeWarning)
    return None if exposed else folder


def _create(folder: str) -> None:
    """`os.makedirs` would leave the parents' modes to the umask."""
    if not os.path.isdir(folder) and (parent := os.path.dirname(folder)) != folder:
        _create(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)


def _open_plainly(path: str, flags: int) -> int:
    """Follows no link, and does not wait for the other end of a FIFO."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0), 0o600)


def _name(key: str) -> str:
    return f"{_hash(key.encode()).hexdigest()[:40]}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    return _hash(key.encode() + code).digest()
