"""What eager calls keep is bounded in bytes, across all the operators."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.api.eager_cache import cache, workspace

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(cache, "most_bytes", MEGABYTE)
    monkeypatch.setattr(workspace, "_kept_bytes", MEGABYTE)
    cache.clear()
    workspace._idle.clear()


def kept_by(call, count):
    """The bytes that some distinct calls leave behind, with no help from the garbage collector for arrays."""
    call(0)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for number in range(1, count):
            call(number)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        return sum(trace.size for trace in arrays.traces)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_calls_share_one_arena():
    image = np.ones((1, 40, 60, 3), "f")
    for size in range(20, 26):
        ops.resize(image, (size, size), antialias=True)
    assert len(workspace._idle) == 1 and workspace.nbytes > 0


def test_a_huge_call_gives_its_arena_back():
    image = np.ones((1, 700, 700, 3), "f")
    for _ in range(3):  # the first call plans, and the others take the short way
        np.testing.assert_allclose(ops.resize(image, (600, 600), antialias=True), 1, rtol=1e-5)
        assert workspace.nbytes <= MEGABYTE


@pytest.mark.parametrize("width", [120, 600], ids=["cached", "too large to cache"])
def test_weights_count(width):
    x = np.ones((1, width), "f")
    assert kept_by(lambda n: ops.fully_connected(x, np.full((width, width), n + 1, "f")), 40) < 2 * MEGABYTE


def test_tables_count():
    assert kept_by(lambda n: ops.resize(np.ones((1, 1, 50 + n, 1), "f"), (1, 20_000)), 30) < 2 * MEGABYTE


def test_scales_count():
    data = np.ones(50_000, np.int8)

    def call(number):
        scales = lw.Quantization(np.full(data.size, number + 1.0), axis=0)
        ops.convert(lw.Quantized(data, scales), "float32", backends=["reference"])
        if number == 29:
            gc.collect()  # a graph's types are in its cycles

    assert kept_by(call, 30) < 2 * MEGABYTE


def test_threads_that_keep_emptying_the_cache():
    def call(number):
        x = np.arange(number, dtype="f")
        return np.array_equal(ops.add(x, x), 2 * x) and np.array_equal(ops.negative(x), -x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, [*range(2, 80)] * 2))
    assert 0 < cache.nbytes <= MEGABYTE
