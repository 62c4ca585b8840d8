"""Back ends that work on the caller's own arrays.

The public protocol binds nodes to tensors of one shape. Following shapes, sharing weights between threads and
avoiding copies take two more stages, which are what a runtime drives:

- a `Program` is some nodes, with their weights ready, for any shapes;
- a `Plan` is a program at one set of shapes, with threads and a workspace, for any arrays and many callers at once.

`HostBackend` derives the public protocol from these, and `CopyingProgram` derives these from the public protocol.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lanewise import limits
from lanewise.backends.protocol import Backend, Bindings, Tensor, Workload
from lanewise.backends.workspace import Workspace
from lanewise.errors import InvalidParameterError, UnsupportedError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node, Value, consumers, free_inputs
from lanewise.graph.inference import Shapes
from lanewise.graph.records import Record
from lanewise.graph.shapes import Shape, as_declared, element_count, is_complete
from lanewise.graph.tensors import TensorType, allocate, cast_within_kind
from lanewise.process import Turn


class Segment(NamedTuple):
    """Nodes in running order, with the values that enter and leave them."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


class Timing(NamedTuple):
    """Some nodes that ran as one, in a run that is being profiled."""

    nodes: Sequence[Node]
    backend: str
    kernel: str
    seconds: float
    shapes: Mapping[Value, Shape]


class Resources(NamedTuple):
    threads: int
    workspace: Workspace
    log: list[Timing] | None = None
    """If there is one, plans append to it as they run."""
    max_memory: int | None = None
    weight_bytes: int = 0
    """What the weights have taken of that."""

    def budget(self) -> limits.Budget:
        return limits.Budget(self.max_memory, self.weight_bytes)

    def record(self, nodes: Sequence[Node], backend: str, start: float, shapes: Mapping[Value, Shape]) -> None:
        """Log work in Python that began at this `time.perf_counter` and has just ended."""
        if self.log is not None:
            self.log.append(Timing(nodes, backend, "python", time.perf_counter() - start, shapes))


class Plan(NamedTuple):
    run: Callable[..., None]
    """Takes the input arrays and then the output arrays. It trusts them to have the planned shapes and pitches."""
    arena_bytes: int = 0
    copied_bytes: int = 0
    """Of the back end's own tensors, which the arrays are copied to and from."""


class Program(Protocol):
    @property
    def reads(self) -> Iterable[Value]:
        """The nodes' inputs, less the weights that it has no more use for, having packed them."""

    def plan(self, shapes: Shapes, resources: Resources) -> Plan:
        """`shapes` has every value of the segment."""


@dataclass(frozen=True, eq=False)
class HostTensor:
    type: TensorType
    array: Array

    def write(self, data: ArrayLike) -> None:
        array = cast_within_kind(data, self.type.dtype)
        if array.shape != self.array.shape:
            raise InvalidParameterError(f"the tensor has the shape {self.array.shape}, not {array.shape}")
        self.array[...] = array

    def read(self) -> Array:
        return self.array.copy()


class HostWorkload(Record):
    plan: Plan
    arrays: list[Array]

    def execute(self) -> None:
        self.plan.run(*self.arrays)


class HostBackend(Backend):
    @property
    def obstacle(self) -> str:
        """Why this back end can run nothing in this process, if it cannot."""
        return ""

    def without_winograd(self) -> HostBackend:
        """The same back end, with every convolution summed the plain way."""
        return self

    @abstractmethod
    def prepare(self, segment: Segment) -> Program:
        """Do the work that does not depend on shapes."""

    def create_tensor(self, type: TensorType) -> Tensor:
        if not isinstance(type, TensorType) or not is_complete(type.shape):
            raise InvalidParameterError(f"a tensor needs a TensorType with every size given, not {type}")
        array = allocate(type.shape, type.dtype.numpy)
        array[...] = 0
        return HostTensor(type, array)

    def create_workload(self, nodes: Sequence[Node], inputs: Bindings, outputs: Bindings) -> Workload:
        if not (isinstance(nodes, Sequence) and nodes and all(isinstance(node, Node) for node in nodes)):
            raise InvalidParameterError(f"a workload needs a list of one or more of a graph's nodes, not {nodes!r}")
        if dynamic := [node for node in nodes if node.attributes.is_dynamic]:
            raise UnsupportedError(f"{dynamic[0]}: the shape of its result depends on the data, so it has no tensor")
        if refusals := [f"{node}: {support.reason}" for node in nodes if not (support := self.supports(node))]:
            raise UnsupportedError(f"the {self.name} back end refuses {'; '.join(refusals)}")
        readers, produced = consumers(nodes), dict.fromkeys(value for node in nodes for value in node.outputs)
        reads = _bind("input", inputs, free_inputs(nodes))
        writes = _bind("output", outputs, [value for value in produced if value not in readers])
        if surplus := [value for value in reads if value.constant is not None or value in produced]:
            raise InvalidParameterError(f"{surplus[0]!r} is a constant or a node's result, so it cannot be an input")
        known = set(reads)
        for node in nodes:
            if node.outputs[0] in known:
                raise InvalidParameterError(f"{node} is listed twice")
            if missing := [value for value in node.inputs if value.constant is None and value not in known]:
                raise InvalidParameterError(f"{node} reads {missing[0]!r}, which no tensor or earlier node provides")
            known.update(node.outputs)
        shapes = Shapes(nodes, {value: tensor.array.shape for value, tensor in reads.items()})
        tensors = [*reads.values(), *writes.values()]
        for value, tensor in writes.items():
            if value not in produced or tensors.count(tensor) > 1:
                raise InvalidParameterError(f"the output {value!r} must be a node's result, with a tensor of its own")
            if tensor.array.shape != shapes[value]:
                raise InvalidParameterError(f"{value!r} needs a tensor of {shapes[value]}, not {tensor.array.shape}")
        plan = self.prepare(Segment(tuple(nodes), list(reads), list(writes))).plan(shapes, Resources(1, Workspace()))
        return HostWorkload(plan, [tensor.array for tensor in tensors])


def _bind(role: str, given: Bindings, expected: list[Value]) -> dict[Value, HostTensor]:
    if not isinstance(given, (Mapping, Sequence)):
        raise InvalidParameterError(f"the {role}s are a list of tensors or a dict of them by value, not {given!r}")
    if not isinstance(given, Mapping):
        if len(given) != len(expected):
            raise InvalidParameterError(f"the nodes have {len(expected)} {role}(s), not {len(given)}")
        given = dict(zip(expected, given, strict=True))
    bound = {}
    for value, tensor in given.items():
        if not isinstance(value, Value):
            raise InvalidParameterError(f"the keys of the {role}s must be a graph's values, not {value!r}")
        if not isinstance(tensor, HostTensor) or tensor.type.with_shape(None) != value.type.with_shape(None):
            found = getattr(tensor, "type", type(tensor).__name__)
            raise InvalidParameterError(
                f"the {role} {value!r} needs a tensor of its type from create_tensor, not {found}"
            )
        bound[value] = tensor
    return bound


class CopyingProgram(Record):
    """Runs a segment on any back end, by copying into and out of its tensors."""

    backend: Backend
    segment: Segment

    @property
    def reads(self) -> Iterable[Value]:
        return consumers(self.segment.nodes)

    def plan(self, shapes: Shapes, resources: Resources) -> Plan:
        inputs, outputs = (
            {value: self.backend.create_tensor(value.type.with_shape(as_declared(shapes[value]))) for value in values}
            for values in (self.segment.inputs, self.segment.outputs)
        )
        workload = self.backend.create_workload(list(map(shapes.bound, self.segment.nodes)), inputs, outputs)
        turn = Turn()

        def run(*arrays: Array) -> None:
            with turn.lock:
                start = time.perf_counter()
                for tensor, array in zip(inputs.values(), arrays, strict=False):
                    tensor.write(array)
                workload.execute()
                for tensor, array in zip(outputs.values(), arrays[len(inputs) :], strict=True):
                    np.copyto(array, self._checked(tensor.read(), array))
                resources.record(self.segment.nodes, self.backend.name, start, shapes)

        copied = sum(element_count(shapes[value]) * value.dtype.itemsize for value in (*inputs, *outputs))
        return Plan(run, copied_bytes=copied)

    def _checked(self, result: object, wanted: Array) -> Array:
        """Copying would broadcast or cast a result of the wrong form into a wrong answer."""
        if not isinstance(result, (np.ndarray, np.generic)):
            found = f"a {type(result).__name__}"
        elif (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
            found = f"{result.dtype} {result.shape}"
        else:
            return np.asarray(result)
        rule = f"read must give an array of {wanted.dtype} {wanted.shape}, not {found}"
        raise InvalidParameterError(f"the {self.backend.name} back end, after {self.segment.nodes[-1]}: {rule}")
