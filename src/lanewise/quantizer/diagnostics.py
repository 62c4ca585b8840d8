"""Warnings: of samples that cannot be the model's real inputs, and of a result that falls short.

Training leaves a first layer's results about as large as its biases, and about 1. In ten public vision models their
spread is 0.3 to 2.3, and 0.6 to 20 times the biases. Pixels that are 255 times too large or too small move both
figures by that factor, and the thresholds lie between.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Collection, Iterable

import numpy as np

from lanewise.compiler.passes.interface import exposed
from lanewise.graph.graph import Graph, Node, Value, every_node, remove_output
from lanewise.graph.patterns import live_nodes
from lanewise.operators.products import Product
from lanewise.quantizer.layers import Mode, Modes, has_float_weights
from lanewise.quantizer.samples import Sample
from lanewise.runtime.runtime import Runtime

_EXAMINED_SAMPLES = 8
_LOUD, _QUIET = 20.0, 0.03
"""A first layer's spread is suspect if it lies beyond one of these, both by itself and over its biases."""
_MOSTLY = 0.8


class IdenticalSamplesCheck:
    """Notes whether any two samples differ in their first `inputs` arrays."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._count, self._checksums = inputs, 0, set[tuple[int, ...]]()

    def add(self, sample: Sample) -> Sample:
        self._count += 1
        if len(self._checksums) < 2:
            self._checksums.add(tuple(zlib.crc32(array.tobytes()) for array in sample[: self._inputs]))
        return sample

    def warnings(self) -> list[str]:
        if len(self._checksums) > 1:
            return []
        what = "there is only one sample" if self._count == 1 else f"all {self._count} samples are alike"
        return [f"{what}, so the ranges may not suit other inputs; give different ones, such as a hundred"]


def scaling_warnings(graph: Graph, inputs: Collection[str], samples: Iterable[Sample]) -> list[str]:
    """For each of `inputs` that looks like pixels of 0 to 255 for a model that wants 0 to 1, or the reverse."""
    layers, peaks = _first_layers(graph, inputs), dict.fromkeys(graph.inputs, 0.0)
    if not layers:
        return []
    start = exposed(graph, [node.outputs[0] for node in layers.values()], {})
    for name in graph.outputs:
        remove_output(start, name)
    runtime = Runtime(start, backends=["reference"])  # a few runs of a layer or two take less time than compiling
    moments = {name: np.zeros((3, node.inputs[1].shape[node.attributes.channel_axis])) for name, node in layers.items()}
    for sample in itertools.islice(samples, _EXAMINED_SAMPLES):
        results = runtime.run(feed := dict(zip(graph.inputs, sample, strict=True)))
        for name, result in zip(layers, results.values(), strict=True):
            rows = result.reshape(-1, result.shape[-1]).astype(np.float64)
            moments[name] += [np.full(rows.shape[1], len(rows)), rows.sum(axis=0), np.square(rows).sum(axis=0)]
            peaks[name] = max(peaks[name], float(np.abs(feed[name]).max(initial=0)))
    warnings = []
    for name, node in layers.items():
        count, sums, squares = moments[name]
        spread = math.sqrt(max(np.mean(squares / count - np.square(sums / count)), 0)) if count[0] > 1 else math.nan
        bias = math.sqrt(np.square(node.inputs[2].data, dtype=np.float64).mean()) if len(node.inputs) > 2 else 0
        is_picture = len(graph.inputs[name].shape or ()) == 4  # a sound may well be quiet
        if 16 < peaks[name] <= 256 and spread > _LOUD * max(bias, 1):
            size, wanted = "large", "0 to 1, or about -1 to 1"
        elif is_picture and 1 / 16 < peaks[name] <= 3 and 0 < spread < _QUIET * min(bias, 1):
            size, wanted = "small", "0 to 255"
        else:
            continue
        warnings.append(
            f'the samples for "{name}" look wrongly scaled: they reach {peaks[name]:.3g}, and the first layer\'s '
            f"results are far too {size} for its biases; the model may want {wanted}"
        )
    return warnings


def _first_layers(graph: Graph, inputs: Collection[str]) -> dict[str, Node]:
    """For each float input, the first product that is computed from that input alone."""
    origins: dict[Value, str] = {x: name for name, x in graph.inputs.items() if name in inputs and x.dtype.is_float}
    layers: dict[str, Node] = {}
    for node in live_nodes(graph):
        names = {origins.get(value) for value in node.inputs if value.constant is None}
        if len(names) != 1 or (name := names.pop()) is None or node.attributes.graphs or node.op == "custom":
            continue
        if has_float_weights(node) and node.op != "matmul":
            layers.setdefault(name, node)
        elif not isinstance(node.attributes, Product):
            origins.update(dict.fromkeys(node.outputs, name))
    return layers


def budget_warnings(modes: Modes, error: float, budget: float) -> list[str]:
    weights = {Mode.FLOAT: 0, Mode.INT8: 0}
    for layer, mode in modes.items():
        tables = [
            x for node in every_node([layer.node]) for x in node.inputs if layer.has_weights and x.constant is not None
        ]
        weights[Mode.FLOAT if mode is Mode.FLOAT else Mode.INT8] += sum(math.prod(value.shape) for value in tables)
    warnings, share = [], weights[Mode.FLOAT] / max(sum(weights.values()), 1)
    if share >= _MOSTLY:
        warnings.append(
            f"{share:.0%} of the weights stay float to keep the error within {100 * budget:g}%, so little is gained; "
            "check the samples, or allow a larger error"
        )
    if error > budget:
        warnings.append(
            f"the error is {100 * error:.3g}%, which is over the budget of {100 * budget:g}%; "
            "integer inputs and outputs, if you asked for them, add error that no layer can make up for"
        )
    return warnings
