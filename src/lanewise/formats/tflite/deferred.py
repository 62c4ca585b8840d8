"""Operators that are converted during the run (see `formats.deferred`)."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.errors import UnsupportedError
from lanewise.formats.deferred import Deferred, NeedsRun, Recipe
from lanewise.formats.tflite import schema
from lanewise.formats.tflite.call import Call, Converter
from lanewise.formats.tflite.scope import Reading, Scope
from lanewise.formats.tflite.tensors import Tensors
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Value, add_node
from lanewise.graph.tensors import cast_within_kind

_opened: weakref.WeakValueDictionary[int, schema.Model] = weakref.WeakValueDictionary()
"""The files that saved recipes share, by the `id` of the array, which each model keeps alive."""


class _Recipe(Recipe):
    format = "tflite"

    def __init__(self, call: Call, converter: Converter, first: NeedsRun) -> None:
        scope, tensors = call.scope, call.tensors
        self._model, self._name = scope.reading.model, call.name
        self._subgraph, self._operator, self._converter = tensors.subgraph, call.operator, converter
        values = {index: tensors.value(index) for index in call.operator.inputs if index != schema.OMITTED}
        known = {index: value for index, value in values.items() if scope.is_constant(value)}
        self._constants = {i: (scope.numbers(v), v.type) for i, v in known.items() if not tensors.is_in_file(i)}
        super().__init__(call.operator.inputs, {i: v.type for i, v in values.items() if i not in known}, first)

    def source(self) -> dict[str, Any]:
        """An operator's options and subgraphs may lie anywhere in a FlatBuffer, so this holds all of it."""
        place = self._model.subgraphs.index(self._subgraph), self._subgraph.operators.index(self._operator)
        content = np.frombuffer(self._model.content, np.uint8)
        return {"content": content, "place": place, "name": self._name, "constants": tuple(self._constants.items())}

    def restore(self, content: Array, place: tuple[int, int], name: str, constants: Sequence[Any]) -> None:
        from lanewise.formats.tflite.conversion import converter_of  # which imports this module

        self._model = _opened.get(id(content)) or _opened.setdefault(id(content), schema.Model.root(content.data))
        self._name = name
        self._subgraph = schema.entry(self._model.subgraphs, place[0], "subgraph")
        self._operator = schema.entry(self._subgraph.operators, place[1], "operator")
        self._converter = converter_of(self._model, self._operator)
        self._constants = {index: (cast_within_kind(array, type.dtype), type) for index, (array, type) in constants}

    def graph(self, facts: Sequence[Any]) -> Graph:
        scope = Scope(Reading(self._model))
        tensors = Tensors(scope, self._subgraph)
        constants = {index: scope.literal(*constant) for index, constant in self._constants.items()}
        for index, value in (constants | self.feed(scope.graph, facts)).items():
            tensors.bind(index, value)
        Call(tensors, self._operator, self._name).convert(self._converter)
        for index in self._operator.outputs:
            scope.graph.output(f"output {index}", tensors.value(index))
        return scope.finish()


def defer(kind: str, converter: Converter, reason: NeedsRun, call: Call) -> Sequence[Value]:
    """Add a node that does the conversion during the run."""
    tensors, inputs = call.tensors, [call.argument(at) for at in range(len(call.operator.inputs)) if call.has(at)]
    if not all(isinstance(value, Value) for value in inputs) or any(map(tensors.is_variable, call.operator.inputs)):
        what = f"the {reason.role} must be constant" if reason.role else f"input {reason.index} must have a fixed shape"
        raise UnsupportedError(f"{what} in an operator with state")
    call.scope.reading.relies_on_sizes = True
    recipe = _Recipe(call, converter, reason)
    operation = Deferred(tuple(map(tensors.expected_type, call.operator.outputs)), kind, recipe)
    return add_node(call.scope.graph, operation, list(map(tensors.value, recipe.fed)), name=call.name).outputs
