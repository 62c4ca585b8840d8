"""Tensors of more than 2 GiB, and of more than 2**31 elements, whose far end a 32-bit index would miss.

An input is zeros but for that end. Its other pages are never written and so take no memory, and no test holds more
than 7 GB.
"""

import math

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops, settings
from tests.runtime.graphs import graph_of
from tests.samples import weights

pytestmark = [pytest.mark.sweep, pytest.mark.skipif(settings.memory_bytes() < 12 << 30, reason="needs 12 GiB")]

PAST = 2**31 + 2**20
NATIVE = {"backends": ["native"], "threads": 2}
STEPS = lw.Quantization(0.05)
END = 6


def integers(*shape):
    return lw.Quantized.from_float(weights(*shape), "int8")


def with_length(shape, count):
    """The shape in which -1 is just long enough for this count of elements, and even."""
    return tuple(-(count // math.prod(shape) // 2) * 2 if size == -1 else size for size in shape)


# The end of each result along the long axis follows from the end of the input.
BYTES = {
    "elementwise": (lambda x: ops.add(x, ops.tanh(x), quantization=STEPS), (-1,)),
    "broadcast": (lambda x: ops.multiply(x, integers(37), quantization=STEPS), (-1, 37)),
    "transpose": (lambda x: ops.transpose(x, (0, 2, 1)), (-1, 70, 90)),
    "pad": (lambda x: ops.pad(x, (0, (1, 2))), (-1, 1000)),
    "concat": (lambda x: ops.concat(ops.split(x, 2, 1)[::-1], 1), (-1, 1000)),
    "conv2d": (lambda x: ops.conv2d(x, integers(8, 3, 3, 8), padding=(0, 1), quantization=STEPS), (1, -1, 500, 8)),
    "depthwise": (lambda x: ops.depthwise_conv2d(x, integers(1, 3, 3, 32), quantization=STEPS), (1, -1, 500, 32)),
    "fully_connected": (lambda x: ops.fully_connected(x, integers(16, 16), quantization=STEPS), (-1, 16)),
    "max_pool": (lambda x: ops.max_pool2d(x, 2, stride=1), (1, -1, 500, 64)),
    "resize": (lambda x: ops.resize(x, (33, 31)), (-1, 32, 32, 16)),
    "softmax": (lambda x: ops.softmax(x, quantization=lw.Quantization(1e-4)), (-1, 1000)),
    "cumsum": (lambda x: ops.cumsum(x, 1, quantization=STEPS), (-1, 10, 100)),
    "argmax of rows": (lambda x: ops.argmax(x, 1), (-1, 48)),
    "argmax of columns": (lambda x: ops.argmax(x, 1), (-1, 100, 70)),
    "take": (lambda x: ops.take(x, [5, -1, 0], 1), (-1, 1000)),
}
NARROWING_FLOATS = {
    "conv2d": (lambda x: ops.conv2d(x, weights(2, 1, 1, 64)), (1, -1, 500, 64)),
    "padded conv2d": (lambda x: ops.conv2d(x, weights(2, 1, 3, 64), stride=(1, 4), padding=(0, 1)), (1, -1, 500, 64)),
    "depthwise": (lambda x: ops.depthwise_conv2d(x, weights(1, 3, 3, 32), stride=(1, 50)), (1, -1, 500, 32)),
    "average_pool": (lambda x: ops.average_pool2d(x, (2, 50), stride=(1, 50)), (1, -1, 500, 32)),
    "argmax_pool": (lambda x: ops.argmax_pool2d(x, (1, 50))[1], (1, -1, 500, 32)),
    "mean of rows": (lambda x: ops.mean(x, 1), (-1, 1000)),
    "sum of columns": (lambda x: ops.sum(x, 1), (-1, 100, 70)),
    "top_k": (lambda x: ops.top_k(x, 3)[1], (-1, 1000)),
}
FLOATS = {
    "elementwise": (lambda x: ops.sigmoid(ops.add(x, x)), (-1,)),
    "winograd": (lambda x: ops.conv2d(x, weights(32, 3, 3, 32)), (1, -1, 502, 32)),
    "conv_transpose2d": (lambda x: ops.conv_transpose2d(x, weights(4, 2, 2, 16), stride=2), (-1, 32, 32, 16)),
    "a chain": (lambda x: ops.max_pool2d(ops.conv2d(x, weights(16, 1, 1, 16)), 2, stride=1), (1, -1, 200, 16)),
    "the arena": (lambda x: ops.mean(ops.layer_norm(ops.softmax(x), weights(512)), 1), (-1, 512)),
    "matmul": (lambda x: ops.matmul(x, x), (-1, 16, 16)),
    "group_norm": (lambda x: ops.group_norm(x, groups=4), (-1, 32, 32, 16)),
    "attention": (lambda x: ops.attention(x, x, x), (-1, 2, 16, 64)),
}
CASES = {
    **{f"int8 {name}": (*case, "int8", PAST) for name, case in BYTES.items()},
    **{f"8 GiB {name}": (*case, "float32", PAST) for name, case in NARROWING_FLOATS.items()},
    **{f"2 GiB {name}": (*case, "float32", PAST // 4) for name, case in FLOATS.items()},
}


@pytest.mark.parametrize(("compute", "pattern", "dtype", "count"), CASES.values(), ids=CASES)
def test_the_far_end_is_computed_from_the_far_end(compute, pattern, dtype, count, rng):
    def run(x, **options):
        graph = graph_of(compute, dtype, STEPS if dtype == "int8" else None, x=x.shape)
        return lw.Runtime(graph, **options).run(x)["y"]

    def last(array, count):
        return array[(slice(None),) * axis + (slice(-count, None),)]

    axis, x = pattern.index(-1), np.zeros(with_length(pattern, count), dtype)
    end = last(x, END)
    end[...] = rng.integers(-100, 100, end.shape) if dtype == "int8" else rng.standard_normal(end.shape)
    expected = run(end, backends=["reference"])
    assert x.size >= count and expected.any()
    found = last(run(x, **NATIVE), expected.shape[axis])
    np.testing.assert_allclose(found, expected.astype(float), rtol=1e-4, atol=1 if found.dtype == np.int8 else 1e-3)


@pytest.fixture
def line():
    x = np.zeros(PAST, np.uint8)
    x[-4:] = 1, 2, 9, 3
    return x


def test_indices_past_32_bits_are_found(line):
    assert ops.argmax(line, **NATIVE) == PAST - 2
    assert ops.top_k(line, 2, **NATIVE)[1].tolist() == [PAST - 2, PAST - 1]
    with pytest.raises(lw.InvalidParameterError, match="int32 cannot hold"):
        ops.argmax(line, dtype="int32", **NATIVE)


def test_indices_past_32_bits_are_followed(line):
    for indices in np.int64([PAST - 2, PAST - 4]), np.int32([-2, -4]):
        assert ops.take(line, indices, **NATIVE).tolist() == [9, 1]
        assert ops.take_along_axis(line, indices, **NATIVE).tolist() == [9, 1]
        assert ops.gather_nd(line, indices[:, None], **NATIVE).tolist() == [9, 1]
    assert ops.slice(line, [PAST - 2], [None], **NATIVE).tolist() == [9, 3]
    assert ops.scatter_nd(line, np.int64([[PAST - 3]]), np.uint8([7]), **NATIVE)[-4:].tolist() == [1, 7, 9, 3]


def test_small_indices_into_long_rows(line):
    rows, last = line.reshape(-1, 1024), np.int32([PAST // 1024 - 1])
    assert ops.take(rows, last, 0, **NATIVE)[0, -2] == ops.gather_nd(rows, last, **NATIVE)[-2] == 9
    assert ops.take_along_axis(rows, last[None], 0, **NATIVE)[0, -2] == 9
    assert ops.argmax(rows, 0, dtype="int32", **NATIVE)[-2] == last[0]
    assert ops.max(rows, 0, **NATIVE)[-2] == ops.transpose(rows, (1, 0), **NATIVE)[-2, -1] == 9
