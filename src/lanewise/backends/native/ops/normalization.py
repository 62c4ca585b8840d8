"""Layer, group, L2 and local response normalization."""

from __future__ import annotations

import math

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.expressions import Expression, Format, Formula
from lanewise.backends.native.elementwise.groups import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.elementwise.instructions import LEAST_NORMAL
from lanewise.backends.native.elementwise.mapping import add_elementwise
from lanewise.backends.native.elementwise.nests import Axis, cut, merged_axes
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels import local_response
from lanewise.backends.native.kernels import normalization as kernels
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.ops.reductions import add_reduction
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, larger
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import check_axis, dense_strides
from lanewise.operators import normalization as normalization_operators
from lanewise.simd.types import f32

_CHUNK_PIXELS = 128
_LARGEST_SCALE = 2.0**16


def _source(norm: Lowering, steps: Steps) -> tuple[Tensor, float]:
    """The input and epsilon. Scaling both leaves a norm as it is, and keeps a huge scale's squares from overflowing."""
    x, epsilon = steps.tensor(norm.node.inputs[0]), norm.attributes.epsilon
    if x.quantization is None or (scale := float(x.quantization.scale)) <= _LARGEST_SCALE:
        return x, epsilon
    in_steps = x._replace(quantization=Quantization(1.0, x.quantization.zero_point))
    return in_steps, max(epsilon / scale**2, LEAST_NORMAL) if epsilon else epsilon


class _Normalization(Lowering):
    fuses, packed = True, ()

    def affine(self, steps: Steps) -> kernels.Affine:
        weights = [operand_of(steps.tensor(value)) for value in self.node.inputs[1:]]
        return kernels.Affine(*self.attributes.scale_and_bias(weights))


@lowers(normalization_operators.LayerNorm)
class LayerNorm(_Normalization):
    def lower(self, steps: Steps, group: Group) -> None:
        (x, epsilon), attributes = _source(self, steps), self.attributes
        if not x.size:
            return
        axis, expression = check_axis(attributes.axis, x.shape), epilogue(steps, group)
        sizes = math.prod(x.shape[axis:-1]), x.shape[-1]
        lines = kernels.Lines(operand_of(x), self.affine(steps), expression, *sizes, epsilon, attributes.centred)
        tasks = math.prod(x.shape[:axis])
        cycles = x.size * (3 + cycles_per_vector(expression)) / self.lanes + tasks * 80
        steps.add(kernels.layer_norm, lines, tasks=tasks, cycles=cycles, in_place=in_place(steps, group))


@lowers(normalization_operators.GroupNorm)
class GroupNorm(_Normalization):
    def lower(self, steps: Steps, group: Group) -> None:
        x, epsilon = _source(self, steps)
        if not x.size:
            return
        images, area, channels, source = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1], operand_of(x)
        pixels, groups = cut(area, _CHUNK_PIXELS), self.attributes.groups or channels
        chunks, vectors = images * ceil_divide(area, _CHUNK_PIXELS), x.size / self.lanes
        moments, terms = (operand_of(steps.temporary((count * 3, channels))) for count in (chunks, images))

        measuring = kernels.Chunks(source, moments, pixels, channels)
        steps.add(kernels.channel_moments, measuring, tasks=chunks, cycles=vectors * 3)
        moments, any_terms = (each._replace(pitch=passed(channels)) for each in (moments, terms))
        combining = kernels.Groups(moments, any_terms, pixels, passed(groups), passed(channels // groups), epsilon)
        steps.add(kernels.group_moments, combining, tasks=images * groups, cycles=chunks * channels * 10)
        expression = epilogue(steps, group)
        layer = kernels.Channels(source, terms, self.affine(steps), expression, pixels, channels)
        cycles = vectors * (3 + cycles_per_vector(expression))
        steps.add(kernels.normalize_channels, layer, tasks=chunks, cycles=cycles, in_place=in_place(steps, group))


@lowers(normalization_operators.L2Normalize)
class L2Normalize(Lowering):
    """Three steps: the sums of squares, a factor from each, and the products."""

    def lower(self, steps: Steps, group: Group) -> None:
        (x, epsilon), result = _source(self, steps), steps.tensor(self.node.outputs[0])
        if not x.size:
            return
        axis = check_axis(self.attributes.axis, x.shape)
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        sums, factors = (steps.temporary((outer, inner)) for _ in range(2))
        add_reduction(steps, "sum", x, [axis], sums, f32, squared=True)

        floor = Formula((0,), Format(f32), f32, "clamp", (epsilon, math.inf))
        roots = Expression((operand_of(sums),), (floor, Formula((1,), Format(f32), f32, "rsqrt")), operand_of(factors))
        add_elementwise(steps, roots, [Axis(sums.size, (1, 1))])

        shape, written = (outer, x.shape[axis], inner), operand_of(result)
        product = Formula((0, 1), written.format, f32, "multiply")
        axes = merged_axes(shape, [dense_strides(shape), (inner, 0, 1), dense_strides(shape)])
        add_elementwise(steps, Expression((operand_of(x), operand_of(factors)), (product,), written), axes)


@lowers(normalization_operators.LocalResponseNorm)
class LocalResponseNorm(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x, result, given = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0]), self.attributes
        if not x.size:
            return
        channels, quarters = x.shape[-1], int(given.beta * 4) if given.beta * 4 in local_response.ROOTS else None
        before, after = given.reach(larger(*x.shape[1:3]) if given.within_channel else channels)
        terms = given.alpha, given.beta, given.bias, quarters
        tree = local_response.Response(operand_of(x), operand_of(result), channels, before, after, *terms)
        taps, pixels = int(before + after + 1), x.size // channels
        cycles = x.size * ((taps * taps if given.within_channel else taps) + (20 if quarters else 60)) / self.lanes
        if given.within_channel:
            tree = tree._replace(height=x.shape[1], width=x.shape[2])
            steps.add(local_response.within_channel, tree, tasks=pixels, cycles=cycles)
        else:
            scratch_bytes = (channels + taps) * f32.size
            steps.add(local_response.across_channels, tree, tasks=pixels, cycles=cycles, scratch_bytes=scratch_bytes)
