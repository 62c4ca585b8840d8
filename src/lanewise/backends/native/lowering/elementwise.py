"""Groups that are elementwise throughout."""

from __future__ import annotations

from collections.abc import Mapping

from lanewise.backends.native.fusion import Group, follows
from lanewise.backends.native.lowering.base import Lowering, number_refusal
from lanewise.backends.native.lowering.expressions import expression_of, in_place, operand_of
from lanewise.backends.native.lowering.nests import add_elementwise, merged_axes
from lanewise.backends.native.steps import Steps
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.operators.logic import Predicate, Where


class Elementwise(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        """A cast also takes quantized types of any width, and `where` moves any plain type."""
        if node.op == "where" and not node.outputs[0].quantization:
            return ""
        if node.op == "table" and node.inputs[0].constant is not None:
            return "a table is looked up only for a tensor that is not constant"
        if isinstance(node.attributes, (Predicate, Where)):
            numbers = (value for value in (*node.inputs, *node.outputs) if value.dtype != "bool")
            return next(filter(None, map(number_refusal, numbers)), "")
        types, given = (node.inputs[0].dtype, node.outputs[0].dtype), node.inputs[0].quantization
        casts = node.op == "cast" and "float64" not in types and types[0].bits >= 8
        return "" if casts and (given is None or given.axis is None) else super().refusal(node)

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        return True

    def takes_pitches(self, steps: Steps) -> bool:
        return True

    def lower(self, steps: Steps, group: Group) -> None:
        result = group.nodes[-1].outputs[0]
        shape = steps.shapes[result]
        expression, operands = expression_of(steps, group, lambda value: operand_of(steps.tensor(value), 0))
        strides = [
            broadcast_strides(steps.shapes[value], shape, steps.tensor(value).pitch) for value in (*operands, result)
        ]
        add_elementwise(steps, expression, merged_axes(shape, strides), in_place(steps, group))


def broadcast_strides(operand: Shape, result: Shape, pitch: int | None = None) -> Shape:
    moves = follows(operand, result)
    own = tuple(size if moving else 1 for size, moving in zip(result, moves, strict=True))
    strides = dense_strides((*own[:-1], pitch) if pitch else own)
    return tuple(stride if moving else 0 for stride, moving in zip(strides, moves, strict=True))
