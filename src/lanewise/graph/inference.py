"""The shapes of one run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.graph import Node, Value, apply_shape_rule
from lanewise.graph.shapes import Shape, Varying
from lanewise.graph.symbols import Atom, Unknown, evaluate


class Shapes(dict[Value, Shape]):
    """The shape of every value that `nodes` use or produce, from the shapes that are `given`.

    `pitches` has the elements from one row to the next, for the caller's arrays that are slices of wider ones.
    """

    def __init__(
        self, nodes: Iterable[Node], given: Mapping[Value, Shape], pitches: Mapping[Value, int] | None = None
    ) -> None:
        super().__init__(given)
        self.pitches = pitches or {}
        self._bound: dict[Node, Node] = {}
        self._atoms: dict[Atom, int] = {
            size.atom: int(number)
            for value, shape in given.items()
            for size, number in zip(value.sizes or (), shape, strict=False)
            if isinstance(size, Unknown) and size.atom
        }
        for node in nodes:
            try:
                operation = node.attributes
                if operation.is_symbolic:
                    operation = operation.with_sizes(self._number)
                    self._bound[node] = replace(node, attributes=operation)
                inputs = [self[v] if v.constant is None else self.setdefault(v, v.constant.shape) for v in node.inputs]
                self.update(zip(node.outputs, apply_shape_rule(operation, inputs), strict=True))
            except Error as error:
                raise error.within(str(node)) from None

    def bound(self, node: Node) -> Node:
        """`node`, with numbers for any sizes among its attributes."""
        return self._bound.get(node, node)

    def _number(self, size: Unknown) -> int:
        try:
            return Varying(evaluate(size, self._atoms))
        except KeyError:
            raise InvalidParameterError("an attribute depends on the size of an input that was not given") from None
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InvalidParameterError(f"a size among the attributes cannot be worked out: {error}") from None
