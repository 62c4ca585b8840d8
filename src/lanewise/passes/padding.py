"""Let a convolution do the zero padding before it. Pooling cannot: its padding is not zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lanewise.graph.graph import Graph, Node, Value
from lanewise.passes.rewriting import replay, rewrite


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    pad = inputs[0].producer if inputs else None
    if node.op not in ("conv2d", "depthwise_conv2d") or node.attributes.padding == "same":
        return None
    if (
        pad is None
        or pad.op != "pad"
        or not pad.attributes.only_fills
        or pad.attributes.value != 0
        or len(pad.attributes.padding) != 4
    ):
        return None
    batch, *image, channels = pad.attributes.padding
    if any(batch + channels):
        return None
    own = ((0, 0), (0, 0)) if node.attributes.padding == "valid" else node.attributes.padding
    padding = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(image, own, strict=True))
    return replay(graph, node, [pad.inputs[0], *inputs[1:]], replace(node.attributes, padding=padding))
