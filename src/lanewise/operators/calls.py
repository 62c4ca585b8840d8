"""What the operators' functions share: the kinds of argument, and adding the node.

The annotations carry meaning. An eager call or an `Operator` feeds each `Operand` at run time, and packs each
`Weights` once.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Annotated, Any, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.graph import Graph, Value, add_node
from lanewise.graph.operation import Operation
from lanewise.graph.quantization import Quantization
from lanewise.graph.tensors import Quantized, as_array, cast_within_kind, is_untyped, natural_dtype
from lanewise.operators.result_quantization import default_quantization


class Role(Enum):
    """Marks the annotation of a tensor parameter, for `api/parameters.py`."""

    OPERAND = auto()
    INDEX = auto()
    SHAPED = auto()
    WEIGHTS = auto()


Operand: TypeAlias = Annotated[Value | Quantized | ArrayLike, Role.OPERAND]
IndexOperand: TypeAlias = Annotated[Operand, Role.INDEX]
"""An operand whose type is independent of the other operands' types."""
ShapedOperand: TypeAlias = Annotated[Operand, Role.SHAPED]
"""An operand whose shape decides what node is added, so an eager call declares it."""
Weights: TypeAlias = Annotated[Value | Quantized | ArrayLike, Role.WEIGHTS]
Result: TypeAlias = Any
"""A `Value` if an operand is one; otherwise an array, or a `Quantized`. `ops.py` tells type checkers which."""


class Options(TypedDict, total=False):
    """Keyword arguments that every operator takes."""

    name: str
    """The node's name, for messages."""
    quantization: Quantization | None
    """The result's quantization; by default the input's where that holds it, or the operator's own range."""
    out: Any
    """Eager calls only: the array to fill, or one for each result."""
    threads: int
    """Eager calls only; 1 by default."""
    backends: Sequence[Any]
    """Eager calls only: the back ends to try, in order."""


def apply(operation: Operation, operands: Sequence[Operand], options: Options) -> Result:
    """Add a node to the operands' graph. Gives its one result, or a tuple of several."""
    check_options(operation.op, options)
    lead = next((operand for operand in operands if isinstance(operand, Value)), None)
    if lead is None:
        raise InvalidParameterError("needs at least one tensor").within(operation.op)
    try:
        inputs = [given if isinstance(given, Value) else _constant(lead.graph, given, lead) for given in operands]
        quantization = options.get("quantization") or default_quantization(operation, [x.type for x in inputs])
    except Error as error:
        raise error.within(operation.op) from None
    node = add_node(lead.graph, operation, inputs, name=options.get("name"), quantization=quantization)
    return node.outputs[0] if len(node.outputs) == 1 else node.outputs


def check_options(op: str, options: Options) -> None:
    if extra := [name for name in options if name not in ("name", "quantization")]:
        reason = "is for eager calls only" if extra[0] in Options.__annotations__ else "is not one of its arguments"
        raise InvalidParameterError(f"{extra[0]} {reason}").within(op)
    for name, kind, wanted in ("name", str, "text"), ("quantization", Quantization, "an lw.Quantization"):
        if (given := options.get(name)) is not None and not isinstance(given, kind):
            raise InvalidParameterError(f"{name} must be {wanted}, not {given!r}").within(op)


def supplied(*operands: Operand | None) -> list[Operand]:
    """The optional operands that are not None."""
    return [operand for operand in operands if operand is not None]


def _constant(graph: Graph, given: Quantized | ArrayLike, lead: Value) -> Value:
    if isinstance(given, Quantized):
        return graph.constant(given)
    return graph.constant(given, dtype=operand_dtype(given, None if lead.quantization else lead.dtype))


def typed(given: Operand, partner: DType | None = None) -> Value | Quantized | Array:
    """An operand in its `operand_dtype`, for an operator whose operands do not all follow the first `Value`."""
    return given if isinstance(given, (Value, Quantized)) else cast_within_kind(given, operand_dtype(given, partner))


def operand_dtype(given: Any, partner: DType | None) -> DType:
    """The type that an array-like takes beside an operand of type `partner`.

    Python's numbers and lists have no type of their own and follow the partner (alone, their floats are float32).
    So does float64, which NumPy gives to whatever was not asked to be otherwise.
    """
    own = natural_dtype(given, as_array(given))
    if partner is not None and (is_untyped(given) or (own == "float64" and partner.is_float)):
        return partner
    return own
