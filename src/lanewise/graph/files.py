"""A model file that is mapped into memory, so that weights are held once: packed, and not also as they were read."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from lanewise.errors import InvalidStateError
from lanewise.graph.dtypes import Array

if TYPE_CHECKING:
    from lanewise.graph.graph import Value

_PIECE_BYTES = 4 << 20


class MappedFile:
    """Whoever changes the file changes the constants, and one that is cut short faults when it is read. So nothing
    that a run needs may stay in the map, and whatever reads it again after loading must `check` first."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._name, self._descriptor = name, os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.content = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._start = np.frombuffer(self.content, np.uint8).ctypes.data

    def detach(self, values: Iterable[Value]) -> None:
        """Give memory of their own to those that are constants in the map."""
        for value in set(values):
            if value.data is not None and 0 <= value.data.ctypes.data - self._start < len(self.content):
                value.data = self._copy_out(value.data)
        self.release()

    def _copy_out(self, array: Array) -> Array:
        """A piece at a time, so that a large array is never held twice. What has been written over is zeros."""
        if not self._is_intact():
            return np.broadcast_to(np.zeros((), array.dtype), array.shape)
        source = np.ascontiguousarray(array).reshape(-1)
        copy, step = np.empty_like(source), _PIECE_BYTES // source.itemsize
        for start in range(0, len(source), step):
            copy[start : start + step] = source[start : start + step]
            self.release(copy.nbytes)
        copy.flags.writeable = False
        return copy.reshape(array.shape)

    def release(self, read_bytes: int = _PIECE_BYTES) -> None:
        """Give back the memory of what has been read, unless that is too little to be worth the call."""
        if read_bytes >= _PIECE_BYTES // 8:
            with contextlib.suppress(OSError):
                self.content.madvise(mmap.MADV_DONTNEED)

    def check(self) -> None:
        """Renaming or deleting the file does no harm. Writing into it does."""
        if not self._is_intact():
            raise InvalidStateError(f"this needs the weights of {self._name}, which was written to; load it again")

    def _is_intact(self) -> bool:
        return self._current_stamp() == self._stamp

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
