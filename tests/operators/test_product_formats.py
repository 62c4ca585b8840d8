"""Both back ends against the same independent answers, so equal integers there are equal to each other."""

import zlib

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.backends.native.buffers import Constants
from lanewise.simd import host
from lanewise.testing._layer import Layer
from lanewise.testing._product_formats import EXTREME_LAYERS, random_layers
from tests.operators.layers import LEVELS, answer, check
from tests.samples import numbers, numpy_type, weights
from tests.targets import is_drawn
from tests.tolerances import BITS, SELECTED, Tolerance

LAYERS = [*random_layers(range(2)), *EXTREME_LAYERS]
SWEEP_LAYERS = [*LAYERS, *random_layers(range(2, 6))]
ONE_IN = 3
"""The share of layers that run by default on one of the targets that this CPU would not choose."""

on_every_target = pytest.mark.parametrize("target", host.runnable(), ids=lambda target: target.name)


def lot(*things):
    """A number that depends on names alone, so that a new layer does not change how the others run."""
    return zlib.crc32(" ".join(map(str, things)).encode())


def level_for(layer, *salt):
    levels = LEVELS[:2] if layer.bounds else LEVELS
    return levels[lot(layer, "level", *salt) % len(levels)]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_reference(layer):
    rounded_once = Tolerance(ulps=1, of_largest=1e-12)
    exact = isinstance(layer.x, lw.Quantized) or layer.arguments.get("quantize_input")
    check(layer, "reference", level_for(layer), SELECTED if exact else rounded_once)


@pytest.mark.parametrize(
    ("layer", "target"),
    [
        pytest.param(layer, target, id=f"{layer}-{target.name}")
        for target in host.runnable()
        for layer in LAYERS
        if target == host.current() or is_drawn(layer.name, target, ONE_IN)
    ],
)
def test_native(layer, target):
    check(layer, NativeBackend(target), level_for(layer, target.name), layer.tolerance)


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("layer", SWEEP_LAYERS, ids=str)
def test_native_at_every_level(layer, target):
    for level in LEVELS:
        check(layer, NativeBackend(target), level, layer.tolerance)


def test_the_random_layers_are_not_saturated():
    results = [answer(layer) for layer in LAYERS[: -len(EXTREME_LAYERS)] if answer(layer).dtype.kind in "iu"]
    assert np.median([len(np.unique(result)) for result in results]) > 64


@pytest.mark.parametrize(
    ("x", "depth", "total"),
    [(np.uint8(255), 64, 2_072_640), (np.int16(32767), 1024, 4_261_282_816)],
    ids=["uint8", "int16"],
)
def test_sums_that_other_engines_saturate(x, depth, total, backend):
    unit = lw.Quantization(1)
    operands = lw.Quantized(np.full((2, depth), x), unit), lw.Quantized(np.full((2, depth), 127, np.int8), unit)
    assert ops.fully_connected(
        *operands, np.int64([7 - total, 9 - total]), quantization=unit, backends=[backend]
    ).data.tolist() == [
        [7, 9],
        [7, 9],
    ]
    rescaled = ops.fully_connected(*operands, quantization=lw.Quantization(total / 200), backends=[backend])
    assert rescaled.data.tolist() == [[200, 200], [200, 200]]


@pytest.mark.parametrize(
    ("op", "x_shape", "shape", "axis"),
    [
        ("fully_connected", (1, 1027), (515, 1027), 0),
        ("fully_connected", (67, 300), (130, 300), 0),
        ("conv2d", (2, 19, 21, 24), (40, 3, 3, 24), 0),
        ("depthwise_conv2d", (2, 40, 41, 70), (1, 3, 3, 70), 3),
    ],
    ids=str,
)
def test_layers_large_enough_for_threads(op, x_shape, shape, axis):
    matrix = lw.Quantized.from_float(weights(*shape), "int8", axis=axis)
    stored = numbers(x_shape, "qint8")
    check(
        Layer(op, op, stored, matrix, None, {"quantization": stored.quantization}),
        "native",
        "operator",
        BITS,
        threads=3,
    )
    function, x = getattr(ops, op), numbers(x_shape)
    alone, shared = (function(x, matrix, quantize_input=True, threads=n, backends=["native"]) for n in (1, 3))
    np.testing.assert_array_equal(shared, alone)


@pytest.mark.parametrize(
    ("x", "dtype", "block_size", "bits"),
    [
        *((x, "int8", None, 8) for x in ("int8", "dynamic", "float32")),
        *((x, "int4", None, 4) for x in ("int8", "dynamic", "float32")),
        *((x, "int2", None, 2) for x in ("int8", "dynamic")),
        *((x, "int4", 32, 4 + 1) for x in ("int8", "dynamic", "float32")),
        *(("float32", half, None, 16) for half in ("float16", "bfloat16")),
    ],
)
def test_weights_stay_packed(x, dtype, block_size, bits, monkeypatch):
    """`bits` is for each weight, with its share of a float32 scale for each block."""
    sizes, take = [], Constants._take
    monkeypatch.setattr(Constants, "_take", lambda self, size: sizes.append(size) or take(self, size))
    matrix = weights(192, 1024)
    if "float" in dtype:
        matrix = matrix.astype(numpy_type(dtype))
    else:
        matrix = lw.Quantized.from_float(matrix, dtype, axis=1 if block_size else 0, block_size=block_size)
    type = lw.TensorType("int8", lw.Quantization(1, 3)) if x == "int8" else lw.TensorType("float32")
    operator = lw.Operator(
        ops.fully_connected,
        [type],
        weights=matrix,
        quantize_input=x == "dynamic",
        quantization=type.quantization,
        backends=["native"],
    )
    operator.reshape((1, 1024))
    assert 0.85 * bits <= 8 * sum(sizes) / (192 * 1024) <= 1.1 * bits
