"""Rotary position embedding. A row is the last axis, and the nest's columns are not cut."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.nests import (
    Axis,
    Nest,
    blocks,
    broadcast_strides,
    cut,
    merged_axes,
    nest_of,
    whole,
)
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import floor_divide, larger
from lanewise.graph.graph import Value as GraphValue
from lanewise.graph.shapes import dense_strides
from lanewise.operators import rotary as rotary_operators
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.primitives import fma
from lanewise.simd.shuffles import shuffle
from lanewise.simd.types import f32
from lanewise.simd.values import Value

_TASK_ELEMENTS = 4096


class RopeArgs(NamedTuple):
    nest: Nest
    tensors: tuple[Operand, ...]
    """x, cos, sin and the result."""
    pairs: Word
    channels: Word
    interleaved: bool


def rope(k: Kernel, work: Work, args: RopeArgs) -> None:
    lanes, pairs = k.target.lanes(f32), args.pairs
    for block in blocks(k, work, args.nest, len(args.tensors)):
        x, cos, sin, y = map(Operand.moved, args.tensors, block.offsets)
        for row in k.loop(block.first_row, block.first_row + block.rows):
            for span in spans(k, pairs, lanes // 2 if args.interleaved else lanes):
                c, s = cos.load(row, span), sin.load(row, span)
                if args.interleaved:
                    both = Span(span.start * 2, span.lanes * 2, None if span.used is None else span.used * 2)
                    own = x.load(row, both)
                    partners = shuffle(own, own, [lane ^ 1 for lane in range(both.lanes)])
                    y.store(row, both, fma(own, _doubled(c), partners * _doubled(s) * _signs(k, both.lanes)))
                else:
                    second = span._replace(start=span.start + pairs)
                    a, b = x.load(row, span), x.load(row, second)
                    y.store(row, span, fma(a, c, -(b * s)))
                    y.store(row, second, fma(b, c, a * s))
            for span in spans(k, args.channels - pairs * 2, lanes, start=pairs * 2):
                y.store(row, span, x.load(row, span))


def _doubled(x: Value) -> Value:
    return x if x.lanes == 1 else shuffle(x, x, [lane // 2 for lane in range(2 * x.lanes)])


def _signs(k: Kernel, lanes: int) -> Value:
    return k.vector([-1.0, 1.0] * (lanes // 2), f32)


@lowers(rotary_operators.Rope)
class Rope(Lowering):
    def takes_strides(self, value: GraphValue) -> bool:
        return value not in self.node.inputs[1:]

    def lower(self, steps: Steps, group: Group) -> None:
        tensors = x, cos, _, _ = [steps.tensor(value) for value in (*self.node.inputs, *self.node.outputs)]
        own = dense_strides(x.shape)[:-1]
        table = tuple(stride * cos.shape[-1] for stride in broadcast_strides(cos.shape[:-1], x.shape[:-1]))
        axes = merged_axes(x.shape[:-1], [x.strides[:-1], table, table, own])
        *outer, rows = axes or [Axis(1, (0,) * len(tensors))]
        rows_per_task = larger(floor_divide(_TASK_ELEMENTS, x.shape[-1]), 1)
        nest, tasks = nest_of(steps, cut(rows.size, rows_per_task), whole(1), outer)
        operands = tuple(map(operand_of, tensors, map(passed, rows.strides)))
        args = RopeArgs(nest, operands, cos.shape[-1], x.shape[-1], self.attributes.interleaved)
        steps.add(rope, args, tasks=tasks, cycles=x.size * 4 // self.lanes)
