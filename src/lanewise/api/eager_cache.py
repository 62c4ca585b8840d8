"""What eager calls keep from one call to the next: one workspace, and one cache of plans, each bounded in bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import ndarray

from lanewise.backends import Backend
from lanewise.graph.quantization import Quantization
from lanewise.graph.tensors import Quantized
from lanewise.plan.workspace import BoundedWorkspace
from lanewise.process import ForkSafeLock

_CACHE_BYTES = 32 << 20
_WORKSPACE_BYTES = 64 << 20
_ENTRY_BYTES = 16 << 10
"""An allowance for the Python objects of one entry."""
_KEPT_WEIGHT_BYTES = 1 << 16
_INTEGERS = frozenset({int})
_COMPARABLE = (int, str, type(None), type, np.dtype, Quantization, Backend)

workspace = BoundedWorkspace(_WORKSPACE_BYTES)


class Cache:
    """Tables that share one bound. They are plain dicts, so a lookup takes no lock; all are emptied when it is full."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.nbytes = most_bytes, 0
        self._tables: list[dict[Hashable, Any]] = []
        self._mutex = ForkSafeLock()

    def table(self) -> dict[Hashable, Any]:
        self._tables.append({})
        return self._tables[-1]

    def keep(self, table: dict[Hashable, Any], key: Hashable, entry: Any, entry_bytes: int) -> None:
        """Add an entry that keeps `entry_bytes` alive, unless it is too large or its key cannot be compared."""
        if (size := _ENTRY_BYTES + entry_bytes + _key_bytes(key)) > self.most_bytes:
            return
        with self._mutex.lock:
            if self.nbytes + size > self.most_bytes:
                self.clear()
            self.nbytes += size
            table[key] = entry

    def clear(self) -> None:
        with self._mutex.lock:
            for table in self._tables:
                table.clear()
            self.nbytes = 0


cache = Cache(_CACHE_BYTES)


def trimming(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, after which the workspace is within its bound again."""

    def trimmed(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        finally:
            workspace.trim()

    return trimmed


class _Uncacheable:
    """Stands in a key for an argument that is too large or too odd to compare, so that the call is not cached."""


def argument_key(argument: Any) -> Any:
    """A key that is equal only for arguments that mean the same: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind = type(argument)
    if kind is int or kind is str:
        return argument
    if kind is tuple or kind is list:
        if _INTEGERS.issuperset(map(type, argument)):
            return tuple(argument)
        return tuple(map(argument_key, argument))
    if kind is float:
        return kind, argument.hex()
    if isinstance(argument, (ndarray, np.generic)):
        small = argument.nbytes <= _KEPT_WEIGHT_BYTES and not argument.dtype.hasobject
        return (ndarray, argument.dtype, argument.shape, argument.tobytes()) if small else _Uncacheable
    if isinstance(argument, Quantized):
        return kind, argument.dtype, argument.quantization, argument_key(argument.data)
    return (kind, argument) if isinstance(argument, _COMPARABLE) and kind.__hash__ is not None else _Uncacheable


def _key_bytes(key: Any) -> int:
    if type(key) is tuple:
        return sys.getsizeof(key) + sum(map(_key_bytes, key))
    if isinstance(key, Quantization):
        return np.asarray(key.scale).nbytes + np.asarray(key.zero_point).nbytes
    return sys.maxsize if key is _Uncacheable else sys.getsizeof(key)
