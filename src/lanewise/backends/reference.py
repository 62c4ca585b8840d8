"""The back end that runs every operator, with NumPy in float64. It is the oracle, and slow."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from lanewise import limits
from lanewise.backends.host import HostBackend, Plan, Program, Resources, Segment
from lanewise.backends.protocol import Support
from lanewise.errors import Error, OutOfMemoryError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value, apply_shape_rule, consumers, copy_node
from lanewise.graph.inference import Shapes
from lanewise.graph.lazy import Data, derive, elements
from lanewise.graph.operation import Movement
from lanewise.graph.shapes import element_count, is_complete

_MOST_LAZY_RESULTS = 4
"""A node is computed again for each result that is put off."""


def evaluate(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The results of one node."""
    try:
        with np.errstate(all="ignore"):
            results = node.attributes.reference(arrays, [v.type for v in node.inputs], [v.type for v in node.outputs])
            return list(map(np.asarray, results))
    except Error as error:
        raise error.within(str(node)) from None
    except MemoryError as error:
        raise OutOfMemoryError(f"{node}: {error}") from None


def fold(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The results of a node on constants, which are charged for first, as far as their shapes are known."""
    if not all(is_complete(value.shape) for value in node.inputs):  # the shape rule has been waiting for these sizes
        try:
            apply_shape_rule(node.attributes, [array.shape for array in arrays])
        except Error as error:
            raise error.within(str(node)) from None
    limits.check_room(_working_bytes(node, declared_size), f"computing {node}")
    limits.charge(sum(declared_size(value) * value.dtype.itemsize for value in node.outputs), f"the result of {node}")
    return evaluate(node, arrays)


def fold_lazily(node: Node, constants: Sequence[Data]) -> list[Data]:
    """`fold`, with large results computed only when they are read. Whoever keeps one is charged for it."""
    if len(node.outputs) > _MOST_LAZY_RESULTS or not all(is_complete(v.shape) for v in (*node.inputs, *node.outputs)):
        return [np.asarray(result, order="C") for result in fold(node, list(map(elements, constants)))]
    limits.check_room(_working_bytes(node, declared_size), f"computing {node}")
    alone = Graph()  # the node itself would keep its whole graph alive
    node = copy_node(alone, node, [Value(alone, operand.name, operand.type) for operand in node.inputs])
    return [
        derive(functools.partial(_result, node, index), *constants, shape=value.shape, dtype=value.dtype.numpy)
        for index, value in enumerate(node.outputs)
    ]


def _result(node: Node, index: int, *arrays: Array) -> Array:
    return np.asarray(evaluate(node, arrays)[index], order="C")


def declared_size(value: Value) -> int:
    return math.prod(size for size in value.shape or () if isinstance(size, int))


def _working_bytes(node: Node, size_of: Callable[[Value], int]) -> int:
    """Roughly: the results, and unless it only moves bits, the operands and the results in float64."""
    results = sum(size_of(value) * value.dtype.itemsize for value in node.outputs)
    widened = () if isinstance(node.attributes, Movement) else (*node.inputs, *node.outputs)
    return results + 8 * sum(map(size_of, widened))


class ReferenceProgram:
    def __init__(self, segment: Segment) -> None:
        self._segment, self.reads = segment, list(consumers(segment.nodes))
        self._last_reader = {value: readers[-1] for value, readers in consumers(segment.nodes).items()}
        for value in segment.outputs:
            self._last_reader.pop(value, None)

    def plan(self, shapes: Shapes, resources: Resources) -> Plan:
        def size_of(value: Value) -> int:
            return element_count(shapes[value])

        live: dict[Value, int] = {}
        total = 0
        for node in self._segment.nodes:
            limits.check_room(total + _working_bytes(node, size_of), f"{node} on the reference back end")
            total += sum(live.setdefault(value, size_of(value) * value.dtype.itemsize) for value in node.outputs)
            total -= sum(live.pop(value, 0) for value in node.inputs if self._last_reader.get(value) is node)
        return Plan(functools.partial(self._run, shapes, resources))

    def _run(self, shapes: Shapes, resources: Resources, *arrays: Array) -> None:
        with resources.budget():
            self._compute(shapes, resources, arrays)

    def _compute(self, shapes: Shapes, resources: Resources, arrays: Sequence[Array]) -> None:
        nodes, inputs, outputs = self._segment
        known = dict(zip(inputs, arrays, strict=False))
        for node in nodes:
            start = time.perf_counter()
            operands = [known[value] if value.constant is None else value.data for value in node.inputs]
            known.update(zip(node.outputs, evaluate(shapes.bound(node), operands), strict=True))
            resources.record([node], ReferenceBackend.name, start, shapes)
            for value in node.inputs:
                if self._last_reader.get(value) is node:
                    known.pop(value, None)
        for value, array in zip(outputs, arrays[len(inputs) :], strict=True):
            np.copyto(array, known[value], casting="no")


class ReferenceBackend(HostBackend):
    name = "reference"

    def supports(self, node: Node) -> Support:
        return Support()

    def prepare(self, segment: Segment) -> Program:
        return ReferenceProgram(segment)
