"""Arithmetic on symbolic sizes, done at import so that it leaves no nodes.

Tensors are arrays of objects, and operators have their names in `lanewise.ops`. Integers stay polynomials where they
can, so that sizes cancel. Floats, which models go through to scale a size, are functions of sizes that round as their
type does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.formats.knowledge import Entry, Knowledge
from lanewise.graph.dims import is_fixed, same
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.unported import computed, size_function

MOST_ELEMENTS = 64
TYPES = ("int64", "int32", "bool", "float32", "float64")


def is_small(entry: Entry) -> bool:
    """Whether a tensor could hold sizes."""
    known = entry.dtype in TYPES and entry.sizes is not None and is_fixed(*entry.sizes)
    return known and math.prod(entry.sizes) <= MOST_ELEMENTS


def elementwise(known: Knowledge, op: str, dtype: DType, *arrays: Array) -> Any:
    """The result for operands of this type, or None if there is no rule."""
    if op == "where":
        return _each(
            lambda flag, a, b: (a if flag else b) if is_fixed(flag) else computed(_chosen, flag, a, b), *arrays
        )
    if op == "logical_not":
        return _each(lambda flag: 1 - flag, *arrays)
    if op in _COMPARISONS:
        return _each(functools.partial(_compare, known, _COMPARISONS[op], dtype), *arrays)
    if dtype.is_float:
        in_floats = _FLOATS.get(op)
        return in_floats and _each(functools.partial(computed, _in_floats, in_floats, dtype.name), *arrays)
    if op == "negative":
        return _each(operator.neg, *arrays)
    return _each(functools.partial(_integer_step, known, op), *arrays) if op in (*_POLYNOMIAL, *_INTEGERS) else None


def cast(x: Array, source: DType, target: DType) -> Any:
    if target == "bool":
        return _each(lambda number: computed(_holds, operator.ne, number, 0), x)
    if target.is_float:
        return _each(functools.partial(computed, _in_floats, np.positive, target.name), x)
    if source.is_float:
        return _each(functools.partial(computed, _truncated), x)
    return _each(lambda size: np.array(size).astype(target.numpy).item() if is_fixed(size) else size, x)


def product(known: Knowledge, x: Array) -> int:
    """Of all the integers."""
    result: int = math.prod(x.flat)
    if all(map(known.is_natural, x.flat)):
        known.note_natural(result)
    return result


@size_function("or_inferred")
def or_inferred(size: int, total: int, rest: int) -> int:
    """One size of a reshape, or what it stands for if it is -1."""
    return total // rest if size == -1 and rest > 0 else size


@size_function("divisor")
def divisor(size: int) -> int:
    """A size that a model divides by."""
    if size == 0:
        raise ZeroDivisionError("integer division by zero")
    return size


def _each(function: Callable[..., Any], *arrays: Array) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


@size_function("in_floats")
def _in_floats(function: np.ufunc, dtype: str, *numbers: float) -> Any:
    with np.errstate(all="ignore"):
        return function(*(np.array(number, dtype) for number in numbers)).item()


@size_function("truncated")
def _truncated(number: float) -> int:
    return int(max(-(2.0**62), min(number, 2.0**62))) if number == number else 0


@size_function("quotient")
def _quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@size_function("floor_quotient")
def _floor_quotient(a: int, b: int) -> int:
    return a // b if b else 0


@size_function("modulo")
def _modulo(a: int, b: int) -> int:
    return a % b if b else 0


@size_function("remainder")
def _remainder(a: int, b: int) -> int:
    return a - _quotient(a, b) * b if b else 0


@size_function("holds")
def _holds(relation: Callable[[Any, Any], Any], a: float, b: float) -> int:
    return int(relation(a, b))


@size_function("chosen")
def _chosen(condition: int, a: int, b: int) -> int:
    return a if condition else b


def _integer_step(known: Knowledge, op: str, a: int, b: int) -> int:
    natural = known.is_natural(a) and known.is_natural(b)
    if op in _POLYNOMIAL:
        result = _POLYNOMIAL[op](a, b)
    elif op in _DIVISIONS and natural and not same(b, 0):
        result = _DIVISIONS[op](a, b)
    else:
        result = computed(_INTEGERS[op], a, b)
    if natural and op != "subtract":
        known.note_natural(result)
    return result


def _compare(known: Knowledge, relation: Callable[[Any, Any], Any], dtype: DType, a: int, b: int) -> int:
    natural = known.is_natural
    if dtype.is_integer:
        if is_fixed(a - b):
            return int(relation(a - b, 0))
        if (natural(a) and is_fixed(b) and b < 0) or (natural(b) and is_fixed(a) and a < 0):
            return int(relation(int(natural(a)), int(natural(b))))
    return computed(_holds, relation, a, b)


_POLYNOMIAL: dict[str, Callable[..., int]] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_DIVISIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("divide", "floor_divide"), operator.floordiv),
    **dict.fromkeys(("remainder", "fmod"), operator.mod),
}
_INTEGERS: dict[str, Callable[..., int]] = {
    "divide": _quotient,
    "floor_divide": _floor_quotient,
    "remainder": _modulo,
    "fmod": _remainder,
    "minimum": min,
    "maximum": max,
}
_FLOATS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in (*_POLYNOMIAL, "divide", "fmod", "minimum", "maximum", "negative", "floor", "ceil", "sqrt")
} | {"round": np.rint}
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
