"""The float types that converters compute in.

Sums of 16-bit floats are in float32 from the products that they add up through the arithmetic that follows them. A
normalization or a softmax that a file spells out would otherwise round, or overflow, at its least forgiving step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise.formats.knowledge import Entry
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.scope import Scope
from lanewise.graph.graph import Value
from lanewise.operators import elementwise
from lanewise.operators.conversion import cast

_SUMS = ("ReduceSum", "ReduceMean")
_ARITHMETIC = (*_SUMS, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Log")
_PRODUCTS: dict[str, Callable[..., Value]] = {"square": elementwise.square, "multiply": elementwise.multiply}
_IN_BFLOAT16 = ("Softmax", "Where", "MatMul")  # with 8 bits of precision, a softmax's weights are not rounded either


def _is_narrow(entry: Entry) -> bool:
    return entry.dtype.is_float and entry.dtype.bits == 16


def as_type(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else cast(x, dtype)


def widened(x: Value) -> Value:
    """A 16-bit float as float32, where its square cannot overflow."""
    return cast(x, "float32") if _is_narrow(x) else x


def on_wide_floats(compose: Callable[[Value], Value], x: Value) -> Value:
    """`compose(x)` in a float type that is wide enough for its steps, and rounded to that of x once."""
    return as_type(compose(widened(x) if x.dtype.is_float else cast(x, "float64")), x.dtype)


def keeping_sums_wide(call: Call, convert: Callable[[Call], Sequence[Entry | None]]) -> Sequence[Entry | None]:
    """`convert(call)`, in float32 if the node is such a sum or follows one."""
    lead = int(call.op_type == "Where")
    if call.node.domain or call.op_type not in (*_ARITHMETIC, *_IN_BFLOAT16) or not call.has(lead):
        return convert(call)
    if call.op_type in _IN_BFLOAT16 and call.dtype(lead) != "bfloat16":
        return convert(call)
    entries, unrounded = {name: call.scope.entry(name) for name in call.node.inputs if name}, call.scope.unrounded
    follows = call.op_type in (*_SUMS, "Softmax") or any(entry in unrounded for entry in entries.values())
    if not follows or not _is_narrow(first := entries[call.node.inputs[lead]]):
        return convert(call)
    scope = call.scope.inner()
    for name, entry in entries.items():
        if isinstance(entry, Value) and _is_narrow(entry):
            scope.define(name, (_wide_terms if call.op_type in _SUMS else _wide)(scope, entry))
    results: list[Entry | None] = []
    for wide in convert(Call(scope, call.node)):
        results.append(wide and cast(scope.as_value(wide), first.dtype))
        if isinstance(wide, Value) and isinstance(rounded := results[-1], Value):
            unrounded[rounded] = wide
    return results


def _wide(scope: Scope, x: Value) -> Value:
    if x not in scope.widened:
        scope.widened[x] = scope.unrounded.get(x) or cast(x, "float32")
    return scope.widened[x]


def _wide_terms(scope: Scope, x: Value) -> Value:
    """The square of a float16 above 255 is infinite, so a product is taken again."""
    if x.producer is None or x.producer.op not in _PRODUCTS:
        return _wide(scope, x)
    return _PRODUCTS[x.producer.op](*(_wide(scope, factor) for factor in x.producer.inputs))
