"""A native back end that crashes or complains when a kernel strays outside its memory, or reads what nobody wrote.

It runs each plan three times, and the results must have the same bits:

- Twice *apart*, a step at a time. Every input, output, constant, tensor of the arena and thread's scratch then has
  pages of its own, between unreadable ones, and touches first the one before it and then the one after. The scratch
  is as large as that step asked for, and is filled with NaN again for each step.
- Once as planned, in an arena that is full of NaN and ends at an unreadable page.
"""

import functools
import mmap
from collections import Counter, defaultdict

import numpy as np

from lanewise.backends.host import Plan
from lanewise.backends.native import table, walker
from lanewise.backends.native.arguments import addresses_of
from lanewise.backends.native.backend import NativeBackend, NativeProgram
from lanewise.backends.native.buffers import ARENA, CONSTANTS, FIRST_ARRAY
from lanewise.graph.dims import round_up
from lanewise.plan.threads import pool
from lanewise.simd.memory import CACHE_LINE, Pointer
from tests.buffers import MARKER, POISON, between_fences

met = Counter()
"""The steps that have run between guard pages, by their kernel's generator."""

_KEPT_BYTES = 1 << 20
_idle = defaultdict(list)


class _Pages:
    """Lends memory that touches an unreadable page on one side. Mapping is slow, so small pieces are used again."""

    def __init__(self, side):
        self._side, self._lent = side, []

    def rows(self, count, size, filler=POISON):
        room = mmap.PAGESIZE << (max(size - 1, 0) // mmap.PAGESIZE).bit_length()
        rows = _idle[count, room].pop() if _idle[count, room] else between_fences(room, count)
        inside = slice(0, size) if self._side == "start" else slice(room - size, room)
        beside = rows[:, size : size + 256] if self._side == "start" else rows[:, : room - size][:, -256:]
        rows[:, inside], beside[...] = filler, POISON
        self._lent.append((rows, beside))
        return rows[:, inside], rows.ctypes.data + inside.start

    def take(self, size, filler=POISON):
        rows, address = self.rows(1, size, filler)
        return rows[0], address

    def copy(self, array):
        memory, address = self.take(array.nbytes)
        memory[:] = _bytes(array)
        return memory, address

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for rows, beside in self._lent:
            assert kind or (beside == POISON).all(), "a kernel wrote beside its memory"
            if rows.nbytes <= _KEPT_BYTES:
                _idle[rows.shape].append(rows)


def _bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class _GuardedPlan:
    def __init__(self, steps, inputs, arrays, resources, target):
        self._steps, self._inputs, self._target = steps, inputs, target
        self.planned = table.Table(steps, arrays, resources, target)
        self._kernels = addresses_of([step.code for step in steps], target)
        pointers = (word for step in steps for word in step.block if isinstance(word, Pointer))
        roots = dict.fromkeys(pointer.base.locate()[0] for pointer in pointers)
        self._buffers = [root for root in roots if root.base in (CONSTANTS, ARENA)]
        self._layout = object.__new__(table.Layout)
        vars(self._layout).update(_arrays=arrays, tensor_bytes=0, scratch_bytes=0)

    def run(self, *arrays):
        dense = all(array.flags.c_contiguous for array in arrays)
        apart = {side: self._run_apart(arrays, side) for side in ("start", "end") if dense}
        with _Pages("end") as pages:
            idle = self.planned._workspace._idle
            idle.append(pages.take(round_up(self.planned._arena_bytes, CACHE_LINE))[0])
            try:
                self.planned.run(*arrays)
            finally:
                idle.pop()
        for side, results in apart.items():
            for number, (result, array) in enumerate(zip(results, arrays[self._inputs :], strict=True)):
                assert result == array.tobytes(), f"output {number} differs with the guard pages at the {side}"

    def _run_apart(self, arrays, side):
        threads, run = self.planned.threads, self.planned._run
        with _Pages(side) as pages:
            inputs = [pages.copy(array)[0] for array in arrays[: self._inputs]]
            outputs = [pages.take(array.nbytes, MARKER)[0] for array in arrays[self._inputs :]]
            constants = {root: pages.copy(root.data) for root in self._buffers if root.data is not None}
            places = {root: (constants.get(root) or pages.take(root.size))[1] for root in self._buffers}
            bases, origin = pages.take((FIRST_ARRAY + len(arrays)) * 8)
            words = self._words(places, threads)
            tasks = words[len(walker.Header) + walker.Record.TASKS :: len(walker.Record)][: len(self._steps)]
            for number, step in enumerate(self._steps):
                met[step.code.generator] += 1
                if not step.tasks:
                    continue
                tasks[:], tasks[number] = 0, step.tasks
                scratch, address = pages.rows(threads, step.scratch_bytes)
                words[walker.Header.SCRATCH], words[walker.Header.SCRATCH_STRIDE] = address - origin, scratch.strides[0]
                if threads > 1:
                    pool.wake(threads, self._target)
                if run(words, pool.board, bases, *inputs, *outputs):
                    break
            read = [*zip(inputs, arrays, strict=False), *((copy, root.data) for root, (copy, _) in constants.items())]
            assert all(copy.tobytes() == array.tobytes() for copy, array in read), "an input or a constant was written"
            return [output.tobytes() for output in outputs]

    def _words(self, places, threads):
        """The table in which each tensor of the arena is known by its address, as constants are."""
        moved = [root for root in self._buffers if root.base == ARENA]
        for root in moved:
            root.base = CONSTANTS
        words = self._layout.words(self._steps, self._kernels, places.__getitem__, threads)
        for root in moved:
            root.base = ARENA
        return np.array(words, np.int64)


class _GuardedProgram(NativeProgram):
    def plan(self, shapes, resources):
        inputs, outputs = len(self._segment.inputs), len(self._segment.outputs)
        steps = self.lower(shapes, resources.threads)[0].steps
        plan = _GuardedPlan(steps, inputs, inputs + outputs, resources, self._target)
        return Plan(plan.run, plan.planned.tensor_bytes)


class GuardedBackend(NativeBackend):
    def prepare(self, segment):
        return _GuardedProgram(segment, self.target, self.barred)


@functools.cache
def guarded(target):
    return GuardedBackend(target)
