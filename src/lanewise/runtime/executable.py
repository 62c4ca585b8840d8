"""A graph made ready to run, for any shapes. `Runtime`, `Operator` and eager calls all stand on this."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise import passes, settings
from lanewise.backends import Backend
from lanewise.backends.host import CopyingProgram, HostBackend, Plan
from lanewise.errors import Error, FallbackWarning, InvalidParameterError, OutOfMemoryError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Value, infer_shapes
from lanewise.graph.quantization import check_quantization
from lanewise.graph.shapes import Shape, as_declared
from lanewise.graph.tensors import allocate
from lanewise.operators.elementwise import Elementwise
from lanewise.runtime.partition import cut, place, resolve_backends


class Schedule(NamedTuple):
    """An executable at one set of input shapes."""

    run: Callable[..., None]
    """Takes the input arrays and then the output arrays, unchecked."""
    inputs: tuple[Shape, ...]
    outputs: tuple[tuple[Shape, np.dtype[Any]], ...]
    arena_bytes: int


class Executable:
    def __init__(
        self,
        graph: Graph,
        threads: int,
        backends: Sequence[str | Backend],
        skip_passes: Collection[str] = (),
        requested_passes: Sequence[passes.Pass] = (),
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidParameterError(f"expected an lw.Graph, not a {type(graph).__name__}; lw.load opens a file")
        if not graph.outputs:
            raise InvalidParameterError("the graph has no outputs; name one with graph.output(name, value)")
        if not isinstance(threads, (int, np.integer)) or threads < 1:
            raise InvalidParameterError(f"threads must be a whole number of at least 1, not {threads!r}")
        if unknown := [name for name in skip_passes if name not in passes.PASSES]:
            raise InvalidParameterError(f"there is no pass {unknown[0]!r}; the passes are {', '.join(passes.PASSES)}")
        candidates = resolve_backends(backends)
        self.threads = int(threads)
        self.graph = passes.optimize(graph, skip_passes, requested_passes)
        self.inputs, self.outputs = list(self.graph.inputs.values()), list(self.graph.outputs.values())
        self.placements = place(self.graph.nodes, candidates)
        self._segments = cut(self.graph, self.placements)
        self._programs = [
            backend.prepare(segment, self.threads)
            if isinstance(backend, HostBackend)
            else CopyingProgram(backend, segment)
            for backend, segment in self._segments
        ]
        self._warn_of_fallback()

    @property
    def is_elementwise(self) -> bool:
        return all(isinstance(node.attributes, Elementwise) for node in self.graph.nodes)

    def schedule(self, inputs: Sequence[Shape]) -> Schedule:
        """Plan for these shapes, in which the sizes that may differ next time are `Varying`."""
        shapes = infer_shapes(self.graph.nodes, dict(zip(self.inputs, inputs, strict=True)))
        for value, shape in shapes.items():
            _check_size(value, as_declared(shape))
        plans = [program.plan(shapes) for program in self._programs]
        return Schedule(
            plans[0].run if len(plans) == 1 else self._chain(plans, shapes),
            tuple(map(as_declared, inputs)),
            tuple((as_declared(shapes[value]), value.dtype.numpy) for value in self.outputs),
            sum(plan.arena_bytes for plan in plans),
        )

    def _chain(self, plans: list[Plan], shapes: Mapping[Value, Shape]) -> Callable[..., None]:
        ends, segments = [*self.inputs, *self.outputs], [segment for _, segment in self._segments]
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

    def _warn_of_fallback(self) -> None:
        fallen = [p for p in self.placements if p.refusals and p.backend.name == "reference"]
        if fallen:
            examples = "; ".join(f"{p.node} ({p.refusals[0]})" for p in fallen[:3])
            count = f"{len(fallen)} of {len(self.placements)} nodes"
            warnings.warn(
                f"{count} run on the slow reference back end: {examples}", FallbackWarning, _depth_of_caller()
            )


def _check_size(value: Value, shape: Shape) -> None:
    # Empty axes count as 1, so that no stride of an empty tensor overflows either.
    needed = math.prod(size or 1 for size in shape) * value.dtype.itemsize
    if needed > (settings.memory_bytes() if all(shape) else 1 << 60):
        raise OutOfMemoryError(f'"{value.name}" of the shape {shape} needs {needed:,} bytes, more than there is')
    if value.quantization and value.quantization.axis is not None and value.data is None:
        try:
            check_quantization(value.quantization, value.dtype, shape)
        except Error as error:
            raise error.within(f'"{value.name}"') from None


def _depth_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    package, frame, depth = os.path.dirname(settings.__file__) + os.sep, sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    return depth
