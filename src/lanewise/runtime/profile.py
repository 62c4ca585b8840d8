"""Where the time of a run goes, by node."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lanewise.backends.host import Timing
from lanewise.graph.declared import FixedShape
from lanewise.graph.graph import Node, Value
from lanewise.graph.operation import Movement
from lanewise.graph.shapes import element_count

T = TypeVar("T")


@dataclass(frozen=True)
class NodeProfile:
    """One node of the optimized graph, with the nodes that were `fused` into its kernels."""

    node: Node
    fused: tuple[Node, ...]
    backend: str
    kernel: str
    """The kernels that it ran, "view" if it needed none, or "control_flow" for a branch or loop."""
    start: float
    """Seconds from the start of the run."""
    seconds: float
    flops: int
    """Two for each multiply-add of the plain algorithm, and one for each element of other arithmetic."""
    bytes: int
    """Of the operands, weights and results, each counted once."""

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


class Profile(list[NodeProfile]):
    """The rows of a profile, in running order. Their times and `overhead_seconds` add up to `seconds`."""

    seconds: float = 0.0
    """The time of a whole run in which no node is timed."""
    overhead_seconds: float = 0.0
    """The time outside the nodes: Python, checking inputs, computing sizes and allocating outputs."""


def measure(plain_run: Callable[[], object], timed_run: Callable[[], object], log: list[Timing], runs: int) -> Profile:
    """Profile a model, given a function that runs it as usual and one that also logs each node's time.

    The two alternate, so that a busy machine slows them alike.
    """
    timed_run()
    whole_seconds, logs = [], []
    for _ in range(runs):
        log.clear()
        plain_run()  # wakes the threads and refills the caches, after the Python that wrote the log
        start = time.perf_counter()
        plain_run()
        whole_seconds.append(time.perf_counter() - start)
        timed_run()
        logs.append(log.copy())
    return summarize(logs, whole_seconds)


def summarize(logs: Sequence[Sequence[Timing]], whole_seconds: Sequence[float]) -> Profile:
    """Average the fastest quarter of the runs, which other programs disturbed least. Unlike medians, averages add up.

    Reading the clock can slow the nodes, so their times are scaled down if they exceed the whole run's.
    """
    fastest = _first_quarter(sorted(logs, key=lambda log: sum(timing.seconds for timing in log)))
    seconds: defaultdict[Node, float] = defaultdict(float)
    last_timings: dict[Node, list[Timing]] = {}
    for log in fastest:
        for node, timings in _by_node(log).items():
            seconds[node] += sum(timing.seconds for timing in timings) / len(fastest)
            last_timings[node] = timings
    profile = Profile()
    profile.seconds = statistics.fmean(_first_quarter(sorted(whole_seconds)))
    in_nodes = sum(seconds.values())
    scale = profile.seconds / in_nodes if in_nodes > profile.seconds else 1.0
    start = 0.0
    for node, timings in last_timings.items():
        profile.append(_row(timings, start, seconds[node] * scale))
        start += profile[-1].seconds
    profile.overhead_seconds = max(profile.seconds - in_nodes, 0.0)
    return profile


def _first_quarter(ordered: Sequence[T]) -> Sequence[T]:
    return ordered[: math.ceil(len(ordered) / 4)]


def _by_node(log: Sequence[Timing]) -> dict[Node, list[Timing]]:
    """One run's timings by their first node. A node in a loop that Python runs has one for each iteration."""
    grouped: dict[Node, list[Timing]] = {}
    for timing in log:
        grouped.setdefault(timing.nodes[0], []).append(timing)
    return grouped


def _row(timings: Sequence[Timing], start: float, seconds: float) -> NodeProfile:
    nodes, backend, kernel = timings[0][:3]
    flops = moved = 0
    if not nodes[0].attributes.graphs:  # the nodes inside control flow have rows of their own
        flops = sum(count_flops(node, timing.shapes) * timing.iterations for timing in timings for node in nodes)
        if kernel != "view":
            moved = sum(_count_bytes(nodes, timing.shapes) * timing.iterations for timing in timings)
    return NodeProfile(nodes[0], tuple(nodes[1:]), backend, kernel, start, seconds, flops, moved)


def _count_bytes(nodes: Sequence[Node], shapes: Mapping[Value, FixedShape]) -> int:
    """The bytes that enter and leave a group of fused nodes."""
    read = {value for node in nodes for value in node.inputs}
    written = {value for node in nodes for value in node.outputs}
    bits = {value: element_count(shapes[value]) * value.dtype.bits for value in read ^ written}
    if nodes[0].op in _GATHERS:
        bits[nodes[0].inputs[0]] = max(bits[value] for value in written - read)
    return sum(bits.values()) // 8


def count_flops(node: Node, shapes: Mapping[Value, FixedShape]) -> int:
    """A node's arithmetic operations, as `NodeProfile.flops` counts them."""
    inputs, result = [shapes[value] for value in node.inputs], shapes[node.outputs[0]]
    if multiply_adds := _MULTIPLY_ADDS.get(node.op):
        return 2 * int(multiply_adds(node, inputs, result))
    if isinstance(node.attributes, Movement):
        return 0
    return int(max(math.prod(shape) for shape in (result, *inputs[:1])))


def _weighted(_: Node, inputs: list[FixedShape], result: FixedShape) -> int:
    return math.prod(result[:-1]) * math.prod(inputs[1])


def _transposed(_: Node, inputs: list[FixedShape], result: FixedShape) -> int:
    return math.prod(inputs[0][:-1]) * math.prod(inputs[1])


def _attention(node: Node, inputs: list[FixedShape], result: FixedShape) -> int:
    keys: int = node.attributes.ordered(inputs[1])[2]
    return (math.prod(inputs[0]) + math.prod(result)) * keys


def _recurrent(node: Node, inputs: list[FixedShape], result: FixedShape) -> int:
    from lanewise.operators.recurrent import MATRICES

    given = node.attributes.named(inputs)
    return math.prod(inputs[0][:-1]) * sum(math.prod(given[name]) for name in MATRICES if name in given)


_MULTIPLY_ADDS: dict[str, Callable[[Node, list[FixedShape], FixedShape], int]] = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d", "fully_connected"), _weighted),
    **dict.fromkeys(("lstm", "gru", "rnn"), _recurrent),
    "conv_transpose2d": _transposed,
    "matmul": lambda _, inputs, result: math.prod(result) * inputs[0][-1],
    "attention": _attention,
}
_GATHERS = frozenset({"take", "take_along_axis", "gather_nd", "slice", "strided_slice"})
"""Operators that read only as much of their first operand as they write."""
