"""NumPy's meanings for the methods of a graph's values, such as `a + b` and `x[1:]`, in terms of the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dims import Dim, Size
from lanewise.graph.dtypes import DTYPES, DType, as_dtype
from lanewise.graph.graph import BoolResult, Graph, Value
from lanewise.graph.tensors import Quantized, as_array, is_untyped
from lanewise.operators import conversion, elementwise, layout, logic, products, subscripts
from lanewise.operators.calls import apply
from lanewise.operators.formulas import PREDICATES
from lanewise.operators.shape_entries import varying_size

_FOR_BOOLS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
_CLASSES = {
    op: kind for kind in (elementwise.Unary, elementwise.Binary, logic.Predicate, logic.Bitwise) for op in kind.names
}


def unary(op: str, x: Value) -> Value:
    return _apply(op, x)


def binary(op: str, a: Any, b: Any) -> Value:
    """An operator on two operands, of which at least one is a value, after type promotion."""
    if any(operand is None or isinstance(operand, (str, Dim)) for operand in (a, b)):
        raise InvalidParameterError(
            f"{op}: takes tensors and numbers, not None, text or a size that varies; ops.mean divides by such a size"
        )
    if not any(isinstance(operand, (Value, Quantized)) and operand.quantization for operand in (a, b)):
        try:
            dtype = _promoted_type(op, [a, b])
        except Error as error:
            raise error.within(op) from None
        a, b = _promote(a, dtype), _promote(b, dtype)
    return _matmul(a, b) if op == "matmul" else _apply(op, a, b)


def _apply(op: str, *operands: Any) -> Value:
    if any(isinstance(operand, Value) and operand.dtype == "bool" for operand in operands):
        op = _FOR_BOOLS.get(op, op)
    result: Value = apply(_CLASSES[op](op), operands, {})
    return BoolResult(result) if result.dtype == "bool" else result


def _promoted_type(op: str, operands: Sequence[Any]) -> DType:
    """NumPy's result type, but float32 for its float64 unless a value is float64 or integers are compared."""
    floats = [operand.dtype for operand in operands if isinstance(operand, Value) and operand.dtype.is_float]
    kinds = [_promotion_kind(operand) for operand in operands]
    if floats and all(not isinstance(kind, np.dtype) or kind == floats[0].numpy for kind in kinds):
        return floats[0]  # NumPy does not know that Python's numbers follow bfloat16
    is_comparison = op in PREDICATES
    if is_comparison:
        kinds = _widened_for_numbers(operands, kinds)
    dtype, are_integers = _common_type(kinds), [np.result_type(kind).kind in "iu" for kind in kinds]
    if dtype.is_float and all(are_integers) and op != "divide":  # uint64 with a signed type
        raise _no_common_type(kinds)
    keeps_float64 = dtype in floats or (is_comparison and any(are_integers))
    if (dtype == "float64" and not keeps_float64) or (op == "divide" and not dtype.is_float):
        return DTYPES["float32"]
    return dtype


def _widened_for_numbers(operands: Sequence[Any], kinds: list[Any]) -> list[Any]:
    """The kinds, with a type of its own for a Python int that is out of the other operand's range, as in `x < 256`."""
    common = _common_type(kinds)

    def is_out_of_range(operand: Any) -> bool:
        return type(operand) is int and common.is_integer and not common.limits[0] <= operand <= common.limits[1]

    return [np.min_scalar_type(x) if is_out_of_range(x) else kind for x, kind in zip(operands, kinds, strict=True)]


def _common_type(kinds: Sequence[Any]) -> DType:
    try:
        return as_dtype(np.result_type(*kinds))
    except TypeError:
        raise _no_common_type(kinds) from None


def _no_common_type(kinds: Sequence[Any]) -> Error:
    return InvalidParameterError(f"{kinds[0]} and {kinds[1]} have no common type; use ops.cast")


def _promotion_kind(operand: Any) -> Any:
    """An operand's NumPy type, or a Python number of its kind if it follows the other operand's type."""
    if isinstance(operand, Value):
        return operand.dtype.numpy
    dtype = as_array(operand).dtype
    is_python_number = isinstance(operand, (int, float)) and not isinstance(operand, np.generic)
    return dtype.type(0).item() if is_python_number else dtype


def _promote(operand: Any, dtype: DType) -> Any:
    if isinstance(operand, Value):
        return operand if operand.dtype == dtype else conversion.cast(operand, dtype)
    array = as_array(operand)
    if is_untyped(operand) and array.dtype != bool:
        return operand  # the operator converts it, and checks that it fits
    return array.astype(dtype.numpy, copy=False)


def _matmul(a: Any, b: Any) -> Value:
    """`a @ b`, where a vector is a row on the left and a column on the right."""
    graph = (a if isinstance(a, Value) else b).graph
    added = []
    if _rank(a) == 1:
        a = layout.expand_dims(_as_value(graph, a, b), 0)
        added.append(-2)
    if _rank(b) == 1:
        b = layout.expand_dims(_as_value(graph, b, a), 1)
        added.append(-1)
    product: Value = products.matmul(a, b)
    return layout.squeeze(product, added) if added else product


def _rank(operand: Any) -> int | None:
    if isinstance(operand, Value):
        return operand.ndim
    return len(operand.shape) if isinstance(operand, Quantized) else as_array(operand).ndim


def _as_value(graph: Graph, operand: Any, partner: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    return graph.constant(operand, dtype=partner.dtype if is_untyped(operand) else None)


def index(x: Value, subscript: Any) -> Value:
    """`x[subscript]`, as one `strided_slice`."""
    entries = subscript if isinstance(subscript, tuple) else (subscript,)
    ranges = [_index_range(x.graph, entry) for entry in entries]

    def mask(flags: list[bool]) -> int:
        return sum(flag << position for position, flag in enumerate(flags))

    result: Value = subscripts.strided_slice(
        x,
        [0 if start is None else start for start, _, _ in ranges],
        [0 if stop is None else stop for _, stop, _ in ranges],
        [1 if step is None else step for _, _, step in ranges],
        begin_mask=mask([start is None for start, _, _ in ranges]),
        end_mask=mask([stop is None for _, stop, _ in ranges]),
        ellipsis_mask=mask([entry is ... for entry in entries]),
        new_axis_mask=mask([entry is None for entry in entries]),
        shrink_axis_mask=mask([not isinstance(entry, slice) for entry in entries]),  # the two masks above come first
    )
    return result


def _index_range(graph: Graph, entry: Any) -> tuple[Size | None, Size | None, Size | None]:
    """The start, stop and step of one entry of a subscript."""
    if isinstance(entry, slice):
        return _index_number(graph, entry.start), _index_number(graph, entry.stop), _index_number(graph, entry.step)
    return None if entry is ... else _index_number(graph, entry), None, None


def _index_number(graph: Graph, given: Any) -> Size | None:
    if isinstance(given, str):
        return varying_size(graph, given)
    if given is None or isinstance(given, Dim):
        return given
    if isinstance(given, (int, np.integer)) and not isinstance(given, bool):
        return int(given)
    raise InvalidParameterError(
        f"a value's subscript takes integers, slices, None and ..., not a {type(given).__name__}; "
        "use ops.take or ops.gather_nd for a tensor of indices, and ops.where for a mask"
    )


def reshape(x: Value, arguments: tuple[Any, ...]) -> Value:
    """`x.reshape(*arguments)`. A None in the place of x's only unnamed size is that size, if it is an input's."""
    shape = list(_one_sequence(arguments))
    own = [axis for axis, size in enumerate(x.shape or ()) if size is None]
    input_sizes = {size for value in x.graph.inputs.values() for size in value.sizes or ()}
    for axis, size in enumerate(shape):
        if isinstance(size, str) or (size is None and not (own == [axis] and x.sizes[axis] in input_sizes)):
            shape[axis] = varying_size(x.graph, size)
    result: Value = layout.reshape(x, shape)
    return result


def transpose(x: Value, arguments: tuple[Any, ...]) -> Value:
    """`x.transpose(*arguments)`."""
    reverses = not arguments or (len(arguments) == 1 and arguments[0] is None)
    result: Value = layout.transpose(x, None if reverses else _one_sequence(arguments))
    return result


def _one_sequence(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """NumPy's methods take `f(2, 3)` and `f((2, 3))` alike."""
    is_sequence = len(arguments) == 1 and np.iterable(arguments[0]) and not isinstance(arguments[0], str)
    return tuple(arguments[0]) if is_sequence else arguments
