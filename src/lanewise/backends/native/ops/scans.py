"""Running sums and products down the middle axis of (outer, length, inner). A task is one strip of columns."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.instructions import compute_type
from lanewise.backends.native.elementwise.nests import Cut, cut, whole
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_one
from lanewise.operators import scans as scans_operators
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span
from lanewise.simd.types import Type

_STRIP = 64


class ScanArgs(NamedTuple):
    source: Operand
    result: Operand
    compute: Type
    length: Word
    columns: Cut
    multiplies: bool
    exclusive: bool
    reverse: bool


def scan(k: Kernel, work: Work, s: ScanArgs) -> None:
    for task in k.loop(work.first, work.stop):
        top = task // s.columns.blocks * s.length
        for start, lanes in k.tiles(*s.columns.part(task % s.columns.blocks), k.target.lanes(s.compute)):
            total = k.variable(k.constant(int(s.multiplies), s.compute, lanes))
            span = Span(start, lanes)
            for step in k.loop(0, s.length):
                row = top + (s.length - 1 - step if s.reverse else step)
                before = total.value
                x = s.source.load(row, span, s.compute)
                total.value = before * x if s.multiplies else before + x
                s.result.store(row, span, before if s.exclusive else total.value)


@lowers(scans_operators.Cumulative)
class Cumulative(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        result = steps.tensor(self.node.outputs[0])
        how = self.attributes
        outer, length, inner = how.scan_shape(x.shape)
        columns, pitch = (whole(1), 1) if is_one(inner) else (cut(inner, _STRIP), passed(inner))
        source, destination = (operand_of(tensor, pitch) for tensor in (x, result))
        compute, multiplies = compute_type(self.node), how.op == "cumprod"
        args = ScanArgs(source, destination, compute, passed(length), columns, multiplies, how.exclusive, how.reverse)
        cycles = outer * length * ceil_divide(inner, self.lanes) * 4
        steps.add(scan, args, tasks=outer * ceil_divide(inner, _STRIP), cycles=cycles)
