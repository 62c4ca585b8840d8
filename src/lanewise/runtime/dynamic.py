"""Graphs in which control flow, or a shape that depends on the data, splits the plan.

Python runs each such node, and plans the stage after it once for each set of shapes that it sees.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lanewise.backends import Backend
from lanewise.backends.host import Segment
from lanewise.backends.reference import evaluate
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.operation import ControlFlow, Function
from lanewise.graph.shapes import Shape, Varying, as_declared
from lanewise.runtime.partition import cut
from lanewise.runtime.stages import KEPT_SCHEDULES, Schedule, Stage


class Stages:
    def __init__(
        self, whole: Segment, backends: Mapping[Node, Backend], threads: int, compile: Callable[[Graph], Function]
    ) -> None:
        self._whole = whole
        runs = itertools.groupby(whole.nodes, lambda node: node.attributes.is_dynamic and node)
        self._parts: list[tuple[Sequence[Value], Sequence[Value], Function]] = []
        for segment in cut(whole, [list(nodes) for _, nodes in runs]):
            if (node := segment.nodes[0]).attributes.is_dynamic:
                self._parts.append((node.inputs, node.outputs, _dynamic_function(node, compile)))
            else:
                inputs = [*whole.inputs, *segment.inputs]  # attributes may depend on the graph's own
                function = _static_function(Stage(segment, backends, threads), inputs)
                self._parts.append((inputs, segment.outputs, function))
        self._last_use = {value: index for index, (inputs, _, _) in enumerate(self._parts) for value in inputs}

    def schedule(self, given: Mapping[Value, Shape]) -> Schedule:
        inputs = tuple(as_declared(given[value]) for value in self._whole.inputs)
        outputs = tuple((value.shape, value.dtype.numpy) for value in self._whole.outputs)
        return Schedule(self._run, inputs, outputs, 0, self._compute)

    def _compute(self, arrays: Sequence[Array]) -> list[Array]:
        known, outputs = dict(zip(self._whole.inputs, arrays, strict=True)), self._whole.outputs
        for index, (reads, writes, function) in enumerate(self._parts):
            results = function([known[value] if value.data is None else value.data for value in reads])
            known.update(zip(writes, results, strict=True))
            for value in reads:
                if self._last_use[value] == index and value not in outputs:
                    known.pop(value, None)
        return [known[v].copy() if v.producer and v.producer.attributes.is_dynamic else known[v] for v in outputs]

    def _run(self, *arrays: Array) -> None:
        count = len(self._whole.inputs)
        results = self._compute(arrays[:count])
        for value, buffer, result in zip(self._whole.outputs, arrays[count:], results, strict=True):
            if result.shape != buffer.shape:
                raise InvalidParameterError(f'"{value.name}" has the shape {result.shape}, not {buffer.shape}')
        for buffer, result in zip(arrays[count:], results, strict=True):
            buffer[...] = result


def _static_function(stage: Stage, inputs: Sequence[Value]) -> Function:
    @functools.lru_cache(KEPT_SCHEDULES)
    def schedule(shapes: tuple[Shape, ...]) -> Schedule:
        return stage.schedule({value: _marked(value, shape) for value, shape in zip(inputs, shapes, strict=True)})

    own = len(inputs) - len(stage.whole.inputs)
    return lambda arrays: schedule(tuple(array.shape for array in arrays)).results(arrays[own:])


def _marked(value: Value, shape: Shape) -> Shape:
    declared = value.shape or [None] * len(shape)
    return tuple(size if size == fixed else Varying(size) for size, fixed in zip(shape, declared, strict=True))


def _dynamic_function(node: Node, compile: Callable[[Graph], Function]) -> Function:
    """Native code will trust what this gives, so it is checked against what the node declared."""
    flow = node.attributes.start(compile) if isinstance(node.attributes, ControlFlow) else None

    def function(arrays: Sequence[Array]) -> list[Array]:
        try:
            results = flow(arrays) if flow else None
        except Error as error:
            raise error.within(str(node)) from None
        results = [np.asarray(result, order="C") for result in (evaluate(node, arrays) if results is None else results)]
        for value, result in zip(node.outputs, results, strict=True):
            declared = result.shape if value.shape is None else value.shape
            fits = len(declared) == result.ndim and all(
                size == fixed for size, fixed in zip(result.shape, declared, strict=True) if isinstance(fixed, int)
            )
            if result.dtype != value.dtype.numpy or not fits:
                raise InvalidParameterError(f"{node}: gave {result.dtype} {result.shape} for {value.type}")
        return results

    return function
