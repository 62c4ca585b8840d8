"""Shape arithmetic, done at import on symbolic sizes so that it leaves no nodes.

A rule takes a node with a `Symbolic` input, and that node's inputs as arrays of objects. It gives the result in the
same form, or None to leave the node to its converter. Integers stay polynomials where they can, so that sizes cancel.
Floats, which PyTorch goes through to scale a size, are functions of sizes that round as their type does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.converters.layout import slice_ranges, split_cuts
from lanewise.formats.onnx.scope import Entry, Symbolic
from lanewise.graph.dtypes import Array, DType, as_dtype
from lanewise.graph.shapes import computed, is_fixed
from lanewise.graph.symbols import same

_MOST_ELEMENTS = 64
_TYPES = ("int64", "int32", "bool", "float32", "float64")


def fold(call: Call) -> list[Entry] | None:
    """The node's results, if they follow from shapes."""
    if call.node.domain or call.op_type not in _RULES:
        return None
    entries = [call.scope.entry(name) if name else None for name in call.node.inputs]
    if not any(isinstance(entry, Symbolic) for entry in entries):
        return None
    if not all(entry is None or isinstance(entry, Symbolic) or _is_small(call, entry) for entry in entries):
        return None
    if call.op_type in _MOVEMENTS and any(isinstance(entry, Symbolic) for entry in entries[1:]):
        return None
    if (dtype := _result_dtype(call)) not in _TYPES:
        return None
    arrays = [
        entry.array if isinstance(entry, Symbolic) else entry and call.scope.numbers(entry).astype(object)
        for entry in entries
    ]
    if (results := _RULES[call.op_type](call, *arrays)) is None:
        return None
    return [call.scope.sizes(result, dtype) for result in (results if call.op_type == "Split" else [results])]


def _is_small(call: Call, entry: Entry) -> bool:
    known = entry.dtype in _TYPES and entry.sizes is not None and is_fixed(*entry.sizes)
    return known and math.prod(entry.sizes) <= _MOST_ELEMENTS and call.scope.is_constant(entry)


def _result_dtype(call: Call) -> DType:
    if call.op_type == "Cast":
        return call.dtype_attribute("to")
    return as_dtype("bool") if call.op_type in _COMPARISONS else call.dtype(1 if call.op_type == "Where" else 0)


def _each(function: Callable[..., Any], *arrays: Array) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _in_floats(function: np.ufunc, dtype: str, *numbers: float) -> Any:
    with np.errstate(all="ignore"):
        return function(*(np.array(number, dtype) for number in numbers)).item()


def _truncated(number: float) -> int:
    return int(max(-(2.0**62), min(number, 2.0**62))) if number == number else 0


def _quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _modulo(a: int, b: int) -> int:
    return a % b if b else 0


def _remainder(a: int, b: int) -> int:
    return a - _quotient(a, b) * b if b else 0


def _holds(relation: Callable[[Any, Any], Any], a: float, b: float) -> int:
    return int(relation(a, b))


def _chosen(condition: int, a: int, b: int) -> int:
    return a if condition else b


def _integer_step(call: Call, a: int, b: int) -> int:
    kind, natural = call.op_type, call.scope.is_natural(a) and call.scope.is_natural(b)
    if kind in ("Add", "Sub", "Mul"):
        result: int = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}[kind](a, b)
    elif kind in ("Div", "Mod") and natural and not same(b, 0):
        result = a // b if kind == "Div" else a % b
    else:
        modulo = _remainder if call.attribute("fmod", 0) else _modulo
        functions: dict[str, Callable[..., int]] = {"Div": _quotient, "Mod": modulo, "Min": min, "Max": max}
        result = computed(functions[kind], a, b)
    if natural and kind != "Sub":
        call.scope.note_natural(result)
    return result


_BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Mod": np.fmod,
    "Min": np.minimum,
    "Max": np.maximum,
}
_UNARY = {"Neg": np.negative, "Floor": np.floor, "Ceil": np.ceil, "Sqrt": np.sqrt}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def _binary(call: Call, *arrays: Array) -> Any:
    step: Callable[..., Any] = functools.partial(_integer_step, call)
    if call.dtype(0).is_float:
        step = functools.partial(computed, _in_floats, _BINARY[call.op_type], call.dtype(0).name)
    return functools.reduce(lambda a, b: np.array(_each(step, a, b), object), arrays)


def _unary(call: Call, x: Array) -> Any:
    if call.dtype(0).is_float:
        return _each(functools.partial(computed, _in_floats, _UNARY[call.op_type], call.dtype(0).name), x)
    return _each(operator.neg, x) if call.op_type == "Neg" else None


def _comparison(call: Call, x: Array, y: Array) -> Any:
    relation, natural = _COMPARISONS[call.op_type], call.scope.is_natural

    def compare(a: int, b: int) -> int:
        if call.dtype(0).is_integer:
            if is_fixed(a - b):
                return int(relation(a - b, 0))
            if (natural(a) and is_fixed(b) and b < 0) or (natural(b) and is_fixed(a) and a < 0):
                return int(relation(int(natural(a)), int(natural(b))))
        return computed(_holds, relation, a, b)

    return _each(compare, x, y)


def _cast(call: Call, x: Array) -> Any:
    source, target = call.dtype(0), call.dtype_attribute("to")
    if target == "bool":
        return _each(lambda number: computed(_holds, operator.ne, number, 0), x)
    if target.is_float:
        return _each(functools.partial(computed, _in_floats, np.positive, target.name), x)
    if source.is_float:
        return _each(functools.partial(computed, _truncated), x)
    return _each(lambda size: np.array(size).astype(target.numpy).item() if is_fixed(size) else size, x)


def _where(call: Call, *arrays: Array) -> Any:
    return _each(lambda flag, a, b: _chosen(flag, a, b) if is_fixed(flag) else computed(_chosen, flag, a, b), *arrays)


def _product(call: Call, x: Array, _: Array | None = None) -> Any:
    if x.ndim != 1 or not call.dtype(0).is_integer or call.attribute("noop_with_empty_axes", 0):
        return None
    product = math.prod(x.flat)
    if all(map(call.scope.is_natural, x.flat)):
        call.scope.note_natural(product)
    return [product] if call.attribute("keepdims", 1) else product


def _concat(call: Call, *arrays: Array) -> Any:
    small = sum(array.size for array in arrays) <= _MOST_ELEMENTS
    return np.concatenate(arrays, call.attribute("axis")) if small else None


def _reshape(call: Call, x: Array, *_: Array) -> Any:
    return None if 0 in (shape := call.integers(1)) else x.reshape(shape)


_MOVEMENTS: dict[str, Callable[..., Any]] = {
    "Gather": lambda call, x, *_: np.take(x, call.constant(1), call.attribute("axis", 0)),
    "Reshape": _reshape,
    "Slice": lambda call, x, *_: x[tuple(slice(*entry) for entry in slice_ranges(call))],
    "Split": lambda call, x, *_: np.split(x, split_cuts(call), call.attribute("axis", 0)),
    "Squeeze": lambda call, x, *_: x.squeeze(call.moved("axes", 1, since=13, default=()) or None),
    "Transpose": lambda call, x, *_: x.transpose(call.attribute("perm", ()) or None),
    "Unsqueeze": lambda call, x, *_: np.expand_dims(x, call.moved("axes", 1, since=13)),
    "ReduceProd": _product,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_COMPARISONS, _comparison),
    "Cast": _cast,
    "Not": lambda _, x: _each(lambda flag: 1 - flag, x),
    "Where": _where,
}
_RULES: dict[str, Callable[..., Any]] = {**_MOVEMENTS, **_ELEMENTWISE, "Concat": _concat}
