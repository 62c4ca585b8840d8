"""Custom operators that the program has registered. Their options are a FlexBuffer, which maps names to values."""

from __future__ import annotations

import functools

from lanewise.errors import UnsupportedError
from lanewise.formats.tflite.call import Call, Converter
from lanewise.formats.tflite.flexbuffer import read_map
from lanewise.graph.graph import Value
from lanewise.operators.custom import DEFINITIONS, Definition, add_custom


def converters() -> dict[str, Converter]:
    return {f"custom {name!r}": functools.partial(_convert, entry) for name, entry in DEFINITIONS.items()}


def _convert(definition: Definition, call: Call) -> tuple[Value, ...]:
    count = max((index + 1 for index in range(len(call.operator.inputs)) if call.has(index)), default=0)
    if not all(map(call.has, range(count))):
        raise UnsupportedError("omitting any but the last inputs of a custom operator is not supported")
    inputs = [call.tensors.value(call.index(index)) for index in range(count)]
    return add_custom(definition, inputs, read_map(call.operator.custom_options, "custom options"), name=call.name)
