"""A subgraph's tensors: their declared types, their stored data, and the values that they have become."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from lanewise import limits
from lanewise.errors import Error, ModelFormatError, UnsupportedError
from lanewise.formats.tflite import schema
from lanewise.formats.tflite.codes import TENSOR_TYPES, name_of
from lanewise.formats.tflite.scope import Argument, Handle, Scope
from lanewise.formats.tflite.sparsity import stored_positions
from lanewise.graph.declared import DeclaredShape, FixedShape
from lanewise.graph.dtypes import DTYPES, Array, DType
from lanewise.graph.graph import Value, adopt_constant
from lanewise.graph.lazy import Data, derive, elements
from lanewise.graph.quantization import Quantization
from lanewise.graph.source import Bytes, stored_array
from lanewise.graph.tensors import TensorType

_ADVICE = {
    "complex64": " here; export the real and the imaginary part as two float tensors",
    "string": "; turn text into numbers outside the model",
    "variant": "; export the model with tensor lists of fixed shapes, which the converter makes into tensors",
}
_MAX_STATE_ELEMENTS = 1 << 26
_MIN_SCALE = np.finfo(np.float32).tiny


class Tensors:
    """A subgraph's tensors, indexed as in the file. A tensor is decoded when it is first used, and is written at most
    once."""

    def __init__(self, scope: Scope, subgraph: schema.SubGraph, *, is_called: bool = False) -> None:
        self.scope, self.subgraph, self._is_called = scope, subgraph, is_called
        self._graph, self._tensors, self._buffers = scope.graph, subgraph.tensors, scope.context.model.buffers
        self._values: dict[int, Value] = {}
        self._types: dict[int, TensorType] = {}
        self._handles: dict[int, Handle] = {}
        self._variables: dict[int, Value] = {}
        self._bound: set[int] = set()
        self.parts: dict[int, list[Value]] = {}
        """The real and the imaginary part of each complex tensor."""

    @property
    def values(self) -> Mapping[int, Value]:
        """The tensors that have been used. One that only led to sizes has no node in the finished graph."""
        return self._values

    @property
    def variables(self) -> Mapping[int, Value]:
        return self._variables

    def by_name(self) -> dict[str, Value]:
        """The inputs and results that the finished graph still computes, under the file's names."""
        live = {None, *self._graph.nodes}
        values = {self._tensors[index].name: self._values[index] for index in sorted(self._bound)}
        return {name: value for name, value in values.items() if name and value.producer in live}

    def declaration(self, index: int) -> schema.Tensor:
        return schema.entry(self._tensors, index, "tensor")

    def type(self, index: int) -> TensorType:
        """The declared type, without a shape: those of results follow from the operators, and are often stale."""
        if index not in self._types:
            with self._about(index) as tensor:
                self._types[index] = TensorType(_dtype(tensor), self._quantization(tensor))
        return self._types[index]

    def declared_rank(self, index: int) -> int | None:
        """What the file says of a result, which may be wrong."""
        with self._about(index) as tensor:
            return len(_shape(tensor)) if tensor.shape or tensor.has_rank else None

    def argument(self, index: int) -> Argument:
        return self._handles.get(index) or self.value(index)

    def is_complex(self, index: int) -> bool:
        return self.declaration(index).type == TENSOR_TYPES.index("complex64")

    def is_variable(self, index: int) -> bool:
        return index in self._variables

    def value(self, index: int) -> Value:
        if index not in self._values:
            with self._about(index) as tensor:
                self._values[index] = (
                    self._variable(index, tensor)
                    if tensor.is_variable
                    else self._constant(tensor, self._quantization(tensor))
                )
        return self._values[index]

    def complex_parts(self, index: int) -> list[Value]:
        """The real and the imaginary part of a complex64 result or constant."""
        with self._about(index) as tensor:
            if index not in self.parts:
                pairs = elements(_elements(self._stored_bytes(tensor), DTYPES["float32"], (*_shape(tensor), 2)))
                limits.charge(pairs.nbytes, "parting it")
                self.parts[index] = [self.scope.constant(pairs[..., part].copy()) for part in range(2)]
            if len(self.parts[index]) != 2:
                raise ModelFormatError("is read by the operator that writes it")
        return self.parts[index]

    def is_in_file(self, index: int) -> bool:
        """Whether this tensor is a constant of its own subgraph, not an argument or a result."""
        with self._about(index) as tensor:
            stored = bool(tensor.sparsity) or len(self._stored_bytes(tensor)) > 0
            return stored and index not in self._bound and not tensor.is_variable

    def is_stored(self, index: int) -> bool:
        """Whether this tensor's elements are at hand."""
        return self._values[index].constant is not None if index in self._values else self.is_in_file(index)

    def stored_with(self, index: int, quantization: Quantization) -> Value:
        """A stored tensor as a vector, with `quantization` in place of the one that it declares."""
        with self._about(index) as tensor:
            if (value := self._values.get(index)) is None or value.constant is None:
                if len(tensor.shape) == 1:
                    return self._constant(tensor, quantization)
                value = self._constant(tensor, None)
            vector = self.scope.numbers(value).ravel()
            return self.scope.literal(vector, TensorType(value.dtype, quantization), value.name)

    def add_input(self, index: int, name: str, shape: DeclaredShape | None = None) -> None:
        with self._about(index) as tensor:
            if index in self._values or index in self.parts:
                raise ModelFormatError("is listed twice as an input")
            shape = _open_shape(tensor) if shape is None else shape
            if self.is_complex(index):
                from lanewise.formats.tflite.complex_pairs import split_complex

                self.parts[index] = split_complex(self._graph.input(name, (*shape, 2), "float32"))
            else:
                self.bind(index, self._graph.input(name, shape, _dtype(tensor), self._quantization(tensor)))

    def add_output(self, index: int, name: str) -> None:
        if self.is_complex(index):
            from lanewise.formats.tflite.complex_pairs import paired

            self._graph.output(name, paired(self.complex_parts(index)))
        else:
            self._graph.output(name, self.value(index))

    def bind(self, index: int, value: Value) -> None:
        self._values[index] = value
        self._bound.add(index)

    def write(self, index: int, value: Argument) -> None:
        """Record an operator's result or a subgraph's argument, which must have the type that the file declares.

        LiteRT's operators that only move integers leave them as they are, whatever quantization is declared.
        """
        if index in self._values or index in self._handles or self.is_in_file(index):
            with self._about(index):
                raise ModelFormatError("is written, but is already an input, a constant or another result")
        if isinstance(value, Handle):
            self._handles[index] = value
            return
        declared = self.type(index)
        if (value.dtype, value.quantization) != (declared.dtype, declared.quantization):
            from lanewise.operators.quantized import relabel

            with self._about(index):
                if value.dtype != declared.dtype:
                    raise ModelFormatError(f"is declared as {declared}, but the result is {value.dtype}")
                value = relabel(value, declared.quantization)
        self.bind(index, value)

    def assign(self, index: int, value: Value) -> None:
        """Give a variable tensor the value that later operators, and the next run, see."""
        self.value(index)
        with self._about(index):
            if index not in self._variables:
                raise ModelFormatError("holds an operator's state, so it must be a variable")
            self._graph.assign(self._variables[index], value)
        self._values[index] = value

    @contextmanager
    def _about(self, index: int) -> Iterator[schema.Tensor]:
        tensor = self.declaration(index)
        try:
            yield tensor
        except Error as error:
            raise error.within(f"tensor {index} {tensor.name!r}") from None

    def _constant(self, tensor: schema.Tensor, quantization: Quantization | None) -> Value:
        if tensor.external_buffer:
            raise UnsupportedError("external tensors are not supported")
        type, stored = TensorType(_dtype(tensor), quantization, shape=_shape(tensor)), self._stored_bytes(tensor)
        if tensor.sparsity:
            positions = stored_positions(type.shape, tensor.sparsity, len(stored))
            limits.charge(math.prod(type.shape) * type.dtype.itemsize, "making it dense")
            make_dense = functools.partial(_made_dense, type.shape, tensor.sparsity, len(stored))
            data = derive(make_dense, _elements(stored, type.dtype, positions.shape), shape=type.shape)
        elif stored or not math.prod(type.shape):
            data = _elements(stored, type.dtype, type.shape)
        else:
            raise ModelFormatError("has no data, and no earlier operator writes it")
        return adopt_constant(self._graph, data, type, tensor.name or "constant")

    def _variable(self, index: int, tensor: schema.Tensor) -> Value:
        """Add a variable tensor. LiteRT starts it at zero, or an int8 one at its zero point, whatever its buffer
        holds."""
        if self._is_called:
            raise UnsupportedError("variable tensors in a subgraph that an operator calls are not supported")
        type = TensorType(_dtype(tensor), self._quantization(tensor), shape=_shape(tensor))
        if type.quantization and type.quantization.axis is not None:
            raise UnsupportedError("a variable must have one scale")
        if math.prod(max(size, 1) for size in type.shape) > _MAX_STATE_ELEMENTS:
            raise UnsupportedError(f"a variable has at most {_MAX_STATE_ELEMENTS} elements, not the shape {type.shape}")
        limits.charge(math.prod(type.shape) * type.dtype.itemsize, "the variable")
        start = type.quantization.zero_point if type.quantization and type.dtype == "int8" else 0
        zeros = np.full(type.shape, start, type.dtype.numpy)
        self._variables[index] = variable = self.scope.variable(tensor.name, zeros, type)
        return variable

    def _quantization(self, tensor: schema.Tensor) -> Quantization | None:
        if not _dtype(tensor).is_integer or (parameters := tensor.quantization) is None:
            return None
        if parameters.details_type == schema.BlockwiseQuantization.tag and parameters.details:
            return self._blockwise(_shape(tensor), parameters.details.viewed_as(schema.BlockwiseQuantization))
        if parameters.details_type:
            raise UnsupportedError("multi-axis and custom quantization are not supported")
        scale, zero_point = parameters.scale, parameters.zero_point if parameters.zero_point.size else 0
        if scale.size > 1:
            scale = scale if scale.min() >= _MIN_SCALE else _normal(scale)
            # Some converters give a bias the axis of its depthwise weights.
            axis = 0 if len(tensor.shape) == 1 else parameters.quantized_dimension
            return Quantization(scale, zero_point, axis=axis)
        if not scale.size or scale[0] == 0:  # LiteRT spells "not quantized" as a scale of 0
            return None
        scale = scale if scale.item() >= _MIN_SCALE else _normal(scale)
        return Quantization(
            scale.item(), parameters.zero_point.item() if parameters.zero_point.size == 1 else zero_point
        )

    def _blockwise(self, shape: FixedShape, blocks: schema.BlockwiseQuantization) -> Quantization:
        axis, size = _block_axis(shape, blocks)
        grid = (*shape[:axis], shape[axis] // size, *shape[axis + 1 :])
        scale = _normal(self._per_block(blocks.scales, grid).astype(np.float32))
        # Quantizers that leave the field out give it the schema's default of 0, which is some other tensor's index.
        has_zero_points = blocks.zero_points != schema.OMITTED and (blocks.zero_points or self._holds_integers(0, grid))
        zero_point = self._per_block(blocks.zero_points, grid) if has_zero_points else 0
        return Quantization(scale, zero_point, axis=axis, block_size=size)

    def _holds_integers(self, index: int, grid: FixedShape) -> bool:
        """Whether a tensor is a plain integer constant with one element for each block."""
        tensor = self.declaration(index)
        is_plain = not (tensor.quantization and (tensor.quantization.scale.size or tensor.quantization.details_type))
        fits = is_plain and self.is_in_file(index) and math.prod(_shape(tensor)) == math.prod(grid)
        return fits and _dtype(tensor).is_integer

    def _per_block(self, index: int, grid: FixedShape) -> Array:
        with self._about(index) as tensor:
            data = self._constant(tensor, None).data
            if data is None or data.size != math.prod(grid) or not data.size:
                raise ModelFormatError(f"must have one element for each of {grid} blocks, not the shape {tensor.shape}")
            return data.reshape(grid)

    def _stored_bytes(self, tensor: schema.Tensor) -> Bytes:
        if tensor.buffer == 0:  # the schema reserves it for "no data"
            return memoryview(b"")
        return schema.entry(self._buffers, tensor.buffer, "buffer").data


def _dtype(tensor: schema.Tensor) -> DType:
    if (name := name_of(tensor.type, TENSOR_TYPES, "tensor type")) not in DTYPES:
        raise UnsupportedError(f"{name} tensors are not supported{_ADVICE.get(name, '')}")
    return DTYPES[name]


def _normal(scale: Array) -> Array:
    """Raise zero and denormal scales to the least normal one. Converters give a channel or block of all but zero
    weights a scale that is 0 or denormal."""
    return np.where((scale >= 0) & (scale < _MIN_SCALE), _MIN_SCALE, scale)


def _shape(tensor: schema.Tensor) -> FixedShape:
    if len(tensor.shape) > limits.MAX_RANK:
        raise UnsupportedError(f"a tensor has at most {limits.MAX_RANK} dimensions, not {len(tensor.shape)}")
    return tensor.shape


def _open_shape(tensor: schema.Tensor) -> DeclaredShape:
    """The shape, with None wherever the signature lets a size vary. Converters store 1 in `shape` there."""
    shape = _shape(tensor)
    signature = tensor.shape_signature or shape
    if len(signature) != len(shape):
        raise ModelFormatError(f"the shape {shape} has a signature of {len(signature)} dimensions")
    return tuple(None if mark == -1 else size for size, mark in zip(shape, signature, strict=True))


def _block_axis(shape: FixedShape, blocks: schema.BlockwiseQuantization) -> tuple[int, int]:
    """The axis that the blocks lie along, and their size."""
    block = blocks.block_shape or (*[1] * (len(shape) - 1), blocks.block_size)
    if len(block) != len(shape) or any(size < 1 or whole % size for whole, size in zip(shape, block, strict=True)):
        raise ModelFormatError(f"blocks of {block} must divide the shape {shape}")
    axis, *others = [axis for axis, size in enumerate(block) if size > 1] or [len(shape) - 1]
    if others:
        raise UnsupportedError(f"blocks must lie along one axis, not have the shape {block}")
    return axis, block[axis]


def _elements(stored: Bytes, dtype: DType, shape: FixedShape) -> Data:
    count = math.prod(shape)
    if len(stored) != (needed := (count * dtype.bits + 7) // 8):
        raise ModelFormatError(f"{dtype} {shape} takes {needed} bytes, but its buffer holds {len(stored)}")
    if math.prod(size or 1 for size in shape) > limits.MAX_ELEMENTS:
        raise ModelFormatError(f"the shape {shape} is too large")
    if dtype.bits < 8 or dtype == "bool":  # tensors may share a buffer, but not its copy
        limits.charge(count * dtype.itemsize, "unpacking it")
        octets = stored_array(stored, np.dtype(np.uint8), (needed,))
        return derive(functools.partial(_unpacked, dtype, shape), octets, shape=shape, dtype=dtype.numpy)
    return stored_array(stored, dtype.numpy, shape)


def _unpacked(dtype: DType, shape: FixedShape, octets: Array) -> Array:
    """Unpack bools and sub-byte elements, one to a byte. The first is in a byte's lowest bits, and the right shift
    extends a sign."""
    if dtype == "bool":
        return np.asarray(octets != 0).reshape(shape)
    lifts = np.arange(8 - dtype.bits, -1, -dtype.bits, dtype=dtype.numpy)
    unpacked: Array = (octets.view(dtype.numpy)[:, None] << lifts) >> (8 - dtype.bits)
    return unpacked.ravel()[: math.prod(shape)].reshape(shape)


def _made_dense(shape: FixedShape, sparsity: schema.Sparsity, stored_bytes: int, listed: Array) -> Array:
    dense = np.zeros(shape, listed.dtype)
    dense.reshape(-1)[stored_positions(shape, sparsity, stored_bytes)] = listed
    return dense
