"""What an importer knows of a graph's tensors before any run: which follow from constants, and which from shapes.

A small tensor that follows from shapes is *symbolic*: its elements are known as formulas. Converters add nodes for it
as for any other. `ConstantFolder.folded` then works out the formulas of their results, and those nodes go unused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from lanewise.errors import IndexRangeError, InvalidParameterError
from lanewise.formats.importing import arithmetic
from lanewise.graph.atoms import Atom, symbols_of
from lanewise.graph.declared import FixedShape
from lanewise.graph.dims import Size, is_fixed
from lanewise.graph.dtypes import Array, as_dtype
from lanewise.graph.evaluation import fold_lazily
from lanewise.graph.graph import Graph, Node, Value, add_node, adopt_constant, keep_nodes, node_count, nodes_from
from lanewise.graph.lazy import Data, elements, view_of
from lanewise.graph.operation import ControlFlow, Movement
from lanewise.graph.patterns import live_nodes
from lanewise.graph.shapes import element_count
from lanewise.graph.tensors import plain_type
from lanewise.limits import MAX_PIECES
from lanewise.operators.assertions import require
from lanewise.operators.control_flow import read_numbers
from lanewise.operators.sources import Sizes

T = TypeVar("T")

_MAX_UNCOUNTED = 1 << 10
"""A longer fed tensor gets no formulas unless its operator asks for that many, as each takes time to plan."""
_MAX_TRACE_DEPTH = 32
"""How many nodes back `ConstantFolder.formulas` looks for what a tensor is made of."""
_EXACT_ON_COUNTERS = ("add", "subtract", "less", "less_equal", "greater", "greater_equal", "logical_and")


class _Constants:
    """The results of a graph that follow from constants alone, and the numbers of those that were asked for."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._seen = graph, 0
        self._results: set[Value] = set()
        self._numbers: dict[Value, Data] = {}

    def __contains__(self, value: Value) -> bool:
        if value.producer is None:
            return value.constant is not None
        for node in nodes_from(self._graph, self._seen):
            fixed = not node.attributes.is_symbolic and not isinstance(node.attributes, ControlFlow)
            if fixed and all(source.constant is not None or source in self._results for source in node.inputs):
                self._results.update(node.outputs)
            self._seen += 1
        return value in self._results

    def stored(self, value: Value) -> Data:
        computed = self._numbers
        pending: list[Node] = [] if value.producer is None or value in computed else [value.producer]
        while pending:
            if (node := pending[-1]).outputs[0] in computed:
                pending.pop()
            elif missing := [v.producer for v in node.inputs if v.producer and v not in computed]:
                pending += missing
            else:
                arrays = [computed[v] if v.constant is None else v.constant for v in pending.pop().inputs]
                computed.update(zip(node.outputs, fold_lazily(node, arrays), strict=True))
        return computed[value] if value.constant is None else value.constant


class ConstantFolder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = _Constants(graph)
        self._naturals = arithmetic.Naturals()
        self._tensors: dict[Hashable, Value] = {}
        self._shared: dict[Hashable, Sequence[Any]] = {}
        self._elements: dict[Value, Array] = {}
        self._symbolic: dict[Value, Array] = {}
        self._counts: set[Atom] = set()

    def constant(self, array: Data, dtype: DTypeLike | None = None, name: str = "constant") -> Value:
        type = plain_type(as_dtype(array.dtype if dtype is None else dtype), array.shape)
        return adopt_constant(self.graph, view_of(array), type, name)

    def tensor_of(self, numbers: Any, dtype: DTypeLike = "int64") -> Value:
        """A constant if the numbers are all fixed, and else a symbolic tensor. Equal formulas give one tensor."""
        array, element = np.array(numbers, object), as_dtype(dtype)
        if is_fixed(*array.flat):
            return self.constant(array.astype(element.numpy))
        key = element, array.shape, *(repr(number) if is_fixed(number) else id(number) for number in array.flat)
        if (value := self._tensors.get(key)) is None:
            (value,) = add_node(self.graph, Sizes.of(element, list(array.flat), array.shape), []).outputs
            self._tensors[key], self._symbolic[value] = value, array
        return value

    def symbolic(self, value: Value) -> Array | None:
        """The elements of a symbolic tensor, as an array of objects."""
        return self._symbolic.get(value)

    def counter(self, number: Size, dtype: DTypeLike) -> Value:
        """A symbolic scalar that counts a loop's trips. Products of it are left to nodes, as they may wrap around."""
        self._counts |= symbols_of(number)
        return self.tensor_of(number, dtype)

    def symbolic_divisor(self, x: Value, divisor: Value) -> Value | None:
        """If `x / divisor` follows from shapes: the divisor, whose formulas make a run fail where they are 0."""
        if divisor not in self._symbolic or not (
            x in self._symbolic or (self.is_constant(x) and arithmetic.is_small(x))
        ):
            return None
        checked = arithmetic.checked_divisors(self._naturals, self._elements_of(x), self._symbolic[divisor])
        return self.tensor_of(checked, divisor.dtype)

    def _elements_of(self, value: Value) -> Array:
        return self._symbolic[value] if value in self._symbolic else self.numbers(value).astype(object)

    def folded(self, convert: Callable[[], Sequence[T]]) -> list[T | Value]:
        """The results of `convert`, without the nodes that it adds wherever sizes are enough."""
        first = node_count(self.graph)
        results = convert()
        symbolic, followed = self._symbolic, set[Value]()
        for node in filter(self._follows_from_sizes, nodes_from(self.graph, first)):
            arrays = list(map(self._elements_of, node.inputs))
            symbolic.update(
                zip(node.outputs, arithmetic.evaluate_symbolically(self._naturals, node, arrays), strict=True)
            )
            followed.update(node.outputs)
        return [self.tensor_of(symbolic[r], r.dtype) if isinstance(r, Value) and r in followed else r for r in results]

    def shared(self, operator: Hashable, inputs: Sequence[Any], convert: Callable[[], Sequence[T]]) -> Sequence[T]:
        """`convert()`, or the symbolic results that it gave for the same `operator` and inputs.

        The layers of a transformer all repeat the same shape arithmetic.
        """
        keys: list[Hashable] = [operator]
        for value in inputs:
            if value in self._symbolic:
                keys.append(id(value))
            elif isinstance(value, Value) and self.is_constant(value) and arithmetic.is_small(value):
                keys.append((value.dtype, value.sizes, self.numbers(value).tobytes()))
            else:
                return convert()
        if (results := self._shared.get(key := tuple(keys))) is None:
            results = convert()
            if all(isinstance(result, Value) and result in self._symbolic for result in results):
                self._shared[key] = results
        return results

    def finish(self) -> Graph:
        """The graph, without the nodes that nothing needs, such as those that only led to sizes."""
        keep_nodes(self.graph, live_nodes(self.graph, [variable.next for variable in self.graph.variables.values()]))
        self._tensors.clear()
        self._shared.clear()
        return self.graph

    def _follows_from_sizes(self, node: Node) -> bool:
        arrays = [self._symbolic[value] for value in node.inputs if value in self._symbolic]
        if not arrays or not all(value in self._symbolic or self.is_constant(value) for value in node.inputs):
            return False
        counts = self._counts and any(not self._counts.isdisjoint(symbols_of(*array.flat)) for array in arrays)
        is_exact = not counts or isinstance(node.attributes, Movement) or node.op in _EXACT_ON_COUNTERS
        return is_exact and node.outputs[0] not in self._symbolic and arithmetic.has_rule(node, self.is_constant)

    def formulas(self, value: Value, count: int | None = None) -> tuple[Any, ...] | None:
        """A small tensor's elements, flat: numbers, `Dim`s of any sign, or `Real`s. The run reads any that are data.

        `count` is how many the operator needs. It serves where the shape is not fixed, and the run then checks it.
        The caller checks the length otherwise. Gives None if nothing tells the count, or it is too large.
        """
        if value in self._symbolic:
            return tuple(self._symbolic[value].flat)
        if self.is_constant(value):
            return tuple(self.numbers(value).ravel().tolist())
        if value.sizes is not None and is_fixed(*value.sizes):
            most = _MAX_UNCOUNTED if count is None else MAX_PIECES
            return tuple(self._traced(value, _MAX_TRACE_DEPTH).flat) if element_count(value.sizes) <= most else None
        if value not in self._elements and count is not None and count <= MAX_PIECES:
            self._elements[value] = _read(value, (count,))
        return tuple(self._elements[value].flat) if value in self._elements else None

    def _traced(self, value: Value, depth: int) -> Array:
        """A tensor's elements as formulas, traced back through its producers. Only the data at the leaves is read at
        run time, so its constants stay fixed and equal sizes stay alike."""
        if self.is_constant(value):
            return self.numbers(value).astype(object)
        if value in self._elements:
            return self._elements[value]
        node = value.producer
        if node and isinstance(node.attributes, Sizes):
            self._elements[value] = np.array(node.attributes.sizes, object).reshape(value.shape)
        elif node and depth and arithmetic.has_rule(node, self.is_constant) and not _may_wrap(node):
            arrays = [self._traced(source, depth - 1) for source in node.inputs]
            self._elements.update(
                zip(node.outputs, arithmetic.evaluate_symbolically(self._naturals, node, arrays), strict=True)
            )
        else:
            self._elements[value] = _read(value, value.shape)
        return self._elements[value]

    def is_natural(self, number: Size) -> bool:
        """Whether an integer is sure not to be negative."""
        return number in self._naturals

    def note_natural(self, *numbers: Size) -> None:
        self._naturals.add(*numbers)

    def is_constant(self, value: Value) -> bool:
        return value in self._constants

    def numbers(self, value: Value) -> Array:
        """The numbers of a value that `is_constant`."""
        return elements(self.stored(value))

    def stored(self, value: Value) -> Data:
        """A constant's `numbers`, as a lazy array if they are many. Weights are passed on like this."""
        return self._constants.stored(value)

    def require(self, x: Value, condition: Value, message: str, *, checks_indices: bool = False) -> Value:
        """`x`, checked as by `assertions.require`. A condition on constants is settled now."""
        if not self.is_constant(condition):
            return require(x, condition, message, checks_indices=checks_indices)
        if not self.numbers(condition).all():
            raise (IndexRangeError if checks_indices else InvalidParameterError)(message)
        return x


def _read(value: Value, shape: FixedShape) -> Array:
    count = math.prod(shape)
    return np.array(read_numbers(value, count) if count else (), object).reshape(shape)


def _may_wrap(node: Node) -> bool:
    """Whether a node computes in 32 bits, which data may overflow."""
    return node.outputs[0].dtype == "int32" and not isinstance(node.attributes, Movement)
