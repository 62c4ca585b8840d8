import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

NORMS = {
    "layer": ops.layer_norm,
    "rms": ops.rms_norm,
    "group": lambda x, **options: ops.group_norm(x, groups=2, **options),
    "l2": ops.l2_normalize,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_huge_scale_does_not_overflow(name, rng):
    data = rng.integers(-128, 128, (3, 2, 2, 12), np.int8)
    data[0] = 5
    x = lw.Quantized(data, lw.Quantization(1e30, 5))
    native, expected = (
        NORMS[name](x, quantization=lw.Quantization(1 / 50), backends=[backend]).data
        for backend in ("native", "reference")
    )
    assert expected.any()
    np.testing.assert_allclose(native, expected, atol=1)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (ops.instance_norm, (2, 19, 27, 24)),
        (ops.layer_norm, (11, 40)),
        pytest.param(ops.layer_norm, (2, 1 << 15), marks=pytest.mark.sweep),
        pytest.param(ops.layer_norm, (2, 40_000), marks=pytest.mark.sweep),
    ],
)
def test_bytes_far_from_their_zero_point_keep_a_small_variance(norm, shape, rng):
    x = lw.Quantized(np.where(rng.random(shape) < 0.1, 254, 255).astype(np.uint8), lw.Quantization(0.5, 3))
    scale, result = np.linspace(0.5, 1, shape[-1], dtype=np.float32), lw.Quantization(1 / 40, 200)
    native, expected = (norm(x, scale, quantization=result, backends=[name]).data for name in ("native", "reference"))
    assert np.ptp(expected) > 100
    np.testing.assert_allclose(native, expected, atol=1)
