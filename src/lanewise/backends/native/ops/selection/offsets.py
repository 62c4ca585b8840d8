"""Where each task's results start. With these, tasks fill one tensor in the same order on any number of threads."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer


class OffsetArgs(NamedTuple):
    counts: Pointer
    tasks: Word
    total: Pointer


def counts_to_offsets(k: Kernel, _: Work, a: OffsetArgs) -> None:
    total = k.variable(0)
    for task in k.loop(0, a.tasks):
        count = a.counts[task]
        a.counts[task] = total.value
        total.value += count
    a.counts[a.tasks] = a.total[0] = total.value


def add_offsets(steps: Steps, counts: Pointer, tasks: Size) -> None:
    """Turn the tasks' int64 counts into offsets, with one more for the end, and make that the size the node writes."""
    symbols = steps.shapes.written_by(steps.node)
    steps.add(counts_to_offsets, OffsetArgs(counts, passed(tasks), steps.word_of(*symbols)), tasks=1, cycles=tasks)
    steps.next_phase(symbols)
