"""Nodes whose converter needs what only a run can tell, such as the numbers of a shape that is an input.

Such a node becomes a graph of its own during the run. The inputs that the converter asks about are constants there,
or have fixed shapes, and the compiled graph is kept for the next run that gives the same answers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanewise.errors import InvalidParameterError, ModelFormatError, UnsupportedError
from lanewise.formats.onnx.call import Call, Need, NeedsRun
from lanewise.formats.onnx.scope import Entry, Scope
from lanewise.formats.onnx.table import Converter
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Value, add_node
from lanewise.graph.operation import Function
from lanewise.graph.shapes import MAX_RANK
from lanewise.graph.tensors import TensorType
from lanewise.operators.control_flow import Compile, Declared

_KEPT_GRAPHS = 32


class _Recipe:
    """How to make one node's graph. It holds nothing of the graph that the node was in."""

    def __init__(self, call: Call, convert: Callable[[Call], Sequence[Entry | None]], first: NeedsRun) -> None:
        scope, names = call.scope, dict.fromkeys(filter(None, call.node.inputs))
        values = {name: scope.value(name) for name in names}
        self.node, self._convert, self._library, self._opsets = call.node, convert, scope.library, scope.opsets
        self._constants = {name: (scope.numbers(v), v.dtype) for name, v in values.items() if scope.is_constant(v)}
        self.fed = {name: value.type for name, value in values.items() if name not in self._constants}
        self.first_needs = self.widened((Need.RANK,) * len(self.fed), first)

    def widened(self, needs: tuple[Need, ...], more: NeedsRun) -> tuple[Need, ...]:
        name = self.node.inputs[more.index]
        return tuple(max(need, more.need) if fed == name else need for fed, need in zip(self.fed, needs, strict=True))

    def graph(self, facts: Sequence[Any]) -> Graph:
        scope = Scope(self._library, self._opsets)
        for name, (array, dtype) in self._constants.items():
            scope.define(name, scope.constant(array, dtype, name))
        for (name, type), (shape, data) in zip(self.fed.items(), facts, strict=True):
            if data is None:
                scope.define(name, scope.graph.input(f"input {name}", shape, type.dtype))
            else:
                scope.define(name, scope.constant(np.frombuffer(data, type.dtype.numpy).reshape(shape), name=name))
        for name, entry in zip(self.node.outputs, self._convert(Call(scope, self.node)), strict=True):
            if entry is not None:
                scope.graph.output(f"output {name}", scope.as_value(entry))
        return scope.graph


def _fact(array: Array, type: TensorType, need: Need) -> Hashable:
    """The shape to declare for an input, and its bytes if it is to be a constant."""
    if need == Need.RANK:
        return (None,) * array.ndim if type.shape is None else type.shape, None
    return array.shape, array.tobytes() if need == Need.NUMBERS else None


@dataclass(frozen=True)
class Deferred(Declared):
    op = "deferred"
    op_type: str
    recipe: _Recipe = field(repr=False)

    def start(self, compile: Compile) -> Function:
        recipe, learnt = self.recipe, self.recipe.first_needs
        compiled = functools.lru_cache(_KEPT_GRAPHS)(lambda facts: compile(recipe.graph(facts)))

        def run(arrays: Sequence[Array]) -> list[Array]:
            nonlocal learnt
            needs = learnt
            while True:
                try:
                    function = compiled(tuple(map(_fact, arrays, recipe.fed.values(), needs)))
                except NeedsRun as more:
                    if (wider := recipe.widened(needs, more)) == needs:
                        raise UnsupportedError(f"{self.op_type} cannot be converted for these inputs") from None
                    learnt = needs = wider
                except ModelFormatError as error:  # the numbers at fault are the caller's now
                    raise InvalidParameterError(str(error)) from None
                else:
                    return function([array for array, need in zip(arrays, needs, strict=True) if need < Need.NUMBERS])

        return run


def defer(
    call: Call, converter: Converter, convert: Callable[[Call], Sequence[Entry | None]], reason: NeedsRun
) -> list[Value | None]:
    """Add a node that does `convert` during the run. Gives a value for each output that is wanted."""
    recipe = _Recipe(call, convert, reason)
    types = tuple(_result_type(call, converter, index) for index in range(call.output_count) if call.wants(index))
    inputs = [call.scope.value(name) for name in recipe.fed]
    results = iter(add_node(call.graph, Deferred(types, call.op_type, recipe), inputs).outputs)
    return [next(results) if name else None for name in call.node.outputs]


def _result_type(call: Call, converter: Converter, index: int) -> TensorType:
    """Files often declare the sizes of one sample run, so only the declared rank is believed."""
    declared = call.scope.declared().get(call.node.outputs[index])
    dtype: Any = declared and declared.dtype
    rank = None
    if not dtype:
        dtype = converter.dtypes(call)[index] if converter.dtypes else call.dtype(0)
    with contextlib.suppress(NeedsRun):
        rank = converter.rank(call) if converter.rank else None
    if rank is None and declared and declared.shape:
        rank = len(declared.shape)
    return TensorType(dtype, shape=None if rank is None else (None,) * min(rank, MAX_RANK + 1))
