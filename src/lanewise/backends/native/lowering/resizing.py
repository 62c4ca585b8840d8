"""Resizing an image."""

from __future__ import annotations

from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.resize import Resizing, Samples, resize
from lanewise.backends.native.lowering.base import Lowering
from lanewise.backends.native.lowering.expressions import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.steps import Steps
from lanewise.graph.shapes import Varying, ceil_divide
from lanewise.simd.types import f32


class Resize(Lowering):
    fuses = True

    def lower(self, steps: Steps, group: Group) -> None:
        x, shape = steps.tensor(self.node.inputs[0]), steps.shapes[self.node.outputs[0]]

        def samples(old: int, new: int) -> Samples:
            first, second, weight = self.attributes.samples(int(old), int(new))
            return Samples(
                Varying(old), Varying(new), steps.table(first), steps.table(second), steps.table(weight, f32)
            )

        expression, bilinear = epilogue(steps, group), self.attributes.mode == "bilinear"
        down, across = map(samples, x.shape[1:3], shape[1:3])
        tree = Resizing(operand_of(x), shape[3], down, across, bilinear, expression)
        batch, height, width, channels = map(int, shape)
        vectors = batch * height * width * ceil_divide(channels, self.lanes)
        tasks, cycles = batch * height if vectors else 0, vectors * (4 + cycles_per_vector(expression))
        steps.add(resize, tree, tasks=tasks, cycles=cycles, in_place=in_place(steps, group))
