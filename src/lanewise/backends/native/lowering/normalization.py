"""Layer and group normalization."""

from __future__ import annotations

import math

from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels import normalization as kernels
from lanewise.backends.native.lowering.base import Lowering
from lanewise.backends.native.lowering.expressions import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.lowering.nests import cut
from lanewise.backends.native.steps import Steps
from lanewise.graph.shapes import Varying, ceil_divide, check_axis

_CHUNK_PIXELS = 128


class _Normalization(Lowering):
    fuses, packed = True, ()

    def affine(self, steps: Steps) -> kernels.Affine:
        weights = [operand_of(steps.tensor(value)) for value in self.node.inputs[1:]]
        return kernels.Affine(*self.attributes.scale_and_bias(weights))


class LayerNorm(_Normalization):
    def lower(self, steps: Steps, group: Group) -> None:
        x, attributes = steps.tensor(self.node.inputs[0]), self.attributes
        if not x.size:
            return
        axis, expression = check_axis(attributes.axis, x.shape), epilogue(steps, group)
        sizes = math.prod(x.shape[axis:-1]), x.shape[-1]
        lines = kernels.Lines(
            operand_of(x), self.affine(steps), expression, *sizes, attributes.epsilon, attributes.centred
        )
        tasks = math.prod(x.shape[:axis])
        cycles = x.size * (3 + cycles_per_vector(expression)) / self.lanes + tasks * 80
        steps.add(kernels.layer_norm, lines, tasks=tasks, cycles=cycles, in_place=in_place(steps, group))


class GroupNorm(_Normalization):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        if not x.size:
            return
        images, area, channels, source = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1], operand_of(x)
        pixels, groups = cut(area, _CHUNK_PIXELS), self.attributes.groups or channels
        chunks, vectors = images * ceil_divide(area, _CHUNK_PIXELS), x.size / self.lanes
        moments, terms = (operand_of(steps.temporary((count * 3, channels))) for count in (chunks, images))

        measuring = kernels.Chunks(source, moments, pixels, channels)
        steps.add(kernels.channel_moments, measuring, tasks=chunks, cycles=vectors * 3)
        moments, any_terms = (each._replace(pitch=Varying(channels)) for each in (moments, terms))
        combining = kernels.Groups(
            moments, any_terms, pixels, Varying(groups), Varying(channels // groups), self.attributes.epsilon
        )
        steps.add(kernels.group_moments, combining, tasks=images * groups, cycles=chunks * channels * 10)
        expression = epilogue(steps, group)
        layer = kernels.Channels(source, terms, self.affine(steps), expression, pixels, channels)
        cycles = vectors * (3 + cycles_per_vector(expression))
        steps.add(kernels.normalize_channels, layer, tasks=chunks, cycles=cycles, in_place=in_place(steps, group))
