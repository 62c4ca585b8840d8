"""The native back end's side of the protocol."""

from __future__ import annotations

from lanewise import limits, settings
from lanewise.backends.host import HostBackend, Plan, Program, Resources, Segment
from lanewise.backends.native import walker
from lanewise.backends.native.arguments import Code
from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.chains import add_chain, find_chains
from lanewise.backends.native.fusion import Fusion, Group
from lanewise.backends.native.lowering import lowering_for, quickest_lowering
from lanewise.backends.native.lowering.base import WINOGRAD, Lowering
from lanewise.backends.native.pitches import plan_pitches
from lanewise.backends.native.repeats import Originals, Repeats
from lanewise.backends.native.steps import Steps
from lanewise.backends.native.table import Table
from lanewise.backends.native.timing import timed_plan
from lanewise.backends.protocol import Support
from lanewise.errors import InvalidParameterError
from lanewise.graph.graph import Node, Value, consumers
from lanewise.graph.inference import Shapes
from lanewise.simd import host, targets


class NativeBackend(HostBackend):
    name = "native"

    barred: tuple[str, ...] = ()
    """Rival lowerings that it must not choose."""

    def __init__(self, target: targets.Target | None = None) -> None:
        self.target = target or host.current()

    def without_winograd(self) -> NativeBackend:
        other = object.__new__(type(self))  # `copy` would go through `__reduce__`, and lose the target
        vars(other).update(vars(self), barred=(WINOGRAD,))
        return other

    def __reduce__(self) -> tuple[type[NativeBackend], tuple[()]]:
        return NativeBackend, ()  # for the CPU that it arrives on

    @property
    def obstacle(self) -> str:
        return host.obstacle()

    def supports(self, node: Node) -> Support:
        if not isinstance(node, Node):
            raise InvalidParameterError(f"expected one of a graph's nodes, not {node!r}")
        if self.obstacle:
            return Support(self.obstacle)
        if node.op == "custom":
            return Support(f"{node.attributes.name} is a custom operator, which runs in Python")
        if node.attributes.is_dynamic:
            return Support("the shape of its result depends on the data")
        lowering = lowering_for(node)
        return Support(lowering.refusal(node) if lowering else f"there is no kernel for {node.op}")

    def prepare(self, segment: Segment) -> Program:
        return NativeProgram(segment, self.target, self.barred)


class NativeProgram:
    def __init__(self, segment: Segment, target: targets.Target, barred: tuple[str, ...] = ()) -> None:
        self._segment, self._target = segment, target
        stored = [(v.constant, v.dtype.bits) for v in consumers(segment.nodes) if v.constant is not None]
        limits.check_room(sum(data.size * bits for data, bits in stored) // 8, "the weights")
        weights = sum(data.nbytes for data, _ in stored)
        self._constants = Constants(weights + weights // 8)
        self._lowerings: dict[Node, Lowering] = {}
        self.reads: list[Value] = []
        for node in segment.nodes:
            self._lowerings[node] = lowering = self._lowering(node, barred)
            self.reads += lowering.operands
        self._fusion = Fusion(segment, absorbs_padding=target.masked_bits <= 32)
        self._repeats = Repeats(self._lowerings)

    def _lowering(self, node: Node, barred: tuple[str, ...]) -> Lowering:
        """Choosing and packing each look at the weights, which are held meanwhile so that they are read once."""
        held = [value.data for value in node.inputs]
        lowering = quickest_lowering(node, self._target, barred)(node, self._constants, self._target)
        del held
        return lowering

    def lower(self, shapes: Shapes, threads: int) -> tuple[Steps, list[Group]]:
        # No lock: a child forked while another thread held one could never plan.
        steps = Steps(self._segment, shapes, self._constants, self._target, threads)
        groups = self._fusion.groups(shapes, lambda head, node: self._lowerings[head].takes(node, shapes))
        plan_pitches(self._segment, steps, groups, self._lowerings)
        chains = {
            chain[0].group.nodes[0]: chain for chain in find_chains(self._segment, steps, groups, self._lowerings)
        }
        waiting, lowered, originals = groups[::-1], list[Group](), Originals()
        while waiting:
            if chain := chains.get(waiting[-1].nodes[0]):
                add_chain(steps, chain, self._lowerings)
                lowered.append(Group([node for _ in chain for node in waiting.pop().nodes], {}))
            else:
                lowered.append(waiting.pop())
                self._repeats.lower(steps, lowered[-1], originals)
        if len(steps.steps) > limits.MAX_KERNELS:
            kernels = {(step.kernel, step.code.key) for step in steps.steps if isinstance(step.code, Code)}
            limits.check_count(len(kernels), limits.MAX_KERNELS, "different kernels")
        return steps, lowered

    def plan(self, shapes: Shapes, resources: Resources) -> Plan:
        if resources.threads > 1:  # now, rather than in the middle of the first run that is large enough to share
            walker.serve_function(self._target)
        steps, groups = self.lower(shapes, resources.threads)
        arrays = len(self._segment.inputs) + len(self._segment.outputs)
        if resources.log is not None:
            return timed_plan(steps, groups, arrays, resources, resources.log)
        table = Table(steps.steps, arrays, resources, self._target)
        if settings.debug_level() >= 2:
            lines = [f"  {step.kernel:16}{step.tasks:7} tasks  {step.node}" for step in table.steps]
            settings.debug("\n".join([f"plan on {table.threads} thread(s), {table.tensor_bytes:,} bytes", *lines]))
        return Plan(table.run, table.tensor_bytes)
