"""A checked tensor is a view of the one that was given, after a step that reads the condition."""

from __future__ import annotations

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.assertions import Flags, require_all
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.movement import Reshape
from lanewise.backends.native.steps import Steps
from lanewise.operators import assertions as assertions_operators


@lowers(assertions_operators.Require)
class Require(Reshape):
    def lower(self, steps: Steps, group: Group) -> None:
        condition = steps.tensor(self.node.inputs[1])
        flags = Flags(condition.raw, passed(condition.size))
        tasks = int(condition.size > 0)
        steps.add(require_all, flags, tasks=tasks, cycles=condition.size, failure=self.attributes.message)
        super().lower(steps, group)


from lanewise.backends.native.ops import movement  # noqa: E402, F401  TEMPORARY: registers them
