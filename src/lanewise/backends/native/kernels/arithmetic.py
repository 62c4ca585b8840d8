"""What a number format changes in a product: how weights load, how a step multiplies, and how sums end.

Inputs are float32, one to a step, or int16, a pair to a step. A *row* of packed weights has one lane for each output
channel: a float, or a 32-bit word of integer fields for several steps. For pairs, each half of the word holds one
member of each pair, with the first step in its low bits.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.simd.dots import add_pair_products, signed_field
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.numbers import convert
from lanewise.simd.primitives import bitcast, cast, fma
from lanewise.simd.types import Type, f32, i16, i32
from lanewise.simd.values import Size, Value


class Arithmetic(NamedTuple):
    inputs: Type
    bits: int | None = None
    """Of one integer weight."""
    totals: Type | None = None
    """Where one sum cannot take all the steps: what gathers the partial ones. int64 for range, or float32 for
    weights with a scale to each block."""

    @property
    def sums(self) -> Type:
        return i32 if self.inputs is i16 else f32

    @property
    def step(self) -> int:
        """The inputs that one step takes."""
        return 2 if self.inputs is i16 else 1

    @property
    def row(self) -> int:
        """The inputs that one row of weights serves."""
        return 32 // self.bits if self.bits else 1

    def load_weights(self, row: Pointer, span: Span, step: int) -> Value:
        if self.bits is None:
            return convert(row[span], f32)
        if self.inputs is i16:
            return signed_field(bitcast(row[span], i16), step, self.bits)
        return cast(signed_field(row[span], step, self.bits), f32)

    def load_input(self, at: Pointer, lanes: int) -> Value:
        return bitcast(at.to(self.sums)[0].broadcast(lanes), self.inputs)

    def multiply_add(self, total: Value, x: Value, weights: Value) -> Value:
        return add_pair_products(total, x, weights) if self.inputs is i16 else fma(x, weights, total)


class Rescaling(NamedTuple):
    """From a finished sum to what the expression takes: `(sum + before) * scales * row_scales + after`.

    Each term may be absent. All but `row_scales` are float32 by channel, padded to whole vectors. Every operation
    rounds, as `operators.product_formats` prescribes. With no terms, a sum keeps its type.
    """

    before: Pointer | None = None
    scales: Pointer | None = None
    after: Pointer | None = None
    row_scales: Pointer | None = None
    rows_per_scale: Size = 1

    def apply(self, total: Value, row: Size, span: Span) -> Value:
        if not (self.before or self.scales or self.after or self.row_scales):
            return total
        channels, value = Span(span.start, span.lanes), cast(total, f32)
        if self.before:
            value += self.before[channels]
        if self.scales:
            value *= self.scales[channels]
        if self.row_scales:
            value *= self.row_scales[row // self.rows_per_scale]
        return value + self.after[channels] if self.after else value
