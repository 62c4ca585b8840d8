"""The work on a graph that no shape or thread count changes: passes, placing nodes and packing weights.

It holds the packed weights and the model's `Source`, so everything that runs one graph with the same options shares
it for as long as any lives.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lanewise import limits, passes, settings
from lanewise.backends import Backend
from lanewise.backends.host import HostBackend, Segment
from lanewise.errors import InvalidParameterError
from lanewise.formats.origin import origin_of
from lanewise.graph.graph import Graph, Node, Value, extent
from lanewise.graph.lazy import LazyArray, elements
from lanewise.graph.operation import ControlFlow
from lanewise.graph.source import source_of
from lanewise.passes.interface import exposed, find_tensors, node_results
from lanewise.passes.rewriting import prune
from lanewise.runtime.partition import cut, place, resolve_backends
from lanewise.runtime.stages import Stage


class Choices(NamedTuple):
    """The options of a runtime that shape this work."""

    backends: Sequence[str | Backend]
    skip_passes: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    """The names of the passes that store weights in fewer bits."""
    tensors: tuple[str, ...] = ()
    """Those to give after the graph's own outputs."""
    watch: bool = False
    """Whether the result of every node follows those."""
    winograd: bool = True
    watched: tuple[str, ...] = ()
    """Their names, once they are known. A model that is read again for other sizes may have other nodes."""

    def for_exposed(self) -> Choices:
        """For a graph that has all its outputs already."""
        return self._replace(tensors=(), watch=False)


class Prepared:
    def __init__(self, graph: Graph, choices: Choices, *, optimized: bool = False) -> None:
        if unknown := [name for name in choices.skip_passes if name not in passes.PASSES]:
            raise InvalidParameterError(f"there is no pass {unknown[0]!r}; the passes are {', '.join(passes.PASSES)}")
        self.source, candidates = source_of(graph), resolve_backends(choices.backends)
        if not choices.winograd:
            candidates = [each.without_winograd() if isinstance(each, HostBackend) else each for each in candidates]
        results = node_results(graph) if choices.watch and not optimized else []
        plain = graph if optimized else exposed(graph, find_tensors(graph, choices.tensors) + results)
        self.choices = choices._replace(watched=tuple(value.name for value in results)) if results else choices
        with limits.borrowed(), np.errstate(all="ignore"):  # weights may hold anything, such as signalling NaN
            self.graph = prune(plain) if optimized else passes.optimize(plain, choices.skip_passes, choices.weights)
        self.placements = place(self.graph.nodes, candidates)
        self.rebuild, self.origin = graph._rebuild, origin_of(graph)
        self.plain = prune(plain) if self.graph._relies_on_sizes and not self.rebuild else None
        """The graph before the passes, if they are all that relies on sizes."""
        if not (self.rebuild or self.plain or any(map(_may_read_source, self.graph.nodes))):
            self.source = None
        self.reopened: weakref.WeakValueDictionary[Hashable, Prepared] = weakref.WeakValueDictionary()
        """What `remaking` has made of this, by the inputs' declared shapes."""

        self.whole = Segment(self.graph.nodes, list(self.graph.inputs.values()), list(self.graph.outputs.values()))
        homes = {placement.node: placement.backend for placement in self.placements}
        runs = itertools.groupby(self.whole.nodes, lambda node: node.attributes.is_dynamic and node)
        with limits.borrowed() as budget, np.errstate(all="ignore"):
            before = budget.held
            self.parts: list[Stage | Node] = [
                segment.nodes[0] if segment.nodes[0].attributes.is_dynamic else Stage(segment, homes)
                for segment in cut(self.whole, [list(nodes) for _, nodes in runs])
            ]
            """The stages, and the nodes that split them."""
            kept = {v: v.constant for part in self.parts for v in _reads(part) if v.constant is not None}
            limits.charge(sum(data.nbytes for data in kept.values()), "the constants")
            self._held = list(map(elements, kept.values()))
            """What plans and runs look at. While it is held, none of them reads the model's file."""
            self.weight_bytes = budget.held - before
            """Of the packed weights, and of the constants that are read as they are."""

    def show(self, nodes: Iterable[Node]) -> None:
        """Keep the constants of these nodes readable for code that may outlive the runtime."""
        if self.source:
            for graph in {node.outputs[0].graph for node in nodes}:
                self.source.keep_alive_for(graph)

    def __deepcopy__(self, _: object) -> Prepared:
        return self


_prepared: weakref.WeakKeyDictionary[Graph, weakref.WeakValueDictionary[Hashable, Prepared]]
_prepared = weakref.WeakKeyDictionary()


def prepare(graph: Graph, choices: Choices) -> Prepared:
    if not isinstance(graph, Graph):
        raise InvalidParameterError(f"expected an lw.Graph, not a {type(graph).__name__}; lw.load opens a file")
    if not graph.outputs:
        raise InvalidParameterError("the graph has no outputs; name one with graph.output(name, value)")
    if not isinstance(choices.backends, (list, tuple)) or not choices.backends:
        raise InvalidParameterError(
            f'backends must be a list such as ["native", "reference"], not {choices.backends!r}'
        )
    choices = choices._replace(backends=tuple(choices.backends))
    backends = tuple(entry if isinstance(entry, str) else id(entry) for entry in choices.backends)
    key = extent(graph), backends, choices[1:], settings.target_name()
    known = _prepared.setdefault(graph, weakref.WeakValueDictionary())
    return known.get(key) or known.setdefault(key, Prepared(graph, choices))


def _may_read_source(node: Node) -> bool:
    return isinstance(node.attributes, ControlFlow) or any(isinstance(v.constant, LazyArray) for v in node.inputs)


def _reads(part: Stage | Node) -> Iterable[Value]:
    """What plans and runs will look at."""
    return part.inputs if isinstance(part, Node) else (value for program in part.programs for value in program.reads)
