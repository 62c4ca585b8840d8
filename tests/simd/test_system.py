from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lanewise.simd import system, targets
from lanewise.simd.types import f32, i64
from tests.simd.harness import build


@pytest.mark.skipif(targets.HOST_FAMILY != "x86", reason="only x86 flushes")
def test_denormals_are_flushed_inside_and_each_outer_mode_is_restored(target):
    def body(k, x, out):
        def probe(row):
            out[2 * row] = x[0] * 2.0**-10
            out[2 * row + 1] = x[1] * 2.0**10

        probe(0)
        with system.flushing_denormals(k):
            probe(1)
            with system.ieee_mode(k):
                probe(2)
            probe(3)
        probe(4)

    x, out = np.float32([2.0**-120, 2.0**-130]), np.empty((5, 2), "f4")
    build(target, body, [f32, f32])(x, out)
    kept = [2.0**-130, 2.0**-120]
    assert out.tolist() == [kept, [0, 0], kept, [0, 0], kept]
    assert (x * np.float32([2.0**-10, 2.0**10])).tolist() == kept


def test_atomics_lose_no_update(target):
    def body(k, counters, count):
        for _ in k.loop(0, count):
            system.atomic_add(counters, k.constant(2))
            with k.repeat() as again:
                old = system.acquire(counters + 1)
                again.value = ~system.compare_and_swap(counters + 1, old, old + 1)
                system.pause(k)
        system.release(counters + 2, count)

    function, counters = build(target, body, [i64], 1), np.zeros(3, np.int64)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: function(counters, 50_000), range(3)))
    assert counters.tolist() == [300_000, 150_000, 50_000]
