"""Running sums and products."""

from __future__ import annotations

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.instructions import compute_type
from lanewise.backends.native.elementwise.nests import cut, whole
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.scan import Scan, scan
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_one
from lanewise.operators import scans as scans_operators

_STRIP = 64


@lowers(scans_operators.Cumulative)
class Cumulative(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x, result, how = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0]), self.attributes
        outer, length, inner = how.lines(x.shape)
        columns, pitch = (whole(1), 1) if is_one(inner) else (cut(inner, _STRIP), passed(inner))
        source, destination = (operand_of(tensor, pitch) for tensor in (x, result))
        compute, multiplies = compute_type(self.node), how.op == "cumprod"
        tree = Scan(source, destination, compute, passed(length), columns, multiplies, how.exclusive, how.reverse)
        cycles = outer * length * ceil_divide(inner, self.lanes) * 4
        steps.add(scan, tree, tasks=outer * ceil_divide(inner, _STRIP), cycles=cycles)
