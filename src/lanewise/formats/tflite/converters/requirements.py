"""Checks of the feeds that LiteRT refuses, and for which `lanewise.ops` would give numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lanewise.errors import ModelFormatError
from lanewise.formats.tflite.call import Call
from lanewise.graph.dims import is_computable, is_fixed
from lanewise.graph.graph import Value
from lanewise.operators import logic
from lanewise.operators.assertions import require_size
from lanewise.operators.regions import element_of


def _compared_with_zero(call: Call, position: int, relation: Callable[..., Value], message: str) -> Value:
    x = call.input(position)
    if call.scope.symbolic(x) is not None:  # a check would hide the sizes from the shapes that follow from them
        return x
    has_one_scale = x.quantization and x.quantization.axis is None
    zero = call.scope.literal(np.asarray(element_of(x.type, 0)), x.type) if has_one_scale else 0
    return call.scope.require(x, relation(x, zero), message)


def not_negative(call: Call, position: int, role: str) -> Value:
    """An input that must hold no negative number."""
    return _compared_with_zero(call, position, logic.greater_equal, f"the {role} must not be negative")


def divisor(call: Call) -> Value:
    """The second input, which must hold no zero."""
    return _compared_with_zero(call, 1, logic.not_equal, "division by zero")


def with_size(call: Call, x: Value, axis: int, least: int, most: int | None, message: str) -> Value:
    """`x`, whose size along `axis` must be from `least` to `most`, as far as the inputs' shapes tell those."""
    if not (is_computable(least) and is_computable(most)):
        return x
    checked = require_size(x, axis, least, most, message)
    call.scope.reading.relies_on_sizes |= not is_fixed(least, most or 0) and checked is not x
    return checked


def with_leading_sizes(call: Call, x: Value, sizes: Sequence[int], message: str) -> Value:
    """`x`, whose shape must start with these sizes, and not merely broadcast to them."""
    if len(x.sizes) < len(sizes):
        raise ModelFormatError(f"{message}: the shape {x.shape} has fewer than {len(sizes)} axes")
    for axis, size in enumerate(sizes):
        x = with_size(call, x, axis, size, size, message)
    return x
