"""Between stored tensors and the numbers that they stand for."""

import functools
import math

import numpy as np

import lanewise as lw
from tests.samples import numpy_type, raw


def decode(tensor):
    """Float64 numbers, or Python's unbounded integers for a plain integer tensor."""
    if not isinstance(tensor, lw.Quantized):
        return tensor.astype(object if tensor.dtype.kind in "biu" else np.float64)
    scale, zero_point = _spread(tensor.quantization, tensor.shape)
    return np.asarray((tensor.data.astype(np.int64) - zero_point).astype(np.float32) * scale, np.float64)


def encode(real, dtype, quantization=None, rounding="half_even"):
    """Round to a float type, quantize, or wrap into an integer type."""
    real, dtype = np.asarray(real), numpy_type(dtype)
    if quantization:
        scale, zero_point = _spread(quantization, real.shape)
        steps = np.asarray(real.astype(np.float32) / scale)
        data = _each(lambda step, zero: _saturated(step, dtype, rounding, zero), dtype, steps, zero_point)
        return lw.Quantized(data, quantization)
    if dtype.kind in "iu":
        return _each(lambda whole: int(whole) % 2**64, np.uint64, real).astype(dtype)
    return real.astype(np.float64).astype(dtype)


def on_numbers(function):
    """Let a function of numbers take stored tensors, and store its result like the first."""

    @functools.wraps(function)
    def stored(*args, quantization=None, **kwargs):
        def decoded(given):
            return decode(given) if isinstance(given, (np.ndarray, lw.Quantized)) else given

        first = args[0]
        with np.errstate(all="ignore"):
            real = function(*map(decoded, args), **{name: decoded(given) for name, given in kwargs.items()})
            return encode(real, first.dtype, quantization or getattr(first, "quantization", None))

    return stored


def convert(x, dtype, rounding="half_even", quantization=None):
    with np.errstate(all="ignore"):
        real, target = decode(x), numpy_type(dtype)
        if quantization:
            return encode(real.astype(np.float64), dtype, quantization, rounding)
        if target.kind in "iu":
            return _each(lambda number: _saturated(number, target, rounding), target, real)
        if target.kind == "b":
            return np.asarray(real != 0, bool)
        if real.dtype == object:  # straight from the integer, which a float64 on the way would round twice
            return x.astype(np.float64 if dtype == "float64" else np.float32).astype(target)
        return encode(real, dtype)


def cast(x, dtype):
    stored, target = raw(x), numpy_type(dtype)
    if target.kind not in "iu":
        return convert(stored, dtype)
    with np.errstate(all="ignore"):
        real = decode(stored)
        return encode(real, dtype) if real.dtype == object else convert(np.trunc(real), dtype)


def _spread(quantization, shape):
    scale, zero_point = np.empty(shape, np.float32), np.empty(shape, np.int64)
    if quantization.axis is None:
        scale[...], zero_point[...] = quantization.scale, quantization.zero_point
        return scale, zero_point
    for index in np.ndindex(*shape):
        place = list(index)
        place[quantization.axis] //= quantization.block_size or 1
        place = tuple(place) if quantization.block_size else place[quantization.axis]
        scale[index], zero_point[index] = quantization.scale[place], quantization.zero_point[place]
    return scale, zero_point


def _each(function, dtype, *arrays):
    results = [function(*items) for items in zip(*(array.ravel().tolist() for array in arrays), strict=True)]
    return np.array(results, dtype).reshape(arrays[0].shape)


def _saturated(number, dtype, rounding, zero_point=0):
    if math.isnan(number):
        number = 0
    elif math.isfinite(number):
        away = rounding == "half_away" and abs(number) % 1 == 0.5
        number = int(number + math.copysign(0.5, number)) if away else round(number)
    limits = np.iinfo(dtype)
    return min(max(number + zero_point, limits.min), limits.max)
