"""Quantizing a tensor during the run, with scales that follow from its values."""

from __future__ import annotations

import math

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.quantizing import (
    RANGE_PARTS,
    Blocks,
    Ranges,
    Rows,
    Whole,
    find_ranges,
    quantize_blocks,
    quantize_rows,
    quantize_whole,
)
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.graph import Value
from lanewise.operators import quantized as quantized_operators
from lanewise.simd.memory import Pointer
from lanewise.simd.types import Type, f32, i16, i32


@lowers(quantized_operators.DynamicQuantize)
class DynamicQuantize(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x, integers, scale, zero_point = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        rows, length = (math.prod(x.shape[:-1]), x.shape[-1]) if x.shape and x.size else (1, x.size)
        source = operand_of(x, passed(length))
        tree = Whole(source, _add_search(steps, x), integers.pointer, scale.pointer, zero_point.pointer, False)
        steps.add(quantize_whole, tree, tasks=rows, cycles=x.size * 4 / self.lanes + rows * 10)


def quantized_input(steps: Steps, value: Value, row_axes: int, one_scale: bool, type: Type) -> tuple[Tensor, Pointer]:
    """The input of a dynamic product and the scales of its rows, made once for all the products that read it.

    As int16 it has no zero point. As bytes it has `row_zeros`.
    """
    key = value, row_axes, one_scale, type
    if key not in steps._made_once:
        x, lanes = steps.tensor(value), steps.target.lanes(f32)
        rows, length = math.prod(x.shape[:-row_axes]), math.prod(x.shape[-row_axes:])
        integers, scales = steps.temporary(x.shape, type), steps.temporary((2, rows)).pointer
        zeros = None if type is i16 else row_zeros(scales, rows)
        if one_scale:
            whole = Whole(operand_of(x, length), _add_search(steps, x), integers.pointer, scales, zeros, True)
            steps.add(quantize_whole, whole, tasks=rows, cycles=x.size * 4 / lanes + rows * 10)
        else:
            tree = Rows(operand_of(x, length), integers.pointer, scales, zeros)
            steps.add(quantize_rows, tree, tasks=rows, cycles=x.size * 8 / lanes + rows * 100)
        steps._made_once[key] = integers, scales
    prepared: tuple[Tensor, Pointer] = steps._made_once[key]
    return prepared


def input_in_blocks(steps: Steps, value: Value, block_size: int) -> tuple[Tensor, Pointer]:
    """As `quantized_input`, in int16 with a scale for each block of each row."""
    key = value, block_size
    if key not in steps._made_once:
        x = steps.tensor(value)
        blocks = math.prod(x.shape[:-1]) * (x.shape[-1] // block_size)
        integers, scales = steps.temporary(x.shape, i16), steps.temporary((blocks,)).pointer
        cycles = x.size * 4 / steps.target.lanes(f32) + blocks * 15
        steps.add(
            quantize_blocks, Blocks(operand_of(x, block_size), integers.pointer, scales), tasks=blocks, cycles=cycles
        )
        steps._made_once[key] = integers, scales
    prepared: tuple[Tensor, Pointer] = steps._made_once[key]
    return prepared


def row_zeros(scales: Pointer, rows: int) -> Pointer:
    return (scales + int(rows)).to(i32)


def _add_search(steps: Steps, x: Tensor) -> Pointer:
    extremes = steps.temporary((2, RANGE_PARTS)).pointer
    tree = Ranges(operand_of(x, 0), passed(x.size), extremes)
    steps.add(find_ranges, tree, tasks=RANGE_PARTS, cycles=x.size * 2 / steps.target.lanes(f32))
    return extremes
