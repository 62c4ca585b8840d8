"""Packing a weight matrix into panels, and choosing the register tiles. Neither depends on an input's shape."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.backends.native.gemm.kernel import Depth, Weights
from lanewise.backends.native.gemm.terms import Inputs, Store, Terms, by_channel, largest_sum
from lanewise.graph.dims import Size, ceil_divide, round_up
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import Shape
from lanewise.simd.dots import byte_layout
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import BY_NAME, f32, i16, i32, i64

WIDENED_WEIGHTS = 768 << 10
"""Up to so many 8-bit weights are stored as int16 where they serve an image or a sequence. That saves unpacking them
for every tile; more of them, or a single row of input, would wait for memory instead."""
_MOST_PIXELS = 12
_ENOUGH_SUMS = 24
_BLOCK_BYTES = 96 << 10


class Packed(NamedTuple):
    """Weights of an OHWI `shape`, in panels of `panel` output channels and then a narrower one if any are left."""

    weights: Weights
    shape: Shape
    panel: int
    joined: bool
    """Whether a run goes on through the columns of the window."""
    inputs: Inputs

    @property
    def size(self) -> Size:
        """In bytes."""
        return math.prod(self.shape) * (self.weights.arithmetic.bits or self.weights.panels.type.bits) // 8


def with_row_scales(packed: Packed, scales: Pointer | None, rows_per_scale: Size = 1) -> Packed:
    if scales is None:
        return packed
    rescaling = packed.weights.rescaling._replace(row_scales=scales, rows_per_scale=rows_per_scale)
    return packed._replace(weights=packed.weights._replace(rescaling=rescaling))


def pack(
    weights: Array, terms: Terms, inputs: Inputs, least_bits: int, joined: bool, store: Store, target: Target
) -> Packed:
    """Integer weights take `least_bits` each, or more if they need them."""
    lanes, outputs = target.lanes(f32), len(weights)
    matrix = weights.reshape(outputs, math.prod(weights.shape[1:]))
    arithmetic, bias = Arithmetic(inputs.type), terms.bias
    if terms.block_scales is not None and matrix.size:
        matrix, scales = _leaning_negative(matrix.astype(np.int16), terms.block_scales)
        terms = terms._replace(block_scales=scales)
    if weights.dtype.kind == "i":
        size = max(int(matrix.max(initial=0)), -1 - int(matrix.min(initial=0)))
        bits = next(bits for bits in (2, 4, 8, 16) if bits >= least_bits and size < 1 << bits - 1)
        arithmetic = Arithmetic(inputs.type, bits, None if terms.block_scales is None else f32)
    if inputs.type.size == 1:
        arithmetic = Arithmetic(inputs.type, 8, dot=target.byte_dot)
    if inputs.type is not f32 and arithmetic.totals is None:
        weight_sums = (
            matrix.sum(axis=1, dtype=np.int64) if inputs.zero or inputs.zeros_by_row else np.zeros(outputs, int)
        )
        bias = (0 if bias is None else bias) - inputs.zero * weight_sums
        room = 2**31 - np.abs(bias.astype(np.float64))
        at_worst = matrix.shape[1] * (size + 1) * (inputs.largest + abs(inputs.zero))
        wide = (at_worst >= room).any() and (largest_sum(matrix, inputs) >= room).any()
        arithmetic, bias = (arithmetic._replace(totals=i64), bias) if wide else (arithmetic, bias.astype(np.int32))
    panel = panel_columns(outputs, target)
    run = weights.shape[3] * (weights.shape[2] if joined else 1)
    if terms.block_scales is not None:
        run = matrix.shape[1] // max(len(terms.block_scales), 1)
    depth = cut_depth(matrix.shape[1], run, panel, arithmetic)
    rows = matrix if arithmetic.bits is None else _words(matrix, depth, arithmetic)
    start, rescaling = by_channel(bias, store, lanes), terms.rescaling(store, lanes)
    run_scales = None if terms.block_scales is None else store(_in_panels(terms.block_scales.T, panel, lanes), f32)
    if inputs.zeros_by_row:
        rescaling = rescaling._replace(weight_sums=by_channel(weight_sums.astype(np.int32), store, lanes))
    laid_out = _in_panels(rows, panel, lanes)
    laid_out = byte_layout(laid_out.view(np.int8), arithmetic.dot) if arithmetic.dot else laid_out
    panels = store(laid_out, BY_NAME[rows.dtype.name])
    packed = Weights(arithmetic, depth, panels, start, run_scales, rescaling)
    return Packed(packed, weights.shape, panel, joined, inputs)


def _leaning_negative(matrix: Array, scales: Array) -> tuple[Array, Array]:
    """Negate each block, and its scale, that would need one more bit for its greatest weight than for its least."""
    blocks = matrix.reshape(len(matrix), len(scales), -1)
    signs = np.where(blocks.max(axis=2) > -blocks.min(axis=2), np.int8(-1), np.int8(1))
    return (blocks * signs[..., None]).reshape(matrix.shape), scales * signs.T


def cut_depth(inputs: int, run: int, panel: int, arithmetic: Arithmetic) -> Depth:
    """Cut long runs into equal pieces, and group the runs into blocks whose weights fit the cache."""
    if not inputs:
        return Depth(1, 0, 0)
    if arithmetic.totals:
        return Depth(1, inputs // run, run)
    most = _BLOCK_BYTES // (panel * 4) * (4 if arithmetic.dot else arithmetic.row)
    length = run // next((n for n in range(ceil_divide(run, most), run // 64 + 1) if run % n == 0), 1)
    count = inputs // length
    runs = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * length <= most))
    return Depth(count // runs, runs, length)


def _words(matrix: Array, depth: Depth, arithmetic: Arithmetic) -> Array:
    """Each channel's integer weights as the words of `kernels.arithmetic`. Every run starts a new word."""
    bits, count = 32 // arithmetic.row, depth.blocks * depth.runs
    length = matrix.shape[1] // max(count, 1)
    runs = matrix.reshape(len(matrix), count, length)
    if spare := -length % arithmetic.row:
        runs = np.pad(runs, [(0, 0), (0, 0), (0, spare)])
    fields = runs.reshape(len(matrix), count * ceil_divide(length, arithmetic.row), arithmetic.row)
    if arithmetic.dot:
        return fields.astype(np.int8, order="C").view(f"i{arithmetic.row}")[..., 0]
    if bits >= 8:
        words = fields.astype(f"i{bits // 8}", order="C").view(np.int32)[..., 0]
        if arithmetic.inputs is i16 and bits == 8:  # the middle two change places
            differences = (words >> 8 ^ words) & 0xFF00
            words ^= differences * 0x101
        return words
    words = np.zeros(fields.shape[:2], np.int32)
    for index in range(arithmetic.row):
        step, member = divmod(index, arithmetic.step)
        words |= (fields[..., index] & (1 << bits) - 1).astype(np.int32) << member * 16 + step * bits
    return words


def _in_panels(matrix: Array, panel: int, lanes: int) -> Array:
    """A matrix with a row for each output channel, as panels with a column for each."""
    outputs, depth = matrix.shape
    limits.check_room(depth * round_up(outputs, lanes) * matrix.itemsize, "the packed weights")
    packed = np.zeros(depth * round_up(outputs, lanes), matrix.dtype)
    for first in range(0, outputs, panel):
        columns = matrix[first : first + panel].T
        pitch = round_up(columns.shape[1], lanes)
        packed[first * depth :][: depth * pitch].reshape(depth, pitch)[:, : columns.shape[1]] = columns
    return packed


def panel_columns(outputs: int, target: Target) -> int:
    """The width that leaves no lone vector over, since a tile of one loads as often as it multiplies."""
    lanes, widths = target.lanes(f32), (4, 3, 5) if target.registers >= 32 else (2, 3)
    vectors = max(ceil_divide(outputs, lanes), 1)
    if vectors <= max(widths):
        return vectors * lanes
    return min(widths, key=lambda width: (vectors % width == 1, vectors % width != 0)) * lanes


def most_pixels(columns: int, arithmetic: Arithmetic, target: Target) -> int:
    """The height of the largest tile that leaves registers for a row of weights, an input, and what a step needs."""
    vectors = ceil_divide(columns, target.lanes(f32))
    spare = 3 if not target.fma else 2 if arithmetic.sums is i32 else 1
    if arithmetic.dot:
        spare = 1 + arithmetic.dot.spare
    weights = vectors * arithmetic.pixels  # which is also the vectors that a lane's weights fill
    if target.by_lane and arithmetic.inputs is i16:  # the weights' even and odd members lie apart
        spare += vectors
    per_pixel = vectors * (1 + (arithmetic.totals.size // 4 if arithmetic.totals else 0))
    per_pixel += arithmetic.steps_per_load(target) > 1
    fitting = min((target.registers - weights - spare) // per_pixel, _MOST_PIXELS)
    enough = ceil_divide(_ENOUGH_SUMS if target.fma else 8, vectors)
    return max(min(fitting, enough) // arithmetic.pixels * arithmetic.pixels, 1)
