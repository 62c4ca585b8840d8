"""One operator of the file, as its converter sees it.

A converter asks for what it needs: an input's rank, its sizes or its numbers. Sizes, and numbers that become sizes,
may be formulas. If only a run can tell any other answer, the question raises `NeedsRun`, and the same converter is
called again during the run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from lanewise.errors import ModelFormatError
from lanewise.formats.deferred import Need, NeedsRun
from lanewise.formats.malformed import guarded
from lanewise.formats.tflite import schema
from lanewise.formats.tflite.options import BuiltinOptions, OtherOptions
from lanewise.formats.tflite.scope import Argument
from lanewise.formats.tflite.tensors import Tensors
from lanewise.graph.dims import Size, is_computable, is_fixed, surely
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.lazy import Data, elements
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.operators.calls import Options

Kind = TypeVar("Kind", bound=BuiltinOptions)
OtherKind = TypeVar("OtherKind", bound=OtherOptions)

Converter: TypeAlias = Callable[["Call"], Value | Sequence[Argument]]
"""Adds the nodes for one operator, and gives the value of each of its outputs."""


class Call:
    """Inputs are asked for by position."""

    def __init__(self, tensors: Tensors, operator: schema.Operator, fallback_name: str) -> None:
        self.tensors, self.operator, self.scope = tensors, operator, tensors.scope
        self.name = (tensors.declaration(operator.outputs[0]).name if operator.outputs else "") or fallback_name
        self._inputs_known = 0

    def convert(self, converter: Converter) -> None:
        nodes = self.scope.graph._nodes
        first = len(nodes)
        converted, inputs, outputs = guarded(converter, self), self.operator.inputs, self.operator.outputs
        results = [converted] if isinstance(converted, Value) else converted
        if any(index != schema.OMITTED for index in inputs[self._inputs_known :]):
            raise ModelFormatError(f"takes {self._inputs_known} input(s), not {len(inputs)}")
        if len(results) != len(outputs):
            raise ModelFormatError(f"gives {len(results)} output(s), not {len(outputs)}")
        folded, added = self.scope.folded(nodes[first:], results), set(nodes[first:])
        for index, value in zip(outputs, folded, strict=True):
            if isinstance(value, Value) and value.producer in added:
                value.name = self.tensors.declaration(index).name or value.name
            self.tensors.write(index, value)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The tensor index of each, and at least one."""
        if not self.operator.outputs:
            raise ModelFormatError("has no outputs")
        return self.operator.outputs

    @property
    def output_type(self) -> TensorType:
        """The declared type of the first output, without a shape."""
        return self.tensors.type(self.outputs[0])

    @property
    def result(self) -> Options:
        """The keywords for the node that computes the output: its name, and the declared quantization."""
        return {"name": self.name, "quantization": self.output_type.quantization}

    def options(self, kind: type[Kind]) -> Kind:
        """As in LiteRT, options that are absent or of another kind have their defaults."""
        table = self.operator.builtin_options
        return table.viewed_as(kind) if table and self.operator.builtin_options_type == kind.tag else kind()

    def other_options(self, kind: type[OtherKind]) -> OtherKind:
        """Options from the schema's second union, which have no defaults."""
        if (table := self.operator.builtin_options_2) is None or self.operator.builtin_options_2_type != kind.tag:
            raise ModelFormatError("has no options of its own kind")
        return table.viewed_as(kind)

    def has(self, position: int) -> bool:
        self._inputs_known = max(self._inputs_known, position + 1)
        return position < len(self.operator.inputs) and self.operator.inputs[position] != schema.OMITTED

    def index(self, position: int) -> int:
        """The tensor index of a required input."""
        if not self.has(position):
            raise ModelFormatError(f"input {position} is missing")
        return self.operator.inputs[position]

    def input(self, position: int) -> Value:
        """An input, whose rank is known."""
        if (value := self.tensors.value(self.index(position))).sizes is None:
            raise NeedsRun(position, Need.RANK)
        return value

    def argument(self, position: int) -> Argument:
        """An input of any rank, or a resource."""
        return self.tensors.argument(self.index(position))

    def arguments(self) -> list[Argument]:
        return [self.argument(position) for position in range(len(self.operator.inputs))]

    def shape(self, position: int, *, fixed: bool = False) -> Shape:
        """An input's sizes, fit to be attributes. They may be formulas, unless they are asked for as `fixed`."""
        sizes: Shape = self.input(position).sizes
        if fixed and not is_fixed(*sizes):
            raise NeedsRun(position, Need.SHAPE)
        if not all(map(is_computable, sizes)):
            raise NeedsRun(position, Need.RANK)
        self.scope.reading.relies_on_sizes = True
        self.scope.note_natural(*sizes)
        return sizes

    def inputs(self) -> list[Value]:
        """All of them, and at least one."""
        return [self.input(position) for position in range(len(self.operator.inputs) or 1)]

    def assign(self, position: int, value: Value) -> None:
        """Give an input that is a variable tensor its next value."""
        self.tensors.assign(self.index(position), value)

    def constant(self, position: int, role: str) -> Array:
        """The elements of an input that becomes an attribute."""
        return elements(self.stored(position, role))

    def stored(self, position: int, role: str) -> Data:
        """`constant`, for weights that are passed on: many numbers are not read yet."""
        if not self.scope.is_constant(value := self.input(position)):
            raise NeedsRun(position, Need.NUMBERS, role)
        return self.scope.stored(value)

    def integers(self, position: int, role: str, count: int | None = None) -> list[int]:
        """An input's integers, flattened."""
        self._check_integers(position, role, count)
        return list(self.constant(position, role).ravel().tolist())

    def sizes(self, position: int, role: str, count: int | None = None) -> list[Size]:
        """Like `integers`, for an attribute that may hold formulas. Those from data may be any integer."""
        self._check_integers(position, role, count)
        return self.formulas(position, role, count)

    def size(self, position: int, role: str) -> Size:
        return self.sizes(position, role, count=1)[0]

    def formulas(self, position: int, role: str, count: int | None = None) -> list[Any]:
        """An input's elements, flattened: numbers, or else `Dim`s or `Real`s."""
        if (symbolic := self.scope.symbolic(value := self.input(position))) is not None:
            return list(symbolic.flat)
        if (elements := self.scope.formulas(value, count)) is None:
            raise NeedsRun(position, Need.NUMBERS if is_fixed(*value.sizes) else Need.SHAPE, role)
        if count not in (None, len(elements)):  # another operator has read it as a different number of them
            raise ModelFormatError(f"the {role} must be {count} number(s), not {len(elements)}")
        return list(elements)

    def _check_integers(self, position: int, role: str, count: int | None) -> None:
        value = self.input(position)
        if not value.dtype.is_integer or (count is not None and surely(math.prod(value.sizes) != count)):
            wanted = "integers" if count is None else f"{count} integer(s)"
            raise ModelFormatError(f"the {role} must be {wanted}, not {value.dtype} {value.shape}")

    def integer(self, position: int, role: str) -> int:
        return self.integers(position, role, count=1)[0]
