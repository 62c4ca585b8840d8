"""Most calls here are made twice, because a repeated call takes a shorter path."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.reference import ReferenceBackend

TWICE = range(2)


def floats(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def on(backend):
    return {"backends": [backend]}


class Counting(ReferenceBackend):
    def __init__(self):
        self.thread_counts = []

    def prepare(self, segment):
        program, counts = super().prepare(segment), self.thread_counts
        index = len(counts)
        counts.append(None)

        def executable(declared, resources):
            counts[index] = resources.threads
            return program.executable(declared, resources)

        return SimpleNamespace(executable=executable, makes_plans=False)


def test_results_are_fresh_arrays(on):
    x = floats(2, 3)
    first, second = (ops.reshape(x, (3, 2), **on) for _ in TWICE)
    assert type(first) is type(second) is np.ndarray
    assert not any(np.shares_memory(a, b) for a, b in [(first, second), (first, x), (second, x)])


def test_operands_may_be_any_array_like_in_any_position(on):
    x = floats(2, 2)
    for _ in TWICE:
        assert ops.subtract(x.T, b=x, **on).tolist() == [[0, 1], [-1, 0]]
        assert ops.subtract(b=x, a=x.T, **on).tolist() == [[0, 1], [-1, 0]]
        assert ops.subtract(5, x, **on).tolist() == [[4, 3], [2, 1]]
        assert ops.subtract(x, np.ones(2), **on).tolist() == [[0, 1], [2, 3]]
        assert ops.subtract(x.astype(">f4"), [1, 2], **on).tolist() == [[0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [([1.0], 2, "float32"), (2.0, np.ones(1, "float16"), "float16"), (np.ones(1, "int8"), 2, "int8"), (1, 2, "int64")],
)
def test_python_numbers_follow_the_array(a, b, dtype, on):
    assert ops.add(a, b, **on).dtype == dtype


def test_quantized_results_have_the_quantization_of_each_call(on):
    given, wanted = lw.Quantization(0.25), lw.Quantization(0.125, -128)
    x = lw.Quantized(np.array([1, 16], np.int8), given)
    for _ in TWICE:
        for options, quantization in [({"quantization": given}, given), ({"quantization": wanted}, wanted)]:
            result = ops.rsqrt(x, **options, **on)
            assert (result.quantization, result.dequantize().tolist()) == (quantization, [2, 0.5])
        assert ops.convert(floats(2), "int8", quantization=given, **on).data.tolist() == [4, 8]


def test_numpys_other_names():
    assert (ops.clip, ops.concatenate) == (ops.clamp, ops.concat)


def test_one_preparation_serves_every_shape_on_one_thread():
    counting = Counting()
    for shape in [(2,), (2,), (3, 4), ()]:
        ops.negative(np.ones(shape), backends=[counting])
    ops.negative(np.ones(2), backends=[counting], threads=2)
    lw.Operator(ops.negative, [lw.TensorType("float32", shape=(2,))], backends=[counting])
    assert counting.thread_counts == [1, 2, 1]


@pytest.mark.parametrize("depth", [3, 20_000], ids=["small", "too large to remember"])
def test_changed_weights_are_seen(depth, on):
    x, weights = np.ones(depth, np.float32), np.zeros((1, depth), np.float32)
    for value in (1, 2, 2, 1):
        weights[0, depth // 2] = value
        assert ops.fully_connected(x, weights, **on).tolist() == [value]
        assert ops.fully_connected(x, weights=weights, **on).tolist() == [value]


def test_changed_lists_and_operands_are_seen(on):
    x, perm = floats(2, 3), [0, 1]
    for _ in range(4):
        perm.reverse()
        x += 1
        assert np.array_equal(ops.transpose(x, perm, **on), x.transpose(perm))


def test_arguments_that_only_compare_equal_are_told_apart(on):
    x = floats(1, 2, 2, 1)
    for value in (0.0, -0.0, np.float32(0.0), np.float32(-0.0)) * 2:
        assert np.signbit(ops.pad(floats(1), (1,), value=value, **on)[0]) == np.signbit(value)
    assert ops.space_to_depth(x, 2, **on).shape == (1, 1, 1, 4)
    with pytest.raises(lw.InvalidParameterError, match="must be an integer"):
        ops.space_to_depth(x, 2.0, **on)


def test_arguments_are_told_apart_by_name(on):
    for _ in TWICE:
        assert ops.clamp(floats(3), min=2, **on).tolist() == [2, 2, 3]
        assert ops.clamp(floats(3), max=2, **on).tolist() == [1, 2, 2]
        assert ops.clamp(floats(3), 2, **on).tolist() == [2, 2, 3]


def test_a_graph_value_is_never_mistaken_for_a_remembered_array():
    x, graph = floats(2), lw.Graph()
    ops.fully_connected(x, floats(2, 2), backends=["reference"])
    assert ops.fully_connected(x, graph.input("weights", (2, 2))).producer is graph.nodes[0]


def test_many_threads_and_more_calls_than_are_remembered(on):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: ops.negative(floats(size), **on), [*range(300)] * 2))
    assert all(np.array_equal(result, -floats(index % 300)) for index, result in enumerate(results))


def test_out_is_filled_and_returned(on):
    for _ in TWICE:
        out = np.zeros((3, 2), np.float32)
        assert ops.transpose(floats(2, 3), out=out, **on) is out
        assert np.array_equal(out, floats(2, 3).T)


def test_out_takes_several_arrays_and_quantized_ones(on):
    parts = np.zeros(1, np.float32), np.zeros(1, np.float32)
    assert all(a is b for a, b in zip(ops.split(floats(2), 2, out=parts, **on), parts, strict=True))
    assert [part.tolist() for part in parts] == [[1], [2]]
    x, out = (lw.Quantized(np.array([value], np.int8), lw.Quantization(0.5)) for value in (-3, 0))
    assert ops.abs(x, out=out, quantization=x.quantization, **on) is out
    assert out.data.tolist() == [3]
    assert ops.clamp(out, None, 1, out=out.data, **on).data.tolist() == out.data.tolist() == [2]


def test_an_elementwise_out_may_be_an_operand(on):
    for _ in TWICE:
        x, y = floats(37), floats(37)
        ops.multiply(x, x, out=x, **on)
        ops.subtract(x, y, out=y[:], **on)
        assert np.array_equal(y, floats(37) ** 2 - floats(37))


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda x: floats(3, 2), "transpose: out: must be float32 of the shape (3, 3), not float32 of (3, 2)"),
        (lambda x: np.ones((3, 3)), "not float64"),
        (lambda x: floats(3, 3).T, "must be C-contiguous"),
        (read_only, "must be writable"),
        (lambda x: bytearray(36), "must be a NumPy array, not a bytearray"),
        (lambda x: [floats(3, 3)] * 2, "needs 1 array(s), not 2"),
        (lambda x: x, "overlaps"),
        (lambda x: x[:], "overlaps"),
    ],
)
def test_a_bad_out_is_refused(make, rule, on):
    x = floats(3, 3).copy()
    ops.transpose(x, **on)
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        ops.transpose(x, out=make(x), **on)
    assert np.array_equal(x, floats(3, 3))


def test_an_elementwise_out_may_not_overlap_in_part(on):
    x = floats(2, 3).copy()
    for _ in TWICE:
        with pytest.raises(lw.InvalidParameterError, match="overlaps"):
            ops.add(x, x[0], out=x, **on)
        with pytest.raises(lw.InvalidParameterError, match="overlaps"):
            ops.negative(x.ravel()[1:], out=x.ravel()[:-1], **on)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda **on: ops.abs(**on), "abs: missing a required argument: 'x'"),
        (lambda **on: ops.abs(floats(2), 1, **on), "abs: too many positional arguments"),
        (lambda **on: ops.abs(floats(2), x=floats(2), **on), "abs: multiple values for argument 'x'"),
        (lambda **on: ops.abs("text", **on), "abs: expected an array of real numbers"),
        (lambda **on: ops.abs(np.ones((1,) * 9), **on), "at most 8 dimensions"),
        (lambda **on: ops.abs(floats(2), threads=0, **on), "threads must be"),
        (lambda **on: ops.concat([], **on), "concat: needs a list of one or more tensors"),
        (lambda **on: ops.concat(floats(2, 2), **on), "concat: needs a list"),
    ],
)
def test_bad_calls_are_refused(call, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        call(backends=["reference"])


def test_a_python_int_follows_a_python_float_on_either_side():
    assert ops.add(1, 2.5) == ops.add(2.5, 1) == np.float32(3.5)
    assert ops.where(np.array([True, False]), 0, -1e9).tolist() == [0, -1e9]
