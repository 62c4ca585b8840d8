"""Whole models on Lanewise, their format's own runtime (LiteRT, which runs XNNPACK, or ONNX Runtime) and OpenVINO.

The engines take turns in short rounds, so a change in the machine's speed falls on all of them alike. A time is the
median over the rounds of each round's median. † marks an engine whose outputs differ from the own runtime's.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import lanewise as lw
from benchmarks.engines import LANEWISE, LITERT, ONNXRUNTIME, OPENVINO, Arrays, Engine, open_onnxruntime
from benchmarks.networks import NETWORKS, write_networks
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import Worker, time_in_turns

_FLOAT_TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2
_QUANTIZED_TOLERANCE = 0.1
_LEAST_PEAK = 1e-2
"""Scores that are all near zero are judged as if this were their peak."""


length_option = click.option(
    "--length", type=click.IntRange(min=1), default=128, show_default=True, help="Of axes that vary."
)
picture_option = click.option(
    "--picture",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Feed it to image inputs, not noise.",
)


def make_inputs(graph: lw.Graph, length: int = 1, picture: Path | None = None) -> Arrays:
    """Seeded noise, or ones for indices and masks. A batch that varies is 1, and any other such size is `length`."""
    random, inputs = np.random.default_rng(0), []
    for value in graph.inputs.values():
        shape = [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(value.shape)]
        low, high = value.dtype.limits if value.dtype.is_integer and value.dtype.bits <= 16 else (0, 1)
        low = 1 if value.dtype.is_integer and value.dtype.bits > 16 else low
        if picture and len(shape) == 4 and 3 in shape[1::2]:
            numbers = low + (high - low) / 255 * _pixels(picture, shape)
        else:
            numbers = random.uniform(low, high, shape)
        inputs.append(numbers.astype(value.dtype.numpy, order="C"))
    return inputs


def _pixels(picture: Path, shape: Sequence[int]) -> NDArray[Any]:
    """A picture's bytes, stretched to an NHWC or NCHW shape."""
    has_channels_last = shape[3] == 3
    height, width = shape[1:3] if has_channels_last else shape[2:]
    with Image.open(picture) as image:
        pixels = np.asarray(image.convert("RGB").resize((width, height)))
    return np.broadcast_to(pixels if has_channels_last else np.moveaxis(pixels, 2, 0), shape)


def difference(actual: Arrays, expected: Arrays) -> float:
    """The largest error in any output, as a share of that output's largest value. NaN counts as infinite."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    errors = [
        np.abs(a.astype(np.float64) - e).max(initial=0) / np.abs(e.astype(np.float64)).max(initial=_LEAST_PEAK)
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def disagreement(graph: lw.Graph, actual: Arrays, expected: Arrays, nudged: Arrays = ()) -> str:
    """How two engines' outputs differ by more than rounding explains, or "" if they agree.

    In a quantized model one tie that falls the other way moves some later elements by several steps, so its outputs are
    judged as wholes. In a deep one they move far. `nudged` shows how far: it is `expected` for all but the same inputs.
    """
    values = [value for node in graph.nodes for value in node.inputs]
    share = difference(actual, expected)
    if np.isfinite(share) and any(value.quantization or value.dtype.bits == 8 for value in values):
        error = max(map(_relative_l2, actual, expected))
        tolerance = max(_QUANTIZED_TOLERANCE, 1.5 * max(map(_relative_l2, nudged, expected), default=0))
        return f"is off by {error:.2g} of the L2 norm" if error > tolerance else ""
    tolerance = _HALF_TOLERANCE if any(value.dtype.is_half for value in values) else _FLOAT_TOLERANCE
    return f"is off by {share:.2g} of the peak" if share > tolerance else ""


def _relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    wanted = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wanted)) / max(float(np.linalg.norm(wanted)), _LEAST_PEAK)


def own_runtime(model: Path) -> Engine:
    return ONNXRUNTIME if model.suffix == ".onnx" else LITERT


class Timing(NamedTuple):
    seconds: float
    is_right: bool


def compare(
    model: Path,
    engines: Sequence[Engine],
    threads: int,
    rounds: int,
    seconds: float,
    length: int = 1,
    picture: Path | None = None,
) -> dict[Engine, Timing]:
    """The timing of each engine that runs the model. Failures and wrong outputs are explained on stderr."""
    own = own_runtime(model)
    engines = [engine for engine in engines if engine is own or engine not in (LITERT, ONNXRUNTIME)]
    try:
        graph = lw.read(model)
    except lw.Error as error:
        click.echo(f"{_label(model)}: {error}", err=True)
        return {}
    inputs = make_inputs(graph, length, picture)
    with contextlib.ExitStack() as stack:
        workers, outputs = {}, {}
        for engine in engines:
            worker = stack.enter_context(contextlib.closing(Worker()))
            try:
                outputs[engine] = worker.open(engine, model, threads, inputs)
                worker.measure(0)  # an engine may crash only after its first result
                workers[engine] = worker
            except Exception as error:
                click.echo(f"{_label(model)}: {engine.title} fails: {' '.join(str(error).split())}", err=True)
        if own not in workers:
            return {}
        expected, nudged = _exact_outputs(model, inputs) if own is ONNXRUNTIME else (outputs[own], ())
        wrong = set()
        for engine in workers:
            if complaint := disagreement(graph, outputs[engine], expected, nudged):
                click.echo(f"{_label(model)}: {engine.title} {complaint}", err=True)
                wrong.add(engine)
        times = time_in_turns(workers, rounds, seconds)
    return {engine: Timing(time, engine not in wrong) for engine, time in times.items()}


def _exact_outputs(model: Path, inputs: Arrays) -> tuple[Arrays, Arrays]:
    """ONNX Runtime's outputs for the inputs, and for those with one float in a thousand raised by a pixel's step."""
    run, nudged = open_onnxruntime(model, 1, exact=True), [array.copy() for array in inputs]
    for array in nudged:
        if array.dtype.kind == "f":
            array.flat[::1000] += 1 / 255
    return run(inputs), run(nudged)


def _label(model: Path) -> str:
    """Exporters call every file model.onnx, and name its folder."""
    return model.parent.name if model.stem == "model" else model.stem


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--network", "networks", multiple=True, type=click.Choice([*NETWORKS, "none"]), help="Default: all.")
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.25, show_default=True, help="Of each turn.")
@length_option
@picture_option
def main(
    files: Sequence[Path],
    networks: Sequence[str],
    threads: int,
    rounds: int,
    seconds: float,
    length: int,
    picture: Path | None,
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
            timings = compare(model, engines, threads, rounds, seconds, length, picture)
            ours = timings.get(LANEWISE)
            failed |= not (ours and ours.is_right)
            ratios = {peer: timings[peer].seconds / ours.seconds for peer in peers if ours and peer in timings}
            for peer, ratio in ratios.items():
                speedups[peer].append(ratio)
            marks = {engine: "" if timing.is_right else "†" for engine, timing in timings.items()}
            print_row(
                _label(model),
                *(f"{timings[e].seconds * 1e3:.3f}{marks[e]}" if e in timings else "-" for e in engines),
                *(f"{ratios[peer]:.2f}{marks[peer]}" if peer in ratios else "-" for peer in peers),
            )
    means = [f"**{statistics.geometric_mean(found):.2f}**" if found else "-" for found in speedups.values()]
    print_row("**Geometric mean**", *[""] * len(engines), *means)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
