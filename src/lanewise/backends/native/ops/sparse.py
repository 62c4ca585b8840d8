"""Fully connected layers and 1x1 convolutions whose float weights are so sparse that skipping the zeros is quicker."""

from __future__ import annotations

import math

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.elementwise.groups import cycles_per_vector, in_place
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.sparse import Sparse, SparseWeights, sparse_product
from lanewise.backends.native.ops.costs import fetching_cycles, typical_sizes
from lanewise.backends.native.ops.terms import float_bias, format_of_product, keeps_integers, weights_of
from lanewise.backends.native.ops.weighted import Weighted
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, round_up
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.simd.targets import Target
from lanewise.simd.types import f32, i32, i64

_VECTORS = 4
_PANEL = 128
_BLOCK_BYTES = 24 << 10
"""The input rows that a run of groups reads, so that they stay in the first cache."""
_MOST_INPUTS = 1 << 16
_MOST_DENSITY = 0.4
_SAMPLE = 4096

# Cycles, for one vector of pixels.
_WEIGHT_CYCLES, _CHANNEL_CYCLES = 1.4, 12.0


def _is_pointwise(node: Node) -> bool:
    if node.op != "conv2d":
        return True
    given = node.attributes
    unpadded = given.padding in ("same", "valid", ((0, 0), (0, 0)))
    return bool(node.inputs[1].shape[1:3] == (1, 1) and given.stride == (1, 1) and given.groups == 1 and unpadded)


class SparseProduct(Weighted):
    @classmethod
    def is_faster(cls, node: Node, target: Target) -> bool:
        x, weights = node.inputs[:2]
        if weights.constant is None or x.dtype != "float32" or not weights.dtype.is_float or not _is_pointwise(node):
            return False
        sample = weights.data.reshape(-1)[:: weights.constant.size // _SAMPLE | 1]
        if np.count_nonzero(sample) > 2 * _MOST_DENSITY * sample.size or keeps_integers(node):
            return False
        outputs, lanes = weights.shape[format_of_product(node).channel_axis], target.lanes(f32)
        inputs, kept = weights.constant.size // max(outputs, 1), int(np.count_nonzero(weights.data))
        if not (lanes <= inputs <= _MOST_INPUTS and kept <= _MOST_DENSITY * weights.constant.size):
            return False
        pixels = math.prod(typical_sizes(x))
        vectors = ceil_divide(pixels, lanes)
        dense = max(pixels * inputs * ceil_divide(outputs, lanes) / 2, fetching_cycles(inputs * outputs * 4))
        sparse = max(vectors, 2) * kept * _WEIGHT_CYCLES + vectors * (inputs + outputs) * _CHANNEL_CYCLES
        return bool(max(sparse, fetching_cycles(kept * 8)) < dense)

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights = np.moveaxis(weights_of(node), self.format.channel_axis, 0)
        matrix = weights.reshape(len(weights), -1).astype(np.float32)
        outputs, inputs = matrix.shape
        panel = round_up(ceil_divide(outputs, ceil_divide(outputs, _PANEL)), self.lanes)
        group, row_length = 4 if target.registers >= 32 else 2, (_VECTORS + 1) * self.lanes
        block = _BLOCK_BYTES // (_VECTORS * target.vector_bytes)
        streams = [_stream(matrix[at : at + panel], block, group, row_length) for at in range(0, outputs, panel)]
        starts = constants.add(np.cumsum([0, *map(len, streams)], dtype=np.int64), i64)
        stored = constants.add(np.concatenate(streams), i32), starts, float_bias(node, outputs, constants.add, panel)
        self._weights = SparseWeights(*stored, inputs, outputs, panel, group, _VECTORS, row_length)
        self._kept, self.packed = int(np.count_nonzero(matrix)), (self._weights,)

    def lower(self, steps: Steps, group: Group) -> None:
        x, w, expression = steps.tensor(self.node.inputs[0]), self._weights, self.expression(steps, group)
        pixels = math.prod(x.shape[:-1])
        vectors = ceil_divide(int(pixels), self.lanes)
        steps.add(
            sparse_product,
            Sparse(x.pointer, x.pitch or w.inputs, pixels, w, expression),
            tasks=ceil_divide(vectors, w.vectors) * ceil_divide(w.outputs, w.panel),
            cycles=vectors * (self._kept + w.inputs * 4 + w.outputs * (4 + cycles_per_vector(expression))),
            scratch_bytes=(w.inputs + 1 + w.panel + 1) * w.row_length * f32.size,
            in_place=in_place(steps, group),
        )


def _stream(panel: Array, block: int, group: int, row_length: int) -> Array:
    """Block by block of the inputs, the channels are sorted by their number of weights, so that groups need little
    padding. Padding reads the row of zeros, and a channel that only fills a group has the row after the last sums."""
    inputs, spare, words = panel.shape[1], round_up(len(panel), group) - len(panel), [np.zeros(1, np.int32)]
    block = ceil_divide(inputs, ceil_divide(inputs, block))
    for first in range(0, inputs, block):
        part = np.pad(panel[:, first : first + block], [(0, spare), (0, 0)])
        counts = np.count_nonzero(part, axis=1)
        channels = np.argsort(-counts, kind="stable")
        columns = np.argsort(part[channels] == 0, axis=1, kind="stable")
        weights = np.take_along_axis(part[channels], columns, axis=1)
        places = np.where(weights == 0, inputs, first + columns) * row_length
        entries = np.stack([places.astype(np.int32), weights.view(np.int32)], axis=2)
        for at in range(0, np.count_nonzero(counts), group):
            count, own = counts[channels[at]], np.minimum(channels[at : at + group], len(panel)) * row_length
            words += np.array([count, *own], np.int32), entries[at : at + group, :count].swapaxes(0, 1).ravel()
            words[0][0] += 1
    return np.concatenate(words)
