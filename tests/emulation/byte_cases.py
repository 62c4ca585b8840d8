"""Cases at the corners of the products of bytes, which only targets with a `ByteDot` have.

Random weights nearly always hold -128, which sends plain AArch64 to int16, so these choose the weights' range.
"""

import itertools
import zlib
from dataclasses import replace

import numpy as np

import lanewise as lw
from lanewise import ops
from lanewise.operators.calls import apply
from lanewise.operators.products import Conv2D, FullyConnected
from lanewise.testing._case import Case
from lanewise.testing._layer import RESCALED, Layer
from tests.samples import numbers, with_specials

_WEIGHTS = {
    "symmetric": ("int8", "int8", -127, 127, 0),
    "full": ("int8", "int8", -128, 127, 0),
    "legacy": ("uint8", "uint8", 0, 255, 128),
    "legacy-symmetric": ("uint8", "uint8", 1, 255, 128),
    "legacy-off-centre": ("uint8", "uint8", 0, 227, 100),
}
"""The types of x and of the weights, and the weights' least value, greatest value and zero point."""

_DENSE = [
    (1, 1, 1),
    (1, 3, 5),
    (2, 4, 16),
    (3, 7, 17),
    (5, 9, 3),
    (7, 12, 33),
    (13, 17, 20),
    (1, 37, 70),
    (31, 131, 49),
]
"""Rows, depth and outputs."""
_DEEP = [(3, 6151, 18), (1, 24_577, 5), (2, 70_001, 3)]

_SHAPES = [
    *(("fully_connected", (rows, depth), (outputs, depth), {}) for rows, depth, outputs in _DENSE + _DEEP),
    ("matmul", (2, 5, 21), (21, 19), {}),
    ("conv2d", (1, 3, 5, 7), (17, 1, 1, 7), {}),
    ("conv2d", (1, 5, 5, 16), (12, 1, 1, 16), {"stride": 2}),
    ("conv2d", (1, 9, 7, 3), (8, 3, 3, 3), {"stride": 2, "padding": "same"}),
    ("conv2d", (2, 5, 7, 5), (19, 3, 2, 5), {}),
    ("conv2d", (1, 3, 3, 1), (4, 3, 3, 1), {}),
    ("conv2d", (1, 7, 8, 6), (9, 2, 3, 6), {"dilation": (1, 2), "padding": ((0, 2), (3, 1))}),
    ("conv2d", (1, 5, 3, 15), (21, 2, 2, 5), {"groups": 3, "padding": "same"}),
    ("conv2d", (1, 3, 3, 18), (10, 1, 1, 9), {"groups": 2}),
    ("conv2d", (1, 3, 5, 771), (18, 3, 3, 771), {"padding": "same"}),
    ("conv_transpose2d", (1, 3, 5, 7), (9, 3, 3, 7), {"stride": 2, "padding": "same"}),
    ("conv_transpose2d", (2, 3, 3, 10), (6, 2, 3, 5), {"stride": (3, 2), "groups": 2}),
    ("conv3d", (1, 4, 3, 5, 3), (7, 2, 3, 2, 3), {"padding": "same"}),
    ("conv3d", (1, 3, 3, 3, 10), (6, 1, 1, 1, 5), {"groups": 2}),
]


def _weights(rng, shape, kind):
    _, dtype, least, most, zero_point = _WEIGHTS[kind]
    data = rng.integers(least, most, shape, dtype, endpoint=True)
    data.flat[0], data.flat[-1] = least, most
    return lw.Quantized(data, lw.Quantization(0.01, zero_point))


def _static(op, x_shape, shape, attributes, kind, *, extreme):
    """If `extreme`, inputs and weights lie at the ends of their ranges, and whole sums have products of one sign."""
    name = "-".join(
        ["bytes", op, kind, *("x".join(map(str, sizes)) for sizes in (x_shape, shape)), *["ends"] * extreme]
    )
    rng, (dtype, _, least, most, _) = np.random.default_rng(zlib.crc32(name.encode())), _WEIGHTS[kind]
    limits, weights = np.iinfo(dtype), _weights(rng, shape, kind)
    data = rng.integers(limits.min, limits.max, x_shape, dtype, endpoint=True)
    if extreme:
        data[...], data[1::2] = limits.max, limits.min
        ends = np.full(shape, most, weights.data.dtype)
        ends[::2] = least
        weights = lw.Quantized(ends, weights.quantization)
    x = lw.Quantized(data, lw.Quantization(0.1, int(rng.choice([limits.min, limits.min + 121, limits.max]))))
    sums = getattr(ops, op)(x.dequantize(), weights.dequantize(), **attributes, backends=["reference"])
    result = lw.Quantization((float(np.abs(sums).max()) or 1.0) / 120, limits.min + 128)
    bias = None if op == "matmul" else rng.integers(-999, 999, shape[0], np.int32)
    return Layer(name, op, x, weights, bias, {**attributes, "quantization": result}).as_case()


def _dynamic(x, shape, kind, scales, note=""):
    """Only the importers can ask for one scale to the whole tensor."""
    name = "-".join(["bytes", "dynamic", scales, kind, "x".join(map(str, x.shape)), *filter(None, [note])])
    weights = _weights(np.random.default_rng(zlib.crc32(name.encode())), shape, kind)
    plain = FullyConnected(True) if len(shape) == 2 else Conv2D.of(True, 1, 1, "same", 1)
    operation = replace(plain, one_input_scale=scales == "tensor")
    return Case(name, lambda _, x: apply(operation, [x, weights, numbers(shape[:1])], {}), (x,), RESCALED)


def _nibbles(rows, block_size, has_zero_points):
    """The first row and channel have the largest sums."""
    name = "-".join(["nibbles", f"{rows}x{block_size}", *["offset"] * has_zero_points])
    rng, shape = np.random.default_rng(zlib.crc32(name.encode())), (83, 3 * block_size)
    data, x = rng.integers(0, 16, shape, np.uint8), rng.standard_normal((rows, shape[1]), np.float32)
    data[0], x[0] = 15, -1
    zero_points = rng.integers(0, 16, (shape[0], 3)) if has_zero_points else 8
    quantization = lw.Quantization(rng.uniform(0.01, 0.02, (shape[0], 3)), zero_points, axis=1, block_size=block_size)
    weights = lw.Quantized(data, quantization, dtype="uint4")
    return Case(name, lambda _, x: ops.fully_connected(x, weights, quantize_input=True), (x,), RESCALED)


def _cases():
    others = itertools.cycle(list(_WEIGHTS)[1:])
    cases = [_static(*shapes, kind, extreme=False) for shapes in _SHAPES for kind in ("symmetric", next(others))]
    cases += [_static(*shapes, kind, extreme=True) for shapes in _SHAPES[3::6] for kind in _WEIGHTS]
    for kind, scales in ("symmetric", "row"), ("symmetric", "tensor"), ("full", "row"), ("legacy", "tensor"):
        cases += [
            _dynamic(numbers((rows, depth)), (outputs, depth), kind, scales)
            for rows, depth, outputs in _DENSE[1::2] + _DEEP[:1]
        ]
        cases += [
            _dynamic(numbers((2, 3, 5, 6)), (9, 3, 3, 6), kind, scales),
            _dynamic(np.ones((3, 67), np.float32), (5, 67), kind, scales, "highest"),
            _dynamic(-np.ones((3, 67), np.float32), (5, 67), kind, scales, "lowest"),
            _dynamic(with_specials(numbers((7, 37)), 53), (5, 37), kind, scales, "specials"),
        ]
    return [*cases, _nibbles(1, 32, False), _nibbles(7, 128, True), _nibbles(9, 24, True)]


BYTE_CASES = _cases()
