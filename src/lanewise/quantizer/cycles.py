"""The estimated cycles of a convolution or GEMM in each quantization mode.

The constants are fitted to the native kernels on an AVX2 core (Zen 3). Of the usual CPUs it gains least from int8, so
what is quicker there is quicker on the others too. A target with dot products of bytes differs only in their speed,
which follows from the instruction's width and was not measured.
"""

from __future__ import annotations

import math

import numpy as np

from lanewise.backends.native.gemm.terms import is_pointwise
from lanewise.graph.dims import round_up
from lanewise.graph.graph import Node
from lanewise.quantizer.layers import Mode, has_small_pairs, is_matrix_product, suits_winograd
from lanewise.simd.targets import Target

PER_STEP = 100
"""The cycles that it takes to call any kernel."""
FEW_ROWS = 4
"""A product with at most this many rows is bound by the time to load its weights."""

_LANES = 8
# Multiply-adds in a cycle.
_FLOAT_SPEED, _INT16_SPEED, _BYTE_SPEED = 16, 23.5, 31
_DOT_SPEED = 4 * _FLOAT_SPEED
_DEPTHWISE_SPEEDS = {Mode.INT8: 9, Mode.DYNAMIC: 4, Mode.WEIGHTS: 15, Mode.FLOAT: 15}
_STRIDED_DEPTHWISE_FACTOR = 1.5
_INTEGER_WINOGRAD_GAIN = 1.7
# Cycles for each element.
_PER_RESCALED, _PER_DYNAMIC_INPUT, _PER_DYNAMIC_ROW = 0.35, 0.7, 25
_PER_SHALLOW_RESULT = 0.4, 0.2
"""In float and in integers, where the input has fewer channels than a vector."""
_PER_SPARSE_WEIGHT, _PER_SPARSE_CHANNEL = 1.4 / _LANES, 12 / _LANES
_PER_WEIGHT_BYTE = 1 / 20
_MIN_SKIPPING_CHANNELS = 64
_SKIPPING_OVERHEAD, _SKIPPING_SLOWDOWN = 0.2, 1.25


def rows_of(product: Node, inputs: float, results: float) -> float:
    """How often each weight is used, given the elements of the input and of the result."""
    shape = product.inputs[1].shape
    return float(inputs / shape[-1] if "transpose" in product.op else results / shape[product.attributes.channel_axis])


def has_dot_products(target: Target) -> bool:
    """Whether one instruction adds four or more products of bytes to each sum."""
    return target.byte_dot is not None and target.byte_dot.name in ("vpdpbusd", "sdot", "smmla")


def product_cycles(
    product: Node, mode: Mode, inputs: float, results: float, density: float, *, has_dots: bool = False
) -> float:
    """The estimated cycles of a product. `density` is the share of the inputs that are not 0."""
    shape, rows = product.inputs[1].shape, rows_of(product, inputs, results)
    weights, outputs = math.prod(shape), shape[product.attributes.channel_axis]
    is_real, groups = mode >= Mode.WEIGHTS, getattr(product.attributes, "groups", 1)
    if product.op == "depthwise_conv2d" or (product.op == "conv2d" and groups > 1 and shape[-1] == 1):
        factor = 1 if product.attributes.stride == (1, 1) else _STRIDED_DEPTHWISE_FACTOR
        work = rows * weights / outputs * round_up(outputs, _LANES) / _DEPTHWISE_SPEEDS[mode] * factor
    else:
        # Float kernels take the phases of a transposed convolution side by side, which fills their vectors.
        phases = math.prod(product.attributes.stride) if is_real and "transpose" in product.op else 1
        padding = round_up(outputs // groups * phases, _LANES) / (outputs // groups * phases)
        products, results = rows * weights * padding, results * padding
        if is_real:
            work = _real_cycles(product, products, rows, density)
        else:
            work = products / _integer_speed(product, mode, has_dots) + results * _PER_RESCALED
        if shape[-1] < _LANES and not is_matrix_product(product):
            work += results * _PER_SHALLOW_RESULT[not is_real]
        if suits_winograd(product) and mode is not Mode.DYNAMIC:
            # With tiles of 4 x 4 there are a quarter as many products, and a transform for each channel on each side.
            quicker = products / 4 * (1 / _FLOAT_SPEED + 1 / outputs + 1 / shape[-1])
            work = min(work, quicker if is_real else quicker / _INTEGER_WINOGRAD_GAIN)
    fetching = weights * (4 if is_real else 1) * _PER_WEIGHT_BYTE
    ranges = rows if is_matrix_product(product) else 1
    quantizing = inputs * _PER_DYNAMIC_INPUT + ranges * _PER_DYNAMIC_ROW + PER_STEP if mode is Mode.DYNAMIC else 0
    return float(max(work, fetching) + quantizing)


def quickest_for_one_row(product: Node) -> Mode:
    """The fastest mode with float inputs, for a matrix product of one row."""
    shape, axis = product.inputs[1].shape, product.attributes.channel_axis
    sizes = shape[-3 - axis], shape[axis]
    return min(Mode.WEIGHTS, Mode.DYNAMIC, key=lambda mode: product_cycles(product, mode, *sizes, density=1))


def _integer_speed(product: Node, mode: Mode, has_dots: bool) -> float:
    if has_dots and (mode is Mode.INT8 or is_pointwise(product)):
        return _DOT_SPEED
    return _BYTE_SPEED if has_small_pairs(product, mode) else _INT16_SPEED


def _real_cycles(product: Node, products: float, rows: float, density: float) -> float:
    """The least of multiplying everything, skipping the input's zeros, and skipping those of the weights."""
    weights, cycles = product.inputs[1], products / _FLOAT_SPEED
    outputs = weights.shape[product.attributes.channel_axis]
    depth = math.prod(weights.shape) // outputs
    channels = depth if is_matrix_product(product) else weights.shape[-1]
    if min(channels, outputs) >= _MIN_SKIPPING_CHANNELS and rows > FEW_ROWS:
        cycles *= min(_SKIPPING_OVERHEAD + _SKIPPING_SLOWDOWN * density, 1)
    if channels != depth:
        return cycles
    per_row = np.count_nonzero(weights.data) * _PER_SPARSE_WEIGHT + (depth + outputs) * _PER_SPARSE_CHANNEL
    return min(cycles, max(rows, 2 * _LANES) * float(per_row))
