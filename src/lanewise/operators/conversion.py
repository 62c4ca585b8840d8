"""Changes of type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.operation import attribute
from lanewise.graph.quantization import Quantization, quantize, round_to_integer, saturate
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, apply
from lanewise.operators.elementwise import Elementwise


class Convert(Elementwise):
    op = "convert"
    dtype: DType = attribute(checks.dtype)
    rounding: str = attribute(checks.one_of("half_even", "half_away"), "half_even")

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if self.dtype.bits < 8:
            raise InvalidParameterError(f"{self.dtype} is a type for weights only")
        if quantization is None and self.dtype == inputs[0].dtype:
            quantization = inputs[0].quantization
        return [TensorType(self.dtype, quantization)]

    def reference(
        self, arrays: Sequence[Array], inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> list[Array]:
        real, half_away = self.widen(arrays[0], inputs[0]), self.rounding == "half_away"
        if quantization := outputs[0].quantization:
            return [quantize(real, quantization, self.dtype, half_away=half_away)]
        if self.dtype.is_integer and real.dtype.kind == "f":
            return [saturate(round_to_integer(real, half_away), self.dtype)]
        if self.dtype.is_integer:
            (low, high), (least, most) = self.dtype.limits, inputs[0].dtype.limits
            real = np.clip(real, real.dtype.type(max(low, least)), real.dtype.type(min(high, most)))
        elif self.dtype.bits == 16:
            real = real if inputs[0].dtype == "float64" else real.astype(np.float32)
        return [np.asarray(real).astype(self.dtype.numpy)]


class Cast(Elementwise):
    op = "cast"
    dtype: DType = attribute(checks.dtype)

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if self.dtype.bits < 8:
            raise InvalidParameterError(f"{self.dtype} is a type for weights only")
        if quantization is not None:
            raise InvalidParameterError(f"gives a plain tensor, not one with {quantization}; use convert")
        return [TensorType(self.dtype)]

    def reference(
        self, arrays: Sequence[Array], inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> list[Array]:
        (stored,), source = arrays, inputs[0].dtype
        if not self.dtype.is_integer:
            return Convert(self.dtype).reference(arrays, [TensorType(source)], outputs)
        if source.is_float:
            return [saturate(np.trunc(stored.astype(np.float64)), self.dtype)]
        return [stored.astype(self.dtype.numpy)]


def cast(x: Operand, dtype: DTypeLike, **options: Unpack[Options]) -> Result:
    """The stored numbers as a plain tensor of another type. A quantization is dropped, not applied.

    From float to integer it truncates and saturates, and NaN gives 0. Integers wrap. Anything but 0 is true.
    """
    return apply(Cast.of(dtype), [x], options)


def convert(x: Operand, dtype: DTypeLike, *, rounding: str = "half_even", **options: Unpack[Options]) -> Result:
    """The same numbers in another type: quantizes (given `quantization`), dequantizes, widens or narrows.

    Integers saturate, and NaN gives 0 or the zero point. `rounding` is "half_even" or "half_away" (from zero).
    """
    return apply(Convert.of(dtype, rounding), [x], options)
