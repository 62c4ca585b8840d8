"""Tensors that follow from sizes: constants where those are fixed, and otherwise written by a kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import define_as
from lanewise.backends.native.elementwise.nests import (
    Cut,
    cut,
)
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.layout import Movement
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import (
    Size,
)
from lanewise.graph.reals import Real, float32_bits, real
from lanewise.operators import sources
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, spans
from lanewise.simd.numbers import truncate
from lanewise.simd.primitives import bitcast, cast
from lanewise.simd.types import f64, i32, i64

_TASK_ELEMENTS = 2048


class Progression(NamedTuple):
    start: Word
    step: Word


class NumbersArgs(NamedTuple):
    numbers: Pointer | Progression
    """A table of int64, or a rule for them."""
    destination: Pointer
    dtype: str
    elements: Cut


def write_numbers(k: Kernel, work: Work, args: NumbersArgs) -> None:
    """Store integers in another type, as NumPy's `astype` does. A task is a block of them."""
    numbers, type = args.numbers, args.destination.type
    for task in k.loop(work.first, work.stop):
        first, count = args.elements.part(task)
        for span in spans(k, count, k.target.lanes(i64), start=first):
            if isinstance(numbers, Progression):
                number = (k.vector(range(span.lanes), i64) + span.start) * numbers.step + numbers.start
            else:
                number = numbers[span]
            if args.dtype == "bool":
                args.destination[span] = cast(number.differs(0), type)
            elif args.dtype == "float64":
                args.destination[span] = bitcast(cast(number, f64), type)
            else:
                args.destination[span] = truncate(number, type)


def _add_numbers(steps: Steps, numbers: Pointer | Progression, result: Tensor, dtype: str) -> None:
    args = NumbersArgs(numbers, result.pointer, dtype, cut(result.size, _TASK_ELEMENTS))
    steps.add(write_numbers, args, tasks=args.elements.blocks, cycles=result.size)


def int32_range(steps: Steps, count: Size) -> Pointer:
    """The numbers from 0 up to `count`, for a kernel to read."""
    if isinstance(count, int):
        limits.check_room(count * i32.size, "a table")
        return steps.table(np.arange(count, dtype=np.int32), i32)
    numbers = steps.temporary((count,), i32)
    _add_numbers(steps, Progression(0, 1), numbers, "int32")
    return numbers.pointer


@lowers(sources.Source)
class Source(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        source, (result,) = self.attributes, self.node.outputs
        if not source.is_symbolic:
            type = steps.raw_type(result)
            define_as(steps, result, steps.table(source.evaluate().reshape(-1).view(type.name), type))
        elif isinstance(source, sources.Arange):
            numbers = Progression(passed(source.start), passed(source.step))
            _add_numbers(steps, numbers, steps.tensor(result), str(result.dtype))
        elif source.has_reals and result.dtype == "float32":
            bits = steps.tensor(result)
            _add_numbers(
                steps, steps.table(list(map(float32_bits, source.sizes))), Tensor(bits.raw, bits.shape), "uint32"
            )
        elif source.has_reals:
            words = [x if isinstance(x, Real) else np.float64(x).view(np.int64).item() for x in map(real, source.sizes)]
            define_as(steps, result, steps.table(words))
        elif result.dtype == "int64":
            define_as(steps, result, steps.table(source.sizes))
        else:
            _add_numbers(steps, steps.table(source.sizes), steps.tensor(result), str(result.dtype))
