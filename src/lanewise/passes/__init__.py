"""Portable graph rewrites.

A pass may rely on types, ranks and constants. It must not rely on the sizes of other values, because `reshape` can
change them later.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from lanewise.graph.graph import Graph
from lanewise.passes.constants import fold_constants
from lanewise.passes.padding import fold_padding
from lanewise.passes.rewriting import prune

PASSES: dict[str, Callable[[Graph], Graph]] = {"fold_constants": fold_constants, "fold_padding": fold_padding}


def optimize(graph: Graph, skip: Collection[str] = ()) -> Graph:
    """A private copy of `graph`, rewritten by each pass not in `skip`, in which each output is a result of its own."""
    if len(graph.nodes) > 1:
        for name, rewrite in PASSES.items():
            graph = graph if name in skip else rewrite(graph)
    return prune(graph)
