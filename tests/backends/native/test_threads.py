"""The thread pool, and the process around it."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.backends.native.networks import assert_same_outputs, busy_runtime, classifier, convolved, graph_of
from tests.samples import numbers, weights
from tests.tolerances import BITS, TRANSFORMED

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

LARGE = {
    "convolution": (lambda x: ops.add(convolved(x, 24, 3), x), (2, 37, 29, 24)),
    "deep product": (lambda x: ops.fully_connected(x, weights(90, 2048)), (23, 2048)),
    "transposed": (lambda x: ops.conv_transpose2d(x, weights(8, 2, 2, 32), stride=2), (1, 60, 50, 32)),
    "depthwise": (lambda x: ops.depthwise_conv2d(x, weights(1, 3, 3, 40), padding="same"), (2, 61, 47, 40)),
    "sum": (lambda x: ops.sum(x, axis=1), (7, 600, 200)),
    "softmax": (ops.softmax, (301, 500)),
    "elementwise": (ops.tanh, (300_007,)),
    "transpose": (ops.transpose, (517, 389)),
}


@pytest.mark.parametrize("name", LARGE)
def test_any_number_of_threads_gives_the_same_bits(name, planned):
    compute, shape = LARGE[name]
    graph, x = graph_of(compute, shape), numbers(shape)
    alone = lw.Runtime(graph, threads=1, backends=["native"]).run(x)
    assert_same_outputs(alone, lw.Runtime(graph, backends=["reference"]).run(x), TRANSFORMED)
    for threads in (2, 3, 5):
        runtime, plan = planned(graph, threads)
        assert plan.threads == threads
        for _ in range(5):
            assert_same_outputs(runtime.run(x), alone, BITS)


def test_a_small_run_stays_on_one_thread(planned):
    _, plan = planned(graph_of(ops.tanh, (100,)), threads=4)
    assert plan.threads == 1


def test_concurrent_callers_get_their_own_answers():
    graph = graph_of(classifier, (None, None, None, 3))
    alone, *runtimes = (lw.Runtime(graph, threads=threads, backends=["native"]) for threads in (1, 2, 4))
    inputs = [numbers((1 + seed % 2, 40 + 7 * seed, 64, 3), seed=seed) for seed in range(6)]
    expected = [alone.run(x) for x in inputs]

    def call(turn):
        index = turn // 2 % len(inputs)
        assert_same_outputs(runtimes[turn % 2].run(inputs[index]), expected[index], BITS)

    with ThreadPoolExecutor(4) as callers:
        assert len(list(callers.map(call, range(120)))) == 120


def test_a_shared_step_that_fails_leaves_the_pool_usable():
    x = numbers((1, 96, 96, 32))
    indices = np.zeros(x.shape, np.uint32)
    expected = ops.unpool2d(x, indices, 2, backends=["native"])
    for line in (0, 95):
        bad = indices.copy()
        bad[0, line, 5, 5] = 4
        with pytest.raises(lw.InvalidParameterError, match="unpool2d"):
            ops.unpool2d(x, bad, 2, threads=3, backends=["native"])
        np.testing.assert_array_equal(ops.unpool2d(x, indices, 2, threads=3, backends=["native"]), expected)


def test_all_threads_treat_denormals_alike_and_the_caller_keeps_its_own():
    tiny = np.full(2_000_000, 1e-40, np.float32)
    for _ in range(5):
        assert ops.add(tiny, tiny, threads=3, backends=["native"]).tobytes() == (tiny + tiny).tobytes()
        assert (tiny[:1] + tiny[:1]).view(np.uint32) == 2 * tiny[:1].view(np.uint32) != 0


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_idle_workers_sleep_and_wake_again():
    runtime, x = busy_runtime(threads=3)
    runtime.run(x)
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name.startswith("lanewise-")]
    assert len(clocks) >= 2

    def work_done():
        return sum(map(time.clock_gettime_ns, clocks))

    def works_during(action):
        before = work_done()
        action()
        return work_done() > before

    assert any(not works_during(lambda: time.sleep(0.1)) for _ in range(300))
    assert any(works_during(lambda: runtime.run(x)) for _ in range(10_000))


def test_the_interpreter_exits_while_threads_are_at_work(python):
    script = """
        import atexit, threading
        from tests.backends.native.networks import busy_runtime

        runtime, x = busy_runtime(threads=3)
        running = threading.Event()

        def keep_running():
            while runtime.run(x):
                running.set()

        threading.Thread(target=keep_running, daemon=True).start()
        running.wait()
        atexit.register(lambda: print(*busy_runtime(threads=5)[0].run(x)))
    """
    assert python(script, LANEWISE_THREADS="5") == ["y0"]


@needs_fork
def test_a_forked_child_has_workers_of_its_own(python):
    script = """
        import os, signal, threading
        from tests.backends.native.networks import busy_runtime

        runtime, x = busy_runtime(threads=3)
        expected, stop = runtime.run(x)["y0"], threading.Event()

        def keep_running():
            while not stop.is_set():
                runtime.run(x)

        threading.Thread(target=keep_running).start()
        for _ in range(3):
            if not (child := os.fork()):
                signal.alarm(20)
                right = (runtime.run(x)["y0"] == expected).all()
                os._exit(0 if right and threading.active_count() == 3 else 1)
            print(os.waitpid(child, 0)[1], flush=True)
        stop.set()
        print((runtime.run(x)["y0"] == expected).all())
    """
    assert python(script, LANEWISE_THREADS="3") == ["0", "0", "0", "True"]


@needs_fork
def test_a_child_forked_while_another_thread_plans_can_plan(python):
    script = """
        import os, signal, threading
        import numpy as np
        from lanewise import ops
        from lanewise.simd import jit

        ops.tanh(np.ones(3, "float32"))
        planning, forking, addresses_of = threading.Event(), threading.Event(), jit.addresses_of

        def wait_for_the_fork(*arguments):
            planning.set()
            forking.wait()
            return addresses_of(*arguments)

        jit.addresses_of = wait_for_the_fork
        os.register_at_fork(before=forking.set)
        threading.Thread(target=ops.tanh, args=[np.ones((2, 5), "float32")]).start()
        planning.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            os._exit(len(ops.tanh(np.ones((7, 2), "float32"))))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(script) == ["7"]
