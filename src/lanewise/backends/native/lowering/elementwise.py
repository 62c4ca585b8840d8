"""Groups that are elementwise throughout."""

from __future__ import annotations

from collections.abc import Mapping

from lanewise.backends.native.fusion import Group, follows
from lanewise.backends.native.lowering.base import Lowering
from lanewise.backends.native.lowering.expressions import expression_of, in_place, operand_of, operands_of
from lanewise.backends.native.lowering.nests import add_elementwise, merged_axes
from lanewise.backends.native.steps import Steps
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape, dense_strides


class Elementwise(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        if node.op != "cast":
            return super().refusal(node)
        types = (value.dtype for value in (*node.inputs, *node.outputs))
        return next((f"kernels do not compute in {type}" for type in types if type == "float64" or type.bits < 8), "")

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        """An operand is loaded once, and a cast loads it without its quantization."""
        return self.node.op != "cast" or self.node.inputs[0] not in node.inputs

    def lower(self, steps: Steps, group: Group) -> None:
        result = group.nodes[-1].outputs[0]
        shape = steps.shapes[result]
        strides = [broadcast_strides(steps.shapes[value], shape) for value in (*operands_of(group), result)]
        expression = expression_of(group, lambda value: operand_of(steps.tensor(value), 0))
        add_elementwise(steps, expression, merged_axes(shape, strides), in_place(steps, group))


def broadcast_strides(operand: Shape, result: Shape) -> Shape:
    moves = follows(operand, result)
    strides = dense_strides(tuple(size if moving else 1 for size, moving in zip(result, moves, strict=True)))
    return tuple(stride if moving else 0 for stride, moving in zip(strides, moves, strict=True))
