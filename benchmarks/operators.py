"""Each hot operator as an ONNX model of one node, at its usual size and at ten times that, beside ONNX Runtime.

NAMES are patterns such as 'conv*', and choose among the operators. The engines take turns in short rounds, each in a
process of its own, and their outputs must agree. The last column is Lanewise's time for a unit of work at the large
size over that at the usual one: far above 1 is a cliff, unless the tensors have only outgrown a cache.

An image comes and goes with its channels first, so its time includes transpositions that a whole model does only once.
"""

from __future__ import annotations

import contextlib
import fnmatch
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import onnx

from benchmarks.engines import LANEWISE, ONNXRUNTIME, Arrays
from benchmarks.models import difference
from benchmarks.operator_cases import CASES, Case, Noise
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import SETTLING_SECONDS, Worker, time_in_turns

LARGE = 10
_FLOAT_TOLERANCE = 1e-3
_TOLERANCES = {"uint8": 0.01, "int64": 0.0}


class Times(NamedTuple):
    lanewise: float
    onnxruntime: float

    @property
    def speed_up(self) -> float:
        return self.onnxruntime / self.lanewise


def write_model(case: Case, scale: int, path: Path) -> Arrays:
    """Write the case at so many times its usual work, and give its inputs."""
    random, given = np.random.default_rng(0), case.inputs(scale)
    names = ["" if entry is None else f"x{index}" for index, entry in enumerate(given)]
    results = ", ".join(f"y{index}" for index in range(case.outputs))
    graph = onnx.parser.parse_graph(f"one () => ({results}) {{ {results} = {case.node}() }}")
    graph.node[0].input.extend(names)
    inputs = []
    for name, entry in zip(names, given, strict=True):
        if isinstance(entry, Noise) and entry.is_fed:
            inputs.append(array := entry.draw(random))
            shape = ["length" if axis == entry.open_axis else size for axis, size in enumerate(entry.shape)]
            type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, type, shape))
        elif entry is not None:
            array = entry.draw(random) if isinstance(entry, Noise) else np.asarray(entry)
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=10), path)
    return inputs


def compare(names: Sequence[str], threads: int, rounds: int, seconds: float) -> Iterator[tuple[str, Times, Times]]:
    """Each case's name, and its times at the usual size and at the large one."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(contextlib.closing(Worker())) for engine in (LANEWISE, ONNXRUNTIME)}

        def measure(name: str, scale: int) -> Times:
            inputs = write_model(CASES[name], scale, path := Path(folder, f"{name}-{scale}.onnx"))
            outputs = [worker.open(engine, path, threads, inputs) for engine, worker in workers.items()]
            for ours, theirs in zip(*outputs, strict=True):
                if (share := difference([ours], [theirs])) > _TOLERANCES.get(theirs.dtype.name, _FLOAT_TOLERANCE):
                    raise click.ClickException(f"{name} at {scale} times its size differs by {share:.2g} of the peak")
            return Times(*time_in_turns(workers, rounds, seconds, SETTLING_SECONDS if threads > 1 else 0).values())

        for name in names:
            yield name, measure(name, 1), measure(name, LARGE)


@click.command(help=__doc__)
@click.argument("patterns", metavar="[NAMES]...", nargs=-1)
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.02, show_default=True, help="Of each turn.")
def main(patterns: tuple[str, ...], threads: int, rounds: int, seconds: float) -> None:
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(CASES, pattern)]:
        raise click.UsageError(f"no operator matches {unknown[0]!r}; there are {', '.join(CASES)}")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    print_machine(threads, [LANEWISE.package, ONNXRUNTIME.package])
    peer = "ONNX Runtime, ms", "Speed-up"
    print_header("Operator", "Usual size, ms", *peer, f"{LARGE} times that, ms", *peer, "Time per unit of work")
    slower = []
    for name, usual, large in compare(names, threads, rounds, seconds):
        print_row(name, *_cells(usual), *_cells(large), f"{large.lanewise / LARGE / usual.lanewise:.2f}")
        if min(usual.speed_up, large.speed_up) < 1:
            slower.append(name)
    print(f"\nSlower than ONNX Runtime at either size: {', '.join(slower) or 'none'}")


def _cells(times: Times) -> list[str]:
    return [*(f"{taken * 1e3:.3f}" for taken in times), f"{times.speed_up:.2f}"]


if __name__ == "__main__":
    main()
