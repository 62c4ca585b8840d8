"""How far a quantized graph's results are from the float one's: the relative L2 error of the worst output.

An output that follows a discrete choice, such as a class's index or the boxes that suppression leaves, has no such
error. The tensors that the choice is made from are judged in its place.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from lanewise.compiler.passes.rewriting import replay, rewrite
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, Value, every_node
from lanewise.graph.patterns import live_nodes
from lanewise.operators.products import Product
from lanewise.quantizer.samples import Reservoir, Sample
from lanewise.runtime.runtime import Runtime

Build: TypeAlias = Callable[[Sequence[Value]], Graph]
"""Makes a variant of the float graph, whose outputs are its counterparts of these tensors."""

_STANDARD_ERRORS = 2.0


class Estimate(NamedTuple):
    measured: float
    """The error on the samples."""
    bound: float
    """A likely upper bound on the error for other inputs. It is much higher where a few samples have most of the
    error."""


class ErrorEvaluator:
    """Measures the error of quantized variants against the float graph. `answers` is an empty reservoir with room for
    all the samples. It gets the float graph's results."""

    def __init__(self, graph: Graph, exact: Build, samples: Reservoir, answers: Reservoir, threads: int | None) -> None:
        self._tensors, self._samples, self._answers, self._threads = _judged_tensors(graph), samples, answers, threads
        run = self._start(exact)
        for sample in samples:
            answers.offer(run(sample))

    def error(self, build: Build) -> Estimate:
        return _worst_error(zip(map(self._start(build), self._samples), self._answers, strict=True))

    def error_by_switch(self, build: Build, count: int) -> Callable[[int], float]:
        """The error on the first `count` samples, as a function of a further input that the graph has."""
        run = self._start(build)

        def error(switch: int) -> float:
            results = (run([*sample, np.array(switch, np.int32)]) for sample in self._samples)
            return _worst_error(itertools.islice(zip(results, self._answers, strict=True), count)).measured

        return error

    def _start(self, build: Build) -> Callable[[Sample], list[Array]]:
        runtime = Runtime(rewrite(build(self._tensors), _without_noise), threads=self._threads)
        return lambda sample: list(runtime.run(*sample).values())


def _without_noise(graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    return replay(graph, node, inputs, replace(node.attributes, scale=0.0)) if node.op == "noise" else None


def _judged_tensors(graph: Graph) -> list[Value]:
    affected, judged = set[Value](), list[Value]()
    chosen = set[object]()  # the tensors and the symbols that follow from a discrete choice
    for node in live_nodes(graph):
        sources = [value for value in node.inputs if value in affected]
        follows_choice = not chosen.isdisjoint((*node.inputs, *node.attributes.symbols_used))
        if follows_choice or (sources and _is_discrete(node)):
            judged += [] if follows_choice else [value for value in sources if value.dtype.is_float]
            chosen.update(node.outputs, (symbol.atom for symbol in node.symbols))
        elif sources or any(isinstance(inner.attributes, Product) for inner in every_node([node])):
            affected.update(node.outputs)
    judged += [value for value in graph.outputs.values() if value.dtype.is_float and value not in chosen]
    return list(dict.fromkeys(judged or graph.outputs.values()))


def _is_discrete(node: Node) -> bool:
    if node.op in ("noise", "shape_of") or node.attributes.graphs:
        return False
    return node.attributes.is_dynamic or not all(value.dtype.is_float for value in node.outputs)


def _worst_error(pairs: Iterable[tuple[Sequence[Array], Sequence[Array]]]) -> Estimate:
    """The error of the worst output, given each sample's results and their right values. The squared error is a ratio
    of sums over the samples, and its standard error follows from how much the samples differ."""
    errors, norms = np.array([list(map(_squares, results, expected)) for results, expected in pairs]).T
    count, totals = errors.shape[1], np.where(norms.any(axis=1), norms.sum(axis=1), 1)
    squares = errors.sum(axis=1) / totals
    deviations = np.linalg.norm(errors - squares[:, None] * norms, axis=1) / totals * np.sqrt(count / max(count - 1, 1))
    return Estimate(float(np.sqrt(squares.max())), float(np.sqrt((squares + _STANDARD_ERRORS * deviations).max())))


def _squares(got: Array, want: Array) -> tuple[float, float]:
    """The squared norms of the error and of the right value. Elements that the float model makes infinite, as masks do,
    are left out."""
    finite = np.isfinite(want)
    want = want[finite].astype(np.float64)
    norm = float(want @ want)
    if got.shape != finite.shape or not np.isfinite(difference := got[finite] - want).all():
        return norm or 1.0, norm
    return float(difference @ difference), norm
