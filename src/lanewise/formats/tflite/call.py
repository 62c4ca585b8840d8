"""One operator of the file, as its converter sees it.

A converter asks for what it needs: an input's rank, its sizes or its numbers. If only a run can tell, the question
raises `NeedsRun`, and the same converter is called again during the run, when it has an answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from lanewise.errors import ModelFormatError
from lanewise.formats.deferred import Need, NeedsRun
from lanewise.formats.malformed import guarded
from lanewise.formats.tflite import schema
from lanewise.formats.tflite.options import BuiltinOptions
from lanewise.formats.tflite.scope import Argument
from lanewise.formats.tflite.tensors import Tensors
from lanewise.graph.dims import is_computable, is_fixed
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.lazy import Data, elements
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.operators.calls import Options

Kind = TypeVar("Kind", bound=BuiltinOptions)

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
        """An input's sizes, fit to be attributes. They may be symbolic, unless they are asked for as `fixed`."""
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
        return self._listed(position, self.constant(position, role), role, count)

    def sizes(self, position: int, role: str, count: int | None = None) -> list[int]:
        """Like `integers`, for an attribute that may hold symbolic sizes."""
        symbolic = self.scope.symbolic(self.input(position))
        return self._listed(position, self.constant(position, role) if symbolic is None else symbolic, role, count)

    def _listed(self, position: int, data: Array, role: str, count: int | None) -> list[int]:
        if not (dtype := self.input(position).dtype).is_integer or count not in (None, data.size):
            wanted = "integers" if count is None else f"{count} integer(s)"
            raise ModelFormatError(f"the {role} must be {wanted}, not {dtype} {data.shape}")
        return list(data.ravel().tolist())

    def integer(self, position: int, role: str) -> int:
        return self.integers(position, role, count=1)[0]
