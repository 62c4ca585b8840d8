"""Reductions, the indices of extremes, and softmax."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lanewise.formats.tflite import options
from lanewise.formats.tflite.call import Call, Converter
from lanewise.graph.graph import Value
from lanewise.graph.shapes import check_axis
from lanewise.operators import indexing, reduction
from lanewise.operators.calls import Result


def _reduce(function: Callable[..., Value], call: Call) -> Value:
    x = call.input(0)
    axes = sorted({check_axis(axis, x.shape) for axis in call.integers(1, "axes")})  # TFLite allows repeats
    return function(x, axes, keepdims=call.options(options.Reducer).keep_dims, **call.result)


def _arg_extreme(function: Callable[..., Value], call: Call) -> Value:
    return function(call.input(0), call.integer(1, "axis"), dtype=call.output_type.dtype, name=call.name)


def _softmax(call: Call) -> Result:
    return reduction.softmax(call.input(0), beta=call.options(options.Softmax).beta, **call.result)


CONVERTERS: dict[str, Converter] = {
    "ARG_MAX": partial(_arg_extreme, indexing.argmax),
    "ARG_MIN": partial(_arg_extreme, indexing.argmin),
    "MEAN": partial(_reduce, reduction.mean),
    "REDUCE_MAX": partial(_reduce, reduction.max),
    "REDUCE_MIN": partial(_reduce, reduction.min),
    "SUM": partial(_reduce, reduction.sum),
    "SOFTMAX": _softmax,
}
