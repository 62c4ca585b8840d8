import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.answers.numbers import encode
from tests.samples import raw
from tests.tolerances import Tolerance, assert_close

TENTHS = lw.Quantization(0.1, 0)


def rsqrt_by_protocol(name, x, quantization=None):
    graph = lw.Graph()
    result = ops.rsqrt(graph.input("x", x.shape, x.dtype, quantization), quantization=quantization)
    backend = lw.backends.get(name)
    assert backend.supports(graph.nodes[0])
    source, destination = backend.create_tensor(graph.inputs["x"].type), backend.create_tensor(result.type)
    workload = backend.create_workload(graph.nodes, [source], [destination])
    source.write(x)
    workload.execute()
    return destination.read()


@pytest.mark.parametrize(
    ("dtype", "quantization"), [("float32", None), ("float16", None), ("uint8", TENTHS), ("int16", TENTHS)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((2, 2), [1, 4, 16, 25], [1, 0.5, 0.25, 0.2]),
        ((3, 1, 2), [1, 4, 16, 25, 64, 100], [1, 0.5, 0.25, 0.2, 0.125, 0.1]),
    ],
    ids=["2d", "3d"],
)
def test_known_values(shape, given, expected, dtype, quantization, backend):
    given, expected = (raw(encode(np.reshape(real, shape), dtype, quantization)) for real in (given, expected))
    result = rsqrt_by_protocol(backend, given, quantization)
    assert_close(result, expected, Tolerance(ulps=2), quantized=quantization is not None)


def test_zeros_negatives_and_infinity(backend):
    result = rsqrt_by_protocol(backend, np.array([0.0, -0.0, -25, -16, np.inf], np.float32))
    np.testing.assert_array_equal(result, [np.inf, -np.inf, np.nan, np.nan, 0])
