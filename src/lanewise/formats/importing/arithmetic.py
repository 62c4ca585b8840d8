"""Arithmetic on sizes that vary, done at import so that it leaves no nodes.

Tensors are arrays of objects, and operators have their names in `lanewise.ops`. Integers and truth values become
`Dim`s. Floats, which models go through to scale a size, become `Real`s that round as their type does. A size is taken
to fit the integer type that a model keeps it in.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lanewise.graph import reals
from lanewise.graph.dims import (
    Condition,
    Dim,
    Size,
    floor_divide,
    is_fixed,
    larger,
    negated,
    same,
    select,
    smaller,
    surely,
)
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.graph import Node, Value
from lanewise.graph.guards import with_rule
from lanewise.graph.reals import Float, Number
from lanewise.graph.shapes import element_count

MOST_ELEMENTS = 64
TYPES = ("int64", "int32", "bool", "float32", "float64")


class Naturals:
    """The integers that are sure not to be negative. Bounds alone do not show that of a size such as `height - 2`."""

    def __init__(self) -> None:
        self._keys: set[Hashable] = set()

    def __contains__(self, number: Size) -> bool:
        return surely(number >= 0) or (isinstance(number, Dim) and number.key in self._keys)

    def add(self, *numbers: Size) -> None:
        self._keys.update(number.key for number in numbers if isinstance(number, Dim))

    def has_all(self, numbers: Iterable[Size]) -> bool:
        return all(number in self for number in numbers)


def is_small(entry: Value) -> bool:
    """Whether a tensor could hold sizes."""
    is_sized = entry.dtype in TYPES and entry.sizes is not None and is_fixed(*entry.sizes)
    return is_sized and element_count(entry.sizes) <= MOST_ELEMENTS


def has_rule(node: Node, is_constant: Callable[[Value], bool]) -> bool:
    """Whether `evaluate_symbolically` can work out a node's results from its inputs' elements."""
    tensors = (*node.inputs, *node.outputs)
    if not node.inputs or node.attributes.is_symbolic or not all(is_small(v) and not v.quantization for v in tensors):
        return False
    dtype = node.inputs[0].dtype
    if node.op == "take":
        return is_constant(node.inputs[1])
    if node.op == "prod":
        return dtype.is_integer and element_count(node.outputs[0].sizes) == 1
    if node.op in (*_MOVEMENTS, "cast", "where", *_LOGIC, *_COMPARISONS):
        return True
    return node.op in _FLOATS if dtype.is_float else dtype.is_integer and node.op in _INTEGERS


def evaluate_symbolically(naturals: Naturals, node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The elements of the results of a node that `has_rule`."""
    first, result = node.inputs[0], node.outputs[0]
    if node.op in _MOVEMENTS:
        return _apply_movement(node, arrays, [])
    if node.op == "take":
        return _apply_movement(node, arrays[:1], [arrays[1].astype(np.int64)])
    if node.op == "cast":
        elements = cast(arrays[0], first.dtype, result.dtype)
    elif node.op == "prod":
        elements = product(naturals, arrays[0])
    else:
        elements = elementwise(naturals, node.op, first.dtype, *arrays)
    return [np.array(elements, object).reshape(result.shape)]


def _apply_movement(node: Node, arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """Apply a data-movement node to arrays of formulas. Its NumPy code takes only numbers, so it is run on their
    indices."""
    pool = np.concatenate([array.ravel() for array in arrays])
    ends = np.cumsum([array.size for array in arrays])
    positions = [np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(arrays, ends, strict=True)]
    return [np.array(pool[moved], object) for moved in node.attributes.reference([*positions, *others], [], [])]


def elementwise(naturals: Naturals, op: str, dtype: DType, *arrays: Array) -> Any:
    """The result for operands of this type, or None if there is no rule."""
    if op == "where":
        return _each(_select_number, *arrays)
    if op in _LOGIC:
        return _each(_LOGIC[op], *arrays)
    if op in _COMPARISONS:
        return _each(functools.partial(_compare, naturals, _COMPARISONS[op], dtype), *arrays)
    if dtype.is_float:
        return _each(lambda *numbers: rounded(_FLOATS[op](*numbers), dtype), *arrays) if op in _FLOATS else None
    return _each(functools.partial(_integer_step, naturals, op), *arrays) if op in _INTEGERS else None


def cast(x: Array, source: DType, target: DType) -> Any:
    if target == "bool":
        return _each(lambda number: negated(number == 0), x)
    if target.is_float:
        return _each(lambda number: rounded(number, target), x)
    if source.is_float:
        return _each(reals.truncate, x)
    return _each(lambda size: np.array(size).astype(target.numpy).item() if is_fixed(size) else size, x)


def rounded(number: Number, dtype: DType) -> Float:
    """A number rounded to `dtype`, which is float64 or else treated as float32."""
    return reals.real(number) if dtype == "float64" else reals.to_float32(number)


def product(naturals: Naturals, x: Array) -> Size:
    """The product of all the integers in `x`."""
    result: Size = math.prod(x.flat)
    if naturals.has_all(x.flat):
        naturals.add(result)
    return result


def or_inferred(size: Size, total: Size, rest: Size) -> Size:
    """One size of a reshape, or what it stands for if it is -1."""
    return select((size == -1) & (rest > 0), floor_divide(total, rest), size)


def divisor(size: Size) -> Size:
    """A size that a model divides by. A run that uses it fails if it is 0."""
    return with_rule(size, size != 0, "integer division by zero")


def checked_divisors(naturals: Naturals, dividends: Array, divisors: Array) -> Any:
    """The divisors, each with a run-time check for zero unless it cancels."""

    def checked(a: Size, b: Size) -> Size:
        if not is_fixed(b) and same(a // b * b, a):
            return b
        is_natural, b = b in naturals, divisor(b)
        if is_natural:
            naturals.add(b)
        return b

    return _each(checked, dividends, divisors)


def quotient(a: Size, b: Size) -> Size:
    """`a / b` rounded towards zero, or 0 where `b` is."""
    floor = floor_divide(a, b)
    return floor + (((a < 0) != (b < 0)) & (floor * b != a) & (b != 0))


def _each(function: Callable[..., Any], *arrays: Array) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _select_number(condition: Condition, a: Any, b: Any) -> Number:
    return reals.select_real(condition, a, b) if isinstance(a, (float, reals.Real)) else select(condition, a, b)


def _remainder(divide: Callable[[Size, Size], Size], a: Size, b: Size) -> Size:
    return select(b == 0, 0, a - divide(a, b) * b)


def _integer_step(naturals: Naturals, op: str, *numbers: Size) -> Size:
    if not naturals.has_all(numbers) or op in ("subtract", "negative"):
        return _INTEGERS[op](*numbers)
    naturals.add(result := _INTEGERS[_FOR_NON_NEGATIVE.get(op, op)](*numbers))
    return result


def _compare(naturals: Naturals, relation: Callable[[Any, Any], Condition], dtype: DType, a: Any, b: Any) -> Condition:
    if dtype.is_integer and (natural := a in naturals) != (b in naturals) and is_fixed(b if natural else a):
        return relation(int(natural), int(not natural))
    return relation(a, b)


_MOVEMENTS = (
    *("broadcast_to", "concat", "copy", "expand_dims", "flip", "full", "reshape", "slice", "split", "squeeze"),
    *("stack", "strided_slice", "tile", "transpose", "unstack"),
)
_FOR_NON_NEGATIVE = {"divide": "floor_divide", "fmod": "remainder"}
_POLYNOMIAL: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_INTEGERS: dict[str, Callable[..., Size]] = {
    **_POLYNOMIAL,
    "abs": abs,
    "divide": quotient,
    "floor_divide": floor_divide,
    "remainder": functools.partial(_remainder, floor_divide),
    "fmod": functools.partial(_remainder, quotient),
    "minimum": smaller,
    "maximum": larger,
}
_FLOATS: dict[str, Callable[..., Float]] = {
    **_POLYNOMIAL,
    "divide": reals.divide,
    "minimum": lambda a, b: reals.select_real(a < b, a, reals.select_real(b <= a, b, math.nan)),
    "maximum": lambda a, b: reals.select_real(a > b, a, reals.select_real(b >= a, b, math.nan)),
    "floor": reals.floor,
    "ceil": reals.ceil,
    "round": reals.round_even,
    "sqrt": reals.sqrt,
}
_LOGIC: dict[str, Callable[..., Condition]] = {
    "logical_not": negated,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Condition]] = {
    "equal": operator.eq,
    "not_equal": lambda a, b: negated(a == b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
