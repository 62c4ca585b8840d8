"""Compute at load whatever depends on constants alone, such as weights stored in float16."""

from __future__ import annotations

import numpy as np

from lanewise.backends.reference import evaluate
from lanewise.graph.graph import Graph, Node, Value, adopt_constant
from lanewise.passes.rewriting import rewrite


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(graph: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
    arrays = [value.data for value in inputs if value.data is not None]
    if len(arrays) < len(inputs):
        return None
    return [
        adopt_constant(graph, np.asarray(result, order="C"), value.type.with_shape(result.shape), value.name)
        for value, result in zip(node.outputs, evaluate(node, arrays), strict=True)
    ]
