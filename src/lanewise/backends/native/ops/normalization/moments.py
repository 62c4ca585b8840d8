"""What the normalizations by mean and variance share.

A variance is never the difference of two large sums. One pass finds a rough mean, the *centre*. A second one sums the
distances from it and their squares, and the first of those sums gives the *rest* of the mean.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Word
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.instructions import LEAST_NORMAL
from lanewise.backends.native.lowering import Lowering
from lanewise.backends.native.steps import Steps
from lanewise.graph.quantization import Quantization
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span
from lanewise.simd.primitives import at_least, cast, fma, sqrt
from lanewise.simd.types import f32
from lanewise.simd.values import Number, Value

_LARGEST_SCALE = 2.0**16


class Affine(NamedTuple):
    scale: Operand | None
    bias: Operand | None

    def apply(self, row: Word, span: Span, x: Value) -> Value:
        if self.scale and self.bias:
            return fma(x, self.scale.load(row, span), self.bias.load(row, span))
        return x * self.scale.load(row, span) if self.scale else x + self.bias.load(row, span) if self.bias else x


def as_float(k: Kernel, size: Word) -> Value:
    return cast(k.as_value(size), f32)


def squared(x: Value) -> Value:
    return x * x


def inverse_deviation(variance: Value, epsilon: Number) -> Value:
    return 1.0 / sqrt(at_least(variance, 0.0) + epsilon)


def source_and_epsilon(norm: Lowering, steps: Steps) -> tuple[Tensor, float]:
    """The input and epsilon. Scaling both leaves a norm as it is, and keeps a huge scale's squares from overflowing."""
    x, epsilon = steps.tensor(norm.node.inputs[0]), norm.attributes.epsilon
    if x.quantization is None or (scale := float(x.quantization.scale)) <= _LARGEST_SCALE:
        return x, epsilon
    in_steps = x._replace(quantization=Quantization(1.0, x.quantization.zero_point))
    return in_steps, max(epsilon / scale**2, LEAST_NORMAL) if epsilon else epsilon


class AffineNormalization(Lowering):
    fuses = True

    def affine(self, steps: Steps) -> Affine:
        weights = [operand_of(steps.tensor(value)) for value in self.node.inputs[1:]]
        return Affine(*self.attributes.scale_and_bias(weights))
