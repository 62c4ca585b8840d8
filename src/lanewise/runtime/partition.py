"""Give each node to a back end, and cut the graph where the back end changes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lanewise import backends
from lanewise.backends import Backend
from lanewise.backends.host import Segment
from lanewise.errors import InvalidParameterError, UnsupportedError
from lanewise.graph.graph import Graph, Node, consumers, free_inputs

DEFAULT_BACKENDS = ("native", "reference")


class Placement(NamedTuple):
    """Where a node runs, and why each back end before that one refused it."""

    node: Node
    backend: Backend
    refusals: tuple[str, ...]


def resolve_backends(given: Sequence[str | Backend]) -> list[Backend]:
    if not isinstance(given, (list, tuple)) or not given:
        raise InvalidParameterError(f'backends must be a list such as ["native", "reference"], not {given!r}')
    return [entry if isinstance(entry, Backend) else backends.get(entry) for entry in given]


def place(nodes: Sequence[Node], candidates: Sequence[Backend]) -> list[Placement]:
    placements, homeless = [], []
    for node in nodes:
        refusals: list[str] = []
        for backend in candidates:
            if support := backend.supports(node):
                placements.append(Placement(node, backend, tuple(refusals)))
                break
            refusals.append(f"{backend.name}: {support.reason}")
        else:
            homeless.append(f"{node} ({'; '.join(refusals)})")
    if homeless:
        raise UnsupportedError(f"no listed back end runs {', '.join(homeless)}")
    return placements


def cut(graph: Graph, placements: Sequence[Placement]) -> list[tuple[Backend, Segment]]:
    """The longest runs of nodes with one back end. A lone segment has the graph's own inputs and outputs."""
    runs = [(backend, [p.node for p in run]) for backend, run in itertools.groupby(placements, lambda p: p.backend)]
    if len(runs) == 1:
        return [(runs[0][0], Segment(runs[0][1], list(graph.inputs.values()), list(graph.outputs.values())))]
    readers, outputs, segments = consumers(graph.nodes), set(graph.outputs.values()), []
    for backend, nodes in runs:
        inside = set(nodes)
        leaving = [v for n in nodes for v in n.outputs if v in outputs or not inside.issuperset(readers.get(v, ()))]
        segments.append((backend, Segment(nodes, free_inputs(nodes), leaving)))
    return segments
