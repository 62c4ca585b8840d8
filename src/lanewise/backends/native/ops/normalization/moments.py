"""What the normalizations by mean and variance share.

A variance is never the difference of two large sums. One pass finds a rough mean, the *centre*. A second one sums the
distances from it and their squares, and the first of those sums gives the *rest* of the mean. Bytes need one
pass only, as their sums are exact in int32.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

from lanewise.backends.native.arguments import Word
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.expressions import Expression, Format, Operand
from lanewise.backends.native.elementwise.groups import operand_of, vectorization_of
from lanewise.backends.native.elementwise.instructions import LEAST_NORMAL
from lanewise.backends.native.folds import Fold
from lanewise.backends.native.lowering import Lowering
from lanewise.backends.native.steps import Steps
from lanewise.graph.quantization import Quantization
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span
from lanewise.simd.primitives import at_least, cast, fma, round_even, sqrt
from lanewise.simd.types import f32, i32
from lanewise.simd.values import Number, Value

_LARGEST_SCALE = 2.0**16
_LARGEST_EPSILON = 2.0**120
MAX_BYTES = 1 << 15
"""This many squares of bytes fit in int32."""
FLOAT_SUM, INTEGER_SUM = Fold(operator.add, -0.0), Fold(operator.add, 0, i32)
"""Adding -0 changes no float, so a short sum spends no instruction on its start."""


class Affine(NamedTuple):
    scale: Operand | None
    bias: Operand | None

    def apply(self, row: Word, span: Span, x: Value) -> Value:
        if self.scale and self.bias:
            return fma(x, self.scale.load(row, span), self.bias.load(row, span))
        if self.scale:
            return x * self.scale.load(row, span)
        return x + self.bias.load(row, span) if self.bias else x


def as_float(k: Kernel, size: Word) -> Value:
    return cast(k.as_value(size), f32)


def squared(x: Value) -> Value:
    return x * x


def byte_powers(source: Operand, row: Word, span: Span) -> list[Value]:
    """The stored integers, and their squares."""
    x = cast(source.stored(row, span), i32)
    return [x, x * x]


def centred_powers(total: Value, squares: Value, count: Word) -> list[Value]:
    """From the sums of `byte_powers`: a whole centre, and the sums of the distances from it and of their squares."""
    whole = cast(total.k.as_value(count), i32)
    centre = cast(round_even(cast(total, f32) / cast(whole, f32)), i32)
    rest = total - centre * whole
    return [cast(each, f32) for each in (centre, rest, squares - centre * (total + rest))]


def result_lanes(k: Kernel, expression: Expression, channels: Word) -> int:
    """How many channels to normalize at a time. Several vectors become bytes together."""
    vectorization = vectorization_of(expression, k.target)
    return max(vectorization.wide, 2 * k.target.lanes(f32)) if isinstance(channels, int) else k.target.lanes(f32)


def inverse_deviation(variance: Value, epsilon: Number) -> Value:
    return 1.0 / sqrt(at_least(variance, 0.0) + epsilon)


def source_and_epsilon(norm: Lowering, steps: Steps) -> tuple[Tensor, float]:
    """The input and epsilon. Scaling both leaves a norm as it is, and keeps a huge scale's squares from overflowing."""
    x, epsilon = steps.tensor(norm.node.inputs[0]), norm.attributes.epsilon
    if x.quantization is None or (scale := float(x.quantization.scale)) <= _LARGEST_SCALE:
        return x, epsilon
    in_steps = x._replace(quantization=Quantization(1.0, x.quantization.zero_point))
    return in_steps, _epsilon_in_steps(epsilon, scale)


def _epsilon_in_steps(epsilon: float, scale: float) -> float:
    return min(max(epsilon / scale**2, LEAST_NORMAL), _LARGEST_EPSILON) if epsilon else epsilon


class AffineNormalization(Lowering):
    fuses = True

    def centred_source(self, steps: Steps) -> tuple[Operand, float]:
        """The input and epsilon of a norm that takes off the mean. Neither a zero point nor a scale then matters, so
        bytes are taken as they are stored."""
        x = steps.tensor(self.node.inputs[0])
        if x.quantization and x.pointer.type.size == 1:
            epsilon = _epsilon_in_steps(self.attributes.epsilon, float(x.quantization.scale))
            return operand_of(x)._replace(format=Format(x.pointer.type)), epsilon
        x, epsilon = source_and_epsilon(self, steps)
        return operand_of(x), epsilon

    def affine(self, steps: Steps) -> Affine:
        weights = [operand_of(steps.tensor(value)) for value in self.node.inputs[1:]]
        return Affine(*self.attributes.scale_and_bias(weights))
