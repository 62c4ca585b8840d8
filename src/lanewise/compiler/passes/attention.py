"""Recognize attention that is spelled out as matmul, scaling, masking, softmax and matmul."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lanewise.compiler.passes.rewriting import Counterparts, replay
from lanewise.graph.dims import is_one, same
from lanewise.graph.graph import Graph, Node, Value, add_node, consumers, sizes_of
from lanewise.graph.patterns import live_nodes, scalar
from lanewise.graph.shapes import Shape
from lanewise.operators import layout
from lanewise.operators.attention import Attention

_SWAP_HEADS = (0, 2, 1, 3)
_MOST_SCALE = 2.0**32
"""Far beyond this, the product may be within float32's range only because its operands were scaled first."""


def recognize_attention(source: Graph) -> Graph:
    if not any(node.op == "softmax" for node in source.nodes):
        return source
    readers, outputs, new = consumers(source.nodes), set(source.outputs.values()), Counterparts(source)

    def recognize(node: Node) -> bool:
        if not _is_float_matmul(node) or node.attributes.transpose_b:
            return False
        # The old graph tells who else reads the scores, and the new one has the values to use.
        weights, reshape = _before_round_trip(node.inputs[0], outputs, readers)
        old = _Scores(weights)
        private = all(len(readers[v]) <= count and (v is weights or v not in outputs) for v, count in old.between)
        if old.product is None or not private or (scores := _Scores(new[weights])).product is None:
            return False
        heads_last = any(
            r.op == "transpose" and r.attributes.perm == _SWAP_HEADS for r in readers.get(node.outputs[0], ())
        )
        gives_weights = weights in outputs or reshape is not None
        results = _attend(scores, scores.product, new[node.inputs[1]], heads_last, gives_weights, node.name)
        new.update(zip((node.outputs[0], weights), results, strict=False))
        if results and reshape:
            (new[reshape.outputs[0]],) = replay(new.graph, reshape, [new[weights]])
        return bool(results)

    for node in live_nodes(source):
        if not recognize(node):
            new.update(zip(node.outputs, replay(new.graph, node, [new[x] for x in node.inputs]), strict=True))
    return new.finish()


def _before_round_trip(
    weights: Value, outputs: Collection[Value], readers: Mapping[Value, Sequence[Node]]
) -> tuple[Value, Node | None]:
    """Exporters reshape the weights to give them as an output, and then back. Gives them, and that first reshape."""
    back = weights.producer
    if not (back and back.op == "reshape" and weights not in outputs and len(readers[weights]) == 1):
        return weights, None
    (given,) = back.inputs
    if not (given in outputs and len(readers[given]) == 1 and given.producer and given.producer.op == "reshape"):
        return weights, None
    (original,) = given.producer.inputs
    shape = sizes_of(original)
    return (original, given.producer) if shape is not None and same(shape, sizes_of(weights)) else (weights, None)


class _Scores:
    """What lies between a product of queries and keys, and the softmax weights that come of it."""

    def __init__(self, weights: Value) -> None:
        self.between: list[tuple[Value, int]] = []
        """The values that will not be computed, with the number of readers that each has in the pattern."""
        self.scale, self.masks = 1.0, []
        self.product: Node | None = None
        self.is_guarded = False
        node = self._through_nan_guard(weights)
        if not (node and node.op == "softmax" and node.inputs[0].shape and node.attributes.beta > 0):
            return
        if node.attributes.axis not in (-1, len(node.inputs[0].shape) - 1):
            return
        self.scale, value = node.attributes.beta, node.inputs[0]
        if self.scale == 1 and (node := value.producer) and node.op == "add":
            self.between.append((value, 1))
            value, mask = node.inputs if _leads_to_product(node.inputs[0]) else node.inputs[::-1]
            self.masks.append(mask)
        while scaled := _scaled(value):
            self.between.append((value, 1))
            value, self.scale = scaled[0], self.scale * scaled[1]
        self.between.append((value, 1))
        if value.producer and _is_float_matmul(value.producer) and value not in self.masks:
            self.product = value.producer

    def _through_nan_guard(self, weights: Value) -> Node | None:
        """Exporters write "a row with no key gives zeros" as where(isnan(weights), 0, weights)."""
        node = weights.producer
        self.between.append((weights, 1))
        if not (node and node.op == "where"):
            return node
        test, zero, kept = node.inputs
        if scalar(zero) != 0 or kept.shape is None or len(zero.shape) > len(kept.shape):
            return None
        if not test.producer or test.producer.op != "isnan" or test.producer.inputs[0] is not kept:
            return None
        self.between += (test, 1), (kept, 2)
        self.is_guarded = True
        return kept.producer


def _attend(scores: _Scores, product: Node, v: Value, heads_last: bool, gives_weights: bool, name: str) -> list[Value]:
    """The result and, if they are wanted, the weights. Nothing if one operator would not mean the same."""
    (q, k), scale = product.inputs, scores.scale
    while scaled := _scaled(q):
        q, scale = scaled[0], scale * scaled[1]
    while scaled := _scaled(k):
        k, scale = scaled[0], scale * scaled[1]
    k, v = _before_widening(k), _before_widening(v)
    shapes = [sizes_of(value) for value in (q, k, v, product.outputs[0], *scores.masks)]
    if (
        not 1 / _MOST_SCALE < abs(scale) < _MOST_SCALE
        or not _go_together(*shapes)
        or not all(x.dtype == q.dtype or _widens(x, q) for x in (k, v))
    ):
        return []
    rank = len(q.shape)
    if not product.attributes.transpose_b:
        k = layout.transpose(k, (*range(rank - 2), rank - 1, rank - 2))
    tensors = [q, k, v]
    if rank == 3:
        tensors, heads_last = [layout.expand_dims(tensor, 0) for tensor in tensors], False
    if heads_last:
        tensors = [layout.transpose(tensor, _SWAP_HEADS) for tensor in tensors]
    pairs = (
        pair for mask in scores.masks for pair in zip(mask.sizes[::-1], product.outputs[0].sizes[::-1], strict=False)
    )
    widens = not all(is_one(size) or same(size, other) for size, other in pairs)
    operation = Attention(
        scale,
        False,
        heads_last,
        mask_widens=widens,
        zero_weights="all" if scores.is_guarded else "none",
        gives_weights=gives_weights,
    )
    result, *weights = add_node(q.graph, operation, [*tensors, *scores.masks], name=name).outputs
    if rank == 3:
        return [layout.squeeze(value, 0) for value in (result, *weights)]
    return [layout.transpose(result, _SWAP_HEADS) if heads_last else result, *weights]


def _before_widening(x: Value) -> Value:
    """The kernel reads a KV cache of 16-bit floats as it is."""
    node = x.producer
    return node.inputs[0] if node and node.op == "cast" and _widens(node.inputs[0], x) else x


def _widens(narrow: Value, wide: Value) -> bool:
    return narrow.dtype.is_float and narrow.dtype.bits == 16 and wide.dtype == "float32"


def _go_together(
    q: Shape | None, k: Shape | None, v: Shape | None, scores: Shape | None, mask: Shape | None = ()
) -> bool:
    """Whether no matmul broadcasts, and the mask is not sure to widen the scores."""
    if q is None or k is None or v is None or scores is None or mask is None:
        return False
    if not len(mask) <= len(q) == len(k) == len(v) or len(q) not in (3, 4):
        return False
    if any(is_one(size) and not is_one(other) for size, other in zip(scores[::-1], mask[::-1], strict=False)):
        return False
    return all(same(a, b) and same(a, c) for a, b, c in zip(q[:-2], k, v, strict=False))


def _is_float_matmul(node: Node) -> bool:
    return node.op == "matmul" and all(value.dtype.is_float for value in node.inputs)


def _leads_to_product(value: Value) -> bool:
    while scaled := _scaled(value):
        value = scaled[0]
    return value.producer is not None and _is_float_matmul(value.producer)


def _scaled(value: Value) -> tuple[Value, float] | None:
    """The value that this one is a constant multiple of, and the factor."""
    node = value.producer
    if node is None or node.op not in ("multiply", "divide"):
        return None
    for x, constant in (node.inputs, node.inputs[::-1])[: 2 if node.op == "multiply" else 1]:
        if (factor := scalar(constant)) and x.shape is not None and len(constant.shape) <= len(x.shape):
            return x, factor if node.op == "multiply" else 1 / factor
    return None
