"""The parts of an ONNX file that inference needs. The numbers are those of the fields in `onnx.proto`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lanewise import limits
from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.onnx.small_types import SMALL_TYPES
from lanewise.formats.onnx.wire import Message
from lanewise.graph import onnx_types
from lanewise.graph.declared import DeclaredShape
from lanewise.graph.dtypes import DType
from lanewise.graph.onnx_types import TYPE_NAMES as TYPE_NAMES
from lanewise.graph.source import Bytes, contents

_OTHER_KINDS = {4: "sequence", 5: "map", 7: "opaque value", 8: "sparse tensor", 9: "optional"}
_SHARED_BYTES = 96


def dtype_of(code: int) -> DType:
    """The type that a graph has for one of ONNX's: that of a small type is its carrier."""
    return SMALL_TYPES[code].carrier if isinstance(code, int) and code in SMALL_TYPES else onnx_types.dtype_of(code)


class Tensor(NamedTuple):
    """A stored tensor, which `tensors` decodes."""

    message: Message
    is_sparse: bool = False

    @property
    def name(self) -> str:
        return (self.message.message(1) if self.is_sparse else self.message).text(8)

    @property
    def code(self) -> int:
        """ONNX's code for the element type."""
        return (self.message.message(1) if self.is_sparse else self.message).integer(2)

    @property
    def arrays(self) -> tuple[Message, ...]:
        """The messages that hold its data: a sparse tensor's values and indices, or else its own."""
        return (self.message.message(1), self.message.message(2)) if self.is_sparse else (self.message,)


def is_external(tensor: Message) -> bool:
    """Whether a TensorProto's `data_location` puts its data in another file."""
    return tensor.integer(14) == 1


class Declaration(NamedTuple):
    """What a file says of a value's type."""

    name: str
    type: Message

    @property
    def code(self) -> int:
        """ONNX's code for a tensor's element type, or 0."""
        return self.type.message(1).integer(1)

    @property
    def dtype(self) -> DType | None:
        if kinds := [kind for number, kind in _OTHER_KINDS.items() if number in self.type]:
            supported = "only tensors, and sequences and optionals of them, are supported"
            raise UnsupportedError(f'"{self.name}" is or holds a value of the kind {kinds[0]}, and {supported}')
        code = self.type.message(1).integer(1)
        return dtype_of(code) if code else None

    @property
    def is_optional(self) -> bool:
        return 9 in self.type

    @property
    def is_sequence(self) -> bool:
        """Whether the value is a sequence or an optional sequence."""
        return 4 in self._within(9).type

    @property
    def tensor(self) -> Declaration:
        """The declaration of the tensors in a sequence or an optional, and otherwise itself."""
        return self._within(9)._within(4)

    def _within(self, number: int) -> Declaration:
        return Declaration(self.name, self.type.message(number).message(1)) if number in self.type else self

    @property
    def shape(self) -> DeclaredShape | None:
        tensor = self.type.message(1)
        return tuple(map(_dimension, tensor.message(2).messages(1))) if 2 in tensor else None


def _dimension(message: Message) -> int | str | None:
    if (size := message.integer(1, -1)) >= 0:
        return size
    name = message.text(2)
    return None if name in ("", "?", "-1", "None") else name


class Reference(NamedTuple):
    """In a function's body, an attribute that is one of the caller's."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    overload: str = ""

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)] if self.attributes else []

    @property
    def reads(self) -> tuple[str, ...]:
        """The inputs, and the outer values that the subgraphs use."""
        graphs = self.subgraphs
        return (*self.inputs, *(name for graph in graphs for name in graph.captures)) if graphs else self.inputs

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), "")

    def __str__(self) -> str:
        return f'{self.op_type} "{self.label}"'


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[Declaration]
    outputs: list[Declaration]
    initializers: dict[str, Tensor]
    declarations: list[Bytes]
    """The declarations of inner values. Few are ever needed, so they are not parsed yet."""
    captures: tuple[str, ...] = field(init=False)
    """The names that the graph uses and does not define."""

    def __post_init__(self) -> None:
        defined = {"", *self.initializers, *(entry.name for entry in self.inputs)}
        defined.update(name for node in self.nodes for name in node.outputs)
        used = [*(name for node in self.nodes for name in node.reads), *(entry.name for entry in self.outputs)]
        self.captures = tuple(name for name in dict.fromkeys(used) if name not in defined)

    def declared(self) -> dict[str, Declaration]:
        entries = [*(_declaration(Message(data)) for data in self.declarations), *self.outputs]
        return {entry.name: entry for entry in entries}


class Function(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: dict[str, Any]
    nodes: list[Node]
    opsets: dict[str, int]


class Model(NamedTuple):
    graph: Graph
    opsets: dict[str, int]
    functions: dict[tuple[str, str, str], Function]
    """The model's local functions, by domain, name and overload."""
    metadata: dict[str, str]


def every_node(nodes: list[Node]) -> Iterator[Node]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from every_node(graph.nodes)


def every_tensor(model: Model) -> Iterator[Tensor]:
    """The initializers of every graph, and the attributes that are tensors."""
    yield from model.graph.initializers.values()
    for nodes in model.graph.nodes, *(function.nodes for function in model.functions.values()):
        for node in every_node(nodes):
            yield from (value for value in node.attributes.values() if isinstance(value, Tensor))
            yield from (tensor for graph in node.subgraphs for tensor in graph.initializers.values())


def parse_model(content: Bytes) -> Model:
    message = Message(content)
    if 7 not in message:
        raise ModelFormatError("the ONNX file has no graph, so it is damaged or cut short")
    functions = {(_domain(f.text(10)), f.text(1), f.text(13)): parse_function(f) for f in message.messages(25)}
    return Model(_graph(message.message(7)), _opsets(message, 8), functions, string_pairs(message, 14))


def parse_function(message: Message) -> Function:
    nodes = _nodes(message, 7)
    return Function(message.texts(4), message.texts(5), parse_attributes(message, 11), nodes, _opsets(message, 9))


def parse_attributes(message: Message, number: int) -> dict[str, Any]:
    return dict(map(_named_attribute, message.chunks(number)))


def _named_attribute(data: Bytes) -> tuple[str, Any]:
    if len(data) <= _SHARED_BYTES:
        shared = _shared_attribute(bytes(contents(data)))
        if not isinstance(shared[1], Graph):
            return shared
    message = Message(data)
    return message.text(1), parse_attribute(message)


@functools.lru_cache(1 << 8)
def _shared_attribute(data: bytes) -> tuple[str, Any]:
    """Parse a small attribute once. Exporters repeat a few small constants thousands of times. Only a graph is ever
    changed after parsing."""
    message = Message(memoryview(data))
    return message.text(1), parse_attribute(message)


def string_pairs(message: Message, number: int) -> dict[str, str]:
    return {entry.text(1): entry.text(2) for entry in message.messages(number)}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(message: Message, number: int) -> dict[str, int]:
    return {_domain(entry.text(1)): entry.integer(2) for entry in message.messages(number)}


def _graph(message: Message) -> Graph:
    nodes = _nodes(message, 1)
    tensors = [*map(Tensor, message.messages(5)), *(Tensor(entry, True) for entry in message.messages(15))]
    inputs, outputs = (list(map(_declaration, message.messages(number))) for number in (11, 12))
    return Graph(nodes, inputs, outputs, {tensor.name: tensor for tensor in tensors}, message.chunks(13))


def _declaration(message: Message) -> Declaration:
    return Declaration(message.text(1), message.message(2))


def _nodes(message: Message, number: int) -> list[Node]:
    limits.check_count(len(message.fields.get(number, ())), limits.MAX_NODES, "nodes")
    return list(map(_node, message.messages(number)))


def _node(message: Message) -> Node:
    attributes = parse_attributes(message, 5) if 5 in message else {}
    names = message.text(3), _domain(message.text(7)), message.text(8)
    return Node(message.text(4), message.texts(1), message.texts(2), attributes, *names)


_ATTRIBUTES: dict[int, tuple[int, Callable[[Message, int], Any]]] = {  # by type: the field, and how to read it
    1: (2, lambda message, number: [0.0, *message.reals(number, "<f4").tolist()][-1]),
    2: (3, Message.integer),
    3: (4, Message.text),
    4: (5, lambda message, number: Tensor(message.message(number))),
    5: (6, lambda message, number: _graph(message.message(number))),
    6: (7, lambda message, number: tuple(message.reals(number, "<f4").tolist())),
    7: (8, Message.integers),
    8: (9, Message.texts),
    11: (22, lambda message, number: Tensor(message.message(number), True)),
}


def parse_attribute(message: Message) -> Any:
    if 21 in message:
        return Reference(message.text(21))
    kind = message.integer(20) or next((kind for kind, (number, _) in _ATTRIBUTES.items() if number in message), 0)
    if kind not in _ATTRIBUTES:
        return message  # of a kind that only unsupported operators have
    number, read = _ATTRIBUTES[kind]
    return read(message, number)
