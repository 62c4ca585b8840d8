"""Constants whose elements are not kept, but read or computed whenever they are needed.

An importer or a pass that rewrites large weights describes the new ones with `derive`. They then exist only while a
back end packs them, one layer at a time, so loading takes little more memory than the packed weights.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lanewise.graph.dtypes import Array

LAZY_BYTES = 4 << 10
"""A smaller constant is a plain array."""
_MAX_STEPS = 32
"""Of computing one lazy array, with shared inputs counted each time. It bounds both recursion and repeated work."""


class LazyArray:
    """`function` gives the elements, from those of the `inputs`. They are computed again once nobody holds them."""

    __slots__ = ("_function", "_inputs", "_last", "dtype", "in_memory", "shape", "steps")

    def __init__(
        self, function: Callable[..., Array], inputs: Sequence[Data], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._function, self._inputs, self.shape, self.dtype = function, inputs, shape, dtype
        self._last: weakref.ref[Array] | None = None
        self.steps: int = 1 + sum(data.steps for data in inputs if isinstance(data, LazyArray))
        self.in_memory: int = sum(data.in_memory if isinstance(data, LazyArray) else data.nbytes for data in inputs)
        """The bytes that it needs to stay in memory."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> Array:
        if (array := self._last() if self._last else None) is None:
            with np.errstate(all="ignore"):
                array = np.asarray(self._function(*map(elements, self._inputs)))
            assert (array.shape, array.dtype) == (self.shape, self.dtype)
            array.flags.writeable = False
            self._last = weakref.ref(array)
        return array


Data: TypeAlias = Array | LazyArray
"""A constant's elements. Either kind has a `shape`, a `dtype`, `ndim`, `size` and `nbytes`."""


def elements(data: Data) -> Array:
    return data.read() if isinstance(data, LazyArray) else data


def view_of(data: Data) -> Data:
    """The same elements, in an object that may be made read-only."""
    return data if isinstance(data, LazyArray) else np.asarray(data).view()


def derive(function: Callable[..., Array], *inputs: Data, shape: Sequence[int], dtype: Any = None) -> Data:
    """`function` of the inputs' elements, which is put off if the result is large. `dtype` defaults to the first's.

    The function must give the same result each time, and must hold no large array but through `inputs`.
    """
    result = LazyArray(function, inputs, tuple(shape), inputs[0].dtype if dtype is None else np.dtype(dtype))
    return result if result.nbytes >= LAZY_BYTES and result.steps <= _MAX_STEPS else result.read()


def reshaped(data: Data, shape: Sequence[int]) -> Data:
    return derive(lambda array: array.reshape(shape), data, shape=shape)


def transposed(data: Data, perm: Sequence[int]) -> Data:
    return derive(lambda array: array.transpose(perm), data, shape=[data.shape[axis] for axis in perm])
