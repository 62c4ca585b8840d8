"""Digests of files, which are remembered by each file's *stamp* so that a large one is read only once.

A stamp is the device, the inode, the size, and the times of the last write and the last change. No program can set the
last of those, so `cp -p` changes it too. A digest is remembered only where a later change is sure to show in the stamp:

- The file system is a local one that Linux is known to keep these times for. On tmpfs, a write through a mapping may
  leave them as they are. Network and FUSE file systems, FAT and Windows report other times in their place.
- The file is flushed first, after which the next write through a mapping stamps it again.
- The last change is long enough ago. The clock moves in ticks, and a write stamps a file when it begins.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from lanewise import drafts, process
from lanewise.cache.folder import Section, create_entry, open_entry

REMEMBERED = Section("models", r"[0-9a-f]{8}\.digest")
_MAX_BYTES = 1 << 18
_PIECE_BYTES = 1 << 20
_TRUSTED_SYSTEMS = frozenset({b"ext4", b"xfs", b"btrfs", b"f2fs", b"overlay"})
_TICK_SECONDS, _WRITTEN_BYTES_PER_SECOND = 0.05, 200e6
_WRITES_PER_TRIM = 64
"""Trimming looks at every record, and a model may have a file for each tensor."""
_writes = itertools.count()


def sha256(pieces: Iterable[bytes | memoryview]) -> str:
    import hashlib  # loading OpenSSL would be a sixth of a load from the model cache

    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def crc32(pieces: Iterable[bytes | memoryview]) -> str:
    """A checksum for detecting damage and naming files. It does not resist deliberate collisions."""
    return f"{functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0):08x}"


def of_file(descriptor: int, digest: Callable[[Iterable[bytes]], str], start: int = 0) -> str:
    """The digest of an open file from `start` on. Nothing else may use the descriptor's position meanwhile."""
    status = os.fstat(descriptor)
    if known := _recall(stamp := f"{digest.__name__} {start} {_stamp(status)}"):
        return known
    is_trusted = _is_settled(status) and _keeps_times(descriptor) and _flush(descriptor)
    os.lseek(descriptor, start, os.SEEK_SET)
    found = digest(iter(functools.partial(os.read, descriptor, _PIECE_BYTES), b""))
    if is_trusted and _stamp(os.fstat(descriptor)) == _stamp(status):
        _remember(stamp, found)
    return found


@functools.cache
def of_sources(folder: Path, *, remembered: bool = False) -> str:
    """A digest of the Python files under a folder, or "" if there is no source to tell versions apart by.

    The result is also "" if a file has changed under this process, as in an upgrade: it may not be the code that runs.
    """
    try:
        files = _python_files(os.fspath(folder))
        if not (remembered and files):
            return _hash_sources(files)
        statuses = [file.stat() for file in files]
        stamp = " ".join([f"{status.st_ino}:{status.st_ctime_ns}" for status in statuses])
        if max([status.st_ctime for status in statuses]) < process.IMPORTED_AT and (known := _recall(stamp)):
            return known
        with open(files[0], "rb") as file:
            is_trusted = all(map(_is_settled, statuses)) and _keeps_times(file.fileno())
        if (found := _hash_sources(files)) and is_trusted:
            _remember(stamp, found)
    except OSError:
        return ""
    return found


def _python_files(folder: str) -> list[os.DirEntry[str]]:
    files = []
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.name.endswith(".py"):
                files.append(entry)
            elif entry.name != "__pycache__" and entry.is_dir():
                files += _python_files(entry.path)
    return files


def _hash_sources(files: list[os.DirEntry[str]]) -> str:
    contents = []
    for path in sorted(file.path for file in files):
        with open(path, "rb", buffering=0) as file:
            contents.append(file.read())
            if _is_newer_than_process(os.fstat(file.fileno())):
                return ""
    return sha256(contents)[:32] if contents else ""


def _is_newer_than_process(status: os.stat_result) -> bool:
    """Whether a file changed after Lanewise was imported. On Windows, `st_ctime` is when the file was created."""
    return any(process.IMPORTED_AT < changed <= time.time() for changed in (status.st_ctime, status.st_mtime))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _is_settled(status: os.stat_result) -> bool:
    """Whether a file's change time is precise and old enough to trust. A time in whole seconds is from a coarse file
    system, or from an image whose files all have the same."""
    wait = _TICK_SECONDS + status.st_size / _WRITTEN_BYTES_PER_SECOND
    return status.st_ctime_ns % 10**9 != 0 and status.st_ctime + wait < time.time()


def _keeps_times(descriptor: int) -> bool:
    try:
        mount = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes().partition(b"mnt_id:")[2].split()[:1]
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return False
    systems = [line.partition(b" - ")[2].split()[0] for line in mounts if line.split()[:1] == mount]
    return not _TRUSTED_SYSTEMS.isdisjoint(systems)


def _flush(descriptor: int) -> bool:
    try:
        os.lseek(descriptor, 0, os.SEEK_HOLE)  # it takes the inode's lock, and so waits for a write that has begun
        os.fsync(descriptor)
    except OSError:
        return False
    return True


def _path_of(stamp: str, folder: str) -> str:
    return os.path.join(folder, f"{crc32([stamp.encode()])}.digest")


def _record(stamp: str, digest: str) -> bytes:
    return f"{digest} {crc32([digest.encode()])} {stamp}".encode()


def _recall(stamp: str) -> str | None:
    if not (folder := REMEMBERED.private_folder()):
        return None
    try:
        with open_entry(_path_of(stamp, folder)) as file:
            record = file.read(_MAX_BYTES)
    except OSError:
        return None
    digest = record.partition(b" ")[0].decode(errors="replace")
    return digest if record == _record(stamp, digest) else None


def _remember(stamp: str, digest: str) -> None:
    if folder := REMEMBERED.private_folder(create=True):
        if next(_writes) % _WRITES_PER_TRIM == 0:
            REMEMBERED.trim(_MAX_BYTES, _MAX_BYTES // 2)
        with contextlib.suppress(OSError), drafts.draft_in(folder) as draft:
            with create_entry(draft) as file:
                file.write(_record(stamp, digest))
            draft.replace(_path_of(stamp, folder))
