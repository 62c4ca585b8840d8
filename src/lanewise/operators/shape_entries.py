"""Entries of a value's `shape` that users pass as sizes.

A size that varies is its name there, or None if it has none. None does not say which size it was, so it is refused
where that could change the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from lanewise.errors import InvalidParameterError
from lanewise.graph.dims import Dim, same
from lanewise.graph.graph import Graph, Value

_ADVICE = "use an entry of a value's `sizes`, such as x.sizes[0], which also takes arithmetic"


def varying_size(graph: Graph, entry: str | None) -> Dim:
    """The size that an entry of a value's `shape` stands for. None must fit only one size in the whole graph."""
    values = list(graph.inputs.values())
    if entry is None:
        values += [value for node in graph.nodes for value in node.outputs]
    found = _sizes_named(entry, values)
    if len(found) == 1:
        return found.pop()
    if entry is not None:
        raise InvalidParameterError(f"no input of the graph has a size named {entry!r}; {_ADVICE}")
    if not found:
        raise InvalidParameterError("None is no size here, as no unnamed size of the graph varies")
    raise InvalidParameterError(f"None could be any of the graph's {len(found)} unnamed sizes that vary; {_ADVICE}")


def check_kept_sizes(x: Value, shape: Sequence[Any]) -> None:
    """Refuse a None in a reshape that could be another unnamed size than that of the axis that it keeps.

    Only a shape with a -1 is at risk. In any other, the wrong size gives the wrong number of elements.
    """
    if x.sizes is None or not any(same(size, -1) for size in shape):
        return
    kept = {axis: x.sizes[axis] for axis, size in enumerate(shape[: x.ndim]) if size is None}
    accounted_for = {size for size in (*kept.values(), *shape) if isinstance(size, Dim)}
    for axis, size in kept.items():
        if not isinstance(size, Dim):
            alternatives = _sizes_named(None, [x])
        else:  # such as the batch, where it was merged with another axis
            alternatives = {own for own in _sizes_named(None, x.graph.inputs.values()) if same(size // own * own, size)}
        if alternatives - accounted_for:
            raise InvalidParameterError(
                f"reshape: None in {tuple(shape)} could keep axis {axis} of the shape {x.shape}, "
                f"or be another unnamed size that varies; {_ADVICE}"
            )


def _sizes_named(name: str | None, values: Iterable[Value]) -> set[Dim]:
    return {size for value in values for size in value.sizes or () if isinstance(size, Dim) and size.name == name}
