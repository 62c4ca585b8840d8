"""The steps of quantizing, in order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lanewise.errors import Error, InvalidParameterError, QuantizationWarning, warn_caller
from lanewise.graph.graph import Graph, Value
from lanewise.graph.patterns import Readers
from lanewise.graph.ports import ports_of
from lanewise.quantizer import diagnostics
from lanewise.quantizer.building import Builder, Scales
from lanewise.quantizer.costs import Costs
from lanewise.quantizer.equalization import Equalizer
from lanewise.quantizer.float_model import Observer, prepared, with_interface_of
from lanewise.quantizer.judging import ErrorEvaluator
from lanewise.quantizer.layers import Kind, Layer, Mode, find_layers, has_float_weights
from lanewise.quantizer.report import KeptLayer, Progress, Report
from lanewise.quantizer.samples import Reservoir, Sample, checked_samples
from lanewise.quantizer.search import Choice, search
from lanewise.quantizer.statistics import Statistics
from lanewise.quantizer.weights import mixes_all_channels
from lanewise.runtime.arguments import checked_resources
from lanewise.simd.targets import TARGETS

DEFAULT_BUDGET = 0.04
_FIRST_SAMPLES = 64
"""The first samples decide the equalization, and so are run twice."""
_HELD_OUT_SHARE, _MAX_HELD_OUT = 4, 64


def quantize_graph(
    source: Graph,
    samples: Iterable[Any],
    *,
    max_error: float = DEFAULT_BUDGET,
    integer_io: bool = False,
    target: str | None = None,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
) -> tuple[Graph, Report]:
    _check_options(max_error, integer_io, target, threads)
    progress("optimizing", None, None)
    graph = prepared(source, wide_io=integer_io)
    with contextlib.ExitStack() as stack:
        first, held_out, answers = (
            stack.enter_context(contextlib.closing(Reservoir(size)))
            for size in (_FIRST_SAMPLES, _MAX_HELD_OUT, _MAX_HELD_OUT)
        )
        stream = _with_state(source, graph, checked_samples(source, samples), threads)
        for sample in itertools.islice(stream, _FIRST_SAMPLES):
            first.offer(sample)
        if not first:
            raise InvalidParameterError("there are no samples; give some typical inputs, such as a hundred")
        identical = diagnostics.IdenticalSamplesCheck(len(source.inputs))
        misscaled = diagnostics.scaling_warnings(graph, source.inputs, first)
        graph = _equalized(graph, first, threads)
        layers, io_values = find_layers(graph), _float_io(source, graph) if integer_io else []
        tensors = list(dict.fromkeys([*(v for x in layers if x.inputs for v in (*x.inputs, *x.outputs)), *io_values]))
        calibrating = _holding_out(map(identical.add, itertools.chain(first, stream)), held_out, progress)
        statistics, count = _calibrate(graph, tensors, calibrating, threads)
        builder = Builder(graph, layers, statistics)
        costs = Costs(layers, Readers.of(graph), statistics, TARGETS[target] if target else None)
        exact = functools.partial(builder.build, dict.fromkeys(layers, Mode.FLOAT), {})
        evaluator = ErrorEvaluator(graph, exact, held_out or first, answers, threads)
        io_scales = _io_scales(builder, io_values, statistics)
        choice = search(builder, costs, evaluator, max_error, io_scales, progress)
    scales, error = io_scales | builder.scales(choice.modes), choice.error
    result = with_interface_of(source, builder.build(choice.modes, scales, integer_io=io_values))
    warnings = [*(identical.warnings() or misscaled), *diagnostics.budget_warnings(choice.modes, error, max_error)]
    for warning in warnings:
        warn_caller(warning, QuantizationWarning)
    counts = Counter(choice.modes[layer].name.lower() for layer in layers if layer.has_weights)
    return result, Report(count, len(held_out), error, dict(counts), _kept(layers, choice), warnings)


def _check_options(max_error: object, integer_io: object, target: object, threads: int | None) -> None:
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real) or not float(max_error) > 0:
        raise InvalidParameterError(f"max_error must be a number above 0, such as 0.03 for 3%, not {max_error!r}")
    if not isinstance(integer_io, bool):
        raise InvalidParameterError(f"integer_io must be True or False, not {integer_io!r}")
    if not (target is None or (isinstance(target, str) and target in TARGETS)):
        raise InvalidParameterError(f"target must be None or one of {', '.join(TARGETS)}, not {target!r}")
    checked_resources(1 if threads is None else threads)


def _with_state(source: Graph, graph: Graph, samples: Iterator[Sample], threads: int | None) -> Iterator[Sample]:
    """Each sample with the variables after it, as the float model has them when it runs the samples in turn.

    So a sample that the model refuses, such as for an index out of range, fails here, where its number is known.
    """
    state, observer = [variable.initial for variable in source.variables.values()], Observer(graph, [], threads)
    for number, sample in enumerate(samples):
        whole = [*sample, *state]
        try:
            state = observer.run(whole)[0][len(source.outputs) :]
        except Error as error:
            raise error.within(f"sample {number}") from None
        yield whole


def _equalized(graph: Graph, samples: Iterable[Sample], threads: int | None) -> Graph:
    if not (equalizer := Equalizer(graph)).tensors:
        return graph
    observer = Observer(graph, equalizer.tensors, threads)
    calibrating = (sample for number, sample in enumerate(samples) if not _is_held_out(number))
    return equalizer.equalized(observer.run(sample)[1] for sample in calibrating)


def _is_held_out(number: int) -> bool:
    return number % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1


def _holding_out(samples: Iterable[Sample], held_out: Reservoir, progress: Progress) -> Iterator[Sample]:
    for number, sample in enumerate(samples):
        progress("calibrating", number, None)
        if _is_held_out(number):
            held_out.offer(sample)
        else:
            yield sample


def _calibrate(
    graph: Graph, tensors: Sequence[Value], samples: Iterable[Sample], threads: int | None
) -> tuple[dict[Value, Statistics], int]:
    mixed = {node.inputs[0] for node in graph.nodes if has_float_weights(node) and mixes_all_channels(node)}
    statistics = {value: Statistics(with_covariance=value in mixed) for value in tensors}
    observer, count = Observer(graph, tensors, threads), 0
    for sample in samples:
        for value, array in zip(tensors, observer.run(sample)[1], strict=True):
            statistics[value].add(array)
        count += 1
    return statistics, count


def _float_io(source: Graph, graph: Graph) -> list[Value]:
    """The user's float32 inputs and outputs, but for those that make up a port, such as a ZipMap's scores."""
    in_ports = {part for port in ports_of(source.metadata).values() for part in port.parts}
    by_name = {**graph.inputs, **graph.outputs}
    io_values = [by_name[name] for name in (*source.inputs, *source.outputs) if name not in in_ports]
    return [value for value in io_values if value.dtype == "float32"]


def _io_scales(builder: Builder, io_values: Sequence[Value], statistics: Mapping[Value, Statistics]) -> Scales:
    if unbounded := [value.name for value in io_values if not statistics[value].is_finite]:
        raise InvalidParameterError(
            f'"{unbounded[0]}" is not finite on the samples, so it cannot be int8; drop integer_io'
        )
    return {value: builder.quantization_of(value) for value in io_values}


def _kept(layers: Sequence[Layer], choice: Choice) -> list[KeptLayer]:
    kept = []
    for layer in layers:
        mode = choice.modes[layer]
        if layer in choice.blamed:
            reason = f"quantized, it alone gives an error of {choice.blamed[layer]:.1%}"
        elif layer.kind is Kind.PRODUCT and mode > Mode.DYNAMIC:
            reason = "it would be slower in int8"
        else:
            continue
        kept.append(KeptLayer(layer.node.name, layer.node.op, mode.name.lower(), reason))
    return kept
