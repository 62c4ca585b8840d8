"""Elementwise work inside any kernel: loading operands, applying formulas and storing the result.

A kernel names an element by a `row` (a pixel, for images) and a `Span` of the columns (channels) in it.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from lanewise.operators.formulas import FORMULAS
from lanewise.simd import maths
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.numbers import convert, round_and_offset, truncate
from lanewise.simd.primitives import at_least, at_most, cast, round_away, select
from lanewise.simd.types import Type, f32, i32
from lanewise.simd.values import Number, Size, Value


class Scaling(NamedTuple):
    """A quantization. `low` and `high` are the limits of what is stored, less the zero point."""

    scale: Number | None
    """None where numbers are counted in steps already, and are never NaN."""
    zero_point: Number
    low: Number
    high: Number


class Format(NamedTuple):
    """How numbers are stored."""

    type: Type
    scaling: Scaling | None = None
    rounding: Literal["half_even", "half_away", "cast", "bool"] = "half_even"
    """How a number that the type does not have is stored."""

    def decode(self, stored: Value, compute: Type = f32) -> Value:
        number = convert(stored, compute)
        if not self.scaling:
            return number
        steps = number - self.scaling.zero_point
        return steps if self.scaling.scale is None else steps * self.scaling.scale

    def encode(self, number: Value) -> Value:
        if self.rounding == "bool":
            return cast(number.differs(0), self.type)
        if self.rounding == "cast":
            return truncate(number, self.type)
        if self.scaling and self.scaling.scale is not None:
            number = select(number.differs(number), 0.0, number) / self.scaling.scale
        if self.rounding == "half_away":
            number = round_away(number)
        if not self.scaling:
            return convert(number, self.type)
        _, zero_point, low, high = self.scaling
        offset = cast(number.k.as_value(zero_point, f32), i32)
        return round_and_offset(number, low, high, offset, self.type)


class Operand(NamedTuple):
    """A tensor as rows that are `pitch` elements apart. A `step` of 0 broadcasts one element along each row."""

    pointer: Pointer
    format: Format
    pitch: Size
    step: int = 1
    columns: Size | None = None
    """If set, the rows have only this many columns, and read as zero beyond."""

    def moved(self, elements: Size) -> Operand:
        return self._replace(pointer=self.pointer + elements)

    def row(self, row: Size) -> Pointer:
        return self.pointer if self.pitch == 0 else self.pointer + row * self.pitch

    def load(self, row: Size, span: Span, compute: Type = f32) -> Value:
        if self.columns is not None:
            used = at_most(at_least(self.columns - span.start, 0), span.lanes if span.used is None else span.used)
            if used == 0:
                return self.pointer.base.k.constant(0, compute, span.lanes)  # type: ignore[no-any-return]
            span = span._replace(used=None if used == span.lanes else used)
        return self.format.decode(self.row(row)[span if self.step else 0], compute).broadcast(span.lanes)

    def store(self, row: Size, span: Span, number: Value) -> None:
        self.row(row)[span] = self.format.encode(number)


class Instruction(NamedTuple):
    """One node. With no `formula` it passes its operand on."""

    formula: str | None
    operands: tuple[int, ...]
    """Indices into the values so far: the kernel's own if it has one, the operands, and the earlier results."""
    parameters: tuple[Any, ...]
    rounded_to: Format | None
    """The type that the graph gives this intermediate result, where that is coarser than float32."""


class Expression(NamedTuple):
    """What becomes of a kernel's values, or all that an elementwise kernel does."""

    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    result: Operand
    compute: Type = f32

    def finish(self, row: Size, span: Span, own: Value | None = None) -> None:
        values = [] if own is None else [own]
        values += [operand.load(row, span, self.compute) for operand in self.operands]
        for formula, operands, parameters, rounded_to in self.instructions:
            given = [values[index] for index in operands]
            value = FORMULAS[formula](maths, *given, *parameters) if formula else given[0]
            values.append(rounded_to.decode(rounded_to.encode(value)) if rounded_to else value)
        self.result.store(row, span, values[-1])

    def moved(self, rows: int, columns: int) -> Expression:
        """The expression for a kernel whose first element is that one of the whole."""

        def move(operand: Operand) -> Operand:
            rest = None if operand.columns is None else operand.columns - columns
            return operand.moved(rows * operand.pitch + columns * operand.step)._replace(columns=rest)

        return self._replace(operands=tuple(map(move, self.operands)), result=move(self.result))
