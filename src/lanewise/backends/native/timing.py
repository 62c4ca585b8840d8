"""Timing a plan's nodes. The plan is the usual one, with a step after each group that reads the clock."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise.backends.host import Timing
from lanewise.backends.native.arguments import Work
from lanewise.backends.native.bodies import Call
from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Atom, substitute
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape
from lanewise.simd import system
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.types import address, i64

_CALIBRATIONS = 4


class Tick(NamedTuple):
    clock: Pointer
    """The address of the function that reads it, and its last reading."""
    total: Pointer
    """The nanoseconds so far, and the number of turns."""


def tick(k: Kernel, _: Work, t: Tick) -> None:
    now = system.call(t.clock.to(address)[0], result=i64)
    t.total[0], t.total[1] = t.total[0] + now - t.clock[1], t.total[1] + 1
    t.clock[1] = now


class _Row(NamedTuple):
    nodes: Sequence[Node]
    kernels: str
    shapes: Mapping[Value, Shape]
    total: Array


class Timer:
    """Lowering calls it before the first group of nodes and after each. Only one run at a time may use its plan."""

    def __init__(self, log: list[Timing]) -> None:
        # A built-in, so that no Python frame runs, in which Ctrl-C would be swallowed.
        self._read = ctypes.CFUNCTYPE(ctypes.c_int64)(time.perf_counter_ns)
        self._clock = np.array([ctypes.cast(self._read, ctypes.c_void_p).value, 0], np.int64)
        self._log, self._rows, self._calibrations = log, list[_Row](), list[Array]()

    def __call__(self, steps: Steps, nodes: Sequence[Node]) -> None:
        if not nodes:
            self._calibrations = [self._tick(steps) for _ in range(_CALIBRATIONS)]
            return
        kernels = []
        for item in reversed(steps.body):
            if isinstance(item, Call):
                if item.code.generator is tick:
                    break
                kernels.append(item.kernel)
        row = _Row(nodes, "+".join(dict.fromkeys(reversed(kernels))), steps.shapes, self._tick(steps))
        if not nodes[0].attributes.graphs:  # their nodes have rows of their own
            self._rows.append(row)

    def report(self, symbols: dict[Atom, Any]) -> None:
        """Log the run that has just ended with these values. A loop's shapes are those of its last trip."""
        overhead = min(int(total[0]) for total in self._calibrations[1:])
        for nodes, kernels, shapes, total in self._rows:
            nanoseconds, turns = total.tolist()
            if turns:
                values = (value for node in nodes for value in (*node.inputs, *node.outputs))
                own = {v: tuple(substitute(size, symbols, lambda _: 0) for size in shapes[v]) for v in values}
                seconds = max(nanoseconds - overhead * turns, 1) / 1e9 if kernels else 0.0
                self._log.append(Timing(nodes, "native", kernels or "view", seconds, own, turns))
        for total in (*self._calibrations, *(row.total for row in self._rows)):
            total[:] = 0

    def _tick(self, steps: Steps) -> Array:
        total = np.zeros(2, np.int64)
        steps.add(
            tick, Tick(*(Pointer(i64, Buffer.holding(array)) for array in (self._clock, total))), tasks=1, cycles=0
        )
        return total
