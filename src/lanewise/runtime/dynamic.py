"""Graphs in which control flow, or a shape that depends on the data, splits the plan.

Python runs each such node, and plans the stage after it once for each set of shapes that it sees.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lanewise.backends.host import Resources
from lanewise.backends.reference import evaluate
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.operation import ControlFlow, Function
from lanewise.graph.shapes import Shape, Varying, as_declared, conforms
from lanewise.runtime.preparation import Prepared
from lanewise.runtime.stages import Schedule, Stage, filling, planned_by_shapes


class Stages:
    def __init__(self, prepared: Prepared, resources: Resources, compile: Callable[[Graph], Function]) -> None:
        self._whole, self._resources, self._kept = prepared.whole, resources, set(prepared.whole.outputs)
        self._parts: list[tuple[Sequence[Value], Sequence[Value], Function]] = []
        for part in prepared.parts:
            if isinstance(part, Stage):
                inputs = [*self._whole.inputs, *part.whole.inputs]  # attributes may depend on the graph's own
                self._parts.append((inputs, part.whole.outputs, _static_function(part, inputs, resources)))
            else:
                self._parts.append((part.inputs, part.outputs, _dynamic_function(part, resources, compile)))
        self._last_use = {value: index for index, (inputs, _, _) in enumerate(self._parts) for value in inputs}

    def schedule(self, given: Mapping[Value, Shape]) -> Schedule:
        inputs = tuple(as_declared(given[value]) for value in self._whole.inputs)
        outputs = tuple((value.shape, value.dtype.numpy) for value in self._whole.outputs)
        return Schedule(filling(self._compute, len(inputs)), inputs, outputs, 0, self._compute)

    def _compute(self, arrays: Sequence[Array]) -> list[Array]:
        known, outputs = dict(zip(self._whole.inputs, arrays, strict=True)), self._whole.outputs
        with self._resources.budget():
            for index, (reads, writes, function) in enumerate(self._parts):
                results = function([known[value] if value.constant is None else value.data for value in reads])
                known.update(zip(writes, results, strict=True))
                for value in reads:
                    if self._last_use[value] == index and value not in self._kept:
                        known.pop(value, None)
            return [known[v].copy() if v.producer and v.producer.attributes.is_dynamic else known[v] for v in outputs]


def _static_function(stage: Stage, inputs: Sequence[Value], resources: Resources) -> Function:
    def schedule(shapes: tuple[Shape, ...]) -> Schedule:
        given = {value: _marked(value, shape) for value, shape in zip(inputs, shapes, strict=True)}
        return stage.schedule(given, resources)

    return planned_by_shapes(schedule, unread=len(inputs) - len(stage.whole.inputs))


def _marked(value: Value, shape: Shape) -> Shape:
    declared = value.shape or [None] * len(shape)
    return tuple(size if size == fixed else Varying(size) for size, fixed in zip(shape, declared, strict=True))


def _dynamic_function(node: Node, resources: Resources, compile: Callable[[Graph], Function]) -> Function:
    """Native code will trust what this gives, so it is checked against what the node declared."""
    flow = node.attributes.start(compile) if isinstance(node.attributes, ControlFlow) else None

    def function(arrays: Sequence[Array]) -> list[Array]:
        start = time.perf_counter()
        try:
            results = flow(arrays) if flow else None
        except Error as error:
            raise error.within(str(node)) from None
        results = [np.asarray(result, order="C") for result in (evaluate(node, arrays) if results is None else results)]
        if len(results) != len(node.outputs):
            raise InvalidParameterError(f"{node}: gave {len(results)} results, not {len(node.outputs)}")
        for value, result in zip(node.outputs, results, strict=True):
            if result.dtype != value.dtype.numpy or not conforms(result.shape, value.shape):
                raise InvalidParameterError(f"{node}: gave {result.dtype} {result.shape} for {value.type}")
        if resources.log is not None and not flow:  # the nodes of control flow's graphs log themselves
            ends = zip((*node.inputs, *node.outputs), (*arrays, *results), strict=True)
            resources.record([node], "reference", start, {value: array.shape for value, array in ends})
        return results

    return function
