"""One runtime with open sizes serves every shape of attention, norms, reductions, scans and recurrent layers."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.operators.attention import Attention
from lanewise.operators.calls import apply
from lanewise.operators.reduction import Reduce
from lanewise.simd import host
from tests import targets
from tests.guards import guarded

BYTES = lw.Quantization(0.1, 3)
SIZES = [(2, 3, 5, 7), (1, 1, 1, 1), (3, 2, 70, 1), (1, 130, 2, 37), (2, 1, 3, 140)]
EMPTY = [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)]


def runtime_of(build, declared, backend, threads=2):
    """`declared` has each input's sizes, as in "a b 4", and then any type and quantization after them in a tuple."""
    graph = lw.Graph()
    inputs = []
    for number, entry in enumerate(declared):
        text, dtype, quantization = (*entry, None)[:3] if isinstance(entry, tuple) else (entry, "float32", None)
        shape = tuple(int(size) if size.isdigit() else None if size == "?" else size for size in text.split())
        inputs.append(graph.input(f"x{number}", shape, dtype=dtype, quantization=quantization))
    results = build(*inputs)
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{number}", result)
    return lw.Runtime(graph, backends=[backend], threads=threads), inputs


def sample(rng, shape, dtype):
    if dtype == "int64":
        return rng.integers(-1, 45, shape)
    return rng.random(shape) < 0.7 if dtype == "bool" else (rng.standard_normal(shape) * 2).astype(dtype.numpy)


def check(rng, build, declared, runs, tolerance=2e-5, target=None):
    """Each run lists the shapes of the inputs."""
    native, inputs = runtime_of(build, declared, guarded(target or host.current()))
    reference, _ = runtime_of(build, declared, "reference")
    for shapes in runs:
        arrays = [sample(rng, shape, value.dtype) for shape, value in zip(shapes, inputs, strict=True)]
        got = native.run(*arrays)
        for name, wanted in reference.run(*arrays).items():
            np.testing.assert_allclose(got[name], wanted, tolerance, tolerance, err_msg=str(shapes), strict=True)


ONE_INPUT = {
    "mean": lambda x: ops.mean(x, (1, 3)),
    "mean_or_zero": lambda x: apply(Reduce("mean", (1, 2), False, empty_is_zero=True), [x], {}),
    "softmax": lambda x: ops.softmax(x),
    "log_softmax": lambda x: ops.log_softmax(x, 1),
    "cumsum": lambda x: ops.cumsum(x, 2, reverse=True),
    "layer_norm": lambda x: ops.layer_norm(x, axis=2),
    "instance_norm": lambda x: ops.instance_norm(x, epsilon=0.1),
    "l2_normalize": lambda x: ops.l2_normalize(x, 2),
    "across_channels": lambda x: ops.local_response_norm(x, 6),
    "within_channel": lambda x: ops.local_response_norm(x, 4, within_channel=True),
}


@pytest.mark.parametrize("name", ONE_INPUT)
def test_every_size_is_open(name, rng):
    check(rng, ONE_INPUT[name], ["a b c d"], [[shape] for shape in SIZES + EMPTY])


def test_a_quantized_mean_is_exact(rng):
    check(rng, ONE_INPUT["mean"], [("a b c d", "int8", BYTES)], [[shape] for shape in SIZES + EMPTY], 0)


def test_group_norm(rng):
    runs = [[(a, b, 2 * c), (2 * c,)] for a, b, c, _ in SIZES + EMPTY]
    check(rng, lambda x, scale: ops.group_norm(x, scale, groups=2, epsilon=0.1), ["a b c", "?"], runs)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_with_tables_that_broadcast_in_some_runs(interleaved, rng):
    runs = [[x, table, table] for x in SIZES + EMPTY for table in [(*x[1:3], x[3] // 2), (1, x[2], x[3] // 3)]]
    check(rng, lambda *inputs: ops.rope(*inputs, interleaved=interleaved), ["a b c d", "e f g", "? ? ?"], runs)


def test_lstm(rng):
    weights = [rng.standard_normal((40, columns), "f") / 2 for columns in (3, 5)]
    runs = [[(steps, batch, 3), (2, batch, 5)] for steps, batch in [(4, 3), (1, 1), (0, 2), (2, 0), (3, 55)]]
    check(rng, lambda x, h: ops.lstm(x, *weights, hidden=h, direction="bidirectional"), ["t b 3", "2 ? 5"], runs)


ATTENTION_SIZES = [  # batch, groups, heads in a group, queries, keys, channels, value channels
    (1, 2, 3, 1, 43, 64, 64),
    (2, 1, 1, 1, 1, 1, 1),
    (2, 2, 2, 3, 17, 20, 77),
    (1, 1, 30, 1, 9, 5, 3),
    (2, 2, 3, 19, 40, 9, 37),
    (1, 1, 2, 1, 530, 3, 9),
    (1, 1, 2, 30, 270, 3, 9),
    *([0 if axis == empty else size for axis, size in enumerate((2, 2, 2, 2, 3, 4, 5))] for empty in range(7)),
]


def attention_runs(operation, masked=True):
    for batch, groups, size, queries, keys, channels, width in ATTENTION_SIZES:
        shapes = [(groups * size, queries, channels), (groups, keys, channels), (groups, keys, width)]
        tensors, lengths = [operation.ordered((batch, *shape)) for shape in shapes], [(batch,)] * operation.has_lengths
        for mask in [(batch, 1, 1, keys), (1, groups * size, queries, 1)]:
            yield [*tensors, *[mask] * masked, *lengths]


@pytest.mark.parametrize(
    ("operation", "cache", "mask"),
    [
        (Attention(None, False, False), "float32", "float32"),
        (Attention(0.3, True, True, has_lengths=True, gives_weights=True), "float16", "bool"),
        (Attention(None, False, True, has_lengths=True, zero_weights="none"), "bfloat16", None),
    ],
)
def test_attention(operation, cache, mask, rng):
    declared = ["? ? ? ?", *[("? ? ? ?", dtype) for dtype in (cache, cache, mask) if dtype]]
    declared += [("?", "int64")] * operation.has_lengths
    check(rng, lambda *inputs: apply(operation, inputs, {}), declared, attention_runs(operation, bool(mask)))


@pytest.mark.parametrize("target", targets.parameters(targets.OTHERS))
def test_attention_on_other_targets(target, rng):
    check(rng, ops.attention, ["? ? ? ?"] * 4, attention_runs(Attention(None, False, False)), target=target)


def test_a_mask_may_widen_the_scores(rng):
    operation = Attention(None, False, False, mask_widens=True, zero_weights="all")
    runs = [
        [(2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8), (2, 2, 3, 5)],
        *([(1, 1, 1, 8), (1, 1, 1, 8), (1, 1, 11, 8), (2, 3, queries, 11)] for queries in (2, 20)),
    ]
    check(rng, lambda *inputs: apply(operation, inputs, {}), ["? ? ? 8"] * 3 + ["? ? ? ?"], runs)


def test_decoding_gives_the_same_bits_on_any_number_of_threads(rng):
    arrays = [rng.standard_normal(shape, "f") for shape in [(1, 6, 1, 64), (1, 3, 2000, 64), (1, 3, 2000, 64)]]
    alone, shared = (ops.attention(*arrays, backends=["native"], threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(alone, shared)


def _gru(x, hidden):
    return ops.gru(x, np.ones((6, 3), "f"), np.ones((6, 2), "f"), hidden=hidden)


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (lambda x: ops.max(x, 1), [(2, 0)], "an empty axis of the shape (2, 0) has no max"),
        (lambda x: ops.group_norm(x, groups=2), [(1, 4, 5)], "groups 2 must divide the channels of (1, 4, 5)"),
        (ops.layer_norm, [(2, 5), (4,)], "scale must have the shape (5,), not (4,)"),
        (ops.rope, [(3, 8), (2, 4), (2, 4)], "cos (2, 4) must broadcast to those of (3, 8)"),
        (ops.rope, [(3, 8), (3, 5), (3, 5)], "5 angles need at least 10 channels, not the shape (3, 8)"),
        (ops.rope, [(3, 8), (3, 4), (3, 2)], "sin must have the shape (3, 4), not (3, 2)"),
        (ops.attention, [(1, 3, 4, 8), (1, 2, 5, 8), (1, 2, 5, 8)], "queries (1, 3, 4, 8), the keys (1, 2, 5, 8)"),
        (ops.attention, [(1, 3, 4, 8), (1, 0, 5, 8), (1, 0, 5, 8)], "(1, 0, 5, 8) do not go together"),
        (ops.attention, [(1, 2, 4, 8), (1, 2, 5, 8), (1, 2, 6, 8)], "values (1, 2, 6, 8) do not go together"),
        (ops.attention, [*[(1, 2, 4, 8)] * 3, (4, 3)], "mask (4, 3) must broadcast to the scores' shape (1, 2, 4, 4)"),
        (_gru, [(4, 2, 3), (1, 3, 2)], "hidden must have the shape (1, 2, 2), not (1, 3, 2)"),
    ],
)
def test_a_rule_that_a_run_breaks_gives_the_actual_sizes(build, shapes, message):
    runtime, _ = runtime_of(build, ["? " * len(shape) for shape in shapes], "native")
    with pytest.raises(lw.InvalidParameterError, match=re.escape(message)):
        runtime.run(*(np.ones(shape, "f") for shape in shapes))
