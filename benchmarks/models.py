"""Whole models on Lanewise, their format's own runtime (LiteRT, which runs XNNPACK, or ONNX Runtime) and OpenVINO.

The engines take turns in short rounds, so a change in the machine's speed falls on all of them alike. A time is the
median over the rounds of each round's median. An engine whose outputs differ from the own runtime's gets no time.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import lanewise as lw
from benchmarks.engines import LANEWISE, LITERT, ONNXRUNTIME, OPENVINO, Arrays, Engine, open_onnxruntime
from benchmarks.networks import NETWORKS, write_networks
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import Worker, time_in_turns

_FLOAT_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.1
_LEAST_PEAK = 1e-2
"""Scores that are all near zero are judged as if this were their peak."""


def make_inputs(graph: lw.Graph, length: int = 1) -> Arrays:
    """Seeded noise, or ones for indices and masks. A batch that varies is 1, and any other such size is `length`."""
    random, inputs = np.random.default_rng(0), []
    for value in graph.inputs.values():
        shape = [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(value.shape)]
        low, high = value.dtype.limits if value.dtype.is_integer and value.dtype.bits <= 16 else (0, 1)
        low = 1 if value.dtype.is_integer and value.dtype.bits > 16 else low
        inputs.append(random.uniform(low, high, shape).astype(value.dtype.numpy))
    return inputs


def difference(actual: Arrays, expected: Arrays) -> float:
    """The largest error in any output, as a share of that output's largest value. NaN counts as infinite."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    errors = [
        np.abs(a.astype(np.float64) - e).max(initial=0) / np.abs(e.astype(np.float64)).max(initial=_LEAST_PEAK)
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def own_runtime(model: Path) -> Engine:
    return ONNXRUNTIME if model.suffix == ".onnx" else LITERT


def compare(
    model: Path, engines: Sequence[Engine], threads: int, rounds: int, seconds: float, length: int = 1
) -> dict[Engine, float]:
    """The time of each engine that runs the model and agrees with its own runtime. The others are explained."""
    own = own_runtime(model)
    engines = [engine for engine in engines if engine is own or engine not in (LITERT, ONNXRUNTIME)]
    try:
        graph = lw.read(model)
    except lw.Error as error:
        click.echo(f"{model.name}: {error}", err=True)
        return {}
    inputs = make_inputs(graph, length)
    quantized = any(value.quantization or value.dtype.bits == 8 for node in graph.nodes for value in node.inputs)
    with contextlib.ExitStack() as stack:
        workers, outputs = {}, {}
        for engine in engines:
            worker = stack.enter_context(contextlib.closing(Worker()))
            try:
                outputs[engine] = worker.open(engine, model, threads, inputs)
                workers[engine] = worker
            except Exception as error:
                click.echo(f"{model.name}: {engine.title} fails: {' '.join(str(error).split())}", err=True)
        if own not in outputs:
            return {}
        expected = open_onnxruntime(model, 1, exact=True)(inputs) if own is ONNXRUNTIME else outputs[own]
        for engine, actual in outputs.items():
            share = difference(actual, expected)
            if share > (_QUANTIZED_TOLERANCE if quantized else _FLOAT_TOLERANCE):
                click.echo(f"{model.name}: {engine.title} is off by {share:.2g} of the peak", err=True)
                if engine is not own:
                    del workers[engine]
        return time_in_turns(workers, rounds, seconds)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--network", "networks", multiple=True, type=click.Choice([*NETWORKS, "none"]), help="Default: all.")
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.25, show_default=True, help="Of each turn.")
@click.option("--length", type=click.IntRange(min=1), default=128, show_default=True, help="Of axes that vary.")
def main(
    files: Sequence[Path], networks: Sequence[str], threads: int, rounds: int, seconds: float, length: int
) -> None:
    wanted = {OPENVINO, *map(own_runtime, files), *([] if "none" in networks else [LITERT])}
    peers = [engine for engine in (LITERT, ONNXRUNTIME, OPENVINO) if engine in wanted and engine.is_installed]
    engines = [LANEWISE, *peers]
    speedups: dict[Engine, list[float]] = {peer: [] for peer in peers}
    failed = False
    print_machine(threads, [engine.package for engine in engines])
    print_header("Model", *(f"{e.title}, ms" for e in engines), *(f"Speed-up over {peer.title}" for peer in peers))
    with tempfile.TemporaryDirectory() as folder:
        for model in (*write_networks(networks, folder), *files):
            times = compare(model, engines, threads, rounds, seconds, length)
            failed |= LANEWISE not in times
            ratios = {peer: times[peer] / times[LANEWISE] for peer in peers if peer in times and LANEWISE in times}
            for peer, ratio in ratios.items():
                speedups[peer].append(ratio)
            print_row(
                model.stem,
                *(f"{times[engine] * 1e3:.3f}" if engine in times else "-" for engine in engines),
                *(f"{ratios[peer]:.2f}" if peer in ratios else "-" for peer in peers),
            )
    means = [f"**{statistics.geometric_mean(found):.2f}**" if found else "-" for found in speedups.values()]
    print_row("**Geometric mean**", *[""] * len(engines), *means)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
