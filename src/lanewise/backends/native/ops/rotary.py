"""Rotary position embedding."""

from __future__ import annotations

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.nests import Axis, cut, merged_axes, nest_of, whole
from lanewise.backends.native.fusion import Group, follows
from lanewise.backends.native.kernels.rotary import Rotation, rope
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.shapes import dense_strides
from lanewise.operators import rotary as rotary_operators

_TASK_ELEMENTS = 4096


@lowers(rotary_operators.Rope)
class Rope(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        tensors = x, cos, _, _ = [steps.tensor(value) for value in (*self.node.inputs, *self.node.outputs)]
        if not x.size:
            return
        own, table = dense_strides(x.shape), dense_strides((1,) * (len(x.shape) - len(cos.shape)) + cos.shape)
        table = tuple(stride if moves else 0 for stride, moves in zip(table, follows(cos.shape, x.shape), strict=True))
        axes = merged_axes(x.shape[:-1], [own[:-1], table[:-1], table[:-1], own[:-1]])
        *outer, rows = axes or [Axis(1, (0,) * len(tensors))]
        nest, tasks = nest_of(steps, cut(rows.size, max(_TASK_ELEMENTS // int(x.shape[-1]), 1)), whole(1), outer)
        operands = tuple(map(operand_of, tensors, map(passed, rows.strides)))
        rotation = Rotation(nest, operands, cos.shape[-1], x.shape[-1], self.attributes.interleaved)
        steps.add(rope, rotation, tasks=tasks, cycles=x.size * 4 / self.lanes)
