"""The names that a file may hold. Each is looked up here, and nothing that a file names is imported."""

from __future__ import annotations

import functools
import importlib
import operator
import pkgutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lanewise import operators
from lanewise.formats.deferred import Recipe
from lanewise.graph.operation import Operation
from lanewise.graph.unported import SIZE_FUNCTIONS

DOMAIN = "lanewise"
VERSION = 1
NOTICE = "Open with lanewise.load. CRC-32: "

INPUT, CONSTANT, VARIABLE, ASSIGN, OUTPUT, SIZE, FIXED = (
    f"graph.{role}" for role in ("input", "constant", "variable", "assign", "output", "size", "fixed")
)
RESULT, GRAPHS = "node.quantization", "node.graphs"

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    **{name: getattr(operator, name) for name in ("mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **{
        f"float_{name}": getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "fmod", "sqrt", "rint")
    },
    **{f"float_{name}": getattr(np, name) for name in ("minimum", "maximum", "positive", "negative", "floor", "ceil")},
}


def size_functions() -> dict[str, Callable[..., Any]]:
    _import_operators()
    return _BUILT_IN | SIZE_FUNCTIONS


def operation_classes() -> list[type[Operation]]:
    """Those of this package. A file cannot reach a class of the program that reads it."""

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


def recipes() -> dict[str, type[Recipe]]:
    _import_operators()
    return {kind.format: kind for kind in Recipe.__subclasses__() if hasattr(kind, "format")}


def seal(pieces: Iterable[bytes | memoryview]) -> str:
    """The model's doc string, given the bytes of its graph and of its metadata."""
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return f"{NOTICE}{checksum:08x}"


@functools.cache
def _import_operators() -> None:
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    list(importlib.import_module("lanewise.formats.tflite.converters").families())
