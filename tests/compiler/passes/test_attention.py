import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.guards import guarded


def spelled_out(variation):
    graph, flat = lw.Graph(), variation == "rank 3"
    shape = ("batch", "length", 8) if flat else ("batch", "length", 2, 8)
    q, k, v = (graph.input(name, shape) for name in "qkv")
    if variation == "shared keys":
        k = ops.slice(k, (0, 0, 0), (None, None, 1))
    if not flat:
        q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    if variation == "scaled operands":
        q, k = ops.multiply(q, 0.5), ops.multiply(0.7, k)
    if variation == "extreme scales":
        q, k = ops.multiply(q, 1e-25), ops.multiply(k, 1e-25)
    scores = ops.divide(ops.matmul(q, k, transpose_b=True), 3.0)
    if variation in ("mask first", "mask widens"):
        mask = np.float32([[[0.5]], [[-2.0]]])
        scores = ops.add(mask if variation == "mask first" else mask[None, None], scores)
    weights = ops.softmax(scores, -2 if variation == "other axis" else -1)
    if variation == "weights wanted":
        graph.output("weights", weights)
    if variation == "scores wanted":
        graph.output("scores", scores)
    if variation == "weights read":
        graph.output("largest", ops.max(weights, -1))
    if variation in ("reshaped weights wanted", "weights scrambled"):
        graph.output("weights", given := ops.reshape(weights, (None, 1, 2, *weights.sizes[2:])))
        weights = ops.reshape(given, (None, 1, -1, weights.sizes[3]) if "scrambled" in variation else weights.sizes)
        v = ops.slice(v, (0, 0), (None, 1)) if "scrambled" in variation else v
    if variation in ("guard", "guard widens"):
        weights = ops.where(ops.isnan(weights), np.zeros([1] * (4 if variation == "guard" else 5)), weights)
    result = ops.matmul(weights, v)
    graph.output("y", ops.transpose(result, (0, 2, 1, 3)) if variation == "heads last" else result)
    return graph


FIRES = ["plain", "heads last", "rank 3", "scaled operands", "mask first", "guard"]
FIRES += ["weights wanted", "reshaped weights wanted"]
STAYS = ["shared keys", "mask widens", "other axis", "guard widens", "extreme scales"]
STAYS += ["scores wanted", "weights read", "weights scrambled"]


@pytest.mark.parametrize("variation", FIRES + STAYS)
def test_attention_is_recognized_only_where_it_means_the_same(variation, rng):
    graph = spelled_out(variation)
    feeds = {name: rng.standard_normal((3, 5, *x.shape[2:])).astype("f") for name, x in graph.inputs.items()}
    runtime = lw.Runtime(graph, backends=["reference"])
    plain = lw.Runtime(graph, backends=["reference"], skip_passes=["recognize_attention"])
    assert ("attention" in [p.node.op for p in runtime.placements]) == (variation in FIRES)
    for got, wanted in zip(runtime.run(feeds).values(), plain.run(feeds).values(), strict=True):
        np.testing.assert_allclose(got, wanted, 0, 2e-6)


@pytest.mark.parametrize(
    ("split", "mask_shape", "fires"),
    [
        ((4, 2), (1, 4, 1, 5, 5), True),
        ((4, 2), (4, 2, 1, 5), True),
        ((4, 2), (1, 1, 2, 5, 5), True),
        ((4, 2), (5,), True),
        ((2, 4), (1, 2, 4, 5, 5), False),
    ],
)
@pytest.mark.parametrize("images", [1, 3, "images"])
def test_a_mask_for_each_window_of_an_image(rng, images, split, mask_shape, fires):
    graph = lw.Graph()
    q, k, v = (ops.reshape(graph.input(name, (images, 4, 2, 5, 8)), (-1, 2, 5, 8)) for name in "qkv")
    scores = ops.add(ops.matmul(q, k, transpose_b=True), rng.standard_normal((1, 2, 5, 5), "f"))
    scores = ops.add(ops.reshape(scores, (-1, *split, 5, 5)), rng.standard_normal(mask_shape, "f"))
    graph.output("y", ops.matmul(ops.softmax(ops.reshape(scores, (-1, 2, 5, 5))), v))
    runtime = lw.Runtime(graph, backends=["reference"])
    plain = lw.Runtime(graph, backends=["reference"], skip_passes=["recognize_attention"])
    assert ("attention" in [placement.node.op for placement in runtime.placements]) == fires
    feeds = rng.uniform(-1, 1, (3, 1 if images == 1 else 3, 4, 2, 5, 8)).astype("f")
    np.testing.assert_allclose(runtime.run(*feeds)["y"], plain.run(*feeds)["y"], 0, 2e-6, strict=True)


def test_an_empty_batch_of_rank_3_becomes_no_heads(backend):
    graph = lw.Graph()
    x = graph.input("x", (None, 5, 3))
    graph.output("y", ops.matmul(ops.softmax(ops.matmul(x, x, transpose_b=True)), x))
    runtime = lw.Runtime(graph, backends=[backend])
    assert "attention" in [placement.node.op for placement in runtime.placements]
    assert runtime.run(np.zeros((0, 5, 3), np.float32))["y"].shape == (0, 5, 3)


@pytest.mark.parametrize("heads_last", [False, True])
def test_a_mask_may_widen_scores_whose_size_is_1_in_a_run(backend, rng, heads_last):
    graph = lw.Graph()
    q, k, v = (graph.input(name, ("batch", "heads", None, 5)) for name in "qkv")
    scores = ops.add(ops.matmul(q, k, transpose_b=True), graph.input("mask", (None,) * 4))
    y = ops.matmul(ops.softmax(scores), v)
    graph.output("y", ops.transpose(y, (0, 2, 1, 3)) if heads_last else y)
    runtime = lw.Runtime(graph, backends=[guarded(host.current()) if backend == "native" else backend])
    plain = lw.Runtime(graph, backends=["reference"], skip_passes=["recognize_attention"])
    assert "attention" in [placement.node.op for placement in runtime.placements]
    for batch, heads, queries, keys in itertools.product((1, 2), (1, 3), (1, 29), (1, 11)):
        counts = {"q": queries, "k": keys, "v": 11}
        feeds = {name: rng.uniform(-1, 1, (batch, heads, count, 5)).astype("f") for name, count in counts.items()}
        feeds["mask"] = rng.standard_normal((2, 3, 29, 11)).astype("f")
        np.testing.assert_allclose(runtime.run(feeds)["y"], plain.run(feeds)["y"], 0, 2e-6, strict=True)


@pytest.mark.parametrize("has_guard", [False, True])
def test_weights_that_are_nan_stay_as_the_graph_has_them(backend, rng, has_guard):
    graph = lw.Graph()
    q, k, v, mask = (graph.input(name, (1, 1, 4, 4)) for name in ("q", "k", "v", "mask"))
    weights = ops.softmax(ops.add(ops.matmul(q, k, transpose_b=True), mask))
    graph.output("y", ops.matmul(ops.where(ops.isnan(weights), 0.0, weights) if has_guard else weights, v))
    feeds = {name: rng.standard_normal((1, 1, 4, 4)).astype("f") for name in graph.inputs}
    feeds["mask"][0, 0, 0], feeds["mask"][0, 0, 1, 2], feeds["q"][0, 0, 2, 0] = -np.inf, np.inf, np.nan
    runtime = lw.Runtime(graph, backends=[backend])
    assert [placement.node.op for placement in runtime.placements] == ["attention"]
    wanted = lw.Runtime(graph, backends=["reference"], skip_passes=["recognize_attention"]).run(feeds)["y"]
    np.testing.assert_allclose(runtime.run(feeds)["y"], wanted, 0, 2e-6)


@pytest.mark.parametrize(("bias", "shares"), [(np.finfo("f").min, [0, 0.5, 0.5]), (-1e9, [1 / 3] * 3), (-9, [1, 0, 0])])
def test_a_mild_fill_keeps_its_order_with_an_earlier_mask(bias, shares, rng):
    """The first query sees only a key of left padding."""
    graph = lw.Graph()
    q, k, v, padding = (graph.input(name, (1, 1, 3, 3)) for name in ("q", "k", "v", "padding"))
    scores = ops.where(np.tri(3, dtype=bool), ops.add(ops.matmul(q, k, transpose_b=True), padding), -1e9)
    graph.output("y", ops.matmul(ops.softmax(scores), v))
    runtime = lw.Runtime(graph, backends=["reference"])
    assert "attention" in [placement.node.op for placement in runtime.placements]
    q, k, v = rng.standard_normal((3, 1, 1, 3, 3), "f")
    y = runtime.run(q, k, v, np.tile(np.float32([bias, 0, 0]), (1, 1, 3, 1)))["y"]
    np.testing.assert_allclose(y[0, 0, 0], shares @ v[0, 0], 0, 2e-6)
