"""Stored tensors as arrays, or as lazy arrays where their bytes are still in the file."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import stat
import weakref
from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from lanewise import limits
from lanewise.errors import Error, ModelFormatError, UnsupportedError
from lanewise.formats.onnx import schema
from lanewise.formats.onnx.small_types import SMALL_TYPES, SmallInteger, SmallType, numbers_of
from lanewise.formats.onnx.wire import Message
from lanewise.graph.declared import FixedShape
from lanewise.graph.dtypes import DTYPES, Array, DType, as_dtype
from lanewise.graph.files import beside
from lanewise.graph.lazy import LAZY_BYTES, Data, derive, derive_by_rows, elements, reinterpreted
from lanewise.graph.source import Bytes, Source, stored_array
from lanewise.limits import MAX_RANK
from lanewise.plan.workspace import allocate

_INTEGER_FIELDS = {"int64": 7, "uint32": 11, "uint64": 11}
_REAL_FIELDS = {"float32": 4, "float64": 10}


class Tensors:
    """Decodes each tensor once. External data lies beside the model's `path`, which one given as bytes lacks.

    With a `source`, external data stays in its files. Without one it is read at once.
    """

    def __init__(
        self, path: str | None, source: Source | None = None, external: Mapping[Hashable, Bytes] | None = None
    ) -> None:
        self._path, self._source = path, source and weakref.proxy(source)
        self.external = dict(external or {})
        """The external data that has been opened, by how the model refers to it. It serves in place of the files."""
        self._decoded: dict[schema.Tensor, tuple[Data, DType]] = {}
        self._beside = functools.cache(beside)
        self._ranges: dict[tuple[str, int, int], Bytes] = {}

    def stored(self, tensor: schema.Tensor) -> tuple[Data, DType]:
        """A tensor's elements, which are not read yet if they are many, and its type."""
        if tensor not in self._decoded:
            try:
                self._decoded[tensor] = (self._sparse if tensor.is_sparse else self._dense)(tensor.message)
            except Error as error:
                raise error.within(f'tensor "{tensor.name}"') from None
        return self._decoded[tensor]

    def decode(self, tensor: schema.Tensor) -> tuple[Array, DType]:
        data, dtype = self.stored(tensor)
        return elements(data), dtype

    def replace(self, tensor: schema.Tensor, array: Array) -> None:
        """Have `decode` give a copy of `array`, whatever the file holds."""
        self._decoded[tensor] = np.array(array, order="C"), as_dtype(array.dtype)

    def open_external_data(self, model: schema.Model) -> None:
        """Open all external data, even that of tensors which only other shapes need, so that no later conversion meets
        other files."""
        for tensor in schema.every_tensor(model):
            with contextlib.suppress(Error):  # a tensor that nothing uses may be missing
                if any(map(schema.is_external, tensor.arrays)):
                    self.stored(tensor)
        self._path = None

    def raw(self, tensor: schema.Tensor) -> Array:
        """The bytes of a dense tensor, as `raw_data` has them."""
        return elements(self._laid_out(tensor.message)[0])

    def _laid_out(self, message: Message) -> tuple[Data, DType, FixedShape]:
        """The bytes and the shape. The type is uint8 for a small one that no constant of a graph can have."""
        small, shape = SMALL_TYPES.get(code := message.integer(2)), _shape(message.integers(1))
        dtype = schema.dtype_of(code) if small is None else DTYPES.get(small.name, DTYPES["uint8"])
        count = math.prod(shape)
        size = -(-count * (small or dtype).bits // 8)
        if schema.is_external(message):
            entries = schema.string_pairs(message, 13)
            if (key := (size, *entries.items())) not in self.external:
                self.external[key] = self._external(entries, size)
            octets = _octets(self.external[key])
        elif 9 in message:
            octets = _octets(message.chunk(9))
        elif dtype in _REAL_FIELDS:
            octets = _octets(message.joined(_REAL_FIELDS[dtype]))
        else:
            octets = _listed_octets(message, dtype)
        if octets.size != size:
            raise ModelFormatError(
                f"{(small or dtype).name} {shape} takes {size:,} bytes, but {octets.size:,} are stored"
            )
        return octets, dtype, shape

    def _dense(self, message: Message) -> tuple[Data, DType]:
        octets, dtype, shape = self._laid_out(message)
        if (small := SMALL_TYPES.get(message.integer(2))) and small.name not in DTYPES:
            return _carried(small, shape, octets)
        if isinstance(octets, np.ndarray) and dtype.bits >= 8:
            return _elements(dtype, shape, octets), dtype
        if dtype.bits >= 8 and dtype != "bool":
            return reinterpreted(octets, dtype.numpy, shape), dtype
        return derive(functools.partial(_elements, dtype, shape), octets, shape=shape, dtype=dtype.numpy), dtype

    def _sparse(self, message: Message) -> tuple[Data, DType]:
        listed, dtype = self._dense(message.message(1))
        places, kind = self._dense(message.message(2))
        values, indices, shape = elements(listed), elements(places), _shape(message.integers(3))
        bounds = (math.prod(shape),) if indices.ndim == 1 else shape
        indices = indices[:, None] if indices.ndim == 1 else indices
        fit = kind == "int64" and values.ndim == 1 and indices.shape == (values.size, len(bounds))
        if not fit or (indices < 0).any() or (indices >= bounds).any():
            raise ModelFormatError(f"the indices of a sparse tensor do not fit its values and its shape {shape}")
        limits.check_room(math.prod(shape) * dtype.itemsize, "making it dense")
        return derive(functools.partial(_made_dense, shape), listed, places, shape=shape), dtype

    def _external(self, entries: dict[str, str], size: int) -> Bytes:
        location = entries.get("location", "")
        if self._path is None:
            raise UnsupportedError(f"its data is in the file {location!r}, so the model must be given by its path")
        try:
            opened = self._source.opened.get(location) if self._source and location else None
            path = opened.path if opened else self._beside(self._path, location)
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
            if not (opened or stat.S_ISREG(os.stat(path).st_mode)):
                raise ModelFormatError(f"the external data {location!r} is not a regular file")
            available = opened.size if opened else os.path.getsize(path)
            if length != size or not 0 <= offset <= available - size:
                raise ModelFormatError(
                    f"needs {size:,} bytes, and is given {length:,} at offset {offset:,} "
                    f"of the {available:,} in {location!r}"
                )
            if (key := (path, offset, size)) not in self._ranges:
                self._ranges[key] = self._source.open(*key, location) if self._source else _read_part(*key)
            return self._ranges[key]
        except Error:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelFormatError(f"cannot read the external data {location!r}: {reason}") from None


def _read_part(path: str, offset: int, size: int) -> Bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return memoryview(file.read(size))


def _octets(data: Bytes) -> Data:
    return stored_array(data, np.dtype(np.uint8), (len(data),))


def _listed_octets(message: Message, dtype: DType) -> Data:
    """The bytes of a tensor whose integers are listed one by one. So are 16-bit floats, by their bits, and the bytes of
    packed types."""

    def read() -> Array:
        return message.integer_array(_INTEGER_FIELDS.get(dtype, 5)).astype(f"u{dtype.itemsize}").view(np.uint8)

    octets = read()
    return derive(read, shape=octets.shape, dtype=np.uint8) if octets.size >= LAZY_BYTES else octets


def _elements(dtype: DType, shape: FixedShape, octets: Array) -> Array:
    if dtype.bits < 8:
        return _unpacked(octets, dtype.bits, dtype.numpy)[: math.prod(shape)].reshape(shape)
    return np.asarray(octets != 0 if dtype == "bool" else octets.view(dtype.numpy)).reshape(shape)


def _carried(small: SmallType, shape: FixedShape, octets: Data) -> tuple[Data, DType]:
    """The numbers of a small type that no constant of a graph can have, and the type that holds them."""

    def unpacked(array: Array) -> Array:
        return _unpacked(array, small.bits)[: math.prod(shape)].reshape(shape)

    codes = derive(unpacked, octets, shape=shape) if small.bits < 8 else reinterpreted(octets, octets.dtype, shape)
    if isinstance(small, SmallInteger):
        return codes, DTYPES["uint4"]
    return derive_by_rows(numbers_of(small).take, codes, shape=shape, dtype=small.carrier.numpy), small.carrier


def _made_dense(shape: FixedShape, values: Array, indices: Array) -> Array:
    dense = allocate(shape, values.dtype)
    dense.fill(0)
    (dense.reshape(-1) if indices.ndim == 1 else dense)[tuple(np.atleast_2d(indices.T))] = values
    return dense


def _shape(sizes: FixedShape) -> FixedShape:
    if any(size < 0 for size in sizes) or math.prod(size or 1 for size in sizes) >> 56:
        raise ModelFormatError(f"{sizes} is not a possible shape")
    if len(sizes) > MAX_RANK:
        raise UnsupportedError(f"a tensor has at most {MAX_RANK} dimensions, not {len(sizes)}")
    return sizes


def _unpacked(octets: Array, bits: int, dtype: DTypeLike = np.uint8) -> Array:
    """Unpack sub-byte elements, one to a byte. The first lies in the lowest bits."""
    parts = [octets << shift for shift in range(8 - bits, -1, -bits)]
    return np.asarray(np.stack(parts, axis=-1).view(dtype).ravel() >> 8 - bits)
