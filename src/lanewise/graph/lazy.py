"""Constants whose elements are not kept, but read or computed whenever they are needed.

An importer or a pass that rewrites large weights describes the new ones with `derive`. They then exist only while a
back end packs them, one layer at a time, so loading takes little more memory than the packed weights. A matrix
that is large by itself is *streamed*: it is read in `pieces`, in the order of its file, and never exists whole.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lanewise.graph.dtypes import Array

LAZY_BYTES = 4 << 10
"""A smaller constant is a plain array."""
_MAX_STEPS = 32
"""Of computing one lazy array, with shared inputs counted each time. It bounds both recursion and repeated work."""
_STREAMED_BYTES = 32 << 20
_PIECE_BYTES = 1 << 20


class Slicing(NamedTuple):
    """How to read a lazy array from one index of an `axis` up to another, without the rest."""

    axis: int
    read: Callable[[int, int], Array]


class LazyArray:
    """`function` gives the elements, from those of the `inputs`. They are computed again once nobody holds them."""

    __slots__ = ("_function", "_inputs", "_last", "dtype", "in_memory", "shape", "slicing", "steps")

    def __init__(
        self, function: Callable[..., Array], inputs: Sequence[Data], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._function, self._inputs, self.shape, self.dtype = function, inputs, shape, dtype
        self._last: weakref.ref[Array] | None = None
        self.slicing: Slicing | None = None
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


def derive_in_pieces(function: Callable[[Data], Array], data: Data, dtype: Any) -> Data:
    """`derive`, for a function that keeps the shape, and reads `data` itself through `pieces`."""
    if not is_streamed(data):
        return derive(function, data, shape=data.shape, dtype=dtype)
    assert isinstance(data, LazyArray)
    result = LazyArray(lambda: function(data), (), data.shape, np.dtype(dtype))
    result.steps, result.in_memory = data.steps + 1, data.in_memory
    return result


def reshaped(data: Data, shape: Sequence[int]) -> Data:
    return derive(lambda array: array.reshape(shape), data, shape=shape)


def reinterpreted(octets: Data, dtype: np.dtype[Any], shape: Sequence[int]) -> Data:
    """The array whose elements a flat array of bytes holds."""
    result = derive(lambda array: array.view(dtype).reshape(shape), octets, shape=shape, dtype=dtype)
    if isinstance(result, LazyArray) and (source := _slicing(octets)):
        pitch = result.nbytes // shape[0]
        result.slicing = Slicing(0, lambda a, b: source.read(a * pitch, b * pitch).view(dtype).reshape(-1, *shape[1:]))
    return result


def transposed(data: Data, perm: Sequence[int]) -> Data:
    result = derive(lambda array: array.transpose(perm), data, shape=[data.shape[axis] for axis in perm])
    if isinstance(result, LazyArray) and (source := _slicing(data)):
        axis = [axis % data.ndim for axis in perm].index(source.axis)
        result.slicing = Slicing(axis, lambda start, stop: source.read(start, stop).transpose(perm))
    return result


def converted(data: Data, dtype: Any) -> Data:
    result = derive(lambda array: array.astype(dtype), data, shape=data.shape, dtype=dtype)
    if isinstance(result, LazyArray) and (source := _slicing(data)):
        result.slicing = source._replace(read=lambda start, stop: source.read(start, stop).astype(dtype))
    return result


def _slicing(data: Data) -> Slicing | None:
    return data.slicing if isinstance(data, LazyArray) else None


def is_streamed(data: Data | None) -> bool:
    """Integers never are, since packing them takes several passes."""
    is_large_matrix = data is not None and data.ndim == 2 and data.nbytes >= _STREAMED_BYTES
    return isinstance(data, LazyArray) and is_large_matrix and data.slicing is not None and data.dtype.kind not in "iub"


def pieces(data: Data, *, axis: int = 0, multiple: int = 1) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """The index and the elements of each of some slices that fit the L2 cache. Each starts at a `multiple`.

    They are cut along `axis`, unless the data are streamed and lie otherwise.
    """
    slicing = _slicing(data) if is_streamed(data) else None
    whole, axis = (None, slicing.axis) if slicing else (elements(data), axis)
    size = data.shape[axis]
    step = max(_PIECE_BYTES * size // max(data.nbytes, 1) // multiple, 1) * multiple
    for start in range(0, size, step):
        stop = min(start + step, size)
        index = tuple(slice(start, stop) if at == axis else slice(0, length) for at, length in enumerate(data.shape))
        with np.errstate(all="ignore"):
            piece = slicing.read(start, stop) if slicing else np.asarray(whole)[index]
        yield index, piece


def sample(data: Data, count: int) -> Array:
    """About so many elements, evenly spread: over the first piece, if the data are streamed."""
    array = next(pieces(data))[1] if is_streamed(data) else elements(data)
    return np.asarray(array.flat[:: array.size // count | 1])
