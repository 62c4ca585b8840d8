"""Surviving a `fork`, or the exit of the interpreter, while other threads are at work.

A child has only the thread that forked, so a lock that another thread held stays locked for good. Our own locks are
`ForkSafeLock`s, which a child gets anew. llvmlite's lock is only taken under `compiling`, which a fork waits for.
A fork also waits for imports, since Lanewise imports many of its modules at their first use.
"""

from __future__ import annotations

import _imp
import _thread
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

IMPORTED_AT = time.time()


class _InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 looks for signals between a built-in `__enter__` and the body, where Ctrl-C would leave a lock held.

    It does not look after one that is written in Python. `__exit__` has to stay built in, for the opposite reason.
    """

    def __enter__(self, blocking: bool = True, timeout: float = -1) -> bool:
        try:
            return self.acquire(blocking, timeout)
        except BaseException:
            try:  # noqa: SIM105 (a second signal could come at any call in Python)
                self.release()
            except RuntimeError:  # it was still waiting
                pass
            raise


new_lock: Callable[[], _thread.RLock] = _InterruptSafeLock if sys.version_info >= (3, 14) else threading.RLock
"""A reentrant lock for which Ctrl-C cannot leave `with lock` half done."""

compiling = new_lock()
"""Held around the use of LLVM, whose state a child could not repair."""
compiling_ahead: list[threading.Thread] = []
"""Threads that stay in LLVM after their starter has let go of `compiling`, which guards this list."""

_IMPORT_WAIT_SECONDS = 10
"""The longest that a fork waits for an import, whose thread may itself be waiting for the one that forks."""
_OUR_PACKAGES = frozenset({"lanewise", "numpy", "llvmlite", "flatbuffers"})

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """As in Python 3.12. That of 3.11 has one lock for all instances, which a child could find held."""

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


def keep_forever(thing: Any) -> Any:
    """Keep an object even through the interpreter's exit, when a worker thread may still be running in it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class ForkSafeLock:
    """A lock for data that is sound wherever its holder stops. Ctrl-C cannot leave `with own.lock` half done."""

    def __init__(self) -> None:
        self.lock = new_lock()
        _locks.add(self)


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def finish_compiling_ahead() -> None:
    while compiling_ahead:
        compiling_ahead[-1].join()
        compiling_ahead.pop()


def _is_importing_elsewhere() -> bool:
    """Whether another thread is importing a module that Lanewise may need. Only importlib's own locks tell."""
    module_locks, me = sys.modules["_frozen_importlib"]._module_locks, threading.get_ident()
    for name, reference in list(module_locks.items()):
        package, lock = name.partition(".")[0], reference()
        if lock and lock.owner != me and (package in _OUR_PACKAGES or package in sys.stdlib_module_names):
            return True
    return False


def _before_fork() -> None:
    compiling.acquire()
    finish_compiling_ahead()
    deadline = time.monotonic() + _IMPORT_WAIT_SECONDS
    _imp.acquire_lock()  # no import can start while this is held
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(1e-4)
        _imp.acquire_lock()


def _after_fork() -> None:
    compiling.release()
    with contextlib.suppress(RuntimeError):  # Ctrl-C ended the wait before the lock was taken
        _imp.release_lock()


def _in_child() -> None:
    for own in _locks:
        own.lock = new_lock()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
