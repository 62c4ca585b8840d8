"""Pools of a tensor whose channels come first, where nothing else wants them last. Transposing would cost more."""

from __future__ import annotations

from lanewise.compiler.passes.rewriting import Replacement, substitute
from lanewise.graph.graph import Graph, Node, Value, add_node, sizes_of
from lanewise.graph.patterns import Readers
from lanewise.operators import reduction
from lanewise.operators.layout import reshape
from lanewise.operators.pooling import Pool

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def pool_planes(source: Graph) -> Graph:
    return substitute(source, _find)


def _transposes(node: Node | None, perm: tuple[int, ...]) -> bool:
    if node is None or node.op != "transpose" or node.inputs[0].dtype != "float32":
        return False
    sizes = sizes_of(node.inputs[0])
    return sizes is not None and len(sizes) == len(perm) and node.attributes.view(sizes)[1] == perm


def _find(node: Node, readers: Readers) -> Replacement | None:
    pool = node.inputs[0].producer if node.op == "transpose" else node
    if pool is None or not isinstance(pool.attributes, (Pool, reduction.GlobalPool)):
        return None
    before, attributes = pool.inputs[0].producer, pool.attributes
    if before is None or not _transposes(before, _TO_LAST) or not readers.encloses([node, pool, before]):
        return None

    def reduce(x: Value) -> Value:
        totals = (reduction.max if attributes.kind == "max" else reduction.mean)(x, (2, 3), name=pool.name)
        result: Value = reshape(totals, (x.sizes[0], 1, 1, x.sizes[1])) if pool.attributes.keepdims else totals
        return result

    def slide(x: Value) -> Value:
        batch, channels, *size = x.sizes
        planes = reshape(x, (batch * channels, *size, 1))
        (pooled,) = add_node(x.graph, attributes, [planes], name=pool.name).outputs
        result: Value = reshape(pooled, (batch, channels, *pooled.sizes[1:3]))
        return result

    if isinstance(attributes, Pool):
        return Replacement(before.inputs, slide) if attributes.suits_planes and _transposes(node, _TO_FIRST) else None
    return Replacement(before.inputs, reduce) if pool is node else None
