"""Preparing a graph again: for sizes that it took to be fixed, or in the process that a pickle goes to.

Either starts from the least that will do, which is held anyway: the file, or the graph before or after the passes.
"""

from __future__ import annotations

import copyreg
from collections.abc import Mapping
from typing import Any

from lanewise.formats.origin import Origin
from lanewise.graph.graph import Graph, Rebuild
from lanewise.graph.shapes import DeclaredShape
from lanewise.graph.source import Source
from lanewise.passes.rewriting import prune
from lanewise.runtime.preparation import Choices, Prepared


def reopened(old: Prepared, shapes: Mapping[str, DeclaredShape | None]) -> Prepared:
    """For inputs in which more sizes vary: `old` itself, unless it relies on their being fixed."""
    if known := old.reopened.get(key := tuple(shapes.items())):
        return known
    if not (old.rebuild or old.plain):
        return old
    if old.rebuild:
        graph, choices = old.rebuild(shapes), old.choices
    elif old.plain:  # the inputs that stand for variables keep their shapes
        graph = prune(old.plain, {name: shapes.get(name, value.shape) for name, value in old.plain.inputs.items()})
        choices = old.choices.for_exposed()
    return old.reopened.setdefault(key, Prepared(old.source.own(graph) if old.source else graph, choices))


def _reduce(prepared: Prepared) -> tuple[Any, ...]:
    from lanewise.formats.pickling import check_custom_operators, portable

    check_custom_operators(prepared.graph)
    if prepared.origin:
        return _from_origin, (prepared.origin, prepared.choices)
    if prepared.plain:
        return _from_plain, (prepared.plain, prepared.choices.for_exposed())
    # A copy, since unpickling takes its constants over, and nodes of the graph itself may be in the same pickle.
    return _from_optimized, (prune(prepared.graph), portable(prepared.rebuild), prepared.choices)


copyreg.pickle(Prepared, _reduce)


def _from_origin(origin: Origin, choices: Choices) -> Prepared:
    source = Source()
    return Prepared(source.own(origin.held_by(source).graph()), choices)


def _from_plain(graph: Graph, choices: Choices, *, optimized: bool = False) -> Prepared:
    source = Source()
    return Prepared(source.take_over(graph), choices, optimized=optimized)


def _from_optimized(graph: Graph, rebuild: Rebuild | None, choices: Choices) -> Prepared:
    graph._rebuild = rebuild
    return _from_plain(graph, choices, optimized=True)
