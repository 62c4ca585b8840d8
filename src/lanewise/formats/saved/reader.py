"""From the bytes of a saved model to its graph, which is built and verified node by node like any other."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from lanewise import limits
from lanewise.errors import Error, InvalidParameterError, ModelFormatError, OutOfMemoryError, UnsupportedError
from lanewise.formats.onnx import schema
from lanewise.formats.onnx.tensors import Tensors
from lanewise.formats.onnx.wire import Message
from lanewise.formats.saved import names, records
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.graph import Graph, Value, add_node, adopt_constant
from lanewise.graph.lazy import Data, elements
from lanewise.graph.operation import Operation
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import broadcast
from lanewise.graph.source import Bytes, pieces
from lanewise.graph.tensors import Quantized, TensorType
from lanewise.graph.unported import Unknown, computed

_ENTRIES_PER_NODE = 4
_Stored = Callable[[str], tuple[Data, DType]]


def is_saved(content: Bytes) -> bool:
    """Whether an ONNX file is one of ours. There are two signs, since either may be damaged."""
    model = Message(content)
    return _version(model) is not None or model.text(6).startswith(names.NOTICE)


def _version(model: Message) -> int | None:
    return next((entry.integer(2) for entry in model.messages(8) if entry.text(1) == names.DOMAIN), None)


def read_saved(content: Bytes) -> Graph:
    model = Message(content)
    if (version := _version(model) or 0) > names.VERSION:
        raise UnsupportedError(
            f"the model was saved in version {version} of the format, and this Lanewise reads up to "
            f"version {names.VERSION}; upgrade it"
        )
    sealed = (piece for number in (7, 14) for chunk in model.chunks(number) for piece in pieces(chunk))
    if version < 1 or 7 not in model or model.text(6) != names.seal(sealed):
        raise ModelFormatError("the saved model is damaged, cut short or edited: its checksum does not match")
    body, decoder = model.message(7), Tensors(None)
    tensors = {tensor.name: tensor for tensor in map(schema.Tensor, body.messages(5))}
    graph = _GraphReader(functools.cache(lambda name: decoder.stored(tensors[name]))).read(body)
    graph.metadata.update(schema.string_pairs(model, 14))
    return graph


def read_apart(version: int, body: bytes, tensors: dict[str, tuple[Array, DType]]) -> Graph:
    """The graph that `write_apart` took apart."""
    if version > names.VERSION:
        raise UnsupportedError("the graph was pickled by a later Lanewise; upgrade this one")
    return _GraphReader(tensors.__getitem__).read(Message(memoryview(body)))


@contextlib.contextmanager
def _blaming_the_file(place: str) -> Iterator[None]:
    """Operators take a node to be well formed. The errors of Python and NumPy show where it is not."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InvalidParameterError as error:
        raise ModelFormatError(f"{place}: {error}") from None
    except Error as error:
        raise error.within(place) from None
    except MemoryError:
        raise OutOfMemoryError(f"{place} does not fit in memory") from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelFormatError(f"{place} is malformed ({error!r:.200})") from error


class _GraphReader:
    def __init__(self, stored: _Stored) -> None:
        self._stored, self._graph = stored, Graph()
        self._values: dict[str, Value] = {}
        self._sizes: dict[str, int] = {}

    def read(self, body: Message) -> Graph:
        limits.check_count(
            len(body.chunks(1)), _ENTRIES_PER_NODE * limits.MAX_NODES, "saved nodes, constants and sizes"
        )
        for node in body.messages(1):
            op, name = node.text(4), node.text(3)
            with _blaming_the_file(f'the saved {op} "{name}"'):
                if node.text(7) != names.DOMAIN:
                    raise ModelFormatError(f"is not in the domain {names.DOMAIN}")
                entries = {entry.text(1): entry for entry in node.messages(5)}
                inner = entries.pop(names.GRAPHS).messages(11) if names.GRAPHS in entries else []
                graphs = [_GraphReader(self._stored).read(graph) for graph in inner]
                attributes = {key: self._decode(json.loads(entry.text(4)), graphs) for key, entry in entries.items()}
                self._add(op, name, node.texts(1), node.texts(2), attributes)
        return self._graph

    def _add(self, op: str, name: str, reads: Sequence[str], writes: Sequence[str], given: dict[str, Any]) -> None:
        graph = self._graph
        if op == names.INPUT:
            type = given["type"]
            self._values[writes[0]] = graph.input(name, type.shape, type.dtype, type.quantization)
        elif op == names.CONSTANT:
            array, dtype = self._stored(reads[0])
            type = TensorType(dtype, given["quantization"], shape=array.shape)
            self._define(writes, [adopt_constant(graph, array, type, name)])
        elif op == names.VARIABLE:
            array, quantization = elements(self._stored(reads[0])[0]), given["quantization"]
            initial = array if quantization is None else Quantized(array, quantization)
            self._values[writes[0]] = graph.variable(name, initial)
        elif op == names.ASSIGN:
            graph.assign(self._values[reads[0]], self._values[reads[1]])
        elif op == names.OUTPUT:
            graph.output(name, self._values[reads[0]])
        elif op == names.SIZE:
            self._sizes[writes[0]] = _size(given["function"], given["arguments"])
        elif op == names.FIXED:
            graph._rebuild = refuse_other_sizes
        else:
            quantization, inputs = given.pop(names.RESULT, None), [self._values[read] for read in reads]
            operation = _operation(op, given)
            inspect.signature(operation.shapes).bind(*inputs)  # an open rank would put this off until a run
            self._define(writes, add_node(graph, operation, inputs, name=name, quantization=quantization).outputs)

    def _define(self, identifiers: Sequence[str], values: Sequence[Value]) -> None:
        for identifier, value in zip(identifiers, values, strict=True):
            self._values[identifier], value.name = value, identifier.rpartition("#")[0]

    def _decode(self, given: Any, graphs: Sequence[Graph]) -> Any:
        if isinstance(given, list):
            return tuple(self._decode(entry, graphs) for entry in given)
        if not isinstance(given, dict):
            return given
        ((tag, content),) = given.items()
        if tag in ("map", "record"):
            entries = {key: self._decode(entry, graphs) for key, entry in content.items()}
            return records.Fields(entries) if tag == "record" else entries
        match tag, self._decode(content, graphs):
            case "size", terms:
                return _sum([self._term(*term) for term in terms])
            case "bytes", digits:
                return bytes.fromhex(digits)
            case "tensor", identifier:
                return elements(self._stored(identifier)[0])
            case "quantization", (scale, zero_point, axis, block_size):
                return Quantization(scale, zero_point, axis=axis, block_size=block_size)
            case "type", (dtype, quantization, shape):
                return TensorType(dtype, quantization, shape=shape)
            case "graph", index:
                return graphs[index]
            case "error", text:
                return InvalidParameterError(text)
            case "operator", (op, attributes):
                return _operation(op, attributes)
            case "recipe", (format, *parts):
                return (names.recipes().get(format) or _refuse_name("source format", format)).restored(*parts)
            case "function", name:
                return names.size_functions().get(name) or _refuse_name("function", name)
        raise ModelFormatError(f"{given!r:.200} is not an attribute")

    def _term(self, coefficient: int, *factors: str) -> int:
        product: int = records.conformed(coefficient, int, symbolic=False)
        for factor in factors:
            product = records.conformed(product * self._sizes[factor], int, symbolic=True)
        return product


def _sum(terms: Sequence[int]) -> int:
    """By halves, since each addition sorts the terms of both sides."""
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else sum(terms)


def _operation(op: str, attributes: dict[str, Any]) -> Operation:
    kind = names.operations().get(op) or _refuse_name("operator", op)
    named = {"op": op} if "op" in records.annotations_of(kind) else {}
    return kind(**records.conformed_fields(kind, attributes | named))


def _size(function: Callable[..., int] | None, arguments: tuple[Any, ...]) -> int:
    if function is None:
        return Unknown.of(None, *records.conformed(arguments, tuple[str] | tuple[str, int], symbolic=False))
    if function is names.size_functions()["broadcast"]:  # which orders its arguments anew in each process
        return broadcast(*((size,) for size in records.conformed(arguments, tuple[int, ...], symbolic=True)))[0]
    hints: list[Any] = [int, int]
    if inspect.isfunction(function):
        bound = inspect.signature(function).bind(*arguments).arguments
        hints = [typing.get_type_hints(function)[name] for name in bound]
    for index, argument in enumerate(arguments):
        records.conformed(argument, hints[min(index, len(hints) - 1)], symbolic=True)
    return computed(function, *arguments)


def _refuse_name(role: str, name: str) -> NoReturn:
    raise UnsupportedError(f"the {role} {name!r} is unknown; a later Lanewise may read it")


def refuse_other_sizes(_: object) -> Graph:
    raise InvalidParameterError(
        "this model was saved with its fixed sizes worked in, so they cannot change; reshape the file that it came from"
    )
