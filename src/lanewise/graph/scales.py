"""Choosing scales and zero points for real numbers.

A group is the elements that share a scale: the tensor, one index of an axis, or one block along it. In every scheme
zero is exact, and no element is further than half a step from its integer.

| Scheme | Zero point | Scale |
|---|---|---|
| Asymmetric | Where zero falls | The group's range, with zero, spans all the integers |
| Symmetric, 8 bits and more | The middle | The largest magnitude becomes the greatest integer, such as ±127 |
| Symmetric, under a byte | The middle | The extra negative integer is used too. Of a few scales, the least error wins |
"""

from __future__ import annotations

import math

import numpy as np

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, check_axis

_OVERHANGS = (0.0, 0.25, 0.45)
"""How far, in steps, a group's extreme may lie beyond the last integer. Finer steps serve the other elements."""


def choose_scales(real: Array, dtype: DType, axis: int | None, block_size: int | None, symmetric: bool) -> Quantization:
    """How integers of `dtype` are to stand for `real`."""
    if not dtype.is_integer or dtype.bits > 32:
        raise InvalidParameterError(f"numbers are quantized to integer types of up to 32 bits, not {dtype}")
    if not all(given is None or isinstance(given, (int, np.integer)) for given in (axis, block_size)):
        raise InvalidParameterError(f"axis and block_size must be integers, not {axis!r}, {block_size!r}")
    if axis is not None or block_size is not None:
        axis = check_axis(-1 if axis is None else int(axis), real.shape)
    block_size = None if block_size is None else int(block_size)
    grouped, within, scale_shape = _grouping(real.shape, axis, block_size)
    with np.errstate(over="ignore"):
        groups = real.astype(np.float32, copy=False).reshape(grouped)
    low, high = (extreme(groups, within, keepdims=True, initial=0).astype(np.float64) for extreme in (np.min, np.max))
    if not np.isfinite([low, high]).all():
        culprit = real.flat[np.isfinite(groups).argmin()]
        raise InvalidParameterError(f"only numbers that are finite in float32 can be quantized, not {culprit}")

    least, most = dtype.limits
    if symmetric:
        scale = _symmetric_scale(groups, within, low, high, dtype.bits)
        zero_point = np.array((least + most + 1) // 2)
    else:
        scale = _usable((high - low) / (most - least))
        zero_point = np.rint(least - low / scale).clip(least, most).astype(np.int64)
    zero_point = zero_point if symmetric else zero_point.reshape(scale_shape)
    return Quantization(scale.reshape(scale_shape), zero_point, axis=axis, block_size=block_size)


def nearest_integers(real: Array, quantization: Quantization, dtype: DType) -> Array:
    """`quantize`, in less time and memory, for the finite numbers that `choose_scales` has seen."""
    grouped, within, _ = _grouping(real.shape, quantization.axis, quantization.block_size)
    by_group = [1 if axis in within else size for axis, size in enumerate(grouped)]
    scale = np.asarray(quantization.scale, np.float32).reshape(by_group)
    steps: Array = np.rint(real.astype(np.float32, copy=False).reshape(grouped) / scale)
    steps = steps if dtype.bits <= 16 else steps.astype(np.float64)
    steps += np.asarray(quantization.zero_point, steps.dtype).reshape(by_group)
    return steps.clip(*dtype.limits, out=steps).astype(dtype.numpy).reshape(real.shape)


def _grouping(shape: Shape, axis: int | None, block_size: int | None) -> tuple[Shape, tuple[int, ...], Shape]:
    """A shape of the same elements in which each group spans whole axes, those axes, and the shape of the scales."""
    if axis is None:
        return (math.prod(shape),), (0,), ()
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if block_size is None:
        return (math.prod(before), size, math.prod(after)), (0, 2), (size,)
    if block_size < 1 or size % block_size:
        raise InvalidParameterError(f"block_size {block_size} must divide axis {axis} of the shape {shape}")
    blocks = size // block_size
    return (math.prod(before) * blocks, block_size, math.prod(after)), (1,), (*before, blocks, *after)


def _symmetric_scale(groups: Array, within: tuple[int, ...], low: Array, high: Array, bits: int) -> Array:
    most = (1 << bits - 1) - 1
    if bits >= 8:
        return _usable(np.maximum(high, -low) / most)
    scales = [_usable(np.maximum(high / (most + over), -low / (most + 1 + over))) for over in _OVERHANGS]
    errors = []
    for scale in scales:
        misses = groups / scale
        misses -= np.rint(misses).clip(-most - 1, most)
        errors.append(np.square(misses, out=misses).sum(within, keepdims=True) * np.square(scale, dtype=np.float64))
    return np.asarray(np.choose(np.argmin(errors, axis=0), scales))


def _usable(scale: Array) -> Array:
    # Any scale serves a group of zeros, but a bias is counted in steps of it, so it gets one like the others'.
    scale = np.where(scale > 0, scale, scale.max(initial=0) or 1)
    return np.asarray(np.maximum(scale, np.finfo(np.float32).tiny), np.float32)
