"""One-dimensional convolution, which is `conv2d` of an image with one row."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

import numpy as np

from lanewise import limits
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.declared import DeclaredShape, is_complete
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.tensors import Quantized, as_array
from lanewise.operators import checks
from lanewise.operators.calls import Options, Result, ShapedOperand, Weights, apply, check_options, supplied
from lanewise.operators.layout import ExpandDims, Squeeze
from lanewise.operators.products import Conv2D
from lanewise.operators.windows import SizesLike, check_margins

_check_step = checks.several(checks.at_least(1, most=limits.MAX_SPAN), 1)


def conv1d(
    x: ShapedOperand,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    padding: str | SizesLike = "valid",
    quantize_input: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Convolve (batch, length, channels) with weights of (outputs, taps, input channels of one group).

    `padding` is "valid", "same" (any odd element goes after), one number for both ends, or (before, after). The number
    formats and `quantize_input` are those of `conv2d`. For PyTorch's tensors, swap the last two axes of both.
    An eager call compiles again for each new shape, so use an `lw.Operator` for many lengths.
    """
    check_options("conv1d", options)
    try:
        strides, dilations = (1, *_check_step("stride", stride)), (1, *_check_step("dilation", dilation))
        margins = padding if isinstance(padding, str) else (0, check_margins("padding", padding))
        if not isinstance(x, Value):
            raise InvalidParameterError("x must be a value of the graph that the weights belong to")
        _check_shapes(x, weights, checks.at_least(1)("groups", groups))
        operation = Conv2D.of(quantize_input, strides, dilations, margins, groups)
        _check_length(x, weights, operation)
        image = apply(ExpandDims((1,)), [x], {})
        result = apply(operation, [image, _with_one_row(weights), *supplied(bias)], options)
    except Error as error:
        raise error.within("conv1d") from None
    return apply(Squeeze((1,)), [result], {})


def _check_shapes(x: Value, weights: Weights, groups: int) -> None:
    """Report the usual mistakes with the caller's own shapes. The rules of `conv2d` cover sizes that vary."""
    shape = _shape_of(weights)
    if x.shape is not None and len(x.shape) != 3:
        raise InvalidParameterError(f"the input must be (batch, length, channels), not the shape {x.shape}")
    if shape is not None and len(shape) != 3:
        raise InvalidParameterError(f"the weights must be (outputs, taps, channels), not the shape {shape}")
    if x.shape is None or shape is None or not isinstance(x.shape[2], int) or not isinstance(shape[2], int):
        return
    if x.shape[2] != shape[2] * groups:
        raise InvalidParameterError(
            f"weights of {shape} in {groups} group(s) need {shape[2] * groups} input channels, not the shape "
            f"{x.shape}; channels come last in both, unlike in PyTorch"
        )


def _check_length(x: Value, weights: Weights, operation: Conv2D) -> None:
    shape = _shape_of(weights)
    if operation.padding == "same" or not (x.shape and shape and is_complete((x.shape[1], shape[1]))):
        return
    padded = x.shape[1] + (0 if isinstance(operation.padding, str) else sum(operation.padding[1]))
    if (extent := (shape[1] - 1) * operation.dilation[1] + 1) > padded:
        raise InvalidParameterError(
            f"weights of {shape} span {extent} elements, but the input {x.shape} has {padded} with its padding"
        )


def _shape_of(weights: Weights) -> DeclaredShape | None:
    return weights.shape if isinstance(weights, (Value, Quantized)) else as_array(weights).shape


def _with_one_row(weights: Weights) -> Weights:
    """The weights as OHWI. Constants stay constants, so that they are packed once."""
    if isinstance(weights, Value):
        if weights.constant is None:
            expanded: Value = apply(ExpandDims((1,)), [weights], {})
            return expanded
        data = weights.data
        stored = Quantized(data, weights.quantization, dtype=weights.dtype) if weights.quantization else data
        return weights.graph.constant(_expanded(stored), dtype=weights.dtype, name=weights.name)
    if isinstance(weights, (Quantized, np.ndarray)):
        return _expanded(weights)
    array = as_array(weights)[:, None]
    return array.tolist() if isinstance(weights, (list, tuple)) else array  # a list takes the type of x


def _expanded(weights: Quantized | Array) -> Quantized | Array:
    if not isinstance(weights, Quantized):
        return weights[:, None]
    quantization = weights.quantization
    if quantization.block_size or quantization.axis not in (None, 0, -3):
        raise InvalidParameterError("the weights need one scale, or one for each output channel (axis 0)")
    if quantization.axis is not None:
        quantization = replace(quantization, axis=0)
    return Quantized(weights.data[:, None], quantization, dtype=weights.dtype)
