"""Operators whose converter needs what only a run can tell, such as a rank, or axes that are an input.

A converter's question raises `NeedsRun`, and the operator becomes a graph of its own during the run. The inputs that
the converter asks about are constants there, or have fixed shapes, and the compiled graph is kept for the next run
that gives the same answers.

At load, the conversion is tried on sample answers. That shows a form that no run could convert, and tests the ranks
that the file declares for the results, which may be wrong.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from lanewise.errors import Error, InvalidParameterError, LimitError, UnsupportedError
from lanewise.formats.importing.errors import blaming_the_caller, guarded, refusal
from lanewise.formats.importing.folding import ConstantFolder
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Value, add_node, adopt_constant
from lanewise.graph.lazy import view_of
from lanewise.graph.operation import Function
from lanewise.graph.quantization import Quantization
from lanewise.graph.tensors import TensorType
from lanewise.limits import MAX_RANK
from lanewise.operators.control_flow import Compile, Declared

T = TypeVar("T")

_MAX_CACHED_GRAPHS = 32
_MAX_SAMPLED = 1 << 16
"""The most elements of an input for which sample values are made up."""


class _Sample(NamedTuple):
    """Stand-ins for what only a run can tell of an input."""

    rank: int
    size: int
    counts: bool
    """Whether integers count from 0, as a permutation may. Otherwise they are all 1, as floats are."""

    def of(self, type: TensorType, need: Need) -> Hashable:
        """What `_fact` would give."""
        declared = (None,) * self.rank if type.shape is None else type.shape
        if need == Need.RANK:
            return declared, None
        shape = tuple(size if isinstance(size, int) else self.size for size in declared)
        if need == Need.SHAPE:
            return shape, None
        if (count := math.prod(shape)) > _MAX_SAMPLED:
            raise InvalidParameterError("the sample is too large")
        numbers = np.arange(count) if self.counts and not type.dtype.is_float else np.ones(count)
        return shape, numbers.astype(type.dtype.numpy).tobytes()


_SAMPLES = _Sample(4, 1, True), _Sample(2, 2, False), _Sample(3, 2, True), _Sample(1, 1, False)


class Need(enum.IntEnum):
    """What must be known of an input. Each includes those before it."""

    RANK = 0
    SHAPE = 1
    NUMBERS = 2


class NeedsRun(Exception):
    def __init__(self, index: int, need: Need, role: str = "") -> None:
        self.index, self.need, self.role = index, need, role


class DeferredNode:
    """How to make one operator's graph. It holds nothing of the graph that the operator was in.

    `inputs` are the file's keys of the operator's tensors, by position. `fed` has the types of those that a run gives,
    and `constants` the numbers and types of the others.
    """

    format: ClassVar[str]
    """What saved models call the subclass."""

    def __init__(
        self, folder: ConstantFolder, inputs: Sequence[Any], values: Mapping[Any, Value], first: NeedsRun
    ) -> None:
        self._inputs = inputs
        self.constants = {key: (folder.numbers(v), v.type) for key, v in values.items() if folder.is_constant(v)}
        self.fed = {key: value.type for key, value in values.items() if key not in self.constants}
        self.first_needs = self.widened((Need.RANK,) * len(self.fed), first)

    def retry_with_needs(self, needs: tuple[Need, ...], attempt: Callable[[tuple[Need, ...]], T]) -> T:
        """`attempt(needs)`, repeated with more of them for as long as the converter asks for more."""
        while True:
            try:
                return attempt(needs)
            except NeedsRun as more:
                if (wider := self.widened(needs, more)) == needs:
                    raise UnsupportedError("it cannot be converted for these inputs") from None
                needs = wider

    def sampled_ranks(self) -> list[int | None]:
        """Each result's rank, if the samples that convert agree on it. Raises a refusal that all of them meet."""
        graphs, errors = [], []
        for sample in _SAMPLES:
            try:
                graphs.append(self.retry_with_needs(self.first_needs, functools.partial(self._sampled, sample)))
            except Error as error:
                errors.append(error.with_traceback(None))
        if not graphs and isinstance(errors[0], UnsupportedError | LimitError) and len(set(map(str, errors))) == 1:
            raise errors[0]
        results = zip(*(graph.outputs.values() for graph in graphs), strict=True)
        ranks = [{None if value.shape is None else len(value.shape) for value in values} for values in results]
        return [found.pop() if len(found) == 1 else None for found in ranks]

    def _sampled(self, sample: _Sample, needs: tuple[Need, ...]) -> Graph:
        return guarded(self.graph, tuple(map(sample.of, self.fed.values(), needs)))

    def widened(self, needs: tuple[Need, ...], more: NeedsRun) -> tuple[Need, ...]:
        key = self._inputs[more.index]
        return tuple(max(need, more.need) if fed == key else need for fed, need in zip(self.fed, needs, strict=True))

    def convert(self, graph: Graph, tensors: Mapping[Any, Value]) -> list[Value]:
        """Add the operator's nodes to a graph that has its input tensors, and give its results."""
        raise NotImplementedError

    def _with_constants(self, graph: Graph, fed: Mapping[Any, Value]) -> list[Value]:
        tensors = {
            key: adopt_constant(graph, view_of(array), type.with_shape(array.shape), str(key))
            for key, (array, type) in self.constants.items()
        }
        return self.convert(graph, {**tensors, **fed})

    def graph(self, facts: Sequence[Any]) -> Graph:
        graph = Graph()
        for number, result in enumerate(self._with_constants(graph, self.feed(graph, facts))):
            graph.output(f"output {number}", result)
        return graph

    def converted(self, graph: Graph, inputs: Sequence[Value]) -> list[Value] | None:
        """The results of nodes that replace a `Deferred` node on these inputs, or None if it must stay.

        Nodes that nothing uses may be left in the graph either way.
        """
        try:
            return guarded(self._with_constants, graph, dict(zip(self.fed, inputs, strict=True)))
        except (NeedsRun, Error):
            return None

    def saved(self) -> tuple[Any, ...]:
        """Plain data, from which `restored` makes the node again."""
        return tuple(self._inputs), tuple(self.fed.items()), self.first_needs, self.source()

    @classmethod
    def restored(cls, inputs: Sequence[Any], fed: Any, needs: Sequence[int], source: dict[str, Any]) -> Self:
        node = cls.__new__(cls)
        node._inputs, node.fed = inputs, dict(fed)
        node.first_needs = tuple(Need(need) for need, _ in zip(needs, node.fed, strict=True))
        node.restore(**source)
        return node

    def source(self) -> dict[str, Any]:
        """The operator as its file had it, with its constants: the arguments of `restore`."""
        raise UnsupportedError("an operator that is converted during the run cannot be saved")

    def restore(self, *_: Any, **source: Any) -> None:
        raise NotImplementedError

    def feed(self, graph: Graph, facts: Sequence[Any]) -> dict[Any, Value]:
        """Add an input or a constant for each tensor that is fed."""
        values = {}
        for (key, type), (shape, data) in zip(self.fed.items(), facts, strict=True):
            if data is None:
                values[key] = graph.input(f"input {key}", shape, type.dtype, type.quantization)
            else:
                array = np.frombuffer(data, type.dtype.numpy).reshape(shape)
                values[key] = adopt_constant(graph, array, type.with_shape(shape), str(key))
        return values


def _fact(array: Array, type: TensorType, need: Need) -> Hashable:
    """The shape to declare for an input, and its bytes if it is to be a constant."""
    if need == Need.RANK:
        return (None,) * array.ndim if type.shape is None else type.shape, None
    return array.shape, array.tobytes() if need == Need.NUMBERS else None


class Deferred(Declared):
    op = "deferred"
    op_type: str
    recipe: DeferredNode = field(repr=False)
    """Saved models hold it under this name."""

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if [value.dtype for value in inputs] != [fed.dtype for fed in self.recipe.fed.values()]:
            raise InvalidParameterError(f"the inputs are not of the types that {self.op_type} was given")
        return super().types(inputs, quantization)

    def start(self, compile: Compile) -> Function:
        node, learnt = self.recipe, self.recipe.first_needs
        compiled = functools.lru_cache(_MAX_CACHED_GRAPHS)(lambda facts: compile(self._graph(facts)))

        def run(arrays: Sequence[Array]) -> list[Array]:
            nonlocal learnt
            needs, function = node.retry_with_needs(
                learnt, lambda needs: (needs, compiled(tuple(map(_fact, arrays, node.fed.values(), needs))))
            )
            learnt = needs
            return function([array for array, need in zip(arrays, needs, strict=True) if need < Need.NUMBERS])

        return run

    def _graph(self, facts: Sequence[Any]) -> Graph:
        try:
            with blaming_the_caller():
                return guarded(self.recipe.graph, facts)
        except UnsupportedError as error:
            raise refusal(self.recipe.format, error) from None


class ResultType(NamedTuple):
    """What an importer can tell of a deferred node's result."""

    type: TensorType
    declared_rank: int | None
    """The rank that the file declares, which counts only if the samples have it too."""
    rank: int | None = None
    """The rank that follows from the operator's definition, if any."""


def add_deferred(
    graph: Graph,
    op_type: str,
    node: DeferredNode,
    inputs: Sequence[Value],
    results: Sequence[ResultType],
    name: str | None = None,
) -> tuple[Value, ...]:
    """Add the node that converts an operator during the run. `inputs` are those that are fed."""
    types = []
    for result, sampled in zip(results, node.sampled_ranks() or [None] * len(results), strict=True):
        rank = sampled if result.rank is None and sampled == result.declared_rank else result.rank
        types.append(result.type.with_shape(None if rank is None else (None,) * min(rank, MAX_RANK + 1)))
    return add_node(graph, Deferred(tuple(types), op_type, node), inputs, name=name).outputs
