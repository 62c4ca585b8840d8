"""A prepared graph with threads and a workspace, for any shapes. Runtimes and eager calls stand on this."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Sequence

import numpy as np

from lanewise import limits, settings
from lanewise.backends.host import Resources
from lanewise.backends.workspace import Workspace
from lanewise.errors import FallbackWarning, InvalidParameterError
from lanewise.graph.graph import Graph
from lanewise.graph.operation import Function
from lanewise.graph.shapes import Shape
from lanewise.operators.elementwise import Elementwise
from lanewise.runtime.arrays import as_input
from lanewise.runtime.dynamic import Stages
from lanewise.runtime.preparation import Prepared, prepare
from lanewise.runtime.signature import Signature
from lanewise.runtime.stages import Schedule, Stage, planned_by_shapes


def checked_resources(threads: int, workspace: Workspace | None = None, max_memory: int | None = None) -> Resources:
    if not isinstance(threads, (int, np.integer)) or threads < 1:
        raise InvalidParameterError(f"threads must be a whole number of at least 1, not {threads!r}")
    if workspace is not None and not isinstance(workspace, Workspace):
        raise InvalidParameterError(f"workspace must be an lw.Workspace, not a {type(workspace).__name__}")
    usable = min(int(threads), settings.most_threads()) if threads > 1 else 1
    return Resources(usable, workspace or Workspace(), max_memory=checked_memory(max_memory))


def checked_memory(max_memory: int | None) -> int | None:
    if max_memory is not None and (
        type(max_memory) is bool or not isinstance(max_memory, (int, np.integer)) or max_memory < 1
    ):
        raise InvalidParameterError(f"max_memory must be a whole number of bytes, at least 1, not {max_memory!r}")
    return max_memory and int(max_memory)


class Executable:
    def __init__(self, prepared: Prepared, resources: Resources) -> None:
        self.prepared, self.resources, self.graph = prepared, resources, prepared.graph
        _, self.inputs, self.outputs = prepared.whole
        with resources.budget() as budget:  # another runtime, with more room, may have packed them
            limits.charge(prepared.weight_bytes, "the weights")
        self._loaded = resources = resources._replace(weight_bytes=budget.held)
        first, *others = prepared.parts
        compile = functools.partial(_compile, prepared, resources)
        self._stages = first if isinstance(first, Stage) and not others else Stages(prepared, resources, compile)
        if resources.log is None:
            _warn_of_fallback(prepared)

    @property
    def is_elementwise(self) -> bool:
        return all(isinstance(node.attributes, Elementwise) for node in self.graph.nodes)

    def schedule(self, inputs: Sequence[Shape], pitches: Sequence[int | None] = ()) -> Schedule:
        """Plan for these shapes, in which the sizes that may differ next time are `Varying`.

        `pitches` has, for each input and output that is not dense, the elements from one row to the next.
        """
        given = dict(zip(self.inputs, inputs, strict=True))
        if isinstance(self._stages, Stages):
            schedule = self._stages.schedule(given)
        else:
            pairs = zip((*self.inputs, *self.outputs), pitches, strict=False)
            schedule = self._stages.schedule(given, self._loaded, {value: pitch for value, pitch in pairs if pitch})
        return schedule._replace(owner=self.prepared)


def _compile(outer: Prepared, resources: Resources, graph: Graph) -> Function:
    """A graph that control flow runs. Its sizes are as declared, or else it is told so by an error."""
    with resources.budget():
        inner = Executable(prepare(graph, outer.choices.for_exposed()), resources)
    signature = Signature({name: value.shape for name, value in inner.graph.inputs.items()})

    def schedule(shapes: tuple[Shape, ...]) -> Schedule:
        signature.check(shapes)
        return inner.schedule(signature.marked(shapes))

    run = planned_by_shapes(schedule)
    return lambda arrays: run([as_input(v.name, array, v.type) for v, array in zip(inner.inputs, arrays, strict=True)])


def _warn_of_fallback(prepared: Prepared) -> None:
    built_in = [p for p in prepared.placements if p.node.op != "custom"]
    if fallen := [p for p in built_in if p.refusals and p.backend.name == "reference"]:
        examples = "; ".join(f"{p.node} ({p.refusals[0]})" for p in fallen[:3])
        count = f"{len(fallen)} of {len(prepared.placements)} nodes"
        warnings.warn(f"{count} run on the slow reference back end: {examples}", FallbackWarning, _depth_of_caller())


def _depth_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    package, frame, depth = os.path.dirname(settings.__file__) + os.sep, sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    return depth
