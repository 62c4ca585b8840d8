"""The object that `lanewise export` writes for this CPU, beside the same model in Python, on one thread.

It needs a C compiler, `cc`, to link the object. "Code" is all of the object but its weights. The status is 1 if a
model is refused or gives other bits than in Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import lanewise as lw
from benchmarks.engines import LANEWISE, Arrays, Engine, Run
from benchmarks.models import length_option, make_inputs
from benchmarks.networks import NETWORKS, write_networks
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import Worker, time_in_turns
from lanewise.exporter import export
from lanewise.exporter.model import ExportOptions
from lanewise.plan.workspace import aligned_bytes
from lanewise.simd import host


def open_object(library: Path, threads: int) -> Run:
    """Beside the library lie arrays like its workspace, its state and its outputs."""
    function = ctypes.CDLL(str(library)).model_run
    with np.load(library.with_suffix(".npz")) as saved:
        workspace = aligned_bytes(int(saved["workspace"]))
        state, results = ([saved[key] for key in saved if key.startswith(role)] for role in ("state", "result"))
    outputs = [np.zeros_like(array) for array in (*results, *state)]
    start, written = workspace.ctypes.data_as(ctypes.c_void_p), _addresses(outputs)  # `start` keeps it alive
    given: Arrays | None = None
    read = None

    def run(inputs: Arrays) -> Arrays:
        nonlocal given, read
        if inputs is not given:  # a caller in C would not pay for this
            given, read = inputs, _addresses([*inputs, *state])
        if status := function(start, read, written):
            raise RuntimeError(f"the run gave the status {status}")
        return outputs[: len(results)]

    return run


def _addresses(arrays: Arrays) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


OBJECT = Engine("Exported", "lanewise", open_object)


def compare(model: Path, folder: Path, rounds: int, seconds: float, length: int = 1) -> tuple[int, int, float, float]:
    """The bytes of weights and of code, and the times in Python and of the object."""
    graph, library = lw.read(model), folder / "model.so"
    inputs = make_inputs(graph, length)
    shapes = {key: x.shape for key, x in zip(graph.inputs, inputs, strict=True)}
    files = export(graph, "model", host.current(), ExportOptions(shapes))
    built = files.model.built
    library.with_suffix(".o").write_bytes(files.code)
    subprocess.run(["cc", "-shared", "-o", library, library.with_suffix(".o")], check=True)
    with contextlib.closing(Worker()) as python, contextlib.closing(Worker()) as exported:
        expected = python.open(LANEWISE, model, 1, inputs)
        arrays = {f"state{index}": variable.initial for index, variable in enumerate(graph.variables.values())}
        arrays |= {f"result{index}": array for index, array in enumerate(expected)}
        np.savez(
            library.with_suffix(".npz"),
            allow_pickle=False,
            workspace=built.tensor_bytes + built.scratch_bytes,
            **arrays,
        )
        if [y.tobytes() for y in exported.open(OBJECT, library, 1, inputs)] != [y.tobytes() for y in expected]:
            raise RuntimeError("the object's results differ from Python's")
        times = time_in_turns({LANEWISE: python, OBJECT: exported}, rounds, seconds)
    return built.weight_bytes, len(files.code) - built.weight_bytes, times[LANEWISE], times[OBJECT]


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--network", "networks", multiple=True, type=click.Choice([*NETWORKS, "none"]), help="Default: all.")
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.25, show_default=True, help="Of each turn.")
@length_option
def main(files: Sequence[Path], networks: Sequence[str], rounds: int, seconds: float, length: int) -> None:
    failed = False
    print_machine(1, [LANEWISE.package])
    print_header("Model", "Weights, KB", "Code, KB", "Python, ms", "Exported, ms", "Speed-up")
    with tempfile.TemporaryDirectory() as folder:
        for model in (*write_networks(networks, folder), *files):
            try:
                weights, code, python, exported = compare(model, Path(folder), rounds, seconds, length)
            except (lw.Error, RuntimeError) as error:
                click.echo(f"{model.name}: {error}", err=True)
                failed = True
                continue
            sizes = f"{weights / 1e3:,.0f}", f"{code / 1e3:,.0f}"
            print_row(model.stem, *sizes, f"{python * 1e3:.3f}", f"{exported * 1e3:.3f}", f"{python / exported:.2f}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
