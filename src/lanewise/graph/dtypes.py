"""Element types."""

from __future__ import annotations

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lanewise.errors import InvalidParameterError, UnsupportedError

Array: TypeAlias = NDArray[Any]


class DType(str):
    """An element type. It is its own name, so NumPy accepts it, and it equals the matching NumPy type.

    `kind` is NumPy's letter: "b", "i", "u" or "f". Arrays hold types under a byte one element to a byte.
    """

    kind: str
    bits: int

    def __new__(cls, name: str, kind: str, bits: int) -> DType:
        self = super().__new__(cls, name)
        self.kind, self.bits = kind, bits
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic)):
            other = np.dtype(other).name
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def name(self) -> str:
        return str.__str__(self)

    @property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "b" else (1 << self.bits) - 1

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of the arrays that hold such elements."""
        if self.name != "bfloat16":
            return np.dtype(f"{self.kind}{self.itemsize}")
        try:
            import ml_dtypes
        except ImportError:
            raise UnsupportedError("bfloat16 arrays need the ml_dtypes package: pip install ml_dtypes") from None
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "b", 8),
        *(DType(f"int{bits}", "i", bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", "u", bits) for bits in (4, 8, 16, 32, 64)),
        *(DType(f"float{bits}", "f", bits) for bits in (16, 32, 64)),
        DType("bfloat16", "f", 16),
    )
}


def as_dtype(given: DTypeLike) -> DType:
    """The type with this name, or the one that matches a NumPy type."""
    if isinstance(given, str) and given in DTYPES:
        return DTYPES[given]
    try:
        return DTYPES["" if given is None else np.dtype(given).name]
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise InvalidParameterError(f"{given!r} is not a tensor type; the types are {', '.join(DTYPES)}") from None
