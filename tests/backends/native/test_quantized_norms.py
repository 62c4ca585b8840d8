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
