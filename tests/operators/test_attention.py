"""Attention, and matmul where every size varies."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.simd import host, jit
from tests import targets
from tests.answers.layers import attend

MASKS = {
    "none": lambda rng, batch, queries, keys: None,
    "padding": lambda rng, batch, queries, keys: np.where(rng.random((batch, 1, 1, keys)) < 0.3, -1e4, 0).astype("f"),
    "bool": lambda rng, batch, queries, keys: rng.random((queries, keys)) < 0.5,
}
SHAPES = [(2, 4, 2, 50, 77), (1, 2, 2, 1, 130), (1, 3, 1, 25, 3), (2, 1, 1, 7, 1), (1, 1, 1, 3, 0)]


def check(backend, rng, mask, causal, heads_last, channels=(20, 37), dtype="float32", tolerance=2e-6):
    order = (0, 2, 1, 3) if heads_last else (0, 1, 2, 3)
    for batch, heads, key_heads, queries, keys in SHAPES:
        shapes = [(heads, queries, channels[0]), (key_heads, keys, channels[0]), (key_heads, keys, channels[1])]
        q, k, v = (rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes)
        given = MASKS[mask](rng, batch, queries, keys)
        tensors = [x.transpose(order) for x in (q, k, v)]
        got = ops.attention(*tensors, given, causal=causal, heads_last=heads_last, backends=[backend], threads=2)
        # A row that a large finite mask covers whole has scores of that size, in float32 steps of 1e-3.
        coarse = mask == "padding" and (causal or keys < 8)
        np.testing.assert_allclose(
            got.transpose(order), attend(q, k, v, given, causal), 0, 3e-3 if coarse else tolerance
        )


@pytest.mark.parametrize(
    ("mask", "causal", "heads_last"), [("none", True, False), ("padding", False, True), ("bool", True, True)]
)
def test_attention(backend, rng, mask, causal, heads_last):
    check(backend, rng, mask, causal, heads_last)


def test_attention_in_float16(backend, rng):
    check(backend, rng, "none", False, False, (64, 64), "float16", 2e-3)


@pytest.mark.parametrize("target", targets.parameters(targets.OTHERS))
def test_attention_on_other_targets(target, rng):
    check(NativeBackend(target), rng, "bool", False, True)


@pytest.mark.parametrize(
    ("k", "mask", "message"), [((1, 3, 5, 8), (1,), "do not go together"), ((1, 2, 5, 8), (4, 6), "must broadcast")]
)
def test_attention_refuses_shapes_that_do_not_fit(k, mask, message):
    with pytest.raises(lw.InvalidParameterError, match=message):
        ops.attention(np.ones((1, 2, 4, 8), "f"), np.ones(k, "f"), np.ones(k, "f"), np.ones(mask, "f"))


@pytest.mark.parametrize("target", targets.parameters(host.runnable()))
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_matmul_compiles_nothing_for_new_sizes(target, dtype, rng):
    quantization = lw.Quantization(0.1, 3) if dtype == "int8" else None
    options = {
        "inputs": [lw.TensorType(dtype, quantization)] * 2,
        "quantization": quantization and lw.Quantization(9.0),
    }
    native, reference = (lw.Operator(ops.matmul, **options, backends=[b]) for b in (NativeBackend(target), "reference"))
    each_variant, kernels = [(2, 30, 4, 5), (1, 1, 1, 1)], []
    sizes = [*each_variant, (2, 3, 4, 5), (2, 5, 0, 3), *rng.integers(1, 80, (12, 4))]
    for batch, rows, depth, columns in sizes:
        a, b = (rng.integers(-128, 128, shape).astype(dtype) for shape in [(batch, rows, depth), (depth, columns)])
        np.testing.assert_array_equal(native.run(a, b), reference.run(a, b))
        kernels.append(jit.counts.compiled + jit.counts.from_disk)
    assert kernels[-1] == kernels[1]
