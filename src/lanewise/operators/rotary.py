"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from lanewise.graph.dims import all_of
from lanewise.graph.dtypes import Array
from lanewise.graph.guards import require
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, apply


class Rope(Operation):
    op = "rope"
    interleaved: bool = attribute(checks.flag)

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        for table in inputs[1:]:
            checks.real("cos and sin", table)
        return super().types(inputs[:1], quantization)

    def shapes(self, x: Shape, cos: Shape, sin: Shape) -> list[Shape]:
        checks.shape("sin", sin, cos)
        leading = zip(cos[-2::-1], x[-2::-1], strict=False)
        require(
            0 < len(cos) <= len(x) and all_of((own == 1) | (own == size) for own, size in leading),
            f"all but the last axis of cos {cos} must broadcast to those of {x}",
        )
        require(2 * cos[-1] <= x[-1], f"{cos[-1]} angles need at least {2 * cos[-1]} channels, not the shape {x}")
        return [x]

    def evaluate(self, x: Array, cos: Array, sin: Array) -> Array:
        pairs, y = cos.shape[-1], x.copy()
        a, b = (
            (np.s_[..., : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2])
            if self.interleaved
            else (np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs])
        )
        y[a], y[b] = x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos
        return y


def rope(x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False, **options: Unpack[Options]) -> Result:
    """Rotate pairs of channels: (a, b) becomes (a * cos - b * sin, a * sin + b * cos).

    `cos` and `sin` end in an axis of P angles, and their other axes broadcast to those of x. Pair i is the channels
    i and P + i or, if `interleaved`, 2 * i and 2 * i + 1. Channels from 2 * P on are copied.
    """
    return apply(Rope(interleaved), [x, cos, sin], options)
