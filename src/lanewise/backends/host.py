"""Back ends that work on the caller's own arrays.

The public protocol binds nodes to tensors of one shape. Following shapes, sharing weights between threads and
avoiding copies take two more stages, which are what a runtime drives:

- a `Program` is some nodes, with their weights ready;
- an `Executable` is a program for the sizes that its inputs may have, with threads and a workspace. It serves any
  arrays, and many callers at once.

`HostBackend` derives the public protocol from these, and `copying` derives these from the public protocol.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lanewise import limits
from lanewise.backends.protocol import Backend, Bindings, Tensor, Workload
from lanewise.errors import InvalidParameterError, UnsupportedError
from lanewise.graph.declared import DeclaredShape, FixedShape, is_complete
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value, consumers, free_inputs
from lanewise.graph.inference import Shapes
from lanewise.graph.lazy import elements
from lanewise.graph.shapes import as_declared, element_count
from lanewise.graph.tensors import TensorType, cast_within_kind
from lanewise.plan.executable import Executable, Resources, Symbols
from lanewise.plan.outcomes import Measures
from lanewise.plan.workspace import Workspace, allocate


class Segment(NamedTuple):
    """Nodes in running order, with the values that enter and leave them."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @classmethod
    def of(cls, graph: Graph) -> Segment:
        return cls(graph.nodes, list(graph.inputs.values()), list(graph.outputs.values()))


class Timing(NamedTuple):
    """Some nodes that ran as one, in a run that is being profiled."""

    nodes: Sequence[Node]
    backend: str
    kernel: str
    seconds: float
    shapes: Mapping[Value, FixedShape]
    iterations: int = 1
    """How many times the nodes ran within `seconds`."""


def record(
    resources: Resources, nodes: Sequence[Node], backend: str, start: float, shapes: Mapping[Value, FixedShape]
) -> None:
    """Log work in Python that began at this `time.perf_counter` and has just ended."""
    if resources.log is not None:
        resources.log.append(Timing(nodes, backend, "python", time.perf_counter() - start, shapes))


class Program(Protocol):
    makes_plans: bool
    """Whether an executable is for inputs of given ranks, and checks all their sizes by itself."""

    def executable(
        self, declared: Sequence[DeclaredShape], resources: Resources, pitches: Mapping[Value, int] | None = None
    ) -> Executable:
        """Make an executable for inputs of these shapes. `pitches` has the row strides, in elements, of the inputs and
        the outputs that are slices of wider arrays."""


class PythonExecutable(ABC):
    """The base class of executables that compute their results in Python, as new arrays."""

    nbytes = 0

    def __init__(self, segment: Segment, resources: Resources) -> None:
        self.segment, self.resources = segment, resources

    @abstractmethod
    def call(self, inputs: Sequence[Array], symbols: Symbols) -> list[Array]: ...

    def results(self, inputs: Sequence[Array], given: Sequence[Array | None] = ()) -> list[Array]:
        return self.call(inputs, {})

    def run(self, *arrays: Array) -> None:
        inputs = len(self.segment.inputs)
        results = self.results([np.asarray(array, order="C") for array in arrays[:inputs]])
        pairs = list(zip(arrays[inputs:], results, strict=True))
        for number, (buffer, result) in enumerate(pairs):
            if result.shape != buffer.shape:
                raise InvalidParameterError(f"output {number} has the shape {result.shape}, not {buffer.shape}")
        for buffer, result in pairs:
            buffer[...] = result

    def measure(self, shapes: Sequence[FixedShape], symbols: Symbols | None = None) -> Measures:
        known = self.shapes(shapes, symbols or {})
        outputs = [known[value] and as_declared(known[value]) for value in self.segment.outputs]
        pairs = zip(outputs, self.segment.outputs, strict=True)
        with self.resources.budget():
            limits.charge(sum(element_count(s) * v.dtype.itemsize for s, v in pairs if is_complete(s)), "the outputs")
            return Measures(outputs, self.prepare_for(known))

    def shapes(self, given: Sequence[FixedShape], symbols: Symbols) -> Shapes:
        """Every value's shape, as far as the `given` shapes of the inputs decide it."""
        shapes = Shapes()
        shapes.symbols.update(symbols)
        for value, shape in zip(self.segment.inputs, given, strict=True):
            shapes.give(value, shape)
        shapes.infer(self.segment.nodes)
        return shapes

    def prepare_for(self, shapes: Shapes) -> int:
        """Prepare and check for runs with these shapes. Returns the size of their arena in bytes."""
        return 0


def hold_constants(values: Iterable[Value]) -> list[Array]:
    """The data of the constants among `values`. While the caller holds it, nothing reads the model's file for them."""
    constants = {value: value.constant for value in values if value.constant is not None}
    limits.charge(sum(data.nbytes for data in constants.values()), "the constants")
    return list(map(elements, constants.values()))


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


@dataclass(eq=False, repr=False)
class HostWorkload:
    executable: Executable
    arrays: list[Array]

    def execute(self) -> None:
        self.executable.run(*self.arrays)


class HostBackend(Backend):
    runs_control_flow = False
    """Whether the back end runs branches and loops itself, if it supports every node of their subgraphs."""

    @property
    def unavailable_reason(self) -> str:
        """Why this back end can run nothing in this process, if it cannot."""
        return ""

    def without_winograd(self) -> HostBackend:
        """The same back end, with direct convolution in place of Winograd's."""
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
        readers = consumers(nodes)
        produced = dict.fromkeys(value for node in nodes for value in node.outputs)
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
        shapes = Shapes.of(nodes, {value: tensor.array.shape for value, tensor in reads.items()})
        if shapes.parameters:
            raise InvalidParameterError("an attribute depends on the size of an input that was not given")
        tensors = [*reads.values(), *writes.values()]
        for value, tensor in writes.items():
            if value not in produced or tensors.count(tensor) > 1:
                raise InvalidParameterError(f"the output {value!r} must be a node's result, with a tensor of its own")
            if tensor.array.shape != shapes[value]:
                raise InvalidParameterError(f"{value!r} needs a tensor of {shapes[value]}, not {tensor.array.shape}")
        program = self.prepare(Segment(tuple(nodes), list(reads), list(writes)))
        executable = program.executable([shapes[value] for value in reads], Resources(1, Workspace()))
        return HostWorkload(executable, [tensor.array for tensor in tensors])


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
