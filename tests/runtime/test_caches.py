"""KV caches and other state that outputs feed: as variables, and bound in place."""

import contextlib
import functools
import pickle
from unittest import mock

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph.graph import add_node
from lanewise.operators.caches import write_rows
from lanewise.operators.control_flow import If
from lanewise.plan.runner import Runner
from lanewise.simd import host
from tests import guards

FED_BACK = {"past.*": "present.*"}
RNG = np.random.default_rng(0)


def rows(count, batch=1):
    return RNG.normal(size=(batch, 2, count, 8)).astype(np.float32)


def decoder(room=None, batch="batch"):
    """Attention over a cache that is concatenated or, given its `room`, written at a position. `pick` may fail last."""
    graph = lw.Graph()
    x, pick = graph.input("x", (batch, 2, "new", 8)), graph.input("pick", (), "int64")
    at = graph.input("at", (1,), "int64") if room else None
    presents = []
    for name, new in ("key", x), ("value", ops.negative(x)):
        past = graph.input(f"past.{name}", (batch, 2, room or "past", 8))
        presents.append(write_rows(past, new, at, axis=2) if room else ops.concat([past, new], 2))
        graph.output(f"present.{name}", presents[-1])
    graph.output("y", ops.take(ops.attention(x, *presents), pick, 1))
    return graph


def by_hand(graph, past, feed):
    results = lw.Runtime(graph, backends=["reference"]).run(feed | past)
    return results["y"], {name: results[name.replace("past", "present")] for name in past}


def assert_state(runtime, expected):
    assert runtime.state.keys() == expected.keys()
    for name, array in runtime.state.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_grows_inside_the_runtime(backend, batch):
    runtime = lw.Runtime(graph := decoder(), state=FED_BACK, backends=[backend])
    assert (list(runtime.inputs), list(runtime.outputs)) == (["x", "pick"], ["y"])
    for _ in range(2):
        past = dict.fromkeys(["past.key", "past.value"], rows(0, batch))
        for count in 5, 1, 1, 0, 40, 1, 70, 1:
            expected, past = by_hand(graph, past, feed := {"x": rows(count, batch), "pick": 1})
            np.testing.assert_allclose(runtime.run(feed)["y"], expected, atol=1e-5)
        assert_state(runtime, past)
        runtime.reset()
    assert runtime.state["past.key"].shape == (1, 2, 0, 8)


def test_a_cache_moves_only_when_it_outgrows_its_buffer():
    addresses = []

    def recording(self, inputs, given=()):
        addresses.append(inputs[-1].ctypes.data)
        return results(self, inputs, given)

    results = Runner.results
    with mock.patch.object(Runner, "results", recording):
        runtime = lw.Runtime(decoder(), state=FED_BACK, backends=["native"])
        for _ in range(200):
            runtime.run(rows(1), 0)
    assert len(addresses) == 200
    assert np.count_nonzero(np.diff(addresses)) <= 5


@pytest.mark.parametrize("room", [None, 6])
def test_a_run_that_fails_after_writing_changes_nothing(backend, room):
    runtime = lw.Runtime(graph := decoder(room), state=FED_BACK, backends=[backend])
    past = dict.fromkeys(["past.key", "past.value"], np.zeros((2, 2, room or 0, 8), np.float32))
    for count, at in (3, 0), (2, 1), (1, 5), (50 if room is None else 6, 0):
        feed = {"x": rows(count, 2), "pick": 0} | ({"at": [at]} if room else {})
        before = runtime.state
        with pytest.raises(lw.InvalidParameterError):
            runtime.run(feed | {"x": rows(count, 2), "pick": 2})
        assert_state(runtime, before)
        with pytest.raises(lw.InvalidParameterError, match='the output "y" has the shape'):
            runtime.run(feed | {"x": rows(count, 2)}, out={"y": np.empty(1, np.float32)})
        expected, past = by_hand(graph, past, feed)
        np.testing.assert_allclose(runtime.run(feed)["y"], expected, atol=1e-5)
        assert_state(runtime, past)


def test_a_plan_with_a_log_runs_between_guard_pages():
    runtime = lw.Runtime(decoder(6), state=FED_BACK, backends=[guards.guarded(host.current())])
    runtime.run({"x": (x := rows(6, 2)), "pick": 0, "at": [0]})
    with pytest.raises(lw.InvalidParameterError):
        runtime.run({"x": rows(6, 2), "pick": 2, "at": [0]})
    assert_state(runtime, {"past.key": x, "past.value": -x})


def test_a_failed_run_that_began_twice_changes_nothing():
    """A plan whose assumption breaks is made anew and starts over, when the first rows are overwritten already."""

    def twice(self, inputs, given=()):
        with contextlib.suppress(lw.InvalidParameterError):
            results(self, inputs, given)
        return results(self, inputs, given)

    results = Runner.results
    with mock.patch.object(Runner, "results", twice):
        runtime = lw.Runtime(decoder(6), state=FED_BACK, backends=["native"])
        runtime.run({"x": rows(3, 2), "pick": 0, "at": [0]})
        before = runtime.state
        with pytest.raises(lw.InvalidParameterError):
            runtime.run({"x": rows(2, 2), "pick": 2, "at": [1]})
    assert_state(runtime, before)


@pytest.mark.parametrize("room", [None, 9])
def test_the_state_is_saved_pickled_profiled_and_watched(room):
    seen, at = {}, {"at": [2]} if room else {}
    runtime = lw.Runtime(decoder(room), state=FED_BACK)
    runtime.run({"x": rows(3), "pick": 0, **at})
    saved, copy, feed = runtime.state, pickle.loads(pickle.dumps(runtime)), {"x": rows(2), "pick": 1, **at}
    assert "write_rows" in [row.node.op for row in runtime.profile(feed, runs=2)]
    watched = lw.Runtime(decoder(room), state=FED_BACK, watch=seen.__setitem__, extra_outputs=["present.key"])
    watched.reset(saved)
    expected, results = runtime.run(feed)["y"], watched.run(feed)
    np.testing.assert_array_equal(copy.run(feed)["y"], expected)
    np.testing.assert_array_equal(results["y"], expected)
    np.testing.assert_array_equal(results["present.key"], runtime.state["past.key"])
    np.testing.assert_array_equal(seen["present.value"], runtime.state["past.value"])
    assert_state(watched, runtime.state)


def test_invoke_appends_and_reshape_keeps_the_cache():
    runtime, y = lw.Runtime(graph := decoder(batch=1), state=FED_BACK), np.empty((1, 1, 8), np.float32)
    past = dict.fromkeys(["past.key", "past.value"], rows(0))
    for _ in range(3):
        runtime.reshape({"x": (1, 2, 1, 8)})
        runtime.setup((feed := {"x": rows(1), "pick": np.array(0)}) | {"y": y})
        runtime.invoke()
        expected, past = by_hand(graph, past, feed)
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_recurrent_state_takes_its_batch_from_the_first_run(backend):
    graph = lw.Graph()
    x, state = graph.input("x", (None, 4)), graph.input("h", (2, None, 4))
    graph.output("hn", following := ops.add(state, x))
    graph.output("y", ops.sum(following, 0))
    runtime = lw.Runtime(graph, state={"h": "hn"}, backends=[backend])
    assert [runtime.run(np.ones((3, 4)))["y"].tolist() for _ in range(2)] == [[[2] * 4] * 3, [[4] * 4] * 3]


def test_a_recurrent_state_takes_a_fixed_batch_too():
    graph = lw.Graph()
    graph.output("hn", following := ops.add(graph.input("h", (None, 4)), graph.input("x", (1, 4))))
    graph.output("y", following)
    runtime = lw.Runtime(graph, state={"h": "hn"}, backends=["reference"])
    assert [runtime.run(np.ones((1, 4)))["y"].tolist() for _ in range(2)] == [[[1] * 4], [[2] * 4]]


def in_a_branch(function, past, x):
    branch = lw.Graph()
    branch.output("present", function(branch.input("past", (None, 4)), branch.input("x", (None, 4))))
    operation = If((lw.TensorType("float32", shape=(None, 4)),), branch, branch)
    return add_node(x.graph, operation, [ops.greater(ops.sum(x), 0.0), past, x]).outputs[0]


def joined(past, x):
    return ops.concat([past, x], 0)


@pytest.mark.parametrize(
    ("step", "names"),
    [
        pytest.param(functools.partial(in_a_branch, joined), ("seen", "new"), id="positions in a branch"),
        pytest.param(lambda past, x: ops.slice(joined(past, x), [-2], [None]), (None, None), id="a short window"),
        pytest.param(functools.partial(in_a_branch, ops.add), (None, None), id="a batch in a branch"),
    ],
)
def test_positions_on_the_first_axis_are_told_from_a_batch(step, names):
    graph = lw.Graph()
    graph.output("present", step(graph.input("past", (names[0], 4)), graph.input("x", (names[1], 4))))
    runtime = lw.Runtime(graph, state={"past": "present"}, backends=["reference"])
    runtime.run(np.ones((1, 4)))
    assert runtime.state["past"].tolist() == [[1] * 4]


def test_another_batch_needs_a_reset():
    runtime = lw.Runtime(decoder(), state=FED_BACK)
    runtime.run(rows(1, 2), 0)
    with pytest.raises(lw.InvalidParameterError, match=r'"past.key": the size "batch" is 3 elsewhere.*reset'):
        runtime.run(rows(1, 3), 0)
    runtime.reset()
    assert runtime.run(rows(1, 3), 0)["y"].shape == (3, 1, 8)


def merged_decoder(unchanged):
    """As Optimum merges them: the first step replaces both caches, and later ones append to one and keep the other."""
    shapes = {"x": ("batch", 2, "new", 8), "past.self": ("batch", 2, "past", 8), "past.cross": ("batch", 2, "heard", 8)}

    def branch(is_cached):
        inner = lw.Graph()
        x, own, cross = (inner.input(name, shape) for name, shape in shapes.items())
        own, cross = (ops.concat([own, x], 2), cross) if is_cached else (x, ops.concat([x, ops.abs(x)], 2))
        inner.output("y", ops.add(ops.attention(x, own, own), ops.attention(x, cross, cross)))
        inner.output("self", own)
        inner.output("cross", unchanged(inner, cross) if is_cached else cross)
        return inner

    graph = lw.Graph()
    inputs = [graph.input("cached", (), "bool"), *(graph.input(name, shape) for name, shape in shapes.items())]
    types = (lw.TensorType("float32", shape=(None, 2, None, 8)),) * 3
    results = add_node(graph, If(types, branch(True), branch(False)), inputs).outputs
    for name, value in zip(["y", "present.self", "present.cross"], results, strict=True):
        graph.output(name, value)
    return graph


@pytest.mark.parametrize("options", [{}, {"extra_outputs": ["present.self"]}], ids=["plain", "observed"])
@pytest.mark.parametrize(
    "unchanged", [lambda _, cross: cross, lambda graph, _: graph.constant(rows(1)[:0])], ids=["itself", "a placeholder"]
)
def test_a_merged_decoder_appends_keeps_and_replaces(backend, unchanged, options):
    runtime = lw.Runtime(merged_decoder(unchanged), state=FED_BACK, backends=[backend], **options)
    plain, past = merged_decoder(lambda _, cross: cross), dict.fromkeys(["past.self", "past.cross"], rows(0))
    for cached, count in (False, 4), (True, 1), (True, 1), (True, 50), (False, 2), (False, 2), (True, 1):
        expected, past = by_hand(plain, past, feed := {"cached": cached, "x": rows(count)})
        np.testing.assert_allclose(runtime.run(feed)["y"], expected, atol=1e-5)
        assert_state(runtime, past)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["past.*"], "must map inputs to outputs"),
        ({"cache.*": "present.*"}, "no input matches 'cache.*'"),
        ({"present.*": "past.*"}, "the inputs are the keys"),
        ({"past.*": "next.*"}, 'there is no output "next.key"'),
        ({"pick": "y"}, 'so it cannot take "y"'),
    ],
)
def test_a_bad_state_option_is_refused(state, message):
    with pytest.raises(lw.InvalidParameterError, match=message):
        lw.Runtime(decoder(), state=state)


def test_a_bound_cache_is_updated_in_place_and_unharmed_by_a_bad_position(backend):
    runtime = lw.Runtime(graph := decoder(6, batch=1), backends=[backend])
    caches = {"past.key": rows(6), "past.value": rows(6)}
    out = {name.replace("past", "present"): array for name, array in caches.items()}
    feed, y = {"x": rows(2), "pick": np.array(0), "at": np.array([3])}, np.empty((1, 2, 8), np.float32)
    runtime.reshape({"x": feed["x"].shape})
    runtime.setup(feed | caches | out | {"y": y})
    for run in runtime.invoke, lambda: runtime.run(feed | caches, out=out | {"y": y}):
        feed["x"][...], feed["at"][0] = rows(2), 3
        expected, past = by_hand(graph, caches, feed)
        run()
        np.testing.assert_allclose(y, expected, atol=1e-5)
        for feed["at"][0] in -1, 5:
            with pytest.raises(lw.InvalidParameterError, match="past the room"):
                run()
        for name, array in caches.items():
            np.testing.assert_array_equal(array, past[name])


def test_in_place_only_the_new_rows_are_written():
    graph = lw.Graph()
    cache, new = graph.input("cache", (1, 2, 6, 8)), graph.input("new", (1, 2, 1, 8))
    graph.output("result", write_rows(cache, new, None, axis=2, clears=True))
    runtime, cache = lw.Runtime(graph, backends=["native"]), np.ones((1, 2, 6, 8), np.float32)
    assert not runtime.run(cache, rows(1))["result"][:, :, 1:].any()
    runtime.run(cache, rows(1), out={"result": cache})
    assert cache[:, :, 1:].all()


def test_out_may_overlap_the_inputs_in_any_way(backend):
    graph = lw.Graph()
    x = graph.input("x", (None,))
    graph.output("longer", ops.concat([ops.negative(x), x], 0))
    graph.output("sum", ops.sum(x))
    memory = np.arange(1, 7, dtype=np.float32)
    results = lw.Runtime(graph, backends=[backend]).run(memory[:3], out={"longer": memory})
    assert (memory.tolist(), results["sum"]) == ([-1, -2, -3, 1, 2, 3], 6)
    with pytest.raises(lw.InvalidParameterError, match='the buffer of "sum": must be float32, not float64'):
        lw.Runtime(graph, backends=[backend]).run(memory, out={"sum": np.zeros(())})


def test_the_memory_of_an_output_is_used_again_only_once_every_view_is_gone():
    graph = lw.Graph()
    graph.output("y", ops.negative(graph.input("x", (None,))))
    runtime = lw.Runtime(graph, backends=["native"])
    views = [runtime.run(np.full(20_000 + step, step, np.float32))["y"][5:].reshape(1, -1) for step in range(4)]
    assert [set(view.flat) for view in views] == [{0}, {-1}, {-2}, {-3}]
    address = views.pop().ctypes.data
    assert runtime.run(np.ones(21_000, np.float32))["y"][5:].ctypes.data == address
    assert [set(view.flat) for view in views] == [{0}, {-1}, {-2}]
