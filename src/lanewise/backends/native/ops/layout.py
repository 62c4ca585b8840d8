"""Reshapes, transpositions and broadcasts: views where the elements already lie right, and otherwise copies."""

from __future__ import annotations

from lanewise.backends.native.elementwise.copies import define_as
from lanewise.backends.native.elementwise.nests import (
    broadcast_strides,
)
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.backends.native.strides import define_strided
from lanewise.graph.graph import Node
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.operators import layout


class Movement(Lowering):
    """An operator that moves bits, and so takes every type."""

    @classmethod
    def refusal(cls, node: Node) -> str:
        return ""


@lowers(layout.Copy)
class Reshape(Movement):
    @property
    def passes_strides(self) -> bool:
        return len(self.node.inputs) == 1

    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        if x.own_strides:
            define_strided(steps, self.node.outputs[0], x.raw, x.shape, x.own_strides)
        else:
            define_as(steps, self.node.outputs[0], x.raw)


@lowers(layout.Permutation)
class Permute(Movement):
    @property
    def passes_strides(self) -> bool:
        return self.node.op == "transpose"

    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        shape, order = self.attributes.view(x.shape)
        define_strided(steps, self.node.outputs[0], x.raw, *permuted(shape, order, x.own_strides))


def permuted(shape: Shape, order: tuple[int, ...], strides: Shape | None = None) -> tuple[Shape, Shape]:
    """The sizes and the strides of a tensor, by default a dense one, in another order."""
    strides = strides or dense_strides(shape)
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@lowers(layout.BroadcastTo)
class Broadcast(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x, shape = steps.tensor(self.node.inputs[0]), steps.shapes[self.node.outputs[0]]
        define_as(steps, self.node.outputs[0], x.raw, shape, broadcast_strides(x.shape, shape))
