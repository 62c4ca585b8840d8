"""Let a convolution do the zero padding before it. Pooling cannot: its padding is not zeros."""

from __future__ import annotations

from dataclasses import replace

from lanewise.compiler.passes.rewriting import Replacement, replay, substitute
from lanewise.graph.graph import Graph, Node
from lanewise.graph.patterns import Readers


def fold_padding(graph: Graph) -> Graph:
    return substitute(graph, _fold)


def _fold(node: Node, _: Readers) -> Replacement | None:
    if node.op not in ("conv2d", "depthwise_conv2d") or node.attributes.padding == "same":
        return None
    pad = node.inputs[0].producer
    if (
        pad is None
        or pad.op != "pad"
        or pad.attributes.is_symbolic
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
    operation = replace(node.attributes, padding=padding)
    return Replacement([pad.inputs[0], *node.inputs[1:]], lambda *new: replay(new[0].graph, node, new, operation))
