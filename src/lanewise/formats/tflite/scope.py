"""One graph under construction, and the file that it comes from."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from lanewise import limits
from lanewise.errors import Error, InvalidParameterError, ModelFormatError, UnsupportedError
from lanewise.formats import arithmetic
from lanewise.formats.knowledge import Knowledge, Symbolic
from lanewise.formats.tflite import schema
from lanewise.graph.dims import Atom, Size, symbols_of
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value, adopt_constant
from lanewise.graph.lazy import Data, view_of
from lanewise.graph.operation import Movement
from lanewise.graph.patterns import live_nodes
from lanewise.graph.tensors import Quantized, TensorType

_OF_COUNTERS = ("add", "subtract", "less", "less_equal", "greater", "greater_equal", "logical_and")


class Handle(NamedTuple):
    """What a resource tensor holds: the name of a variable that all subgraphs share."""

    container: str
    name: str


Argument: TypeAlias = Value | Handle


class Batching(enum.Enum):
    """Which `RESHAPE` operators give up a stored first size, if it is the file's batch, to follow another batch."""

    NONE = enum.auto()
    """LiteRT's rule."""
    COMPLETE_SHAPES = enum.auto()
    """Those without a -1, at which LiteRT refuses another batch."""
    ALL = enum.auto()
    """For a model that LiteRT refuses to run with another batch, so that it defines no result."""


class Reading:
    """What the graphs share that come from one pass over a file. It holds nothing of them."""

    def __init__(
        self, model: schema.Model, *, reopened: bool = False, batching: Batching = Batching.COMPLETE_SHAPES
    ) -> None:
        self.model, self.batching = model, batching
        self.reopened = reopened
        """Whether sizes vary that the file declares as fixed."""
        self.relies_on_sizes = False
        """Whether fixed sizes went into a graph, which then has to be read again if they change."""
        self._active: list[int] = []
        self._conversions = limits.Conversions(lambda: model.work)

    def subgraph(self, index: int) -> schema.SubGraph:
        return schema.entry(self.model.subgraphs, index, "subgraph")

    def count_work(self, nodes: int) -> None:
        with self._conversions.entering(nodes):
            pass

    @contextmanager
    def entering(self, index: int) -> Iterator[schema.SubGraph]:
        """A subgraph that an operator calls."""
        subgraph = self.subgraph(index)
        if index in self._active:
            raise UnsupportedError(f"subgraph {index} calls itself")
        with self._conversions.entering(subgraph.work):
            self._active.append(index)
            try:
                yield subgraph
            except Error as error:
                raise error.within(f"subgraph {index}") from None
            finally:
                self._active.pop()


class Scope(Knowledge):
    """Only the model's own graph has `state`. It is given the names that its variables must avoid."""

    def __init__(self, reading: Reading, graph: Graph | None = None, *, state: Collection[str] | None = None) -> None:
        super().__init__(graph or Graph())
        self.reading, self._reserved = reading, state
        self.resources: dict[Handle, Value] = {}
        """What each resource variable holds at this point of the run."""
        self.kept: dict[Handle, Value] = {}
        """The graph's variable for each resource that has a first value."""
        self.initializers: set[int] = set()
        self._repeats: Counter[str] = Counter()
        self._symbolic: dict[Value, Array] = {}
        self._counts: set[Atom] = set()

    def variable(self, name: str, initial: Array, type: TensorType) -> Value:
        if self._reserved is None:
            raise UnsupportedError("state that starts inside control flow is not supported")
        stem = name or "variable"
        while not name or name in self._reserved or name in self.graph.variables:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        return self.graph.variable(name, Quantized(initial, type.quantization) if type.quantization else initial)

    def resource(self, handle: Argument) -> Value:
        if not isinstance(handle, Handle):
            raise ModelFormatError(f"needs a resource, not {handle.type}")
        if handle not in self.resources:
            raise UnsupportedError(f"the variable {handle.name!r} is read before it is sure to have a value")
        return self.resources[handle]

    def keep_resources(self) -> None:
        """Hand the next run what the resources hold now."""
        for handle, variable in self.kept.items():
            try:
                self.graph.assign(variable, self.resources[handle])
            except InvalidParameterError as error:
                raise UnsupportedError(f"a variable must keep its type and shape: {error}") from None

    def finish(self) -> Graph:
        """The graph, without the nodes that nothing needs, such as those that only led to sizes."""
        self.graph._nodes = live_nodes(self.graph, [variable.next for variable in self.graph.variables.values()])
        return self.graph

    def literal(self, array: Data, type: TensorType, name: str = "constant") -> Value:
        return adopt_constant(self.graph, view_of(array), type.with_shape(array.shape), name)

    def tensor_of(self, sizes: Any, dtype: Any) -> Value:
        """Numbers, of which some may be symbolic, as a tensor whose elements are `symbolic`."""
        value = self.as_value(entry := self.sizes(sizes, dtype))
        if isinstance(entry, Symbolic):
            self._symbolic[value] = entry.array
        return value

    def symbolic(self, value: Value) -> Array | None:
        """The elements of a tensor that follows from sizes that vary."""
        return self._symbolic.get(value)

    def counter(self, number: Size, dtype: DTypeLike) -> Value:
        """A `symbolic` scalar that counts a loop's trips. Products of it are left to nodes, as they may wrap around."""
        self._counts |= symbols_of(number)
        return self.tensor_of(number, dtype)

    def folded(self, nodes: Sequence[Node], results: Sequence[Argument]) -> list[Argument]:
        """The results of these new nodes, without the nodes wherever sizes are enough."""
        for node in nodes:
            if self._follows_from_sizes(node):
                known = self._symbolic
                arrays = [known[v] if v in known else self.numbers(v).astype(object) for v in node.inputs]
                known.update(zip(node.outputs, arithmetic.followed(self, node, arrays), strict=True))
        return [
            self.tensor_of(self._symbolic[r], r.dtype) if isinstance(r, Value) and r in self._symbolic else r
            for r in results
        ]

    def _follows_from_sizes(self, node: Node) -> bool:
        arrays = [self._symbolic[value] for value in node.inputs if value in self._symbolic]
        if not arrays or not all(value in self._symbolic or self.is_constant(value) for value in node.inputs):
            return False
        counts = any(not self._counts.isdisjoint(symbols_of(*array.flat)) for array in arrays)
        is_exact = not counts or isinstance(node.attributes, Movement) or node.op in _OF_COUNTERS
        return is_exact and arithmetic.has_rule(self, node)
