"""What the annotations of an operator's function say about its parameters: which are tensors, and which are sizes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from lanewise.errors import Error
from lanewise.graph.dims import Dim
from lanewise.graph.graph import Graph, Value
from lanewise.operators.calls import Role
from lanewise.operators.layout import reshape
from lanewise.operators.shape_entries import check_kept_sizes, varying_size


class Parameters(NamedTuple):
    """The parameters that can be given by position. Operands come first."""

    positional: tuple[str, ...]
    operands: tuple[str, ...]
    listed: bool
    """Whether the one operand is a list of tensors."""
    indexed: tuple[int, ...]
    """The position of each `IndexOperand`."""
    shaped: bool
    """Whether there is a `ShapedOperand`."""
    optional: tuple[str, ...]
    """The operands that may be None."""
    weights: tuple[str, ...]


@functools.cache
def parameters_of(function: Callable[..., Any]) -> Parameters:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    hints = {name: _hint(function, name) for name in positional}
    roles = {name: _roles(hint) for name, hint in hints.items()}
    operands = tuple(name for name in positional if Role.OPERAND in roles[name])
    return Parameters(
        positional,
        operands,
        listed=get_origin(hints[operands[0]]) is Sequence,
        indexed=tuple(position for position, name in enumerate(operands) if Role.INDEX in roles[name]),
        shaped=any(Role.SHAPED in roles[name] for name in operands),
        optional=tuple(name for name in operands if NoneType in _alternatives(hints[name])),
        weights=tuple(name for name in positional if Role.WEIGHTS in roles[name]),
    )


def _hint(function: Callable[..., Any], name: str) -> Any:
    return _evaluate(function.__module__, function.__annotations__[name])


@functools.cache
def _evaluate(module: str, annotation: str) -> Any:
    """`typing.get_type_hints` would evaluate each repeat of an annotation, and slow the import of `lanewise.ops`."""
    return eval(annotation, vars(sys.modules[module]))


def _roles(hint: Any) -> tuple[Role, ...]:
    if get_origin(hint) is Annotated:
        return tuple(hint.__metadata__)
    return tuple(role for part in get_args(hint) for role in _roles(part))


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def with_varying_sizes(function: Callable[..., Any], arguments: Mapping[str, Any], graph: Graph) -> dict[str, Any]:
    """The arguments, with a `Dim` for each name or None (from a value's `shape`) that stands where a size belongs."""
    resolved = dict(arguments)
    for name in arguments.keys() & function.__annotations__.keys():
        try:
            resolved[name] = _resolve(arguments[name], _hint(function, name), graph)
        except Error as error:
            raise error.within(f"{function.__name__}: {name}") from None
    if function is reshape and isinstance(resolved["x"], Value) and isinstance(resolved.get("shape"), Sequence):
        check_kept_sizes(resolved["x"], resolved["shape"])
    return resolved


def _resolve(given: Any, hint: Any, graph: Graph) -> Any:
    """Text or None stays as it is where the parameter has a meaning of its own for it."""
    alternatives = _alternatives(hint)
    if given is None or isinstance(given, str):
        is_size = Dim in alternatives and (NoneType if given is None else str) not in alternatives
        return varying_size(graph, given) if is_size else given
    if type(given) in (list, tuple):
        for alternative in alternatives:
            if get_origin(alternative) is Sequence:
                return type(given)(_resolve(entry, get_args(alternative)[0], graph) for entry in given)
    return given
