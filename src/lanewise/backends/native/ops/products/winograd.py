"""The float 3x3 convolutions for which Winograd's method is quicker, though its weights are 2 or 4 times as large."""

from __future__ import annotations

import math

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.elementwise.groups import in_place
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.backends.native.gemm.costs import fetching_cycles, typical_sizes
from lanewise.backends.native.gemm.panels import most_pixels, panel_columns
from lanewise.backends.native.gemm.terms import by_channel, float_bias, weights_of
from lanewise.backends.native.gemm.weighted import Weighted
from lanewise.backends.native.ops.products.winograd_kernel import (
    POINTS,
    Filters,
    WinogradArgs,
    WinogradScratch,
    divisor,
    finite_points,
    winograd,
)
from lanewise.backends.native.scratch import Scratch
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size, ceil_divide, is_fixed, round_up, same, select, smaller
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.simd.targets import Target
from lanewise.simd.types import f32, i32

_TRANSFORM_CYCLES = 4.0
"""For one vector at one position, on the way in or out."""
_WORTHWHILE = 0.85
_BAND_BYTES = 192 << 10, 768 << 10
"""A band's patches are a quarter as large as the weights, which are read once for each band, within these bounds."""
_LEAST_CHANNELS = 16
_LARGEST_SQUARES = 2.0**64
"""The sum of the squared weights. Below it, no patch that passes the range check overflows."""


class WinogradConvolution(Weighted):
    name = "winograd"

    @classmethod
    def is_faster(cls, node: Node, target: Target) -> bool:
        given, (x, weights) = node.attributes, node.inputs[:2]
        if node.op != "conv2d" or (given.stride, given.dilation, given.groups) != ((1, 1), (1, 1), 1):
            return False
        outputs, height, width, inputs = weights.shape
        if (height, width) != (3, 3) or not x.dtype == weights.dtype == "float32":
            return False
        if inputs < _LEAST_CHANNELS or not outputs:
            return False
        pixels = math.prod(typical_sizes(node.outputs[0]))
        direct = max(
            pixels * 9 * inputs * ceil_divide(outputs, target.lanes(f32)) / 2, fetching_cycles(36 * inputs * outputs)
        )
        quicker = min(_cycles(node, side, target) for side in POINTS) < direct * _WORTHWHILE
        with np.errstate(all="ignore"):
            return (
                quicker
                and weights.constant is not None
                and bool(_channel_squares(weights.data).sum() < _LARGEST_SQUARES)
            )

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights, side = weights_of(node), min(POINTS, key=lambda side: _cycles(node, side, target))
        outputs, inputs, panel = len(weights), weights.shape[3], _panel(len(weights), target)
        bias, evaluation = float_bias(node, outputs, constants.add, panel), _evaluation(side)
        panels, packed = constants.reserve((ceil_divide(outputs, panel), len(evaluation), inputs * panel), f32)
        for index, first in enumerate(range(0, outputs, panel)):
            taps = np.zeros((9, inputs, panel), np.float32)
            taps[..., : outputs - first] = np.moveaxis(weights[first : first + panel].reshape(-1, 9, inputs), 0, 2)
            np.matmul(evaluation, taps.reshape(9, -1), out=packed[index])
        squares = _channel_squares(weights)
        gains = by_channel(squares / squares.max() if squares.any() else squares + 1, constants.add, self.lanes)
        assert gains
        self._filters = Filters(panels, bias, gains, side, inputs, outputs, panel)

    def lower(self, steps: Steps, group: Group) -> None:
        x, f = steps.tensor(self.node.inputs[0]), self._filters
        down, across = self.attributes.window_axes(x.shape, (f.outputs, 3, 3, f.inputs))
        tiles = x.shape[0] * ceil_divide(down.outputs, f.side) * ceil_divide(across.outputs, f.side)
        if same(tiles, 0):
            return
        positions, panels = (f.side + 2) ** 2, ceil_divide(f.outputs, f.panel)
        rows = most_pixels(f.panel, Arithmetic(f32), self.target)
        band = _band_tiles(f, tiles, rows, steps.threads)
        bands = Cut(tiles, band, ceil_divide(tiles, band))
        counts = (bands.block, (bands.size - 1) % bands.block + 1) if is_fixed(tiles) else ()
        # A line more than is needed, so that the positions do not all fall in one set of the cache.
        patch_stride, product_stride = (round_up(band * channels, 2 * 16) + 16 for channels in (f.inputs, f.panel))
        scratch = Scratch()
        parts = WinogradScratch(
            copy=scratch.reserve(positions * f.inputs),
            taps=scratch.reserve(9 * f.inputs * f.panel),
            patches=scratch.reserve(positions * patch_stride),
            products=scratch.reserve(positions * product_stride),
            direct=scratch.reserve(band, i32),
        )
        expression = self.expression(steps, group)
        steps.add(
            winograd,
            WinogradArgs(
                x.pointer,
                x.row_pitch,
                down,
                across,
                f,
                bands,
                counts,
                rows,
                patch_stride,
                product_stride,
                parts,
                expression,
            ),
            tasks=bands.blocks * panels,
            cycles=tiles * int(positions * sum(_position_cycles(f.inputs, f.outputs)) / self.lanes),
            scratch_bytes=scratch.nbytes,
            in_place=in_place(steps, group),
        )


def _band_tiles(f: Filters, tiles: Size, rows: int, threads: int) -> Size:
    """The tiles in each of equal bands, which the threads can share evenly."""
    positions = (f.side + 2) ** 2
    band_bytes = min(max(positions * f.inputs * f.outputs, _BAND_BYTES[0]), _BAND_BYTES[1])
    count = ceil_divide(tiles, max(band_bytes // (positions * f.inputs * f32.size), 2 * rows))
    count = select((count > 1) | (ceil_divide(f.outputs, f.panel) % threads != 0), round_up(count, threads), count)
    band = ceil_divide(tiles, count)
    return smaller(select(count > 2, round_up(band, rows), band), tiles)


def _channel_squares(weights: Array) -> Array:
    """For each input channel, the sum of its squared weights."""
    return np.asarray(np.einsum("oyxc,oyxc->c", weights, weights))


def _panel(outputs: int, target: Target) -> int:
    """Equal panels, with few channels over."""
    return round_up(ceil_divide(outputs, ceil_divide(outputs, panel_columns(outputs, target)) or 1), target.lanes(f32))


def _position_cycles(inputs: int, outputs: int) -> tuple[float, float]:
    """For the products, and for the transforms, of as many positions as a vector has lanes."""
    return inputs * outputs / 2, (inputs + outputs) * _TRANSFORM_CYCLES


def _cycles(node: Node, side: int, target: Target) -> float:
    (outputs, _, _, inputs), (batch, height, width) = node.inputs[1].shape, typical_sizes(node.outputs[0])
    positions, lanes = (side + 2) ** 2, target.lanes(f32)
    outputs = round_up(outputs, _panel(outputs, target) or 1)
    each = batch * ceil_divide(height, side) * ceil_divide(width, side) * positions / lanes
    products, transforms = (each * cycles for cycles in _position_cycles(inputs, outputs))
    return float(max(products, fetching_cycles(positions * inputs * outputs * f32.size)) + transforms)


def _evaluation(side: int) -> Array:
    """From a filter's nine taps to its values at each pair of points, with the divisors of the interpolation."""
    rows = [np.array([1, p, p * p]) / divisor(p, side) for p in finite_points(side)]
    one_way = np.array([*rows, [0, 0, 1]])
    return np.kron(one_way, one_way).astype(np.float32)
