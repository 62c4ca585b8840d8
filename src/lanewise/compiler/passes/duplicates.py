"""Compute once what a graph computes several times, such as the mask that each layer of a transformer builds."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

from lanewise.compiler.passes.rewriting import Replacement, substitute
from lanewise.graph.dims import Formula
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.patterns import live_nodes
from lanewise.operators.assertions import Require, RequireSize
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.layout import BroadcastTo, Copy, Permutation
from lanewise.operators.reduction import Reduce
from lanewise.operators.regions import Concat, Extraction
from lanewise.operators.sources import Arange, Sizes

_MERGED = (Elementwise, Reduce, Copy, Permutation, BroadcastTo, Concat, Extraction, Arange, Sizes, Require, RequireSize)
_MOST_COMPARED = 64
"""Constants of more elements are equal only if they are one value."""


def merge_duplicates(graph: Graph) -> Graph:
    firsts: dict[Hashable, Node] = {}
    originals: dict[Value, Value] = {}
    for node in live_nodes(graph):
        if isinstance(operation := node.attributes, _MERGED) and not node.symbols:
            attributes = tuple(_exactly(getattr(operation, field.name)) for field in fields(operation))
            inputs = tuple(originals.get(value) or _content(value) for value in node.inputs)
            first = firsts.setdefault((node.op, attributes, inputs, node.outputs[0].quantization), node)
            if first is not node:
                originals.update(zip(node.outputs, first.outputs, strict=True))

    def find(node: Node, _: object) -> Replacement | None:
        if node.outputs[0] not in originals:
            return None
        return Replacement([originals[value] for value in node.outputs], lambda *results: results)

    return substitute(graph, find) if originals else graph


def _content(value: Value) -> Hashable:
    return (
        value if value.constant is None or value.constant.size > _MOST_COMPARED else (value.type, value.data.tobytes())
    )


def _exactly(attribute: Any) -> Hashable:
    """A key that tells -0.0 from 0.0, and by which equal formulas are equal."""
    if isinstance(attribute, tuple):
        return tuple(map(_exactly, attribute))
    return attribute.key if isinstance(attribute, Formula) else repr(attribute)
