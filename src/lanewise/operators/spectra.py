"""Discrete Fourier transforms for importers, composed of products. A complex tensor is two real ones.

A short transform is a product by a table of sines and cosines. A long one, of `a * b` points, is `b` transforms of
every b-th point, a rotation of each of their results, and then `a` transforms across them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise.errors import InvalidParameterError, UnsupportedError
from lanewise.graph.dims import is_fixed, possibly
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.operators import layout, regions
from lanewise.operators.elementwise import add, multiply, subtract
from lanewise.operators.products import fully_connected

_LONGEST_TABLE = 128
_LONGEST = 1 << 18


def rfft2(x: Value, lengths: Sequence[int]) -> list[Value]:
    """The real and imaginary parts of NumPy's `rfft2`. The last two axes are cropped or padded to powers of two."""
    if x.dtype != "float32" or len(x.sizes) < 2:
        raise InvalidParameterError(f"takes float32 with two or more axes, not {x.type}")
    if not is_fixed(*lengths) or any(not 0 < length <= _LONGEST or length & (length - 1) for length in lengths):
        raise UnsupportedError(f"the lengths must be powers of two up to {_LONGEST}, not {tuple(lengths)}")
    margins = [(0, length - size) for length, size in zip(lengths, x.sizes[-2:], strict=True)]
    if any(possibly(after != 0) for _, after in margins):
        x = regions.pad(x, [(0, 0)] * (len(x.sizes) - 2) + margins)
    height, width = lengths
    parts = _transform([layout.reshape(x, (*[None] * (len(x.sizes) - 2), height, width))], width // 2 + 1)
    return parts if height == 1 else _swapped(_transform(_swapped(parts), height))


def _transform(parts: list[Value], bins: int) -> list[Value]:
    """The first `bins` of the transform along the last axis, of one real part or of both."""
    *lead, length = parts[0].shape
    if length <= _LONGEST_TABLE:
        return _by_table(parts, bins)
    a = 1 << length.bit_length() // 2
    b, kept = length // a, (None,) * len(lead)
    real, imaginary = _by_table(_swapped([layout.reshape(part, (*kept, a, b)) for part in parts]), a)
    cosines, sines = _rotations(b, a, length)
    rotated = [
        subtract(multiply(real, cosines), multiply(imaginary, sines)),
        add(multiply(real, sines), multiply(imaginary, cosines)),
    ]
    rows = -(-bins // a)
    flat = [layout.reshape(part, (*kept, rows * a)) for part in _swapped(_by_table(_swapped(rotated), rows))]
    return [regions.slice(part, (*kept, 0), (*kept, bins)) for part in flat]


def _by_table(parts: list[Value], bins: int) -> list[Value]:
    length = parts[0].shape[-1]
    cosines, sines = _rotations(bins, length, length)
    x = regions.concat(parts, -1) if len(parts) > 1 else parts[0]
    return [fully_connected(x, np.hstack(row[: len(parts)])) for row in ((cosines, -sines), (sines, cosines))]


def _rotations(rows: int, columns: int, length: int) -> tuple[Array, Array]:
    """The two parts of `exp(-2 pi i row column / length)`."""
    angles = np.outer(np.arange(rows), np.arange(columns)) * (-2 * np.pi / length)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _swapped(parts: list[Value]) -> list[Value]:
    rank = len(parts[0].sizes)
    return [layout.transpose(part, (*range(rank - 2), rank - 1, rank - 2)) for part in parts]
