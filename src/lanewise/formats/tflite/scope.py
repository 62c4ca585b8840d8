"""One graph under construction, and the file that it comes from."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from lanewise import limits
from lanewise.errors import Error, InvalidParameterError, ModelFormatError, UnsupportedError
from lanewise.formats import arithmetic
from lanewise.formats.knowledge import Knowledge, Symbolic
from lanewise.formats.tflite import schema
from lanewise.graph.dims import Size, is_fixed
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value, adopt_constant
from lanewise.graph.lazy import Data, view_of
from lanewise.graph.patterns import live_nodes
from lanewise.graph.tensors import Quantized, TensorType

_MOVEMENTS = (
    *("broadcast_to", "concat", "expand_dims", "flip", "full", "reshape", "slice", "split", "squeeze", "stack"),
    *("strided_slice", "take", "tile", "transpose", "unstack"),
)
_TRACED_DEPTH = 8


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

    def __init__(self, reading: Reading, *, state: Collection[str] | None = None) -> None:
        super().__init__(Graph())
        self.reading, self._reserved = reading, state
        self.resources: dict[Handle, Value] = {}
        """What each resource variable holds at this point of the run."""
        self.kept: dict[Handle, Value] = {}
        """The graph's variable for each resource that has a first value."""
        self.initializers: set[int] = set()
        self._repeats: Counter[str] = Counter()
        self._symbolic: dict[Value, Array] = {}
        self._traced: dict[Value, Array] = {}
        """The elements of integers that come from data. Arithmetic on these stays in nodes, as it may wrap around."""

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
        """Integers, of which some may be symbolic, as a tensor whose elements are `symbolic`."""
        value = self.as_value(entry := self.sizes(sizes, dtype))
        if isinstance(entry, Symbolic):
            self._symbolic[value] = entry.array
        return value

    def symbolic(self, value: Value) -> Array | None:
        """The elements of a tensor that follows from sizes that vary."""
        return self._symbolic.get(value)

    def counter(self, number: Size, dtype: DTypeLike) -> Value:
        """A scalar that counts a loop's trips. Its number is `traced`."""
        value = self.as_value(self.sizes(number, dtype))
        self._traced[value] = np.array(number, object)
        return value

    def traced(self, value: Value, *, reads: bool, depth: int = _TRACED_DEPTH) -> Array | None:
        """The elements of a small tensor as formulas, or None. If it `reads`, the run reads those that are data.

        It reads them where they come from, behind moves and sums. So `[i, 64]` keeps a fixed size, as does the
        range from `i` to `i + 1`.
        """
        if (known := self._symbolic.get(value, self._traced.get(value))) is not None:
            return known
        if not arithmetic.is_small(value):
            return None
        if self.is_constant(value):
            return self.numbers(value).astype(object)
        if depth and (node := value.producer) and _can_trace(node) and self._can_follow(node):
            arrays = [self.traced(source, reads=reads, depth=depth - 1) for source in node.inputs]
            if all(array is not None for array in arrays):
                self._traced.update(zip(node.outputs, self._followed(node, arrays), strict=True))
        elif reads:
            self._traced[value] = np.array(self.formulas(value), object).reshape(value.sizes)
        return self._traced.get(value)

    def folded(self, nodes: Sequence[Node], results: Sequence[Argument]) -> list[Argument]:
        """The results of these new nodes, without the nodes wherever sizes are enough."""
        for node in nodes:
            if self._follows_from_sizes(node) and self._can_follow(node):
                arrays = [self.traced(value, reads=False) for value in node.inputs]
                self._symbolic.update(zip(node.outputs, self._followed(node, arrays), strict=False))
        return [self._direct(r) if isinstance(r, Value) and r in self._symbolic else r for r in results]

    def _direct(self, value: Value) -> Value:
        array = self._symbolic[value]
        return value if value.dtype.is_float and not is_fixed(*array.flat) else self.tensor_of(array, value.dtype)

    def _follows_from_sizes(self, node: Node) -> bool:
        others = [value for value in node.inputs if value not in self._symbolic]
        return len(others) < len(node.inputs) and all(map(self.is_constant, others))

    def _can_follow(self, node: Node) -> bool:
        tensors = (*node.inputs, *node.outputs)
        if node.attributes.is_symbolic or not all(arithmetic.is_small(v) and not v.quantization for v in tensors):
            return False
        return node.op != "take" or self.is_constant(node.inputs[1])

    def _followed(self, node: Node, arrays: Sequence[Any]) -> list[Array]:
        """The elements of a node's results, given those of its inputs. There are none if no rule gives them."""
        first, result = node.inputs[0], node.outputs[0]
        if node.op == "take":
            return _moved(node, arrays[:1], [self.numbers(node.inputs[1])])
        if node.op in _MOVEMENTS:
            return _moved(node, arrays, [])
        if node.op == "cast":
            elements = arithmetic.cast(arrays[0], first.dtype, result.dtype)
        elif node.op == "prod" and first.dtype.is_integer and all(size == 1 for size in result.sizes):
            elements = arithmetic.product(self, arrays[0])
        else:
            elements = arithmetic.elementwise(self, node.op, first.dtype, *arrays)
        return [] if elements is None else [np.array(elements, object).reshape(result.sizes)]


def _can_trace(node: Node) -> bool:
    """Whether a node only moves, widens, adds or subtracts integers."""
    if not all(value.dtype.is_integer for value in (*node.inputs, *node.outputs)):
        return False
    return node.op in (*_MOVEMENTS, "add", "subtract") or (node.op == "cast" and node.outputs[0].dtype == "int64")


def _moved(node: Node, arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """An operator takes arrays of numbers, so it moves the formulas' positions instead."""
    pool, ends = np.concatenate([array.ravel() for array in arrays]), np.cumsum([array.size for array in arrays])
    positions = [np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(arrays, ends, strict=True)]
    return [np.array(pool[moved], object) for moved in node.attributes.reference([*positions, *others], [], [])]
