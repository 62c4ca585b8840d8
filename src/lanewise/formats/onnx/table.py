"""The converters, by domain and operator type. Each file in `converters` adds its family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from lanewise.formats.onnx.call import Call

Convert: TypeAlias = Callable[["Call"], Any]
"""Gives a node's result, or a list or tuple of them. Each is a `Value`, an array, or None if it is not wanted."""


class Converter(NamedTuple):
    convert: Convert
    dtypes: Callable[[Call], Sequence[DTypeLike]] | None
    rank: Callable[[Call], int | None] | None


MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(
    *op_types: str,
    domain: str = "",
    dtypes: Callable[[Call], Sequence[DTypeLike]] | None = None,
    rank: Callable[[Call], int | None] | None = None,
) -> Callable[[Convert], Convert]:
    """Enter a function as the converter of these operators.

    The rules matter only where the conversion has to wait for a run. `dtypes` gives the results' types, which are
    otherwise the first input's. `rank` gives the results' rank, so that later nodes need not wait too.
    """

    def enter(convert: Convert) -> Convert:
        CONVERTERS.update({(domain, op_type): Converter(convert, dtypes, rank) for op_type in op_types})
        return convert

    return enter


def same_rank(call: Call) -> int | None:
    """The `rank` rule of an operator that keeps that of its first input."""
    return call.rank(0)
