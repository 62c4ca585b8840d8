"""What a server does to a runtime: many threads, forks and Ctrl-C at any moment, and deleting it."""

import ctypes
import gc
import inspect
import itertools
import os
import signal
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import lanewise as lw
from examples.backend.lanewise_pocket import PocketBackend
from lanewise import interrupts, ops, settings
from lanewise.backends.native import program
from lanewise.backends.native.buffers import Constants
from lanewise.graph.dims import Dim
from lanewise.plan import sharing
from lanewise.plan.threads import pool
from tests.backends.native.conftest import python as python
from tests.backends.native.networks import busy_runtime
from tests.formats.onnx.models import parse
from tests.runtime.graphs import graph_of
from tests.runtime.test_pickling import counter
from tests.samples import numbers, weights

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

BRANCHING = """(float[N, 64] x) => (float[N, 64] y) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    positive = Greater(total, zero)
    y = If(positive) <then_branch = t () => (float[N, 64] a) { a = MatMul(x, w) },
                      else_branch = e () => (float[N, 64] b) { b = Neg(x) }>
}"""
PRODUCT = "(float[1, 64] x) => (float[1, 64] y) { unused = Neg(w) h = MatMul(x, w) y = Relu(h) }"


def layers(x):
    return ops.add(ops.fully_connected(x, weights(64, 64)), x)


def onnx_graph(text, size=64):
    return lw.read(parse(text.replace("64", str(size)), w=weights(size, size)).SerializeToString())


SERVED = {
    "native": lambda: (graph_of(layers, x=(None, 64)), ["native"]),
    "plug-in": lambda: (graph_of(layers, x=(None, 64)), [PocketBackend(), "native"]),
    "control flow": lambda: (onnx_graph(BRANCHING), ["native"]),
}


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_threads(count, work):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


@pytest.mark.parametrize(
    "name", [name if name == "native" else pytest.param(name, marks=pytest.mark.sweep) for name in SERVED]
)
def test_eight_threads_with_differing_shapes(name, frequent_switches):
    (graph, backends), workspace = SERVED[name](), lw.Workspace()
    alone, runtime, other = (lw.Runtime(graph, threads=n, backends=backends, workspace=workspace) for n in (1, 3, 2))
    inputs = [numbers((rows * 19, 64), seed=rows) for rows in range(1, 12)]
    expected = [alone.run(x)["y"] for x in inputs]

    def wrong_answers(seed):
        picks = np.random.default_rng(seed).integers(len(inputs), size=200 if seed < 8 else 20)
        caller = runtime if seed < 8 else other
        return sum(not np.array_equal(caller.run(inputs[i])["y"], expected[i]) for i in picks)

    assert on_threads(9, wrong_answers) == [0] * 9


def test_runs_with_state_take_turns(frequent_switches):
    runtime = lw.Runtime(counter())
    totals = on_threads(8, lambda _: [runtime.run([1, 0])["y"][0] for _ in range(50)])
    assert sorted(itertools.chain(*totals)) == list(range(2, 402))


def test_runs_go_on_while_another_thread_reshapes(backend, frequent_switches):
    text = "(float[1, 1, 1, 4] x) => (float[1, 1, 1, 4] y) { h = Add(x, w) y = Neg(h) }"
    runtime, done = lw.load(parse(text, w=weights(4)).SerializeToString(), backends=[backend]), threading.Event()
    x = numbers((1, 1, 1, 4))

    def work(number):
        if number:
            return all(np.array_equal(runtime.run(x)["y"], -(x + weights(4))) for _ in iter(done.is_set, True))
        try:
            return all(runtime.reshape({"x": shape}) for shape in [(2, 1, 1, 4), (2, 2, 1, 4), (2, 2, 2, 4)])
        finally:
            done.set()

    assert all(on_threads(3, work))


def test_native_code_runs_without_the_gil(monkeypatch):
    holds_it = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    assert ctypes.pythonapi.PyGILState_Check()
    monkeypatch.setattr(program, "addresses_of", lambda codes, _: [holds_it] * len(codes))
    lw.Runtime(graph_of(ops.negative, x=(4,)), backends=["native"]).run(np.ones(4))  # a kernel that gives 1 has failed


@needs_fork
def test_a_child_can_use_what_other_threads_had_locked(python, tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.inside.release()\ntime.sleep(0.2)\nfactor = 2")
    script = f"""
        import os, signal, sys, threading
        import lanewise as lw
        from examples.backend.lanewise_pocket import PocketBackend, PocketWorkload

        lw.__path__.append({str(tmp_path)!r})
        inside, execute = threading.Semaphore(0), PocketWorkload.execute

        def stuck(_):
            inside.release()
            threading.Event().wait()

        def importing(name, array):
            import lanewise.slow as slow
            print(slow.factor, flush=True)

        graph = lw.Graph()
        total = graph.variable("total", [1.0])
        graph.assign(total, following := lw.ops.add(total, graph.input("x", (1,))))
        graph.output("y", following)
        runtime = lw.Runtime(graph, backends=[PocketBackend(), "native"])
        watched = lw.Runtime(graph, backends=["reference"], watch=importing)
        PocketWorkload.execute = stuck
        for each in (runtime, watched):
            threading.Thread(target=each.run, args=[[5]], daemon=True).start()
            inside.acquire()
        if not (child := os.fork()):
            signal.alarm(20)
            PocketWorkload.execute = execute
            watched.run([1])
            os._exit(int(runtime.run([2])["y"][0]))
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(script)[-2:] == ["status", "3"]


@needs_fork
@pytest.mark.sweep
def test_forks_all_through_a_first_load(python, tmp_path):
    script = """
        import os, signal, threading, time
        import numpy as np
        import lanewise as lw

        def answer():
            (scores,) = lw.load("examples/digits/digits.tflite", threads=2).run(np.ones((1, 28, 28, 1))).values()
            return int(scores.argmax())

        (loading := threading.Thread(target=answer)).start()
        statuses = set()
        while loading.is_alive():
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(answer())
            statuses.add(child)
            time.sleep(0.02 * len(statuses))
        print({os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in statuses} == {answer()})
    """
    assert python(script, LANEWISE_CACHE_DIR=str(tmp_path)) == ["True"]


@pytest.mark.sweep
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_a_process_that_is_pinned_later_starts_no_more_workers_than_cpus(python):
    script = """
        import os, threading
        from tests.backends.native.networks import busy_runtime

        early, x = busy_runtime(threads=64)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        late, _ = busy_runtime(threads=64)
        print((early.run(x)["y0"] == late.run(x)["y0"]).all(), late.threads, threading.active_count())
    """
    assert python(script, LANEWISE_THREADS="") == ["True", "64", "1"]


def test_a_plan_has_no_more_threads_than_there_are_cpus(monkeypatch):
    monkeypatch.setattr(settings, "most_threads", lambda: 2)
    runtime = lw.Runtime(counter(), threads=64)
    assert (runtime.threads, runtime._session.resources.threads) == (64, 2)


def interruptions(action, stride=1):
    """Run `action` again and again, with Ctrl-C at each next place where Python looks for signals."""
    for count in itertools.count(0, stride):
        places = itertools.count()

        def interrupt(frame, event, _, count=count, places=places):
            ours = frame.f_globals["__name__"].startswith("lanewise.")
            ignored = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name in ("__del__", "discard")
            if ours and not ignored and event in ("call", "c_return") and next(places) == count:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            action()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
    assert count


def test_ctrl_c_in_a_run_leaves_the_pool_free():
    runtime, x = busy_runtime(threads=3)
    expected = runtime.run(x)["y0"]
    for _ in interruptions(lambda: runtime.run(x)):
        shared_tasks = pool.team.view(np.int64)[sharing._DONE]
        np.testing.assert_array_equal(runtime.run(x)["y0"], expected)
        assert pool.team.view(np.int64)[sharing._DONE] > shared_tasks


def test_ctrl_c_leaves_the_state_whole_and_unlocked():
    runtime = lw.Runtime(counter())
    for _ in interruptions(lambda: runtime.run([1, 1])):
        ((first, second),) = on_threads(1, lambda _: runtime.state["total"])
        assert second == first + 1


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.sweep)])
def test_ctrl_c_in_a_reshape_leaves_shapes_and_plan_agreed(stride):
    graph, runtimes = graph_of(ops.negative, x=(2, 8)), []
    x = numbers((5, 8))
    runtimes.append(lw.Runtime(graph, threads=1))
    for _ in interruptions(lambda: runtimes[0].reshape({"x": x.shape}), stride):
        runtime = runtimes.pop()
        assert runtime._shapes == (runtime.inputs["x"].shape,) == (runtime.outputs["y"].shape,)
        runtime.reshape({"x": x.shape})
        np.testing.assert_array_equal(runtime.run(x)["y"], -x)
        runtimes.append(lw.Runtime(graph, threads=1))


def test_ctrl_c_waits_for_the_end_of_a_compilation():
    previous, steps = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.uninterrupted():
            signal.raise_signal(signal.SIGINT)
            steps.append("finished")
        assert steps and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def large_blocks_left_by(action):
    """With no help from the cyclic collector. A leak shows each time, unlike a global hash table that is rebuilt."""

    def blocks():
        gc.disable()
        tracemalloc.start()
        try:
            action()
            return [str(trace) for trace in tracemalloc.take_snapshot().traces if trace.size > 100_000]
        finally:
            tracemalloc.stop()
            gc.enable()

    action()
    return blocks() and blocks()


def test_deleting_a_runtime_frees_weights_and_arenas_at_once(backend, tmp_path):
    model = parse(PRODUCT.replace("64", "256"), w=weights(256, 256))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def serve():
        runtime = lw.load(path, threads=2, backends=[backend])
        runtime.reshape({"x": (200, 256)})
        runtime.run(numbers((200, 256)))
        lw.Operator(ops.fully_connected, [lw.TensorType("float32")], backends=[backend], weights=weights(256, 256))

    assert not large_blocks_left_by(serve)


def test_the_formulas_of_deleted_models_do_not_pile_up():
    def formulas_after_loading(count):
        for _ in range(count):
            graph = graph_of(lambda x: ops.softmax(ops.take(x, ops.nonzero(x)[0], 0)), x=(9, 4))
            lw.Runtime(graph, backends=["native"])
        gc.collect()
        return sum(isinstance(each, Dim) for each in gc.get_objects())

    before = formulas_after_loading(2)
    assert formulas_after_loading(10) - before <= 3 * 10  # small caches of types keep a model's own sizes


@pytest.mark.parametrize("rows", [1, None])
def test_planning_leaves_no_cycle_that_holds_weights(rows):
    def serve():
        graph = graph_of(lambda x: ops.softmax(ops.fully_connected(ops.softmax(x), weights(256, 256))), x=(rows, 256))
        with mock.patch.object(Constants, "_take", lambda _, count: taken.append(np.zeros(count, "u1")) or taken[-1]):
            lw.Runtime(graph, backends=["native"]).run(numbers((1, 256)))
        return [weakref.ref(taken.pop()) for _ in range(len(taken))]

    taken = []
    gc.disable()
    try:
        packed = serve()
        assert packed and not any(each() is not None for each in packed)
    finally:
        gc.enable()


def test_nodes_that_were_shown_keep_their_constants():
    (placement, *_) = lw.Runtime(graph_of(layers, x=(None, 64)), backends=["reference"]).placements
    np.testing.assert_array_equal(placement.node.inputs[1].data, weights(64, 64))


def test_calls_leave_no_objects_behind():
    runtime = lw.Runtime(counter())
    runtime.run([1, 1])
    before = sys.getallocatedblocks()
    for _ in range(2000):
        runtime.run([1, 1])
    assert sys.getallocatedblocks() - before < 500


@pytest.mark.sweep
def test_no_real_model_leaves_its_weights_to_the_collector(shared):
    paths = sorted([*shared.glob("models/tflite/*.tflite"), *shared.glob("models/onnx/*.onnx")])
    left = {path.name: large_blocks_left_by(lambda path=path: lw.load(path, backends=["reference"])) for path in paths}
    assert paths and not {name: blocks for name, blocks in left.items() if blocks}
