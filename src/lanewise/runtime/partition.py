"""Give each node to a back end, and cut the graph where the back end changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise import backends
from lanewise.backends import Backend, Support
from lanewise.backends.host import HostBackend, Segment
from lanewise.errors import FallbackWarning, UnsupportedError, warn_once
from lanewise.graph.graph import Node, consumers, free_inputs
from lanewise.graph.operation import ControlFlow

DEFAULT_BACKENDS = ("native", "reference")


class Placement(NamedTuple):
    """Where a node runs, and why each back end before that one refused it."""

    node: Node
    backend: Backend
    refusals: tuple[str, ...]


def resolve_backends(given: Sequence[str | Backend]) -> list[Backend]:
    """The listed back ends, less any that cannot run here and is not the last resort."""
    listed = [entry if isinstance(entry, Backend) else backends.get(entry) for entry in given]
    blocked = [backend for backend in listed[:-1] if isinstance(backend, HostBackend) and backend.obstacle]
    for backend in blocked:
        warn_once(f"the {backend.name} back end is off, so a slower one runs: {backend.obstacle}", FallbackWarning)
    return [backend for backend in listed if not any(backend is other for other in blocked)]


def place(nodes: Sequence[Node], candidates: Sequence[Backend]) -> list[Placement]:
    placements, homeless = [], []
    for node in nodes:
        refusals: list[str] = []
        for backend in candidates:
            if support := Support() if _computes_nothing(node) else backend.supports(node):
                placements.append(Placement(node, backend, tuple(refusals)))
                break
            refusals.append(f"{backend.name}: {support.reason}")
        else:
            homeless.append(f"{node} ({'; '.join(refusals)})")
    if homeless:
        raise UnsupportedError(f"no listed back end runs {', '.join(homeless)}")
    return placements


def _computes_nothing(node: Node) -> bool:
    """Such a node goes anywhere. Those in the graphs of control flow are placed in their turn."""
    return isinstance(node.attributes, ControlFlow) or node.op == "shape_of"


def cut(whole: Segment, groups: Sequence[Sequence[Node]]) -> list[Segment]:
    """Consecutive groups of the nodes, as segments. A lone one has the inputs and outputs of the whole."""
    if len(groups) == 1:
        return [whole]
    readers, outputs, segments = consumers(whole.nodes), set(whole.outputs), []
    for nodes in groups:
        inside = set(nodes)
        leaving = [v for n in nodes for v in n.outputs if v in outputs or not inside.issuperset(readers.get(v, ()))]
        segments.append(Segment(nodes, free_inputs(nodes), leaving))
    return segments
