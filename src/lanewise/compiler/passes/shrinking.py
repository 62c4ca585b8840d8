"""Make a tensor smaller before a product rather than after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lanewise.compiler.passes.rewriting import Replacement, replay, substitute
from lanewise.compiler.passes.views import typical_bits
from lanewise.graph.dims import is_fixed, is_one, same
from lanewise.graph.graph import Graph, Node, Value, add_node, sizes_of
from lanewise.graph.patterns import Readers
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.layout import reshape
from lanewise.operators.normalization import LayerNorm

_NO_PADDING = ("valid", ((0, 0), (0, 0)))


def pool_before_products(source: Graph) -> Graph:
    """Average first where a pool follows a float 1x1 convolution, as in DenseNet's transitions."""
    return substitute(source, _find_pooled)


def _find_pooled(pool: Node, readers: Readers) -> Replacement | None:
    layer = pool.inputs[0].producer if pool.op == "average_pool2d" else None
    if layer is None or layer.op != "conv2d" or readers.only(layer.outputs[0]) is None:
        return None
    x, weights = layer.inputs[:2]
    if x.dtype != "float32" or layer.attributes.quantize_input or weights.constant is None:
        return None
    if layer.attributes.is_symbolic or pool.attributes.is_symbolic or math.prod(pool.attributes.stride) == 1:
        return None
    is_pointwise = (*weights.shape[1:3], *layer.attributes.stride) == (1, 1, 1, 1)
    if not is_pointwise or layer.attributes.padding not in (*_NO_PADDING, "same"):
        return None
    if pool.attributes.padding not in _NO_PADDING:  # padding would leave out some of the bias
        return None

    def build(x: Value, *constants: Value) -> Sequence[Value]:
        return replay(x.graph, layer, [*replay(x.graph, pool, [x]), *constants])

    return Replacement(layer.inputs, build)


def slice_before_products(source: Graph) -> Graph:
    """Compute only the rows that a slice keeps, such as the class token in a transformer's last block."""
    return substitute(source, _find_sliced)


def _find_sliced(cut: Node, readers: Readers) -> Replacement | None:
    if cut.op != "slice" or cut.attributes.is_symbolic or not _keeps_few_rows(cut):
        return None
    nodes = _row_nodes(cut, readers)
    if not any(node.op == "fully_connected" for node in nodes):
        return None
    whole, given = cut.inputs[0], cut.attributes
    rows, inside = whole.sizes[:-1], {node.outputs[0] for node in nodes}
    outside = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in inside))
    axes = slice(len(rows))
    of_rows = replace(given, start=given.start[axes], stop=given.stop[axes], step=given.step and given.step[axes])
    sizes_of(whole)

    def kept(value: Value) -> Value:
        if not same(value.sizes[:-1], rows):
            value = reshape(value, (*rows, value.sizes[-1]), name=f"{cut.name}/rows")
        return add_node(value.graph, of_rows, [value], name=cut.name).outputs[0]

    def build(*inputs: Value) -> Value:
        new = {old: x if x.constant is not None else kept(x) for old, x in zip(outside, inputs, strict=True)}
        for node in nodes:
            operands = [new[value] for value in node.inputs]
            operation = replace(node.attributes, axis=-1) if isinstance(node.attributes, LayerNorm) else None
            results = operands if node.op == "reshape" else replay(operands[0].graph, node, operands, operation)
            new[node.outputs[0]] = results[0]
        return new[whole]

    return Replacement(outside, build)


def _keeps_few_rows(cut: Node) -> bool:
    x, y, steps = cut.inputs[0], cut.outputs[0], cut.attributes.step or ()
    if x.sizes is None or len(x.sizes) < 2 or not same(x.sizes[-1], y.sizes[-1]):
        return False
    return all(map(is_one, steps[len(x.sizes) - 1 :])) and 2 * typical_bits(y) <= typical_bits(x)


def _row_nodes(cut: Node, readers: Readers) -> list[Node]:
    """The nodes that work on each row apart, and whose results only the slice needs, in running order."""
    nodes, waiting = dict.fromkeys([cut]), [cut.inputs[0]]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node is None or node in nodes or not _works_by_row(node, len(cut.inputs[0].sizes)):
            continue
        if not readers.is_output(value) and all(reader in nodes for reader in readers[value]):
            nodes[node] = None
            waiting += node.inputs
    return list(nodes)[:0:-1]


def _works_by_row(node: Node, rank: int) -> bool:
    values, operation = (*node.inputs, *node.outputs), node.attributes
    tensors = [value for value in values if value.constant is None]
    if operation.is_symbolic or any(
        not x.sizes or (x.quantization and x.quantization.axis is not None) for x in tensors
    ):
        return False
    if len(tensors) == len(node.outputs):  # work on constants alone has no rows to leave out
        return False
    x, result = tensors[0], node.outputs[0]
    if node.op == "reshape":
        return is_fixed(*x.sizes, *result.sizes) and same(x.sizes[-1], result.sizes[-1])
    if isinstance(operation, Elementwise):
        shapes = [value.shape for value in values if value.constant is not None]
        are_rows = all(len(shape) <= rank and math.prod(shape[:-1]) == 1 for shape in shapes)
        return are_rows and all(same(value.sizes[:-1], result.sizes[:-1]) for value in tensors)
    if tensors != [node.inputs[0], result]:
        return False
    if isinstance(operation, LayerNorm):
        return operation.axis in (-1, len(x.sizes) - 1)
    return node.op == "fully_connected" and not operation.one_input_scale
