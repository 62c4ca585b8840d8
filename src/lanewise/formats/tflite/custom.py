"""Custom operators that the program has registered. Their options are a FlexBuffer, which maps names to values."""

from __future__ import annotations

import functools
import struct
from typing import Any

from flatbuffers import flexbuffers

from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.tflite.call import Call, Converter
from lanewise.graph.graph import Value
from lanewise.operators.custom import DEFINITIONS, Definition, add_custom

# Vectors may share their elements, so a few bytes can describe a tree that is exponential in their number.
_VALUES_PER_BYTE = 16


def converters() -> dict[str, Converter]:
    return {f"custom {name!r}": functools.partial(_convert, entry) for name, entry in DEFINITIONS.items()}


def _convert(definition: Definition, call: Call) -> tuple[Value, ...]:
    count = max((index + 1 for index in range(len(call.operator.inputs)) if call.has(index)), default=0)
    if not all(map(call.has, range(count))):
        raise UnsupportedError("omitting any but the last inputs of a custom operator is not supported")
    inputs = [call.tensors.value(call.index(index)) for index in range(count)]
    return add_custom(definition, inputs, _options(call.operator.custom_options), name=call.name)


def _options(content: bytes) -> dict[str, Any]:
    allowance = _VALUES_PER_BYTE * len(content)

    def plain(reference: Any) -> Any:
        nonlocal allowance
        if (allowance := allowance - 1) < 0:
            raise ValueError("they describe far more than they hold")
        if reference.IsMap:
            keys, values = reference.AsMap.Keys, reference.AsMap.Values
            return {keys[index].AsKey: plain(values[index]) for index in range(len(values))}
        if reference.IsVector or reference.IsTypedVector or reference.IsFixedTypedVector:
            kind = "AsVector" if reference.IsVector else "AsTypedVector" if reference.IsTypedVector else None
            vector = getattr(reference, kind or "AsFixedTypedVector")
            return [plain(vector[index]) for index in range(len(vector))]
        value = bytes(reference.AsBlob) if reference.IsBlob else reference.Value
        allowance -= len(value) if isinstance(value, (str, bytes)) else 0
        return value

    try:
        options = plain(flexbuffers.GetRoot(content)) if content else {}
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error) as error:
        raise ModelFormatError(f"its custom options are not a FlexBuffer ({error})") from None
    if not isinstance(options, dict):
        raise ModelFormatError("its custom options are not a FlexBuffer map")
    return options
