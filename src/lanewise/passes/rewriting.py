"""The one way that a pass changes a graph: by building a new one, node by node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from lanewise.graph.graph import Graph, Node, Value, add_node, adopt_constant
from lanewise.graph.operation import Operation
from lanewise.graph.shapes import DeclaredShape
from lanewise.operators.layout import Copy

Rule: TypeAlias = Callable[[Graph, Node, list[Value]], Sequence[Value] | None]
"""Given the new graph, an old node and its inputs in the new graph: the results to use instead, or None to keep it."""


def replay(graph: Graph, node: Node, inputs: Sequence[Value], operation: Operation | None = None) -> Sequence[Value]:
    """Add a node like `node` to `graph`, on other inputs and perhaps with other attributes."""
    quantization = node.outputs[0].quantization
    return add_node(graph, operation or node.attributes, inputs, name=node.name, quantization=quantization).outputs


def rewrite(source: Graph, rule: Rule, shapes: Mapping[str, DeclaredShape | None] | None = None) -> Graph:
    """Copy the nodes that the outputs depend on, offering each to `rule`. `shapes` are other ones for the inputs."""
    graph = Graph()
    new = {
        old: graph.input(name, old.shape if shapes is None else shapes[name], old.dtype, old.quantization)
        for name, old in source.inputs.items()
    }

    def carried(old: Value) -> Value:
        if old.data is not None and old not in new:
            new[old] = adopt_constant(graph, old.data, old.type, old.name)
        return new[old]

    for node in _live_nodes(source):
        inputs = [carried(value) for value in node.inputs]
        new.update(zip(node.outputs, rule(graph, node, inputs) or replay(graph, node, inputs), strict=True))
    taken = set()
    for name, old in source.outputs.items():
        value = carried(old)
        if value.producer is None or value in taken:
            (value,) = add_node(graph, Copy(), [value], name=name).outputs
        taken.add(value)
        graph.output(name, value)
    graph._relies_on_sizes |= source._relies_on_sizes
    return graph


def prune(graph: Graph, shapes: Mapping[str, DeclaredShape | None] | None = None) -> Graph:
    return rewrite(graph, lambda *_: None, shapes)


def _live_nodes(graph: Graph) -> list[Node]:
    needed, live = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]
