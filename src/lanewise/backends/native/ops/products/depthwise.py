"""Depthwise convolution, in every number format.

Integers are multiplied as float32, which is exact while the sums stay below 2**24 and takes half the instructions.
"""

from __future__ import annotations

import math

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Constants, Tensor
from lanewise.backends.native.elementwise.copies import add_copy
from lanewise.backends.native.elementwise.nests import merged_axes
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.gemm.terms import largest_sum, terms_of, weights_of
from lanewise.backends.native.gemm.weighted import Weighted
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.windows import Taps, add_window
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size, same
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.operators import products as products_operators
from lanewise.operators import volumes as volumes_operators
from lanewise.operators.windows import WindowAxis
from lanewise.simd.targets import Target
from lanewise.simd.types import Type, f32, i32, i64

_EXACT_IN_FLOAT = 1 << 24


@lowers(
    products_operators.Conv2D,
    volumes_operators.Conv3D,
    when=lambda node: node.attributes.groups > 1 and (node.inputs[1].shape or ())[-1:] == (1,),
)
@lowers(products_operators.DepthwiseConv2D)
class Depthwise(Weighted):
    """Also a convolution with as many groups as input channels."""

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights = np.moveaxis(weights_of(node), self.format.channel_axis, 0)
        channels = len(weights)
        taps, terms = weights.reshape(channels, weights.size // max(channels, 1)), terms_of(node, channels)
        type, bias, before = f32, np.zeros(channels) if terms.bias is None else terms.bias, None
        if self.format.kind != "real":
            type, bias, before = _exact_sums(largest_sum(taps, self.inputs), bias)
        padded = channels + -channels % self.lanes
        limits.check_room(taps.shape[1] * padded * type.size, "the packed weights")
        rows = np.zeros((1 + taps.shape[1], padded), type.name)
        rows[0, :channels], rows[1:, :channels] = bias, taps.T
        rescaling = terms.rescaling(constants.add, self.lanes, before)
        packed = constants.add(rows.reshape(len(rows), rows.shape[1] // self.lanes, self.lanes).swapaxes(0, 1), type)
        zero_point = passed(self.inputs.centre + self.inputs.zero) if self.format.kind == "static" else None
        self._taps = Taps(packed, zero_point, rescaling)

    def row_window(self, steps: Steps) -> WindowAxis | None:
        x, weights, result = (steps.shapes[value] for value in (*self.node.inputs[:2], *self.node.outputs))
        if not same(x[-1], result[-1]) or self.format.kind == "dynamic":
            return None
        down: WindowAxis = self.bound(steps.shapes).attributes.window_axes(x, weights)[0]
        return down

    def lower(self, steps: Steps, group: Group) -> None:
        (x, scales), (_, *size, channels) = self.source(steps), steps.shapes[self.node.outputs[0]]
        if same(channels, 0):
            return
        travel = self.attributes.window_axes(x.shape, steps.shapes[self.node.inputs[1]])
        taps, expression = self._taps, self.expression(steps, group)
        if scales:
            taps = taps._replace(rescaling=taps.rescaling._replace(row_scales=scales, rows_per_scale=math.prod(size)))
        for has_multiplier in steps.choose(x.shape[-1] != channels):
            source = _repeated(steps, x, channels) if has_multiplier else x
            source = source._replace(shape=(*x.shape[:-1], channels), quantization=None)
            add_window(steps, group, "depthwise", source, travel, expression, taps)


def _repeated(steps: Steps, x: Tensor, channels: Size) -> Tensor:
    """A copy of x in which each channel is repeated for all the output channels that read it."""
    repeated, multiplier = steps.temporary((*x.shape[:-1], channels), x.pointer.type), channels // x.shape[-1]
    shape, strides = (
        (math.prod(x.shape[:-1]), x.shape[-1], multiplier),
        [(x.row_pitch, 1, 0), (channels, multiplier, 1)],
    )
    add_copy(steps, x.raw, repeated.raw, merged_axes(shape, strides))
    return repeated


def _exact_sums(largest: Array, bias: Array) -> tuple[Type, Array, Array | None]:
    """The quickest type for sums of this size, their start, and the float32 that is added to them at the end."""
    total = (largest + np.abs(bias.astype(np.float64))).max(initial=0)
    if total < _EXACT_IN_FLOAT:
        return f32, bias, None
    if total >= 2**31:
        return i64, bias, None
    rounded = bias.astype(np.float32)  # one addition of two exact floats rounds as converting their sum would
    rest = bias.astype(np.int64) - rounded.astype(np.int64)
    return (f32, rest, rounded) if (largest + np.abs(rest)).max() < _EXACT_IN_FLOAT else (i32, bias, None)
