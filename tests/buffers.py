"""Arrays that show when a kernel strays outside them."""

import ctypes
import math
import mmap
import os

import numpy as np

MARGIN = 256
MARKER = 0x6B  # large in every float type, so that no tolerance takes it for a result
POISON = 0xFF  # NaN in every float type, so that a stray read spoils the result


class Guarded:
    """A marker-filled `array` at an odd address, between two margins of the same marker."""

    def __init__(self, shape, dtype, marker=MARKER):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._marker = marker
        self._bytes = np.full(size + 2 * MARGIN + 1, marker, np.uint8)
        start = MARGIN + (self._bytes.ctypes.data + 1) % 2
        self._inside = slice(start, start + size)
        self.array = self._bytes[self._inside].view(dtype).reshape(shape)

    @classmethod
    def holding(cls, array):
        guarded = cls(array.shape, array.dtype, POISON)
        guarded.array[...] = array
        return guarded

    def assert_margins_intact(self):
        assert (self._bytes[: self._inside.start] == self._marker).all(), "wrote before the buffer"
        assert (self._bytes[self._inside.stop :] == self._marker).all(), "wrote past the buffer"


def fenced(array, side):
    """A copy of `array` that touches an unreadable page at its "start" or "end", where the platform has them."""
    if os.name != "posix" or not array.size:
        return array.copy()
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + room - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
