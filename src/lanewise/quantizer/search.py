"""Finding the quickest modes whose error is within the budget.

A *probe* is the float graph with a switch at each layer, which puts that layer alone in its quantized mode. Errors from
different layers add in their squares, so one run for each layer ranks them all. The layers are then made more exact in
order of the error that this saves for the time that it costs, and a few measurements find how many are needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lanewise.compiler.passes.interface import unused_name
from lanewise.compiler.passes.rewriting import Counterparts, replay
from lanewise.graph.graph import Graph, Value
from lanewise.graph.patterns import live_nodes
from lanewise.operators.conversion import convert
from lanewise.operators.logic import equal, where
from lanewise.quantizer.building import Builder, Scales
from lanewise.quantizer.costs import Costs
from lanewise.quantizer.judging import ErrorEvaluator, Estimate
from lanewise.quantizer.layers import Kind, Layer, Mode, Modes
from lanewise.quantizer.report import Progress

_PROBED_CYCLES = 1e10
"""About this much work goes into probing. A large model gets fewer samples for each layer."""
_AIM, _NEAR_ENOUGH = 0.95, 0.85
"""Shares of the budget. Pressing on to the budget itself would pick out what is lucky on the held-out samples."""
_MAX_GUESSES = 3
"""After this many interpolated guesses, the steps that are left are bisected."""


class Choice(NamedTuple):
    modes: Modes
    error: float
    blamed: dict[Layer, float]
    """The layers that were made more exact, with the error that each caused by itself."""


class _Step(NamedTuple):
    layer: Layer
    mode: Mode
    error: float
    saving: float
    """The squared error that the step saves."""
    worth: float


def search(
    builder: Builder, costs: Costs, evaluator: ErrorEvaluator, budget: float, io_scales: Scales, progress: Progress
) -> Choice:
    """Choose each layer's mode. The likely error on new samples is held to the budget, so the one that is measured ends
    somewhat below it.

    `io_scales` are those of the inputs and outputs that are to be int8. Their rounding takes its share of the budget.
    If it takes the whole, no layer can make up for it, and the layers get a budget of their own.
    """

    @functools.cache
    def measured(modes: tuple[Mode, ...]) -> Estimate:
        progress("measuring", None, None)
        by_layer = dict(zip(builder.layers, modes, strict=True))
        return evaluator.error(functools.partial(_with_rounded_io, builder, by_layer, io_scales))

    def after(steps: Sequence[_Step]) -> tuple[Choice, float]:
        least, blamed = dict[Layer, Mode](), dict[Layer, float]()
        for step in steps:
            least[step.layer] = max(step.mode, least.get(step.layer, step.mode))
            if step.layer.kind is not Kind.MOVEMENT:
                blamed.setdefault(step.layer, step.error)
        modes = costs.quickest(least)
        estimate = measured(tuple(modes[layer] for layer in builder.layers))
        return Choice(modes, estimate.measured, blamed), estimate.bound

    quickest, bound = after([])
    if bound <= budget:
        return quickest
    floor = measured((Mode.FLOAT,) * len(builder.layers)).bound if io_scales else 0.0
    if floor > budget:
        choice = search(builder, costs, evaluator, budget, {}, progress)
        return choice._replace(error=measured(tuple(choice.modes[layer] for layer in builder.layers)).measured)
    # The probes measure plain errors, of which less than the budget is allowed.
    allowed = math.sqrt(budget**2 - floor**2) * quickest.error / bound
    steps = sorted(_steps(builder, costs, evaluator, quickest.modes, allowed, progress), key=lambda step: -step.worth)
    count = fewest_steps([step.saving for step in steps], lambda count: after(steps[:count])[1], budget, floor)
    return after(steps[:count])[0]


def fewest_steps(savings: Sequence[float], error_after: Callable[[int], float], budget: float, floor: float = 0) -> int:
    """About the least number of steps that brings the error within the budget. With no steps the error is over it, and
    with all of them it is `floor`.

    Each measurement compiles a model, so this interpolates by the squared error that each step is expected to save.
    """
    saved = np.cumsum([0, *np.maximum(savings, 0)])
    low, high, errors = 0, len(savings), {0: error_after(0), len(savings): floor}
    aim, near_enough = (floor + (budget - floor) * share for share in (_AIM, _NEAR_ENOUGH))
    while high - low > 1 and errors[high] < near_enough:
        share = (errors[low] ** 2 - aim**2) / (errors[low] ** 2 - errors[high] ** 2)
        count = int(np.searchsorted(saved, saved[low] + share * (saved[high] - saved[low])))
        if len(errors) - 2 >= _MAX_GUESSES:
            count = (low + high) // 2
        count = min(max(count, low + 1), high - 1)
        errors[count] = error_after(count)
        low, high = (low, count) if errors[count] <= budget else (count, high)
    return high


def _steps(
    builder: Builder, costs: Costs, evaluator: ErrorEvaluator, start: Modes, budget: float, progress: Progress
) -> Iterator[_Step]:
    """Each way to make a layer more exact. Only the layers that matter are probed in their further modes."""
    layers = [layer for layer in builder.layers if layer.kind is not Kind.MOVEMENT and start[layer] is not Mode.FLOAT]
    scales, cycles = builder.scales(start), sum(costs.cycles(layer, Mode.FLOAT) for layer in builder.layers)
    samples = min(max(int(_PROBED_CYCLES / (cycles * len(layers) + 1)), 2), 16)

    def probed(modes: Modes) -> dict[Layer, float]:
        if not modes:
            return {}
        measure = evaluator.error_by_switch(functools.partial(_probe, builder, modes, scales), samples)
        errors = {}
        for number, layer in enumerate(modes):
            progress("probing layers", number, len(modes))
            errors[layer] = measure(number)
        return errors

    first = probed({layer: start[layer] for layer in layers})
    errors = {layer: {start[layer]: first[layer], Mode.FLOAT: 0.0} for layer in layers}
    significant = [layer for layer in layers if first[layer] ** 2 > budget**2 / (2 * len(layers))]
    for mode in Mode.DYNAMIC, Mode.WEIGHTS:
        open_to = [x for x in significant if mode in x.modes and mode > start[x] and mode >= costs.without_int8(x)]
        for layer, error in probed(dict.fromkeys(open_to, mode)).items():
            errors[layer][mode] = error
    for layer in layers:
        yield from _ladder(layer, start[layer], errors[layer], costs)
    for layer in builder.layers:  # These follow their neighbours, unless a long row of them gains by itself.
        if layer.kind is Kind.MOVEMENT and start[layer] is Mode.INT8:
            yield _Step(layer, Mode.FLOAT, error=0, saving=0, worth=-math.inf)


def _ladder(layer: Layer, mode: Mode, errors: dict[Mode, float], costs: Costs) -> Iterator[_Step]:
    """From each mode, the step that saves the most error for its price."""
    while mode is not Mode.FLOAT:
        worths = {
            other: (errors[mode] ** 2 - error**2) / max(costs.price(layer, other) - costs.price(layer, mode), 1)
            for other, error in errors.items()
            if other > mode
        }
        best = max(worths, key=worths.__getitem__)
        yield _Step(layer, best, errors[mode], errors[mode] ** 2 - errors[best] ** 2, worths[best])
        mode = best


def _probe(builder: Builder, modes: Modes, scales: Scales, results: Sequence[Value]) -> Graph:
    """Build the probe graph. Its last input is the number of the layer, among `modes`, that is to be quantized."""
    new = Counterparts(builder.graph)
    switch = new.graph.input(unused_name(builder.graph, "switch"), (), "int32")
    ending = {(layer.activation or layer.node): (number, layer) for number, layer in enumerate(modes)}
    for node in live_nodes(builder.graph):
        new.update(zip(node.outputs, replay(new.graph, node, [new[value] for value in node.inputs]), strict=True))
        if node in ending:
            number, layer = ending[node]
            inputs, is_int8 = [new[value] for value in layer.node.inputs], modes[layer] is Mode.INT8
            for place, old in enumerate(layer.node.inputs):
                if is_int8 and old.constant is None:
                    inputs[place] = convert(inputs[place], "int8", quantization=scales[old])
            for old, result in zip(layer.outputs, builder.add_layer(layer, modes[layer], inputs, scales), strict=True):
                if old.dtype.is_float:
                    new[old] = where(equal(switch, number), convert(result, old.dtype), new[old])
    for value in results:
        new.graph.output(unused_name(new.graph, "judged"), new[value])
    return new.graph


def _with_rounded_io(builder: Builder, modes: Modes, io_scales: Scales, results: Sequence[Value]) -> Graph:
    """A graph to judge, which takes and gives floats, but rounds them as a user of int8 inputs and outputs would."""
    scales = io_scales | builder.scales(modes)
    inner = builder.build(modes, scales, results, integer_io=io_scales)
    if not io_scales:
        return inner
    new = Counterparts(builder.graph)

    def rounded(old: Value, value: Value) -> Value:
        return convert(value, "int8", quantization=scales[old]) if old in io_scales else value

    new.update({inner.inputs[name]: rounded(old, new[old]) for name, old in builder.graph.inputs.items()})
    for node in live_nodes(inner):
        new.update(zip(node.outputs, replay(new.graph, node, [new[value] for value in node.inputs]), strict=True))
    for old, (name, value) in zip(results, inner.outputs.items(), strict=True):
        new.graph.output(name, convert(rounded(old, new[value]), "float32") if old in io_scales else new[value])
    return new.graph
