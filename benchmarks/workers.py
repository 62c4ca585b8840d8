"""An engine in a process of its own, so that engines share no thread pool, allocator or floating-point mode."""

from __future__ import annotations

import multiprocessing
import operator
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.engines import Arrays, Engine, Run

SETTLING_SECONDS = 0.05
"""Thread pools spin for a while after a run, which would slow the next engine."""
_LEAST_RUNS = 3

Key = TypeVar("Key")

_session: tuple[Run, Arrays]
"""In a worker's process: its engine and inputs."""


class Worker:
    def __init__(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def open(self, engine: Engine, model: Path, threads: int, inputs: Arrays) -> Arrays:
        """Load the model, and give its outputs."""
        return self._process.submit(_open, engine, model, threads, inputs).result()

    def measure(self, seconds: float) -> float:
        """The median time of the runs that fit in `seconds`."""
        return self._process.submit(_measure, seconds).result()

    def close(self) -> None:
        self._process.shutdown()


def _open(engine: Engine, model: Path, threads: int, inputs: Arrays) -> Arrays:
    global _session
    run = engine.open(model, threads)
    _session = run, inputs
    return run(inputs)


def _measure(seconds: float) -> float:
    run, inputs = _session
    run(inputs)  # the engine before this one has emptied the caches
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < _LEAST_RUNS:
        run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_in_turns(
    workers: Mapping[Key, Worker], rounds: int, seconds: float, settling: float = SETTLING_SECONDS
) -> dict[Key, float]:
    """Each worker's time, over rounds in which they take turns, in the opposite order every other round.

    The first has its median. The others have that times the median of their ratios to it within a round, which a
    machine that drifts does not disturb.
    """
    times: dict[Key, list[float]] = {key: [] for key in workers}
    for turn in range(rounds):
        for key in reversed(list(workers)) if turn % 2 else workers:
            time.sleep(settling)
            times[key].append(workers[key].measure(seconds))
    first = next(iter(times.values()), [])
    return {
        key: statistics.median(first) * statistics.median(map(operator.truediv, own, first))
        for key, own in times.items()
    }
