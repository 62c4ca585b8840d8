"""The names that a file may hold. Each is looked up here, and nothing that a file names is imported."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Iterable, Iterator
from typing import NoReturn

from lanewise import on_demand, operators
from lanewise.cache import digests
from lanewise.errors import UnsupportedError
from lanewise.formats.importing.deferred import DeferredNode
from lanewise.formats.onnx.wire import Message
from lanewise.graph.operation import Operation
from lanewise.graph.source import Bytes

DOMAIN = "lanewise"
VERSION = 2
NOTICE = "Open with lanewise.load. CRC-32: "

INPUT, CONSTANT, VARIABLE, ASSIGN, OUTPUT, SIZE, FIXED = (
    f"graph.{role}" for role in ("input", "constant", "variable", "assign", "output", "size", "fixed")
)
RESULT, GRAPHS = "node.quantization", "node.graphs"
SYMBOL = "symbol"
"""The operation of a `graph.size` that a node writes."""


def is_saved(content: Bytes) -> bool:
    """Whether an ONNX file is one of ours. There are two signs, since either may be damaged."""
    model = Message(content)
    return version_of(model) is not None or model.text(6).startswith(NOTICE)


def version_of(model: Message) -> int | None:
    return next((entry.integer(2) for entry in model.messages(8) if entry.text(1) == DOMAIN), None)


def refuse(role: str, name: str) -> NoReturn:
    raise UnsupportedError(f"the {role} {name!r} is unknown; a later Lanewise may read it")


def operation_classes() -> list[type[Operation]]:
    """The operator classes of this package. A file cannot reach a class of the program that reads it."""

    def below(base: type[Operation]) -> Iterator[type[Operation]]:
        for kind in base.__subclasses__():
            yield kind
            yield from below(kind)

    _import_operators()
    return [kind for kind in dict.fromkeys(below(Operation)) if kind.__module__.startswith("lanewise.")]


def names_of(kind: type[Operation]) -> tuple[str, ...]:
    """Every `op` that an instance of this very class may have."""
    own = vars(kind)
    return tuple(own.get("names", (own["op"],) if isinstance(own.get("op"), str) else ()))


@functools.cache
def operations() -> dict[str, type[Operation]]:
    return {name: kind for kind in operation_classes() for name in names_of(kind)}


def deferred_class(format: str) -> type[DeferredNode]:
    """The class of a source format's deferred nodes. Only that format's importer is imported."""
    if format == "onnx":
        from lanewise.formats.onnx.conversion import OnnxDeferredNode

        return OnnxDeferredNode
    if format == "tflite":
        from lanewise.formats.tflite.deferred import TfliteDeferredNode

        return TfliteDeferredNode
    refuse("source format", format)


def seal(pieces: Iterable[bytes | memoryview]) -> str:
    """The model's doc string, given the bytes of its graph and of its metadata."""
    return NOTICE + digests.crc32(pieces)


@functools.cache
def _import_operators() -> None:
    for module in pkgutil.iter_modules(operators.__path__):
        on_demand.resolve(operators.__name__, module.name)
