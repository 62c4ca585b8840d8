"""Products of two tensors, where the second is packed during the run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import Work
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_gather
from lanewise.backends.native.elementwise.groups import in_place
from lanewise.backends.native.elementwise.nests import broadcast_strides
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.backends.native.gemm.bands import Geometry, add_product
from lanewise.backends.native.gemm.kernel import Depth, Weights
from lanewise.backends.native.gemm.panels import Packed, panel_columns, with_row_scales
from lanewise.backends.native.gemm.terms import format_of_product, inputs_of, keeps_integers, terms_of
from lanewise.backends.native.gemm.weighted import Weighted
from lanewise.backends.native.lowering import lowers, number_refusal
from lanewise.backends.native.steps import Steps
from lanewise.graph import graph
from lanewise.graph.dims import ceil_divide, is_fixed, round_up
from lanewise.graph.graph import Node
from lanewise.operators import products as products_operators
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.numbers import convert
from lanewise.simd.primitives import at_least, at_most, cast
from lanewise.simd.types import BY_NAME, f32, i16, i32, i64
from lanewise.simd.values import Size, Value

_BYTES_PER_PAIRING = 40
"""While their table is worked out."""


@lowers(products_operators.MatMul)
class MatMul(Weighted):
    @classmethod
    def refusal(cls, node: Node) -> str:
        a, b = node.inputs
        if inputs_of(format_of_product(node)).zero:
            return f"a {a.dtype} operand with a zero point needs one constant matrix"
        if b.quantization:
            return number_refusal(a) if keeps_integers(node) else f'"{b.name}" needs 8 bits, and scales by column'
        return number_refusal(a) or number_refusal(b)

    @property
    def operands(self) -> tuple[graph.Value, ...]:
        return self.node.inputs

    def takes_pitches(self, steps: Steps) -> bool:
        return False

    def lower(self, steps: Steps, group: Group) -> None:
        (a, scales), b = self.source(steps), steps.tensor(self.node.inputs[1])
        batch = steps.shapes[self.node.outputs[0]][:-2]
        packed, matrix_size = self._pack(steps, b)
        limits.check_room(math.prod(map(int, batch)) * _BYTES_PER_PAIRING, "a table")
        indices = [np.arange(math.prod(t.shape[:-2])).reshape(t.shape[:-2]) for t in (a, b)]
        own, other = (np.broadcast_to(index, batch).ravel() for index in indices)
        geometry = Geometry.of_matrices(a.pointer, packed.shape[3], a.shape[-2], math.prod(batch))
        geometry = geometry._replace(pairings=steps.table(np.stack([own, other * matrix_size], axis=1)))
        if scales:  # by row of the result, so repeated where `a` is broadcast
            shape = (*batch, a.shape[-2])
            spread = steps.temporary(shape).pointer
            add_gather(steps, scales, spread, shape, broadcast_strides(a.shape[:-1], shape))
            packed = with_row_scales(packed, spread)
        add_product(steps, geometry, packed, self.expression(steps, group), in_place(steps, group))

    def _pack(self, steps: Steps, b: Tensor) -> tuple[Packed, int]:
        """The packed matrices, and the distance from one to the next."""
        value, count = self.node.inputs[1], math.prod(b.shape[:-2])
        columns, depth = b.shape[self.format.channel_axis], b.shape[-3 - self.format.channel_axis]
        source = b.pointer.to(BY_NAME[value.dtype.numpy.name])
        if self.attributes.transpose_b:
            turned = steps.temporary(b.shape, source.type)
            add_gather(steps, b.raw, turned.raw, (count, depth, columns), (depth * columns, 1, depth))
            source = turned.pointer
        arithmetic, zero_points = Arithmetic(f32), None
        if self.inputs.type is i16:
            arithmetic = Arithmetic(i16, 16, i64 if depth * self.inputs.largest * 255 >= 2**31 else None)
        if value.quantization:
            zero_points = steps.table(np.broadcast_to(value.quantization.zero_point, columns), i32)
        panel = panel_columns(columns, self.target) if is_fixed(columns) else 2 * self.lanes
        multiple = self.lanes if is_fixed(columns) else panel
        size = ceil_divide(depth, arithmetic.row) * round_up(columns, multiple)
        panels = steps.temporary((count, size), arithmetic.sums).pointer
        tree = Matrices(source, zero_points, depth, columns, panel, panels, size)
        steps.add(pack_matrices, tree, tasks=count if size else 0, cycles=b.size / 4)
        rescaling = terms_of(self.node, int(columns)).rescaling(steps.table, multiple)
        weights = Weights(arithmetic, Depth(1, 1, depth), panels, None, None, rescaling)
        return Packed(weights, (columns, 1, 1, depth), panel, True, self.inputs), size


class Matrices(NamedTuple):
    """Dense matrices of `depth` rows and `columns` columns, to be packed as `kernels.product` wants its weights."""

    source: Pointer
    zero_points: Pointer | None
    depth: Size
    columns: Size
    panel: int
    packed: Pointer
    """float32, or int32 for pairs of int16."""
    packed_size: Size


def pack_matrices(k: Kernel, work: Work, m: Matrices) -> None:
    """A task is one matrix."""
    lanes, step = k.target.lanes(f32), 2 if m.packed.type is i32 else 1
    rows = (m.depth + (step - 1)) // step

    def load(source: Pointer, row: Size, span: Span) -> Value:
        value = (source + row * m.columns)[span]
        return convert(cast(value, i32) - m.zero_points[span] if m.zero_points else value, m.packed.type)

    for matrix in k.loop(work.first, work.stop):
        source = m.source + matrix * (m.depth * m.columns)
        for first, columns in _panels(k, m.columns, m.panel, lanes):
            panel, pitch = m.packed + matrix * m.packed_size + first * rows, len(columns) * lanes
            for row, count in k.tiles(0, m.depth, step):
                for at, span in zip(range(0, pitch, lanes), columns, strict=True):
                    word = load(source, row, span)
                    if step == 2:
                        word = word & 0xFFFF | (load(source, row + 1, span) << 16 if count == 2 else 0)
                    (panel + row // step * pitch)[Span(at, lanes)] = word


def _panels(k: Kernel, columns: Size, panel: int, lanes: int) -> Iterator[tuple[Size, list[Span]]]:
    """The first column of each panel, and its vectors. Where `columns` varies, the last panel is a whole one too."""
    for first in k.loop(0, columns // panel * panel, panel):
        yield first, [Span(first + at, lanes) for at in range(0, panel, lanes)]
    first, rest = columns // panel * panel, columns % panel
    with k.when(rest > 0):
        starts = range(0, rest if isinstance(rest, int) else panel, lanes)
        yield first, [Span(first + at, lanes, at_most(at_least(rest - at, 0), lanes)) for at in starts]
