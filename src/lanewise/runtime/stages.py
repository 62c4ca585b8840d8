"""A stage is a stretch of a graph whose shapes all follow from those of its inputs. Most graphs are one stage."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends import Backend
from lanewise.backends.host import CopyingProgram, HostBackend, Plan, Resources, Segment
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node, Value
from lanewise.graph.inference import Shapes
from lanewise.graph.operation import Function
from lanewise.graph.quantization import check_quantization
from lanewise.graph.shapes import Shape, as_declared, element_count
from lanewise.graph.tensors import allocate, contiguous
from lanewise.runtime.partition import cut

KEPT_SCHEDULES = 128
_SMALL = 1 << 20
"""So few elements need no check."""


class Schedule(NamedTuple):
    """The way to run at one set of input shapes."""

    run: Callable[..., None]
    """Takes the input arrays and then the output arrays, unchecked."""
    inputs: tuple[Shape, ...]
    outputs: tuple[tuple[Shape, np.dtype[Any]], ...]
    arena_bytes: int
    compute: Callable[[Sequence[Array]], list[Array]] | None = None
    """Where the outputs' shapes depend on the data: what gives fresh ones. `outputs` has the declared shapes."""
    owner: object = None
    """What must outlive a run, for the graph to keep its constants."""
    held_bytes: int = 0
    """Of the tables and tensors that its plans keep between runs, apart from the weights and the arena."""

    def results(self, arrays: Sequence[Array]) -> list[Array]:
        if self.compute:
            return self.compute(arrays)
        results = [allocate(shape, dtype) for shape, dtype in self.outputs]
        self.run(*arrays, *results)
        return results


def filling(compute: Callable[[Sequence[Array]], list[Array]], inputs: int) -> Callable[..., None]:
    """A schedule's `run`, given its `compute` and the number of its inputs."""

    def run(*arrays: Array) -> None:
        results = compute([contiguous(array) for array in arrays[:inputs]])
        for number, (buffer, result) in enumerate(zip(arrays[inputs:], results, strict=True)):
            if result.shape != buffer.shape:
                raise InvalidParameterError(f"output {number} has the shape {result.shape}, not {buffer.shape}")
        for buffer, result in zip(arrays[inputs:], results, strict=True):
            buffer[...] = result

    return run


def planned_by_shapes(plan: Callable[[tuple[Shape, ...]], Schedule], unread: int = 0) -> Function:
    """A function of arrays that plans when it first meets their shapes. Of the first `unread`, only those count."""
    schedule = functools.lru_cache(KEPT_SCHEDULES)(plan)
    return lambda arrays: schedule(tuple(array.shape for array in arrays)).results(arrays[unread:])


class Stage:
    def __init__(self, whole: Segment, backends: Mapping[Node, Backend]) -> None:
        self.whole = whole
        self._segments = cut(whole, [list(nodes) for _, nodes in itertools.groupby(whole.nodes, backends.get)])
        self.programs = [
            backend.prepare(segment) if isinstance(backend, HostBackend) else CopyingProgram(backend, segment)
            for segment in self._segments
            for backend in [backends[segment.nodes[0]]]
        ]

    def schedule(
        self, given: Mapping[Value, Shape], resources: Resources, pitches: Mapping[Value, int] | None = None
    ) -> Schedule:
        """Plan for these shapes of the stage's and the graph's inputs, with the open sizes marked `Varying`."""
        shapes = self.shapes(given, pitches)
        with resources.budget() as budget, np.errstate(all="ignore"):
            limits.charge(self._result_bytes(shapes), "the outputs")
            before = budget.held
            plans = [program.plan(shapes, resources) for program in self.programs]
        return Schedule(
            plans[0].run if len(plans) == 1 else self._chain(plans, shapes),
            tuple(as_declared(shapes[value]) for value in self.whole.inputs),
            tuple((as_declared(shapes[value]), value.dtype.numpy) for value in self.whole.outputs),
            max(plan.arena_bytes for plan in plans),
            held_bytes=budget.held - before + sum(plan.copied_bytes for plan in plans),
        )

    def shapes(self, given: Mapping[Value, Shape], pitches: Mapping[Value, int] | None = None) -> Shapes:
        """Every value's shape, checked."""
        shapes, largest = Shapes(self.whole.nodes, given, pitches), _SMALL
        for value, shape in shapes.items():
            if value.constant is None and (value.type.quantization or not 0 < element_count(shape) < largest):
                largest = max(largest, _check_size(value, as_declared(shape)) // 8)
        return shapes

    def _result_bytes(self, shapes: Mapping[Value, Shape]) -> int:
        """The most that the outputs, and the tensors that pass between segments, take at once."""

        def size(values: Iterable[Value]) -> int:
            return sum(element_count(shapes[value]) * value.dtype.itemsize for value in values)

        most = live = size(self.whole.outputs)
        if len(self._segments) > 1:
            ends = {*self.whole.inputs, *self.whole.outputs}
            last = {value: segment for segment in self._segments for value in segment.inputs if value not in ends}
            for segment in self._segments:
                most = max(most, live := live + size(value for value in segment.outputs if value in last))
                live -= size(value for value in segment.inputs if last.get(value) is segment)
        return most

    def _chain(self, plans: list[Plan], shapes: Mapping[Value, Shape]) -> Callable[..., None]:
        ends, segments = [*self.whole.inputs, *self.whole.outputs], self._segments
        last_reader = {value: segment for segment in segments for value in segment.inputs}

        def run(*arrays: Array) -> None:
            given, between = dict(zip(ends, arrays, strict=True)), {}
            for segment, plan in zip(segments, plans, strict=True):
                between.update({v: allocate(shapes[v], v.dtype.numpy) for v in segment.outputs if v not in given})
                plan.run(*(given[v] if v in given else between[v] for v in (*segment.inputs, *segment.outputs)))
                for value in segment.inputs:
                    if last_reader[value] is segment:
                        between.pop(value, None)

        return run


def _check_size(value: Value, shape: Shape) -> int:
    """Gives its bytes. Empty axes count as 1, so that the strides and the loops of an empty tensor are bounded too."""
    if (needed := math.prod(size or 1 for size in shape) * value.dtype.itemsize) > _SMALL:
        limits.check_tensor(needed, f'"{value.name}" of the shape {shape}')
    if value.quantization and value.quantization.axis is not None:
        try:
            check_quantization(value.quantization, value.dtype, shape)
        except Error as error:
            raise error.within(f'"{value.name}"') from None
    return needed
