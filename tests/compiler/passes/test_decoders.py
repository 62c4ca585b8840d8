"""The ways in which exporters spell out a decoder's attention."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import PASSES, optimize
from lanewise.graph.graph import add_node
from lanewise.operators.sources import Arange
from tests.compiler.passes.checking import names

SWAP, LOWEST = (0, 2, 1, 3), float(np.finfo(np.float32).min)
SIZES = [{"batch": 2, "new": 5, "past": 0}, {"batch": 3, "new": 1, "past": 6}, {"batch": 1, "new": 4, "past": 3}]


class Layer:
    """Four heads of queries, and a cache that grows. The first item of the batch has three keys of left padding."""

    def __init__(self, key_heads=4):
        self.graph = graph = lw.Graph()
        self.q = ops.transpose(graph.input("q", ("batch", "new", 4, 8)), SWAP)
        caches = []
        for name in "kv":
            new = ops.transpose(graph.input(name, ("batch", "new", key_heads, 8)), SWAP)
            caches.append(ops.concat([graph.input(f"past {name}", ("batch", key_heads, "past", 8)), new], 2))
            graph.output(f"present {name}", caches[-1])
        self.k, self.v = caches
        (self.batch, _, self.new, _), self.total = self.q.sizes, self.k.sizes[2]
        self.past = self.total - self.new
        self.keys = ops.reshape(graph_range(graph, 0, self.total), (1, 1, 1, -1))
        self.queries = ops.expand_dims(graph_range(graph, self.past, self.total), 1)
        starts = ops.where(ops.equal(graph_range(graph, 0, self.batch), 0), np.int64(3), np.int64(0))
        self.padding = ops.greater_equal(self.keys, ops.reshape(starts, (-1, 1, 1, 1)))

    def scores(self):
        return ops.matmul(self.q, ops.transpose(self.k, (0, 1, 3, 2)))

    def attend(self, scores, has_guard=False):
        weights = ops.softmax(scores)
        return self.finish(ops.matmul(ops.where(ops.isnan(weights), 0.0, weights) if has_guard else weights, self.v))

    def finish(self, result):
        """The attention that the passes leave, if any, after checking the results."""
        self.graph.output("y", ops.transpose(result, SWAP))
        check(self.graph)
        self.optimized = optimize(self.graph)
        return next((node for node in self.optimized.nodes if node.op == "attention"), None)


def check(graph):
    before, after = (lw.Runtime(graph, backends=["reference"], skip_passes=skip) for skip in (PASSES, ()))
    rng = np.random.default_rng(0)
    for sizes in SIZES:
        shapes = {name: [sizes.get(size, size) for size in x.shape] for name, x in graph.inputs.items()}
        feeds = {
            name: rng.standard_normal(shape).astype(graph.inputs[name].dtype.numpy) for name, shape in shapes.items()
        }
        for got, wanted in zip(after.run(feeds).values(), before.run(feeds).values(), strict=True):
            np.testing.assert_allclose(got, wanted, 0, 1e-5, strict=True)


def graph_range(graph, start, stop):
    return add_node(graph, Arange("int64", start, stop, 1), []).outputs[0]


def merged(x):
    return ops.reshape(x, (x.sizes[0], 4, *x.sizes[-2:]))


REPEATS = {
    "broadcast": lambda x: merged(ops.broadcast_to(ops.expand_dims(x, 2), (1, 1, 2, 1, 1))),
    "tile": lambda x: merged(ops.tile(ops.expand_dims(x, 2), (1, 1, 2, 1, 1))),
    "concat": lambda x: merged(ops.concat([ops.expand_dims(x, 2)] * 2, 2)),
    "take": lambda x: ops.take(x, [0, 0, 1, 1], 1),
    "heads last": lambda x: ops.transpose(ops.take(ops.transpose(x, SWAP), [0, 0, 1, 1], 2), SWAP),
}
ALTERNATIONS = {
    "broadcast in turn": lambda x: merged(ops.broadcast_to(ops.expand_dims(x, 1), (1, 2, 1, 1, 1))),
    "tile in turn": lambda x: ops.tile(x, (1, 2, 1, 1)),
    "take in turn": lambda x: ops.take(x, [0, 1, 0, 1], 1),
    "rows": lambda x: ops.reshape(ops.tile(ops.expand_dims(x, 3), (1, 1, 1, 2, 1)), (None, 4, x.sizes[2], 8)),
}


@pytest.mark.parametrize("form", REPEATS | ALTERNATIONS)
def test_heads_that_are_repeated_in_a_row_are_shared(form):
    layer = Layer(2)
    layer.k, layer.v = map((REPEATS | ALTERNATIONS)[form], (layer.k, layer.v))
    assert layer.attend(layer.scores()).inputs[1].sizes[2] == (2 if form in REPEATS else 4)


def test_heads_are_not_shared_unless_both_keys_and_values_repeat():
    layer = Layer(2)
    layer.k, layer.v = REPEATS["tile"](layer.k), ALTERNATIONS["tile in turn"](layer.v)
    assert layer.attend(layer.scores()).inputs[1].sizes[2] == 4


def test_one_head_that_the_products_broadcast_is_shared():
    layer = Layer(1)
    assert layer.attend(layer.scores()).inputs[1].sizes[2] == 1


def test_a_cache_is_joined_as_it_lies_and_read_from_there():
    layer = Layer(2)
    layer.k, layer.v = map(REPEATS["broadcast"], (layer.k, layer.v))
    attention, graph = layer.attend(layer.scores()), layer.optimized
    for name, operand in zip("kv", attention.inputs[1:], strict=True):
        present, past = graph.outputs[f"present {name}"], graph.inputs[f"past {name}"]
        assert [node for node in graph.nodes if past in node.inputs] == [present.producer]
        assert (present.producer.op, present.producer.attributes.axis) == ("concat", 2)
        assert (operand.producer.attributes.perm, operand.producer.inputs) == (SWAP, (present,))


def causal(layer):
    return ops.less_equal(layer.keys, layer.queries)


def additive(seen, fill=-np.inf):
    return ops.where(seen, np.float32(0), np.float32(fill))


def filled(layer, number):
    return ops.broadcast_to(layer.graph.constant(number), (layer.new, layer.total))


def padded(layer, seen):
    return ops.broadcast_to(ops.logical_and(seen, layer.padding), (layer.batch, 1, layer.new, layer.total))


def windowed(layer):
    return ops.logical_and(ops.greater(layer.keys, ops.subtract(layer.queries, 3)), causal(layer))


def ahead(layer, distance):
    return ops.less(layer.keys, ops.add(layer.queries, distance))


# The mask, and what it becomes: the offset beyond the past, the window, and whether the padding is left.
MASKS = {
    "causal": (lambda x: additive(causal(x)), (0, None, False)),
    "finite": (lambda x: additive(causal(x), LOWEST), (0, None, False)),
    "padded": (lambda x: additive(padded(x, causal(x))), (0, None, True)),
    "window": (lambda x: additive(padded(x, windowed(x))), (0, 2, True)),
    "finite window": (lambda x: additive(windowed(x), LOWEST), (0, 2, False)),
    "ahead": (lambda x: additive(ahead(x, 3)), (2, None, False)),
    "behind": (lambda x: additive(ahead(x, -1)), (-2, None, False)),
    "queries first": (lambda x: additive(ops.greater_equal(x.queries, x.keys)), (0, None, False)),
    "negated": (lambda x: additive(ops.logical_not(ops.less(x.queries, x.keys))), (0, None, False)),
    "hidden first": (lambda x: ops.where(ops.greater(x.keys, x.queries), np.float32(LOWEST), 0.0), (0, None, False)),
    "triu": (lambda x: ops.triu(filled(x, LOWEST), x.past + 1), (0, None, False)),
    "tril": (lambda x: additive(ops.tril(filled(x, True), x.past)), (0, None, False)),
    "finite and padded": (lambda x: additive(padded(x, causal(x)), LOWEST), None),
    "finite and behind": (lambda x: additive(ahead(x, -1), LOWEST), None),
    "mild": (lambda x: additive(causal(x), -2), None),
    "either": (lambda x: additive(ops.logical_or(causal(x), x.padding)), None),
    "future": (lambda x: additive(ops.greater_equal(x.keys, x.queries)), None),
    "strided": (lambda x: additive(ops.less_equal(ops.multiply(x.keys, 2), x.queries)), None),
    "reversed": (lambda x: additive(ops.slice(causal(x), [None] * 4, [None] * 4, (1, 1, 1, -1))), None),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_of_positions_becomes_an_offset_and_a_window(form):
    layer, (mask, wanted) = Layer(), MASKS[form]
    attention = layer.attend(ops.add(layer.scores(), mask(layer)), has_guard=True)
    operation = attention.attributes
    assert operation.causal == bool(wanted)
    if wanted:
        assert (operation.offset - layer.past, operation.window[0], len(attention.inputs) == 4) == wanted
        assert all(mask.shape[2] == 1 for mask in attention.inputs[3:])


def capped(scores, cap):
    return ops.multiply(ops.tanh(ops.divide(scores, 2.0)), cap)


def bias(layer):
    return ops.multiply(ops.cast(layer.keys, "float32"), np.float32([0.1, 0.2, 0.3, 0.4]).reshape(4, 1, 1))


FUSED = {
    "soft cap": lambda x, s: ops.add(capped(ops.multiply(s, 0.5), 2.0), additive(causal(x))),
    "negative soft cap": lambda x, s: capped(s, -3.0),
    "scale after a bias": lambda x, s: ops.multiply(ops.add(s, bias(x)), 0.5),
    "bias and mask": lambda x, s: ops.add(additive(padded(x, causal(x)), LOWEST), ops.add(s, bias(x))),
    "where and mask": lambda x, s: ops.add(ops.where(causal(x), s, LOWEST), additive(x.padding, LOWEST)),
    "bias and where": lambda x, s: ops.where(ops.logical_not(padded(x, causal(x))), -1e9, ops.add(s, bias(x))),
}
SPELLED_OUT = {
    "mild where": lambda x, s: ops.where(causal(x), s, -1e4),
    "mild where and mask": lambda x, s: ops.add(ops.where(causal(x), s, -1e9), additive(x.padding, -1e9)),
    "two soft caps": lambda x, s: capped(capped(s, 2.0), 2.0),
    "soft cap after a bias": lambda x, s: ops.tanh(ops.add(s, bias(x))),
    "growth after a bias": lambda x, s: ops.multiply(ops.add(s, bias(x)), 2.0),
    "doubled": lambda x, s: ops.add(s, s),
}


@pytest.mark.parametrize("form", FUSED | SPELLED_OUT)
def test_caps_and_masks_are_fused_where_they_mean_the_same(form):
    layer = Layer()
    assert (layer.attend((FUSED | SPELLED_OUT)[form](layer, layer.scores())) is not None) == (form in FUSED)


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("form", ["plain", "mask", "bias and mask", "weights wanted"])
def test_batch_and_heads_may_share_an_axis(form, key_heads):
    """With fewer heads of keys, those that share one are among the queries."""
    layer = Layer(key_heads)
    count, rows = layer.batch * key_heads, layer.new * (4 // key_heads)
    q, k, v = (ops.reshape(x, (count, n, 8)) for x, n in ((layer.q, rows), (layer.k, -1), (layer.v, -1)))
    scores, whole = ops.matmul(q, k, transpose_b=True), (layer.batch, 4, layer.new, layer.total)
    if form == "bias and mask" and key_heads == 4:
        scores = ops.add(scores, ops.reshape(ops.broadcast_to(bias(layer), (layer.batch, 1, 1, 1)), (count, 1, -1)))
    if "mask" in form:
        masked = ops.add(ops.reshape(scores, whole), additive(padded(layer, causal(layer)), LOWEST))
        scores = ops.reshape(masked, scores.sizes)
    weights = ops.softmax(scores)
    if form == "weights wanted":
        layer.graph.output("weights", given := ops.reshape(weights, whole))
        weights = ops.reshape(given, scores.sizes)
    attention = layer.finish(ops.reshape(ops.matmul(weights, v), layer.q.sizes))
    assert "softmax" not in names(layer.optimized.nodes)
    if form != "plain" or key_heads == 4:
        assert attention.inputs[1].shape == ("batch", None, key_heads, 8)
        assert layer.optimized.outputs["y"].producer is attention


def test_factors_and_casts_are_found_behind_views():
    """As in LiteRT's decoders, whose mask also gives the scores their batch axis."""
    graph = lw.Graph()
    q, mask = graph.input("q", (1, 4, 1, 8)), graph.input("mask", (1, 1, 1, 6))
    k, v = (ops.cast(graph.input(name, (1, 6, 2, 8), "float16"), "float32") for name in "kv")
    k, v = (REPEATS["broadcast"](ops.transpose(x, SWAP)) for x in (k, v))
    k = ops.reshape(ops.transpose(ops.multiply(k, 0.5), (0, 1, 3, 2)), (4, 8, 6))
    weights = ops.softmax(ops.add(ops.matmul(ops.reshape(ops.multiply(q, 0.7), (4, 1, 8)), k), mask))
    graph.output("y", ops.matmul(ops.reshape(weights, (4, 1, 6)), ops.reshape(v, (4, 6, 8))))
    check(graph)
    found = names(optimize(graph).nodes).split()
    assert set(found) - {"reshape", "transpose"} == {"attention"}


def test_a_graph_with_nothing_to_find_is_not_copied():
    layer = Layer()
    layer.graph.output("y", ops.softmax(layer.scores()))
    for name in ("recognize_attention", "recognize_rope"):
        assert PASSES[name](layer.graph) is layer.graph
