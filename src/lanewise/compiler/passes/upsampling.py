"""A transposed convolution whose windows do not overlap is a 1x1 convolution and a `depth_to_space`.

That is quicker where it has too few output channels to fill a vector, since all of a window's are computed at once.
"""

from __future__ import annotations

import numpy as np

from lanewise.compiler.passes.rewriting import Replacement, substitute
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.patterns import Readers
from lanewise.operators.layout import depth_to_space
from lanewise.operators.products import conv2d

_MOST_CHANNELS = 8


def widen_upsampling(source: Graph) -> Graph:
    return substitute(source, _find)


def _find(node: Node, _: Readers) -> Replacement | None:
    if node.op != "conv_transpose2d" or any(value.dtype != "float32" for value in node.inputs):
        return None
    given, (weights, *bias) = node.attributes, [value.data for value in node.inputs[1:]]
    if weights is None or any(part is None for part in bias) or given.is_symbolic:
        return None
    outputs, block, width, inputs = weights.shape
    plain = (given.stride, given.dilation, given.groups, given.output_padding) == ((block, block), (1, 1), 1, (0, 0))
    unpadded = given.padding in ("same", "valid", ((0, 0), (0, 0)))
    if not (plain and unpadded and 1 < block == width and 0 < outputs <= _MOST_CHANNELS):
        return None

    def build(x: Value) -> Value:
        stacked = np.moveaxis(weights, 0, 2).reshape(block * block * outputs, 1, 1, inputs)
        repeated = [np.tile(np.asarray(part), block * block) for part in bias]
        wide = conv2d(x, stacked, *repeated, padding="same", name=node.name)  # "valid" refuses an empty image
        result: Value = depth_to_space(wide, block, name=f"{node.name}/spread")
        return result

    return Replacement(node.inputs[:1], build)
