"""`conv3d` in the number formats that the case tables leave out. Integer arithmetic is exact on both back ends."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.samples import numbers, raw

GEOMETRY = {"stride": (2, 1, 1), "padding": ((2, 1), (0, 1), (1, 0))}


@pytest.mark.parametrize("groups", [2, *(pytest.param(groups, marks=pytest.mark.sweep) for groups in (1, 6))])
@pytest.mark.parametrize("kind", ["qint8", "quint8", "qint16", "float32"])
def test_quantized_weights(kind, groups, backend):
    x, scales = numbers((2, 4, 3, 5, 6), kind), lw.Quantization(np.linspace(0.001, 0.002, 12), axis=0)
    weights, bias = lw.Quantized(numbers((12, 3, 2, 2, 6 // groups), "int8"), scales), numbers((12,))
    options = {"quantize_input": kind == "float32", "groups": groups, **GEOMETRY}
    options["quantization"] = getattr(x, "quantization", None)
    result = ops.conv3d(x, weights, bias, **options, backends=[backend])
    np.testing.assert_array_equal(raw(result), raw(ops.conv3d(x, weights, bias, **options, backends=["reference"])))

    real = x if kind == "float32" else x.dequantize()
    expected = ops.conv3d(real, weights.dequantize(), bias, groups=groups, **GEOMETRY, backends=["reference"])
    if kind == "float32":
        np.testing.assert_allclose(result, expected, atol=0.05)
    else:
        steps, limits = x.quantization, np.iinfo(x.data.dtype)
        stored = np.clip(expected / steps.scale + steps.zero_point, limits.min, limits.max)
        np.testing.assert_allclose(result.data, stored, atol=0.51, rtol=0)
