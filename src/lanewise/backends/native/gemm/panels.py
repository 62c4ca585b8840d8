"""Packing a weight matrix into panels, and choosing the register tiles. Neither depends on an input's shape."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.gemm.arithmetic import MIDDLE_NIBBLE, NIBBLES_PER_WORD, Arithmetic
from lanewise.backends.native.gemm.sums import Depth, Weights
from lanewise.backends.native.gemm.terms import Inputs, Terms, by_channel, largest_sum
from lanewise.graph.dims import Size, ceil_divide, round_up
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.lazy import Data, elements, pieces
from lanewise.graph.shapes import FixedShape, Shape
from lanewise.simd.dots import byte_layout
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import BY_NAME, Type, f32, i16, i32, i64, u8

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
    weights: Data, terms: Terms, inputs: Inputs, least_bits: int, joined: bool, constants: Constants, target: Target
) -> Packed:
    """Pack OHWI or OI weights, a piece at a time. Integers take `least_bits` each, or more if they need them."""
    lanes, store, outputs = target.lanes(f32), constants.add, weights.shape[0]
    shape = weights.shape if weights.ndim == 4 else (outputs, 1, 1, weights.shape[1])
    matrix = weights if weights.ndim == 2 else elements(weights).reshape(outputs, math.prod(shape[1:]))
    arithmetic, signs, weight_sums = Arithmetic(inputs.type), None, None
    run = shape[3] * (shape[2] if joined else 1)
    if terms.block_scales is not None:
        run = matrix.shape[1] // max(len(terms.block_scales), 1)
    if matrix.dtype.kind == "i":
        matrix = elements(matrix)
        if terms.block_scales is not None and matrix.size:
            signs, size = _leaning_negative(matrix.reshape(outputs, -1, run))
            terms = terms._replace(block_scales=terms.block_scales * signs.T)
        else:
            size = max(int(matrix.max(initial=0)), -1 - int(matrix.min(initial=0)))
        bits = next(bits for bits in (2, 4, 8, 16) if bits >= least_bits and size < 1 << bits - 1)
        arithmetic = Arithmetic(inputs.type, bits, None if terms.block_scales is None else f32)
        if inputs.type.size == 1:
            arithmetic = Arithmetic(inputs.type, 8, dot=target.byte_dot)
        if inputs.type is not f32 and arithmetic.totals is None:
            has_zeros = inputs.zero or inputs.zeros_by_row
            weight_sums = matrix.sum(axis=1, dtype=np.int64) if has_zeros else np.zeros(outputs, int)
            bias = (0 if terms.bias is None else terms.bias) - inputs.zero * weight_sums
            is_wide = _may_overflow(matrix, size, bias, inputs)
            arithmetic = arithmetic._replace(totals=i64 if is_wide else None)
            terms = terms._replace(bias=bias if is_wide else bias.astype(np.int32))

    panel = panel_columns(outputs, target)
    depth = cut_depth(matrix.shape[1], run, panel, arithmetic)
    start, rescaling, run_scales = by_channel(terms.bias, store, lanes), terms.rescaling(store, lanes), None
    if terms.block_scales is not None:
        run_scales = _float_panels(terms.block_scales.T, panel, lanes, constants)
    if weight_sums is not None and inputs.zeros_by_row:
        rescaling = rescaling._replace(weight_sums=by_channel(weight_sums.astype(np.int32), store, lanes))
    if arithmetic.bits is None:
        panels = _float_panels(matrix, panel, lanes, constants)
    else:
        panels = _integer_panels(elements(matrix), signs, depth, arithmetic, panel, lanes, constants)
    return Packed(Weights(arithmetic, depth, panels, start, run_scales, rescaling), shape, panel, joined, inputs)


def pack_nibbles(weights: Value, terms: Terms, inputs: Inputs, constants: Constants, target: Target) -> Packed:
    """Pack an OI matrix of 4-bit weights in blocks as nibbles (see `arithmetic`)."""
    assert weights.quantization and terms.block_scales is not None
    lanes, (outputs, length), scales = target.lanes(f32), weights.data.shape, terms.block_scales.T
    panel, least, blocks = panel_columns(outputs, target), weights.dtype.limits[0], scales.shape[1]
    zeros = np.broadcast_to(weights.quantization.zero_point - least, scales.shape).astype(np.uint8)
    # Mirroring a block's nibbles and negating its scale moves its zero point from 7 to the middle.
    mirrors = np.where(zeros == 15 - MIDDLE_NIBBLE, np.uint8(15), np.uint8(0))
    zeros, scales = zeros ^ mirrors, np.where(mirrors, -scales, scales)
    writer = _PanelWriter((outputs, length // NIBBLES_PER_WORD), i32, panel, lanes, constants)
    for (rows, _), piece in pieces(weights.data, multiple=panel):
        fields = (piece - least).view(np.uint8).reshape(len(piece), blocks, -1) ^ mirrors[rows, :, None]
        octets = np.ascontiguousarray(fields[..., ::2] | fields[..., 1::2] << 4)
        writer.write(octets.reshape(len(piece), -1).view(np.int32), rows.start)
    arithmetic, depth = Arithmetic(inputs.type, 4, f32, has_nibbles=True), Depth(1, blocks, length // blocks)
    start, rescaling = by_channel(terms.bias, constants.add, lanes), terms.rescaling(constants.add, lanes)
    packed = Weights(
        arithmetic, depth, writer.pointer, start, _float_panels(scales, panel, lanes, constants), rescaling
    )
    if (zeros != MIDDLE_NIBBLE).any():
        writer = _PanelWriter(zeros.shape, u8, panel, lanes, constants)
        writer.write(zeros, 0)
        packed = packed._replace(run_zeros=writer.pointer)
    return Packed(packed, (outputs, 1, 1, length), panel, True, inputs)


def _leaning_negative(blocks: Array) -> tuple[Array, int]:
    """-1 for each block that would need one more bit for its greatest weight than for its least, and 1 for the others.
    Times these signs, all lie from `-size - 1` to `size`, which is given too."""
    low, high = blocks.min(axis=2).astype(np.int16), blocks.max(axis=2).astype(np.int16)
    is_negated = high > -low
    size = np.where(is_negated, np.maximum(-low, high - 1), np.maximum(high, -1 - low)).max(initial=0)
    return np.where(is_negated, np.int8(-1), np.int8(1)), int(size)


def _may_overflow(matrix: Array, size: int, bias: Array, inputs: Inputs) -> bool:
    """Whether a sum may leave int32. No weight is larger than `size + 1`."""
    room = 2**31 - np.abs(bias.astype(np.float64))
    at_worst = matrix.shape[1] * (size + 1) * (inputs.largest + abs(inputs.zero))
    return bool((at_worst >= room).any() and (largest_sum(matrix, inputs) >= room).any())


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
    """Each channel's integer weights as the words of `arithmetic`. Every run starts a new word."""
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


class _PanelWriter:
    """The storage of a matrix that has a row for each output channel, as panels that have a column for each."""

    def __init__(self, shape: FixedShape, type: Type, panel: int, lanes: int, constants: Constants) -> None:
        outputs, depth = shape
        self.pointer, self.flat = constants.reserve((depth * round_up(outputs, lanes),), type)
        count, rest = divmod(outputs, panel)
        self._whole = self.flat[: count * depth * panel].reshape(count, depth, panel)
        self._last = self.flat[self._whole.size :].reshape(depth, round_up(rest, lanes))
        self._last[:, rest:] = 0

    def write(self, piece: Array, first_output: int, inputs: slice = slice(None)) -> None:
        """The piece starts a panel, and ends one or else the matrix."""
        panel = self._whole.shape[2]
        first, (count, rest) = first_output // panel, divmod(len(piece), panel)
        whole = piece[: count * panel].reshape(count, panel, piece.shape[1])
        self._whole[first : first + count, inputs] = whole.swapaxes(1, 2)
        self._last[inputs, :rest] = piece[count * panel :].T


def _float_panels(matrix: Data, panel: int, lanes: int, constants: Constants) -> Pointer:
    writer = _PanelWriter(matrix.shape, BY_NAME[matrix.dtype.name], panel, lanes, constants)
    for (outputs, inputs), piece in pieces(matrix, multiple=panel):
        writer.write(piece, outputs.start, inputs)
    return writer.pointer


def _integer_panels(
    matrix: Array,
    signs: Array | None,
    depth: Depth,
    arithmetic: Arithmetic,
    panel: int,
    lanes: int,
    constants: Constants,
) -> Pointer:
    """Each block of the weights is multiplied by its one of the `signs`."""
    none = _words(matrix[:0], depth, arithmetic)
    writer = _PanelWriter((len(matrix), none.shape[1]), BY_NAME[none.dtype.name], panel, lanes, constants)
    for (outputs, _), piece in pieces(matrix, multiple=panel):
        if signs is not None:
            blocks = piece.reshape(*signs[outputs].shape, -1)
            piece = np.multiply(blocks, signs[outputs, :, None], dtype=np.int16).reshape(piece.shape)
        writer.write(_words(piece, depth, arithmetic), outputs.start)
    if arithmetic.dot:
        for _, piece in pieces(writer.flat, multiple=lanes):
            piece.view(np.int8)[:] = byte_layout(piece.view(np.int8), arithmetic.dot)
    return writer.pointer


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
    elif arithmetic.has_nibbles:  # for a mask or for the zero points
        spare += 3 if target.has("ssse3") else 6
    weights = vectors * arithmetic.pixels  # which is also the vectors that a lane's weights fill
    if target.by_lane and arithmetic.inputs is i16:  # the weights' even and odd members lie apart
        spare += vectors
    per_pixel = vectors * (3 if arithmetic.totals is i64 else 1)
    per_pixel += arithmetic.steps_per_load(target) > 1
    fitting = min((target.registers - weights - spare) // per_pixel, _MOST_PIXELS)
    enough = ceil_divide(_ENOUGH_SUMS if target.fma else 8, vectors)
    return max(min(fitting, enough) // arithmetic.pixels * arithmetic.pixels, 1)
