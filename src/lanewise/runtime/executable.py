"""A graph made ready to run, for any shapes. `Runtime`, `Operator` and eager calls all stand on this."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lanewise import passes, settings
from lanewise.backends import Backend
from lanewise.backends.host import Segment
from lanewise.errors import FallbackWarning, InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph
from lanewise.graph.operation import Function
from lanewise.graph.shapes import DeclaredShape, Shape
from lanewise.operators.elementwise import Elementwise
from lanewise.passes.rewriting import prune
from lanewise.runtime.arrays import as_input
from lanewise.runtime.dynamic import Stages
from lanewise.runtime.partition import place, resolve_backends
from lanewise.runtime.signature import Signature
from lanewise.runtime.stages import KEPT_SCHEDULES, Schedule, Stage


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
        self._options = threads, candidates, skip_passes, requested_passes
        relies = self.graph._relies_on_sizes
        self._rebuild = graph._rebuild or (functools.partial(prune, prune(graph)) if relies else None)
        whole, homes = (
            Segment(self.graph.nodes, self.inputs, self.outputs),
            {p.node: p.backend for p in self.placements},
        )
        dynamic = any(node.attributes.is_dynamic for node in whole.nodes)
        self._stages = (
            Stages(whole, homes, self.threads, self._compile) if dynamic else Stage(whole, homes, self.threads)
        )
        self._warn_of_fallback()

    @property
    def is_elementwise(self) -> bool:
        return all(isinstance(node.attributes, Elementwise) for node in self.graph.nodes)

    def schedule(self, inputs: Sequence[Shape]) -> Schedule:
        """Plan for these shapes, in which the sizes that may differ next time are `Varying`."""
        return self._stages.schedule(dict(zip(self.inputs, inputs, strict=True)))

    def reopened(self, shapes: Mapping[str, DeclaredShape | None]) -> Executable:
        """The executable for inputs in which more sizes vary: this one, unless it relies on their being fixed."""
        return self if self._rebuild is None else Executable(self._rebuild(shapes), *self._options)

    def _compile(self, graph: Graph) -> Function:
        """A graph that control flow runs. Its sizes are as declared, or else it is told so by an error."""
        inner = Executable(graph, *self._options)
        signature = Signature({name: value.shape for name, value in inner.graph.inputs.items()})

        @functools.lru_cache(KEPT_SCHEDULES)
        def schedule(shapes: tuple[Shape, ...]) -> Schedule:
            signature.check(shapes)
            return inner.schedule(signature.marked(shapes))

        def function(arrays: Sequence[Array]) -> list[Array]:
            checked = [as_input(v.name, array, v.type) for v, array in zip(inner.inputs, arrays, strict=True)]
            return schedule(tuple(array.shape for array in checked)).results(checked)

        return function

    def _warn_of_fallback(self) -> None:
        fallen = [p for p in self.placements if p.refusals and p.backend.name == "reference"]
        if fallen:
            examples = "; ".join(f"{p.node} ({p.refusals[0]})" for p in fallen[:3])
            count = f"{len(fallen)} of {len(self.placements)} nodes"
            warnings.warn(
                f"{count} run on the slow reference back end: {examples}", FallbackWarning, _depth_of_caller()
            )


def _depth_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    package, frame, depth = os.path.dirname(settings.__file__) + os.sep, sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    return depth
