"""Operators that shift and scale a tensor by its own mean and variance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, Unpack

import numpy as np

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, check_axis
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, Weights, apply

T = TypeVar("T")


@dataclass(frozen=True)
class Normalization(Operation):
    """The inputs are x and then the scale and the bias, where there are any. Their types need not be x's."""

    op: str  # type: ignore[misc]
    epsilon: float = attribute(checks.finite)
    scaled: bool = attribute(checks.flag)

    def scale_and_bias(self, weights: Sequence[T]) -> tuple[T | None, T | None]:
        """Tell apart the inputs after x."""
        padded = [*([] if self.scaled else [None]), *weights, None, None]
        return padded[0], padded[1]

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if self.epsilon < 0:
            raise InvalidParameterError(f"epsilon must be at least 0, not {self.epsilon}")
        for weights in inputs[1:]:
            if not (weights.dtype.is_float or weights.quantization):
                raise InvalidParameterError(f"the scale and bias must be float or quantized, not plain {weights.dtype}")
        return super().types(inputs[:1], quantization)

    def weights_shape(self, x: Shape) -> Shape:
        raise NotImplementedError

    def shapes(self, x: Shape, *weights: Shape) -> list[Shape]:
        wanted = self.weights_shape(x)
        for name, shape in zip(("scale", "bias"), self.scale_and_bias(weights), strict=True):
            if shape is not None:
                checks.shape(name, shape, wanted)
        return [x]

    def normalized(self, x: Array) -> Array:
        raise NotImplementedError

    def evaluate(self, x: Array, *weights: Array) -> Array:
        if not x.size:
            return x
        scale, bias = self.scale_and_bias(weights)
        y = self.normalized(x) if scale is None else self.normalized(x) * scale
        return y if bias is None else y + bias

    def _standardized(self, x: Array, axes: tuple[int, ...], *, centred: bool = True) -> Array:
        x = x - x.mean(axes, keepdims=True) if centred else x
        return np.asarray(x / np.sqrt(np.square(x).mean(axes, keepdims=True) + self.epsilon))


@dataclass(frozen=True)
class LayerNorm(Normalization):
    axis: int = attribute(checks.integer)

    @property
    def centred(self) -> bool:
        return self.op != "rms_norm"

    def weights_shape(self, x: Shape) -> Shape:
        return x[check_axis(self.axis, x) :]

    def normalized(self, x: Array) -> Array:
        return self._standardized(x, tuple(range(self.axis % x.ndim, x.ndim)), centred=self.centred)


@dataclass(frozen=True)
class GroupNorm(Normalization):
    groups: int | None = attribute(checks.optional(checks.at_least(1)))
    """None for as many as there are channels."""

    def weights_shape(self, x: Shape) -> Shape:
        if len(x) < 2:
            raise InvalidParameterError(f"needs the shape (batch, ..., channels), not {x}")
        if self.groups is not None and x[-1] % self.groups != 0:
            raise InvalidParameterError(f"groups {self.groups} must divide the channels of {x}")
        return x[-1:]

    def normalized(self, x: Array) -> Array:
        grouped = x.reshape(len(x), math.prod(x.shape[1:-1]), self.groups or x.shape[-1], -1)
        return self._standardized(grouped, (1, 3)).reshape(x.shape)


def layer_norm(
    x: Operand,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    **options: Unpack[Options],
) -> Result:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over all the axes from `axis` on.

    The scale and the bias have the shape of those axes.
    """
    return apply(LayerNorm("layer_norm", epsilon, scale is not None, axis), _operands(x, scale, bias), options)


def rms_norm(
    x: Operand, scale: Weights | None = None, *, axis: int = -1, epsilon: float = 1e-5, **options: Unpack[Options]
) -> Result:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, over all the axes from `axis` on. The scale has their shape."""
    return apply(LayerNorm("rms_norm", epsilon, scale is not None, axis), _operands(x, scale), options)


def group_norm(
    x: Operand,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    **options: Unpack[Options],
) -> Result:
    """Normalize each group of neighbouring channels of a (batch, ..., channels) tensor, over all its pixels.

    The scale and the bias have one entry per channel.
    """
    return apply(GroupNorm("group_norm", epsilon, scale is not None, groups), _operands(x, scale, bias), options)


def instance_norm(
    x: Operand,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    epsilon: float = 1e-5,
    **options: Unpack[Options],
) -> Result:
    """`group_norm` with each channel in a group of its own."""
    return apply(GroupNorm("instance_norm", epsilon, scale is not None, None), _operands(x, scale, bias), options)


def _operands(x: Operand, *weights: Weights | None) -> list[Operand]:
    return [x, *(given for given in weights if given is not None)]
