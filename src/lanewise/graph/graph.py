"""Values, nodes and graphs.

A graph only grows, and a node can only use values that exist, so `nodes` is always in an order that can run.
Each node is verified as it is added, as far as the sizes are known.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Number
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lanewise import limits
from lanewise.errors import Error, InvalidParameterError, OutOfMemoryError
from lanewise.graph import hooks
from lanewise.graph.array_methods import ArrayMethods, call_method
from lanewise.graph.declared import DeclaredShape, conforms
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.lazy import Data, LazyArray
from lanewise.graph.operation import ControlFlow, Operation
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, as_declared, with_symbols
from lanewise.graph.tensors import Quantized, TensorType, as_array, cast_within_kind, copy_of, natural_dtype
from lanewise.process import cached_property

_NUMBERS = (Number, np.ndarray, np.generic, list, tuple, range, Quantized)


@dataclass(eq=False, repr=False)
class Value(ArrayMethods):
    """A tensor of a graph: an input, a constant (which has `data`) or a node's result (which has a `producer`).

    It takes Python's operators and subscripts as a NumPy array does, and each adds a node to its graph.
    """

    graph: Graph
    name: str
    type: TensorType
    constant: Data | None = None
    """A constant's elements, or the means to get them. Unlike `data`, looking at it reads nothing."""
    producer: Node | None = None
    sizes: Shape | Any = None
    """The shape with a formula (a `Dim`) for each size that varies, or None while the rank is open."""

    @property
    def data(self) -> Array | Any:
        """A constant's elements, or else None. Large ones are read again, unless somebody still holds them."""
        return self.constant.read() if isinstance(self.constant, LazyArray) else self.constant

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def shape(self) -> DeclaredShape | Any:
        return self.type.shape

    @property
    def ndim(self) -> int | Any:
        """The number of axes, or None while the rank is open."""
        return None if self.shape is None else len(self.shape)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self.type}>"

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        if isinstance(other, Value):  # searching a list comes here for each item, so this calls no Python function
            comparison: _Comparison = _TrueComparison() if self is other else _FalseComparison()
            comparison.op, comparison.left, comparison.right = "equal", self, other
            return comparison
        return _compared_with_numbers("equal", self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        if isinstance(other, Value):
            comparison: _Comparison = _FalseComparison() if self is other else _TrueComparison()
            comparison.op, comparison.left, comparison.right = "not_equal", self, other
            return comparison
        return _compared_with_numbers("not_equal", self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        """By its place in its graph, so that one that is pickled with the graph still belongs to it."""
        if self.constant is not None:
            return adopt_constant, (self.graph, self.data, self.type, self.name)
        if self.producer:
            return _result, (self.graph, self.graph._nodes.index(self.producer), self.producer.outputs.index(self))
        return _source, (self.graph, self.name)


def _compared_with_numbers(op: str, value: Value, other: object) -> Value:
    result: Value = call_method("binary", op, value, other) if isinstance(other, _NUMBERS) else NotImplemented
    return result


class BoolResult(Value):
    """The result of a comparison, or of `& | ^ ~` on bools: a proxy for `value` whose truth raises.

    Nodes and graphs hold the plain `value`, which is true like any Python object.
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __bool__(self) -> bool:
        raise InvalidParameterError(
            f"{self!r} is neither true nor false until its graph runs; "
            "use ops.where to choose by it, and & | ~ in place of and, or and not"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return BoolResult, (self.value,)


for _field in fields(Value):
    setattr(BoolResult, _field.name, property(attrgetter(f"value.{_field.name}")))


class _Comparison(BoolResult):
    """`==` or `!=` of two values. Its truth is that of `is` or `is not`, so that lists and tuples can find a value.

    The node that compares the elements is added only when this is used as a tensor.
    """

    __slots__ = ("left", "op", "right")
    __init__ = object.__init__
    op: str
    left: Value
    right: Value

    @cached_property
    def value(self) -> Value:  # type: ignore[override]
        return plain_value(call_method("binary", self.op, self.left, self.right))

    def __repr__(self) -> str:
        return f"<Value {self.op}({self.left.name!r}, {self.right.name!r})>"


class _TrueComparison(_Comparison):
    __bool__ = True.__bool__  # a built-in method is quicker to call


class _FalseComparison(_Comparison):
    __bool__ = False.__bool__


def plain_value(value: Value) -> Value:
    """The value that a `BoolResult` stands for, or any other value itself."""
    return value.value if isinstance(value, BoolResult) else value


@dataclass(eq=False)
class Node:
    """One use of an operator."""

    name: str
    attributes: Any  # an Operation; Any lets a reader ask for the fields of the operator in hand
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    symbols: tuple[Any, ...] = ()
    """The numbers that it writes during a run, as formulas. Its results' shapes and later attributes may hold them."""
    op: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.op = str(self.attributes.op)

    def __str__(self) -> str:
        return _label(self.op, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.outputs[0].producer is self:
            return getattr, (self.outputs[0], "producer")
        return Node, (self.name, self.attributes, self.inputs, self.outputs, self.symbols)


class Variable(NamedTuple):
    """A tensor that a runtime keeps between runs. Nodes read `value`, and the next run sees what `next` holds."""

    value: Value
    initial: Array
    next: Value


Rebuild: TypeAlias = Callable[[Mapping[str, DeclaredShape | None]], "Graph"]
"""Makes a graph again, for inputs of other declared shapes. An importer that reads fixed sizes provides one."""


@dataclass
class Provenance:
    """What importers and passes record about how a graph was made. It is no part of the public interface."""

    aliases: dict[str, Value] = field(default_factory=dict)
    """A model file's names for its tensors. Several may be one value."""
    rebuild: Rebuild | None = None
    relies_on_sizes: bool = False
    """Whether a rewrite has read sizes, so that the graph holds for those sizes only."""


class Graph:
    """A network under construction. The functions of `lanewise.ops` add a node when given one of its values."""

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        """What a model file says about itself, such as its class names."""
        self._nodes: list[Node] = []
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._variables: dict[str, Variable] = {}
        self.provenance = Provenance()
        self._pieces = 0
        self._named_outputs: set[Value] = set()
        self._readers: tuple[Hashable, Any] | None = None
        """The last answer of `Readers.of`, after the `extent` that it is for."""

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.reduce_graph(self)

    def __repr__(self) -> str:
        from lanewise.graph.summary import counted, summary

        nodes = list(every_node(self._nodes))
        constants = {value for node in nodes for value in node.inputs if value.constant is not None}
        weight_bits = sum(math.prod(value.shape) * value.dtype.bits for value in constants)
        inputs = {name: value.type for name, value in self._inputs.items()}
        outputs = {name: value.type for name, value in self._outputs.items()}
        return summary(f"Graph of {counted(len(nodes), 'node')}", weight_bits // 8, inputs, outputs)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._nodes)

    @property
    def inputs(self) -> Mapping[str, Value]:
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Value]:
        return MappingProxyType(self._outputs)

    @property
    def variables(self) -> Mapping[str, Variable]:
        return MappingProxyType(self._variables)

    def input(
        self,
        name: str,
        shape: Iterable[Any] | None,
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> Value:
        """Add an input. None, or a name, is a size that varies; sizes with one name must be equal in a run."""
        self._check_new(name)
        try:
            type = TensorType(dtype, quantization, shape=shape)
            if type.dtype.bits < 8:
                raise InvalidParameterError(f"{type.dtype} is a type for weights only")
        except Error as error:
            raise error.within(f'input "{name}"') from None
        self._inputs[name] = value = Value(self, name, type)
        value.sizes = None if type.shape is None else with_symbols(type.shape, name)
        return value

    def constant(
        self,
        data: ArrayLike | Quantized,
        *,
        dtype: DTypeLike | None = None,
        quantization: Quantization | None = None,
        name: str = "constant",
    ) -> Value:
        """Add a snapshot of an array. Operators do this themselves for any array among their operands."""
        try:
            if not isinstance(name, str):
                raise InvalidParameterError(f"name must be text, not {name!r}")
            if isinstance(data, Quantized):
                array, type = data.data, TensorType(data.dtype, data.quantization, shape=data.shape)
                if quantization is not None and quantization != data.quantization:
                    raise InvalidParameterError(f"has {data.quantization} already, so it cannot have {quantization}")
            else:
                array = as_array(data)
                element = natural_dtype(data, array) if dtype is None else dtype
                type = TensorType(element, quantization, shape=array.shape)
                array = cast_within_kind(data, type.dtype)
            snapshot = copy_of(array)
        except Error as error:
            raise error.within(f'constant "{name}"') from None
        return adopt_constant(self, snapshot, type, name)

    def variable(self, name: str, initial: ArrayLike | Quantized) -> Value:
        """Add a tensor that holds what the last run assigned to it, and `initial` before the first or after a reset."""
        self._check_new(name)
        start = self.constant(initial, name=name)
        if start.dtype.bits < 8:
            raise InvalidParameterError(f'variable "{name}": {start.dtype} is a type for weights only')
        assert start.data is not None
        value = Value(self, name, start.type, sizes=start.sizes)
        self._variables[name] = Variable(value, start.data, value)
        return value

    def assign(self, variable: Value, value: Value) -> None:
        """Have the next run find `value` in `variable`. This run's nodes still read the old contents."""
        known = self._variables.get(variable.name) if isinstance(variable, Value) else None
        if known is None or known.value is not variable:
            raise InvalidParameterError(f"only a variable of this graph can be assigned to, not {variable!r}")
        if not isinstance(value, Value) or value.graph is not self:
            raise InvalidParameterError(f'variable "{variable.name}" needs a value of this graph, not {value!r}')
        if not conforms(variable.shape, value.shape) or value.type.with_shape(None) != variable.type.with_shape(None):
            raise InvalidParameterError(f'variable "{variable.name}" is {variable.type}, so it cannot be {value.type}')
        self._variables[variable.name] = known._replace(next=plain_value(value))

    def output(self, name: str, value: Value) -> None:
        """Make `value` an output of the graph."""
        self._check_new(name)
        if not isinstance(value, Value) or value.graph is not self:
            raise InvalidParameterError(f'output "{name}" must be a value of this graph, not {value!r}')
        if value.dtype.bits < 8:
            raise InvalidParameterError(f'output "{name}": {value.dtype} is a type for weights only')
        value = plain_value(value)
        if value.producer and value not in self._named_outputs:
            value.name = name
        self._named_outputs.add(value)
        self._outputs[name] = value

    def _check_new(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidParameterError(f"an input, output or variable needs a name, not {name!r}")
        if name in self._inputs or name in self._outputs or name in self._variables:
            raise InvalidParameterError(f'the graph already has an input, output or variable named "{name}"')
        self.provenance.rebuild = self.provenance.rebuild and refuse_to_rebuild


def _result(graph: Graph, node: int, index: int) -> Value:
    return graph._nodes[node].outputs[index]


def _source(graph: Graph, name: str) -> Value:
    return graph._inputs[name] if name in graph._inputs else graph._variables[name].value


def extent(graph: Graph) -> Hashable:
    """Differs once the graph has changed. A graph only grows, except that a variable can be assigned again."""
    return len(graph._nodes), len(graph.inputs), len(graph.outputs), *(id(v.next) for v in graph.variables.values())


def node_count(graph: Graph) -> int:
    """`len(graph.nodes)`, without the copy."""
    return len(graph._nodes)


def nodes_from(graph: Graph, first: int) -> list[Node]:
    """The nodes that were added since `node_count` gave `first`."""
    return graph._nodes[first:]


def piece_count(graph: Graph) -> int:
    """The size of a graph as `limits.MAX_NODES` counts it: the sum of `Operation.pieces` over the added nodes."""
    return graph._pieces


def keep_nodes(graph: Graph, nodes: Iterable[Node]) -> None:
    """Drop all other nodes from a graph that is still being built. Nothing that stays may need their results."""
    graph._nodes = list(nodes)


def remove_output(graph: Graph, name: str) -> None:
    """Remove an output from a graph that is still being built. The nodes that compute it stay."""
    del graph._outputs[name]


def move_input_last(graph: Graph, name: str) -> None:
    graph._inputs[name] = graph._inputs.pop(name)


def refuse_to_rebuild(_: object) -> Graph:
    raise InvalidParameterError("a model that was given more inputs or outputs after reading keeps its fixed sizes")


def adopt_constant(graph: Graph, data: Data, type: TensorType, name: str) -> Value:
    """A constant that keeps `data` itself, for callers that know that nobody will change it."""
    if isinstance(data, np.ndarray):
        data.setflags(write=False)
    return Value(graph, name, type, data, sizes=data.shape)


def sizes_of(value: Value) -> Shape | None:
    """A value's sizes, for a rewrite that holds for these only. A runtime will redo it if `reshape` changes them."""
    value.graph.provenance.relies_on_sizes = True
    sizes: Shape | None = value.sizes
    return sizes


def add_node(
    graph: Graph,
    operation: Operation,
    inputs: Sequence[Value],
    *,
    name: str | None = None,
    quantization: Quantization | None = None,
    symbols: tuple[Any, ...] | None = None,
) -> Node:
    """Verify a node, and append it. A graph is unchanged by a node that is refused.

    One that replaces a node of another graph takes over its `symbols`, which the attributes of others may hold.
    """
    inputs = [value if type(value) is Value else plain_value(value) for value in inputs]
    name = name or f"{operation.op}_{len(graph._nodes)}"
    try:
        if strangers := [value for value in inputs if value.graph is not graph]:
            raise InvalidParameterError(f"{strangers[0]!r} belongs to another graph")
        types = operation.types(given := [value.type for value in inputs], quantization)
        if (pieces := operation.pieces(given)) > limits.MAX_PIECES and not isinstance(operation, ControlFlow):
            limits.check_count(pieces, limits.MAX_PIECES, "pieces (operands, groups or phases of a stride)")
        limits.check_count(graph._pieces + pieces, limits.MAX_NODES, "nodes")
        symbols = operation.new_symbols() if symbols is None else symbols
        results = result_shapes(operation, [value.sizes for value in inputs], symbols, len(types))
        types = [_with_sizes(type, shape) for type, shape in zip(types, results, strict=True)]
    except Error as error:
        raise error.within(_label(operation.op, name)) from None
    graph._pieces += pieces
    return _append(graph, name, operation, inputs, zip(types, results, strict=True), symbols)


def _with_sizes(type: TensorType, sizes: Shape | None) -> TensorType:
    if sizes is None:
        return type
    return _checked_type(type.dtype, type.quantization, sizes) if type.quantization else _plain_type(type.dtype, sizes)


def _checked_type(dtype: DType, quantization: Quantization | None, sizes: Shape) -> TensorType:
    result = TensorType(dtype, quantization, shape=as_declared(sizes))
    if math.prod(size for size in result.shape if size and isinstance(size, int)) > limits.MAX_ELEMENTS:
        raise OutOfMemoryError(f"a tensor has at most {limits.MAX_ELEMENTS:,} elements, not the shape {result.shape}")
    return result


@functools.lru_cache(1 << 10)
def _plain_type(dtype: DType, sizes: Shape) -> TensorType:
    """The layers of a model share these, so most comparisons of types end at `is`."""
    return _checked_type(dtype, None, sizes)


def copy_node(graph: Graph, node: Node, inputs: Sequence[Value]) -> Node:
    """Append a node that was verified on inputs of the same types and sizes."""
    results = [(value.type, value.sizes) for value in node.outputs]
    return _append(graph, node.name, node.attributes, inputs, results, node.symbols)


def _append(
    graph: Graph,
    name: str,
    operation: Operation,
    inputs: Sequence[Value],
    results: Iterable[tuple[TensorType, Any]],
    symbols: tuple[Any, ...],
) -> Node:
    node, outputs = Node(name, operation, tuple(inputs), (), symbols), []
    for index, (type, sizes) in enumerate(results):
        outputs.append(Value(graph, f"{name}:{index}" if index else name, type, None, node, sizes))
    node.outputs = tuple(outputs)
    graph._nodes.append(node)
    return node


def consumers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """The nodes that read each value, in order and once each."""
    readers: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in node.inputs:
            if value not in readers:
                readers[value] = [node]
            elif readers[value][-1] is not node:
                readers[value].append(node)
    return readers


def free_inputs(nodes: Sequence[Node]) -> list[Value]:
    """The values that `nodes` need from outside, constants aside, in order of first use."""
    produced = {value for node in nodes for value in node.outputs}
    return [value for value in consumers(nodes) if value.constant is None and value not in produced]


def every_node(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes, and those inside their control flow."""
    for node in nodes:
        yield node
        for graph in node.attributes.graphs:
            yield from every_node(graph.nodes)


def result_shapes(
    operation: Operation, inputs: Sequence[Shape | None], symbols: tuple[Any, ...], count: int
) -> Sequence[Shape | None]:
    """The shapes of an operator's `count` results, as far as its inputs' ranks tell them."""
    shapes = list(inputs)
    if shapes and operation.rank is not None:
        shapes[0] = first = with_symbols((None,) * operation.rank) if shapes[0] is None else shapes[0]
        if len(first) != operation.rank:
            raise InvalidParameterError(f"the input must have {operation.rank} dimensions, not the shape {first}")
    if operation.is_dynamic:
        return operation.shapes(*shapes, symbols=symbols)
    return [None] * count if None in shapes else operation.shapes(*shapes)


def _label(op: str, name: str) -> str:
    return f'{op} "{name}"'
