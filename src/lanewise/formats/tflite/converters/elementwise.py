"""Unary and binary operators, changes of type, and the activations that other operators fuse."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.tflite import options
from lanewise.formats.tflite.call import Call, Converter
from lanewise.formats.tflite.codes import ACTIVATIONS, name_of
from lanewise.formats.tflite.converters.number_formats import as_stored, changes_type, in_floats
from lanewise.graph.graph import Value
from lanewise.operators import elementwise
from lanewise.operators.calls import Result
from lanewise.operators.conversion import cast, convert

_UNARY: dict[str, Callable[..., Value]] = {
    "ABS": elementwise.abs,
    "CEIL": elementwise.ceil,
    "COS": elementwise.cos,
    "ELU": elementwise.elu,
    "EXP": elementwise.exp,
    "FLOOR": elementwise.floor,
    "HARD_SWISH": elementwise.hardswish,
    "LOG": elementwise.log,
    "LOGISTIC": elementwise.sigmoid,
    "NEG": elementwise.negative,
    "RELU": elementwise.relu,
    "RELU6": partial(elementwise.clamp, min=0, max=6),
    "RELU_0_TO_1": partial(elementwise.clamp, min=0, max=1),
    "RELU_N1_TO_1": partial(elementwise.clamp, min=-1, max=1),
    "ROUND": elementwise.round,
    "RSQRT": elementwise.rsqrt,
    "SIGN": elementwise.sign,
    "SIN": elementwise.sin,
    "SQRT": elementwise.sqrt,
    "SQUARE": elementwise.square,
    "TANH": elementwise.tanh,
}


def activate(value: Value, code: int) -> Value:
    """Follow an operator with its fused activation, as a node of its own."""
    name = name_of(code, ACTIVATIONS, "fused activation")
    if name == "NONE":
        return value
    # A clamp commutes with quantizing. Before tanh there would have to be a scale that the file does not give.
    if name not in _UNARY or (name == "TANH" and value.quantization):
        raise UnsupportedError(f"the fused activation {name} is not supported on {value.dtype}")
    return _UNARY[name](value, name=f"{value.name}/{name.lower()}")


def _unary(function: Callable[..., Value], call: Call) -> Value:
    return function(call.input(0), **call.result)


def _binary(function: Callable[..., Value], call: Call) -> Value:
    a, b = call.input(0), call.input(1)
    if changes_type(call, a) or changes_type(call, b):
        return in_floats(call, function, a, b)
    return function(a, b, **call.result)


def _extreme(function: Callable[..., Value], call: Call) -> Value:
    return function(as_stored(call, 0), as_stored(call, 1), name=call.name)


def _arithmetic(
    function: Callable[..., Value], kind: type[options.Add | options.Sub | options.Mul | options.Div], call: Call
) -> Value:
    return activate(_binary(function, call), call.options(kind).activation)


def _leaky_relu(call: Call) -> Value:
    return _unary(partial(elementwise.leaky_relu, alpha=call.options(options.LeakyRelu).alpha), call)


def _gelu(call: Call) -> Value:
    form = "tanh" if call.options(options.Gelu).approximate else "none"
    return _unary(partial(elementwise.gelu, approximate=form), call)


def _cast(call: Call) -> Result:
    return cast(call.input(0), call.output_type.dtype, name=call.name)


def _quantize(call: Call) -> Value:
    if not call.output_type.quantization:
        raise ModelFormatError(f"the output must be quantized, not plain {call.output_type}")
    return _unary(partial(convert, dtype=call.output_type.dtype, rounding="half_away"), call)


def _dequantize(call: Call) -> Value:
    x = call.input(0)
    if not (x.quantization or x.dtype.is_float) or not call.output_type.dtype.is_float:
        raise ModelFormatError(f"converts quantized or half floats to floats, not {x.type} to {call.output_type}")
    return _unary(partial(convert, dtype=call.output_type.dtype), call)


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_unary, function) for name, function in _UNARY.items()},
    "GELU": _gelu,
    "LEAKY_RELU": _leaky_relu,
    "CAST": _cast,
    "DENSIFY": lambda call: call.input(0),  # a sparse tensor is made dense when it is read
    "DEQUANTIZE": _dequantize,
    "QUANTIZE": _quantize,
    "ADD": partial(_arithmetic, elementwise.add, options.Add),
    "ADD_N": lambda call: reduce(partial(elementwise.add, **call.result), call.inputs()),
    "DIV": partial(_arithmetic, elementwise.divide, options.Div),
    "MUL": partial(_arithmetic, elementwise.multiply, options.Mul),
    "SUB": partial(_arithmetic, elementwise.subtract, options.Sub),
    "ATAN2": partial(_binary, elementwise.arctan2),
    "FLOOR_DIV": partial(_binary, elementwise.floor_divide),
    "FLOOR_MOD": partial(_binary, elementwise.remainder),
    "MAXIMUM": partial(_extreme, elementwise.maximum),
    "MINIMUM": partial(_extreme, elementwise.minimum),
    "POW": partial(_binary, elementwise.power),
    "PRELU": partial(_binary, elementwise.prelu),
    "SQUARED_DIFFERENCE": partial(_binary, elementwise.squared_difference),
}
