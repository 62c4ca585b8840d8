"""Operators that find indices, or follow them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType, as_dtype
from lanewise.graph.operation import Movement, Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import MAX_RANK, Shape, check_axis
from lanewise.graph.symbols import Unknown
from lanewise.graph.tensors import TensorType, cast_within_kind, is_untyped
from lanewise.operators import checks
from lanewise.operators.calls import IndexOperand, Operand, Options, Result, apply, operand_dtype


@dataclass(frozen=True)
class ArgExtreme(Operation):
    op: str  # type: ignore[misc]
    axis: int | None = attribute(checks.optional(checks.integer))
    keepdims: bool = attribute(checks.flag)
    dtype: DType = attribute(lambda _, given: as_dtype(given))

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if not self.dtype.is_integer or self.dtype.bits < 8 or quantization is not None:
            raise InvalidParameterError(f"indices are plain integers, not {TensorType(self.dtype, quantization)}")
        return [TensorType(self.dtype)]

    def axes(self, x: Shape) -> range:
        """The axes that are searched as one."""
        if self.axis is None:
            return range(len(x))
        axis = check_axis(self.axis, x)
        return range(axis, axis + 1)

    def shapes(self, x: Shape) -> list[Shape]:
        axes = self.axes(x)
        length = math.prod(x[axis] for axis in axes)
        if length == 0:
            raise InvalidParameterError(f"an empty axis of the shape {x} has no {self.op}")
        if length - 1 > self.dtype.limits[1]:
            raise InvalidParameterError(f"{self.dtype} cannot hold an index into {length} elements of the shape {x}")
        return [tuple(1 if axis in axes else size for axis, size in enumerate(x) if self.keepdims or axis not in axes)]

    def widen(self, array: Array, type: TensorType) -> Array:
        return array.astype(np.float64) if type.dtype.is_float else array

    def evaluate(self, x: Array) -> Array:
        return np.asarray((np.argmax if self.op == "argmax" else np.argmin)(x, self.axis, keepdims=self.keepdims))


@dataclass(frozen=True)
class GatherND(Movement):
    op = "gather_nd"

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        x, indices = inputs
        if indices.dtype.kind != "i" or indices.quantization:
            raise InvalidParameterError(f"the indices must be plain signed integers, not {indices}")
        return super().types([x], quantization)

    def shapes(self, x: Shape, indices: Shape) -> list[Shape]:
        if not indices or isinstance(indices[-1], Unknown) or indices[-1] > len(x):
            raise InvalidParameterError(
                f"the indices need a last axis of a fixed size of up to the rank of {x}, not the shape {indices}"
            )
        if len(shape := (*indices[:-1], *x[indices[-1] :])) > MAX_RANK:
            raise InvalidParameterError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}: {shape}")
        return [shape]

    def evaluate(self, x: Array, indices: Array) -> Array:
        sizes = np.array(x.shape[: indices.shape[-1]], np.int64)
        if (outside := ((indices < -sizes) | (indices >= sizes)).any(-1)).any():
            raise InvalidParameterError(
                f"an index is out of range for the shape {x.shape}: {indices[outside][0].tolist()}"
            )
        return np.broadcast_to(x[(*np.moveaxis(indices, -1, 0), ...)], self.shapes(x.shape, indices.shape)[0])


def argmax(
    x: Operand,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    **options: Unpack[Options],
) -> Result:
    """The index of the greatest value along `axis`, or in the flattened tensor by default.

    The lowest index wins a tie, and the first NaN wins over any number. Quantized values are compared as stored.
    """
    return apply(ArgExtreme.of("argmax", axis, keepdims, dtype), [x], options)


def argmin(
    x: Operand,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike = "int64",
    **options: Unpack[Options],
) -> Result:
    """The index of the least value, with the rules of `argmax`."""
    return apply(ArgExtreme.of("argmin", axis, keepdims, dtype), [x], options)


def gather_nd(x: Operand, indices: IndexOperand, **options: Unpack[Options]) -> Result:
    """`x[tuple(index)]` for each index along the last axis of `indices`.

    The result has the other axes of `indices`, and then those of x that an index does not reach. Negative indices
    count from the end, and one that is out of range raises `InvalidParameterError` when the operator runs.
    """
    operands = [cast_within_kind(one, operand_dtype(one, None)) if is_untyped(one) else one for one in (x, indices)]
    return apply(GatherND(), operands, options)
