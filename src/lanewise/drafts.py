"""Drafts: hidden files that are renamed into place once complete, and the removal of those of a killed process.

A draft is `.lanewise-<machine><random>.tmp`. Its writer holds a lock on a `.lock` file of the same stem from before the
draft exists until it is gone, and the system releases that lock however the process ends. The lock has a file of its
own because some file systems cannot rename an open file. On Windows, being open is the lock: it prevents deletion.

A free lock proves nothing where the file system has no locks, or about a writer on another machine, whose locks a
network file system may not share. Such a draft must also have been idle for an hour.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform == "win32":
    from lanewise import windows

_NAME = re.compile(r"\.lanewise-(?P<machine>[0-9a-f]{8})[0-9a-f]{8}\.(tmp|lock)")
_IDLE_SECONDS = 60 * 60
_LOCK_WAIT_SECONDS = 120
_BUSY_SECONDS = 1 if sys.platform == "win32" else 0


@contextlib.contextmanager
def draft_in(folder: str) -> Iterator[Path]:
    """An unused path in `folder` that no other process removes. Whatever is still there at the end is deleted."""
    remove_abandoned(folder)
    while True:
        lock = Path(folder, f".lanewise-{_machine()}{os.urandom(4).hex()}.lock")
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            try:
                _lock(descriptor, exclusive=True)
            except BlockingIOError:
                continue
            if lock.exists():  # until it was locked, another process could take it for abandoned
                yield lock.with_suffix(".tmp")
                return
        finally:
            with contextlib.suppress(OSError):
                lock.with_suffix(".tmp").unlink()
            os.close(descriptor)
            with contextlib.suppress(OSError):
                lock.unlink()


def retry_while_busy(change: Callable[..., None], *paths: str | Path) -> None:
    """Replace or delete a file. Windows refuses while a reader or a virus scanner has it open, which is often brief."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return change(*paths)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.01)


@contextlib.contextmanager
def advisory_lock(lock: Path) -> Iterator[None]:
    """A context that first waits for another process that holds this lock file, unless that process is stuck.

    The processes that have waited go on together. So the lock only spares them work, and without locks they all do that
    work.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
            held.callback(_release_lock, lock, descriptor)
            deadline, is_first = time.monotonic() + _LOCK_WAIT_SECONDS, True
            while time.monotonic() < deadline:
                try:
                    _lock(descriptor, exclusive=is_first)
                    break
                except BlockingIOError:
                    is_first = False
                    time.sleep(0.02)
        yield


def _release_lock(lock: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a fork has copied the descriptor
    os.close(descriptor)
    with contextlib.suppress(OSError):
        lock.unlink()


def remove_abandoned(folder: str | Path) -> None:
    """Delete the drafts in `folder` whose writers are gone, as far as permissions allow."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                _remove_unless_held(Path(folder, match[0]), is_local=match["machine"] == _machine())


def _remove_unless_held(path: Path, *, is_local: bool) -> None:
    """Remove a draft and its lock file, given either. Raises an `OSError` if the lock is held."""
    lock, draft = path.with_suffix(".lock"), path.with_suffix(".tmp")
    is_idle = time.time() - (draft if draft.exists() else lock).lstat().st_mtime > _IDLE_SECONDS
    if not (is_local or is_idle):
        return
    with contextlib.ExitStack() as held, contextlib.suppress(FileNotFoundError):
        if sys.platform != "win32":
            descriptor = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            held.callback(os.close, descriptor)
            if not (_lock(descriptor, exclusive=False) or is_idle):
                return
        lock.unlink()
    draft.unlink()


def _lock(descriptor: int, *, exclusive: bool) -> bool:
    """Lock a file, or return False if the file system cannot. Raises `BlockingIOError` if another holds the lock."""
    if sys.platform == "win32":
        return windows.lock(descriptor, exclusive=exclusive)
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@functools.cache
def _machine() -> str:
    """Eight digits that name the running kernel. Containers share its locks, whatever their host names."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        import socket  # `platform.node` would start a WMI query on Windows

        identity = os.fsencode(socket.gethostname())
    return f"{zlib.crc32(identity):08x}"
