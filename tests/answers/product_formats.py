"""Products of quantized operands: exact integer sums, then each float32 operation of the format in its order."""

import numpy as np

import lanewise as lw
from tests.answers import windows

f32 = np.float32


def _spread(values, tensor):
    """A quantization's scales or zero points, one for each element."""
    quantization, places = tensor.quantization, list(np.indices(tensor.shape))
    if quantization.axis is None:
        return np.full(tensor.shape, values)
    if quantization.block_size is None:
        return values[places[quantization.axis]]
    places[quantization.axis] //= quantization.block_size
    return values[tuple(places)]


def integers(tensor):
    return tensor.data.astype(np.int64) - _spread(tensor.quantization.zero_point, tensor).astype(np.int64)


def real(tensor):
    if not isinstance(tensor, lw.Quantized):
        return tensor.astype(np.float64)
    return integers(tensor) * _spread(tensor.quantization.scale, tensor).astype(f32).astype(np.float64)


def sums(op, x, weights, attributes):
    """In the operands' type, int64 or float64."""
    if op == "fully_connected":
        return np.einsum("...k,nk->...n", x, weights)
    if op == "matmul":
        return np.einsum(
            "...mk,...kn->...mn", x, weights.swapaxes(-1, -2) if attributes.get("transpose_b") else weights
        )
    return getattr(windows, op)(x.astype(np.float64), weights.astype(np.float64), **attributes).astype(x.dtype)


def product(op, x, weights, bias=None, *, quantization=None, quantize_input=False, **attributes):
    if isinstance(x, lw.Quantized):
        return _static(op, x, weights, bias, quantization or x.quantization, attributes)
    offset = 0.0 if bias is None else real(bias)
    if not quantize_input:
        return (sums(op, real(x), real(weights), attributes) + offset).astype(x.dtype)
    if weights.quantization.block_size:
        return (_dynamic_blocks(x.astype(f32), weights) + f32(offset)).astype(x.dtype)
    whole, scales = _quantized_rows(x, (1, 2, 3) if "conv" in op else -1)
    return (_scaled_sums(op, whole, weights, attributes) * scales + f32(offset)).astype(x.dtype)


def _static(op, x, weights, bias, result, attributes):
    sx, sy = f32(x.quantization.scale), f32(result.scale)
    if weights.quantization.block_size:
        offset = f32(0 if bias is None else real(bias))
        steps = _scaled_sums(op, integers(x), weights, attributes) * (sx / sy) + offset / sy
    else:
        unit, total = sx * f32(weights.quantization.scale), sums(op, integers(x), integers(weights), attributes)
        if isinstance(bias, np.ndarray) and bias.dtype.kind == "i":
            total = total + bias
        elif bias is not None:
            total = total + np.rint(real(bias) / unit).astype(np.int64)
        steps = total.astype(f32) * (unit / sy)
    assert steps.dtype == f32
    limits = np.iinfo(x.data.dtype)
    stored = np.clip(np.rint(steps.astype(np.float64)) + result.zero_point, limits.min, limits.max)
    return lw.Quantized(stored.astype(x.data.dtype), result)


def _scaled_sums(op, x, weights, attributes):
    scale, size, whole = f32(weights.quantization.scale), weights.quantization.block_size, integers(weights)
    if size is None:
        return sums(op, x, whole, attributes).astype(f32) * scale
    total = np.zeros((*x.shape[:-1], len(whole)), f32)
    for start in range(0, x.shape[-1], size):
        part = sums(op, x[..., start : start + size], whole[:, start : start + size], attributes)
        total = total + part.astype(f32) * scale[:, start // size]
    return total


def _dynamic_blocks(x, weights):
    scale, size, whole = f32(weights.quantization.scale), weights.quantization.block_size, integers(weights)
    total = np.zeros((*x.shape[:-1], len(whole)), f32)
    for start in range(0, x.shape[-1], size):
        block = x[..., start : start + size]
        peak = np.abs(block).max(-1, keepdims=True, initial=2.0**-100)
        with np.errstate(all="ignore"):
            steps = np.where(np.isfinite(peak), np.rint(block * (f32(127) / peak)), 0).astype(np.int64)
        part = (steps @ whole[:, start : start + size].T).astype(f32) * scale[:, start // size]
        total = total + part * np.where(np.isfinite(peak), peak / f32(127), f32(np.nan))
    return total


def _quantized_rows(x, axes):
    x = x.astype(f32)
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    with np.errstate(all="ignore"):
        finite = np.isfinite(high - low)
        span = np.maximum(high - low, f32(2.0**-100))
        inverse = f32(255) / span
        least = np.rint(low * inverse)
        whole = np.where(finite, np.clip(np.rint(x * inverse), least, least + 255), 0)
    return whole.astype(np.int64), np.where(finite, span / f32(255), f32(np.nan))
