"""Sampling at the points of a grid."""

from __future__ import annotations

import math

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.grid_sample import Sampling, grid_sample
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide
from lanewise.graph.graph import Node
from lanewise.operators import sampling as sampling_operators

_TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_TAPS = 16


def _taps(node: Node) -> float:
    shape = node.inputs[0].shape
    return math.inf if shape is None else math.pow(_TAPS_PER_AXIS[node.attributes.mode], len(shape) - 2)


@lowers(sampling_operators.GridSample)
class GridSample(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        return f"a point may read more than {_MOST_TAPS} pixels" if _taps(node) > _MOST_TAPS else super().refusal(node)

    def lower(self, steps: Steps, group: Group) -> None:
        x, grid, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        how, sizes, points = self.attributes, tuple(map(passed, x.shape[1:-1])), math.prod(grid.shape[1:-1])
        operands = operand_of(x), operand_of(grid, len(sizes)), operand_of(result)
        tree = Sampling(*operands, sizes, passed(points), how.mode, how.padding, how.align_corners)
        tasks, vectors = x.shape[0] * points, ceil_divide(x.shape[-1], self.lanes)
        steps.add(grid_sample, tree, tasks=tasks, cycles=tasks * (40 + 2 * vectors * _taps(self.node)))
