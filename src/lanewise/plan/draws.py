"""The host's side of random numbers: the state that it gives a plan so that each run draws new ones.

A node's numbers are a function of its `Stream`: a seed, the run's number, and how often the node has drawn in that run.
Those are words of the frame. The host sets them before a run, and the plan counts the draws.
"""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from lanewise.plan.format import STATUS_BITS, Draw, Header, Status, Stream


class Series:
    """Numbers the runs of one runtime. A run that fails returns its number, so that a retry draws the same."""

    def __init__(self) -> None:
        self._numbers, self._unused = itertools.count(), list[int]()

    def take(self) -> int:
        try:
            return self._unused.pop()
        except IndexError:
            return next(self._numbers)

    def give_back(self, number: int) -> None:
        self._unused.append(number)

    @contextmanager
    def run(self) -> Iterator[None]:
        """All the plans and nodes that Python calls in this body are parts of one run."""
        if self.interpreted_run():
            yield
            return
        run = InterpretedRun(self, self.take(), Counter())
        token = current_run.set(run)
        try:
            yield
        except BaseException:
            self.give_back(run.number)
            raise
        finally:
            current_run.reset(token)

    def interpreted_run(self) -> InterpretedRun | None:
        """The current run, if it belongs to this series. A custom operator may run another runtime."""
        run = current_run.get(None)
        return run if run and run.series is self else None


class InterpretedRun(NamedTuple):
    series: Series
    number: int
    counts: Counter[Hashable]
    """How often each node has drawn, over the iterations of a loop that Python runs."""


current_run: ContextVar[InterpretedRun] = ContextVar("current_run")


def fresh_seed() -> int:
    """A seed from the operating system, since the child of a fork would repeat a generator that was kept."""
    return int.from_bytes(os.urandom(8), signed=True)


def walk_drawing(
    walk: Callable[..., int], draws: Sequence[Draw], series: Series, frame: np.ndarray[Any, Any], *arguments: Any
) -> int:
    """Call the walker on a plan that has `draws`."""
    run = series.interpreted_run()
    if not frame[Header.RESUME]:
        number = run.number if run else series.take()
        for name, at, is_seeded in draws:
            frame[at + Stream.RUN], frame[at + Stream.COUNT] = number, run.counts[name] if run else 0
            if not is_seeded:
                frame[at + Stream.SEED] = fresh_seed()
    status = walk(frame, *arguments)
    if run and status == Status.DONE:
        for name, at, _ in draws:
            run.counts[name] = max(run.counts[name], int(frame[at + Stream.COUNT]))  # nodes may share a name
    elif not run and status % (1 << STATUS_BITS) in (Status.FAILED, Status.WRONG_INPUTS):
        series.give_back(int(frame[draws[0].word + Stream.RUN]))
    return status
