"""Fourier transforms, each one product by a table. The last axis of a signal has its real and imaginary parts."""

from __future__ import annotations

import numpy as np

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.table import converter, same_rank
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.limits import check_room
from lanewise.operators import elementwise, layout, products, reduction, regions
from lanewise.operators.calls import Result

_LONGEST = 8192


def _table(call: Call, length: int, bins: int, points: int, *, inverse: bool = False) -> Array:
    """How much each part of each point adds to each part of each bin: (bins, 2, points, the input's parts)."""
    parts = 1 if call.op_type == "STFT" and call.rank(0) == 2 else call.fixed_size(0, -1)
    if parts not in (1, 2) or length < 1 or not call.dtype(0).is_float:
        raise ModelFormatError(f"cannot transform {length} points of {call.input(0).type}")
    if length > _LONGEST:
        call.refuse(f"a transform of {length:,} points, which is more than {_LONGEST:,},")
    check_room(64 * bins * points, "the table of the transform")
    turns = np.exp(np.arange(length) * ((2j if inverse else -2j) * np.pi / length))
    cosines, sines = (np.where(abs(part) < 1e-12, 0, part) for part in (turns.real, turns.imag))
    by_turn = np.array([[cosines, -sines], [sines, cosines]], "float64" if call.dtype(0) == "float64" else "float32")
    return by_turn[:, :parts, np.outer(np.arange(bins), np.arange(points)) % length].transpose(2, 0, 3, 1)


@converter("DFT", rank=same_rank)
def _dft(call: Call) -> Result:
    rank, inverse, one_sided = call.rank(0), bool(call.attribute("inverse", 0)), call.attribute("onesided", 0)
    axis = call.axis(
        call.attribute("axis", 1) if call.opset < 20 else call.fixed_integer(2) if call.has(2) else -2, rank
    )
    if axis == rank - 1:
        raise ModelFormatError("the last axis holds the parts of a number, and cannot be transformed")
    size, to_real = call.fixed_size(0, axis), inverse and one_sided
    length = call.fixed_integer(1) if call.has(1) else 2 * (size - 1) if to_real else size
    half = length // 2 + 1
    bins, points = half if one_sided and not inverse else length, min(size, half if to_real else length)
    table = _table(call, length, bins, points, inverse=inverse)
    if to_real:  # a point stands for its mirror image too, unless it is its own
        table = table[:, :1] * (1 + (2 * np.arange(points) % length > 0)).astype(table.dtype)[:, None]
    others, kept = [other for other in range(rank - 1) if other != axis], (None,) * (rank - 2)
    x = layout.transpose(call.input(0), order := (*others, axis, rank - 1))
    x = layout.reshape(regions.slice(x, (*kept, 0), (*kept, points)), (*kept, points * table.shape[3]))
    weights = (table / length if inverse else table).reshape(bins * table.shape[1], points * table.shape[3])
    y = layout.reshape(products.fully_connected(x, call.literal(weights)), (*kept, *table.shape[:2]))
    return layout.transpose(y, np.argsort(order).tolist())


@converter("STFT", rank=lambda _: 4)
def _stft(call: Call) -> Result:
    """A convolution, whose weights are the table times the window. PyTorch leaves out a real signal's last axis."""
    x, window = call.input(0), call.constant(2) if call.has(2) else None
    if call.has(3):
        length = call.fixed_integer(3)
    elif window is None:
        length = call.fixed_size(0, 1)
    else:
        length = window.size
    if window is not None and window.shape != (length,):
        raise ModelFormatError(f"a window of the shape {window.shape} does not fit frames of {length}")
    bins = length // 2 + 1 if call.attribute("onesided", 1) else length
    table = _table(call, length, bins, length)
    table = table if window is None else table * window.astype(table.dtype)[:, None]
    image = layout.expand_dims(x, (1, 3) if call.rank(0) == 2 else 1)
    weights = call.literal(table.reshape(2 * bins, 1, length, -1))
    y = layout.squeeze(products.conv2d(image, weights, stride=(1, call.fixed_integer(1))), 1)
    return _off_the_real_axis(layout.reshape(y, (None, None, bins, 2)))


def _off_the_real_axis(frames: Value) -> Result:
    """Imaginary parts that are exactly 0 become positive, by far less than a rounding error, except in silence.

    Exporters spell a phase as `Atan(imaginary / real)`, plus pi only if `imaginary > 0`, and rely on an FFT's noise.
    An exact 0 would give -pi where the model was trained on pi, and NaN where the real part cancels too.
    """
    peaks = reduction.max(elementwise.abs(frames), (2, 3), keepdims=True)
    return elementwise.add(frames, elementwise.multiply(peaks, [0.0, 2.0**-60]))
