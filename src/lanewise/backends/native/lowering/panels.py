"""Packing a weight matrix into panels, and choosing the register tiles. Neither depends on an input's shape."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import ceil_divide, round_up
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

_MOST_PIXELS = 12
_ENOUGH_SUMS = 24


class Packed(NamedTuple):
    """OHWI weights, in panels of `panel` output channels and then a narrower one if any are left."""

    pointer: Pointer
    shape: tuple[int, ...]
    panel: int


def pack(weights: Array, bias: Array, constants: Constants, target: Target) -> Packed:
    lanes, outputs = target.lanes(f32), len(weights)
    matrix = weights.reshape(outputs, weights.size // max(outputs, 1))
    panel = _panel_vectors(ceil_divide(outputs, lanes), target) * lanes
    packed = np.zeros((1 + matrix.shape[1]) * round_up(outputs, lanes), np.float32)
    for first in range(0, outputs, panel):
        count = min(panel, outputs - first)
        rows = packed[first * (1 + matrix.shape[1]) :][: (1 + matrix.shape[1]) * round_up(count, lanes)]
        rows = rows.reshape(1 + matrix.shape[1], -1)[:, :count]
        rows[0], rows[1:] = bias[first : first + count], matrix[first : first + count].T
    return Packed(constants.add(packed, f32), weights.shape, panel)


def _panel_vectors(vectors: int, target: Target) -> int:
    """The width that leaves no lone vector over, since a tile of one loads as often as it multiplies."""
    widths = (4, 3, 5) if target.registers >= 32 else (2, 3)
    if vectors <= max(widths):
        return max(vectors, 1)
    return min(widths, key=lambda width: (vectors % width == 1, vectors % width != 0))


def most_pixels(columns: int, target: Target) -> int:
    """The height of the largest tile that leaves registers for a row of weights, an input, and a product."""
    vectors = ceil_divide(columns, target.lanes(f32))
    fitting = (target.registers - vectors - (1 if target.fma else 3)) // vectors
    return min(fitting, _MOST_PIXELS, ceil_divide(_ENOUGH_SUMS, vectors))
