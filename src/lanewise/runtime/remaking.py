"""Preparing a graph again: for sizes that it took to be fixed, or in the process that a pickle goes to.

Either starts from the least that will do, which is held anyway: the file, or the graph before or after the passes.
"""

from __future__ import annotations

import copyreg
from collections.abc import Mapping
from typing import Any

from lanewise.formats import can_be_mapped
from lanewise.formats.origin import Origin
from lanewise.graph.graph import Graph, Rebuild, discard
from lanewise.graph.shapes import DeclaredShape
from lanewise.passes.rewriting import prune
from lanewise.runtime.preparation import Choices, Prepared


def reopened(old: Prepared, shapes: Mapping[str, DeclaredShape | None]) -> Prepared:
    """For inputs in which more sizes vary: `old` itself, unless it relies on their being fixed."""
    if known := old.reopened.get(key := tuple(shapes.items())):
        return known
    if not (old.rebuild or old.plain):
        return old
    if file := old.graph._file:
        file.check()
    if old.rebuild:
        graph, choices = old.rebuild(shapes), old.choices
        if file and old.origin and not can_be_mapped(graph):
            discard(graph)
            graph, file = old.origin.from_a_copy(shapes), None
    elif old.plain:  # the inputs that stand for variables keep their shapes
        graph = prune(old.plain, {name: shapes.get(name, value.shape) for name, value in old.plain.inputs.items()})
        choices = old.choices.for_exposed()
    graph._file = file
    return old.reopened.setdefault(key, _consuming(graph, choices))


def _reduce(prepared: Prepared) -> tuple[Any, ...]:
    from lanewise.formats.pickling import check_custom_operators, portable

    check_custom_operators(prepared.graph)
    if prepared.graph._file:
        prepared.graph._file.check()
    if prepared.origin:
        return _from_origin, (prepared.origin, prepared.choices)
    if prepared.plain:
        return _consuming, (prepared.plain, prepared.choices.for_exposed())
    # A copy, since unpickling consumes it, and nodes of the graph itself may be in the same pickle.
    return _from_optimized, (prune(prepared.graph), portable(prepared.rebuild), prepared.choices)


copyreg.pickle(Prepared, _reduce)


def _consuming(graph: Graph, choices: Choices, *, optimized: bool = False) -> Prepared:
    prepared = Prepared(graph, choices, optimized=optimized)
    discard(graph)
    return prepared


def _from_origin(origin: Origin, choices: Choices) -> Prepared:
    return _consuming(origin.graph(), choices)


def _from_optimized(graph: Graph, rebuild: Rebuild | None, choices: Choices) -> Prepared:
    graph._rebuild = rebuild
    return _consuming(graph, choices, optimized=True)
