"""Layer and RMS normalization."""

from __future__ import annotations

import math
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work
from lanewise.backends.native.elementwise.expressions import Expression, Operand
from lanewise.backends.native.elementwise.groups import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.folds import SUM
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.normalization.moments import (
    Affine,
    AffineNormalization,
    as_float,
    inverse_deviation,
    source_and_epsilon,
    squared,
)
from lanewise.backends.native.steps import Steps
from lanewise.graph.shapes import check_axis
from lanewise.operators import normalization as normalization_operators
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Value


class LayerNormArgs(NamedTuple):
    """A task is one line, which is `rows` rows of the tensor's last axis."""

    source: Operand
    affine: Affine
    expression: Expression
    rows: Word
    channels: Word
    epsilon: Number
    centred: bool


def layer_norm(k: Kernel, work: Work, args: LayerNormArgs) -> None:
    source, length = args.source, args.rows * args.channels
    count = as_float(k, length)

    def normalize(first: Word) -> None:
        def moments(span: Span) -> list[Value]:
            distance = source.load(first, span) - centre
            return [distance, distance * distance]

        if args.centred:
            centre = SUM.row(k, length, lambda span: source.load(first, span)) / count
            rest, square = (total / count for total in SUM.rows(k, length, 2, moments))
            factor = inverse_deviation(square - rest * rest, args.epsilon)
        else:
            total = SUM.row(k, length, lambda span: squared(source.load(first, span)))
            factor = inverse_deviation(total / count, args.epsilon)
        for row in k.loop(0, args.rows):
            for span in spans(k, args.channels, k.target.lanes(f32)):
                x = source.load(first + row, span)
                x = x - centre - rest if args.centred else x
                args.expression.finish(first + row, span, args.affine.apply(row, span, x * factor))

    for line in k.loop(work.first, work.stop):
        normalize(line * args.rows)


@lowers(normalization_operators.LayerNorm)
class LayerNorm(AffineNormalization):
    def lower(self, steps: Steps, group: Group) -> None:
        (x, epsilon), attributes = source_and_epsilon(self, steps), self.attributes
        axis, expression = check_axis(attributes.axis, x.shape), epilogue(steps, group)
        sizes = math.prod(x.shape[axis:-1]), x.shape[-1]
        args = LayerNormArgs(operand_of(x), self.affine(steps), expression, *sizes, epsilon, attributes.centred)
        tasks = math.prod(x.shape[:axis])
        cycles = x.size * (3 + cycles_per_vector(expression)) // self.lanes + tasks * 80
        steps.add(layer_norm, args, tasks=tasks, cycles=cycles, in_place=in_place(steps, group))
