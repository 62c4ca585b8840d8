"""Models exported to WebAssembly, beside LiteRT.js for TFLite files and ONNX Runtime Web for ONNX ones, on one thread.

It needs Node.js 22 or later, and a folder in which `npm install @litertjs/core onnxruntime-web` has run. The engines
take turns in one process. "Code" is the .wasm and the .mjs without the weights. An export must give Python's results.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import lanewise as lw
from benchmarks.models import disagreement, length_option, make_inputs, picture_option
from benchmarks.report import print_header, print_machine, print_row


class Figures(NamedTuple):
    seconds: float
    peer_seconds: float
    code_bytes: int


def compare(model: Path, peers: Path, node: str, rounds: int, length: int, picture: Path | None) -> Figures:
    graph = lw.read(model)
    inputs = dict(zip(graph.inputs, make_inputs(graph, length, picture), strict=True))
    expected = list(lw.Runtime(graph).run(inputs).values())
    with tempfile.TemporaryDirectory() as folder:
        files = lw.export(graph, Path(folder, "model"), target="wasm")
        for number, array in enumerate(inputs.values()):
            array.tofile(Path(folder, f"input{number}"))
        ports = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in inputs.items()]
        task = {"folder": folder, "file": str(model.absolute()), "peers": str(peers.resolve()), "rounds": rounds}
        command = [node, str(Path(__file__).with_suffix(".mjs")), json.dumps(task | {"ports": ports})]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise click.ClickException(f"{model.name}: {done.stderr}")
        report = json.loads(Path(folder, "report.json").read_bytes())
        actual = [np.fromfile(Path(folder, f"output{n}"), y.dtype).reshape(y.shape) for n, y in enumerate(expected)]
        total_bytes = sum(file.stat().st_size for file in files if file.suffix in (".wasm", ".mjs"))
    if complaint := disagreement(graph, actual, expected):
        raise click.ClickException(f"{model.name}: the export {complaint}")
    return Figures(
        statistics.median(report["ours"]), statistics.median(report["peer"]), total_bytes - report["weights"]
    )


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--peers", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path), help="That folder."
)
@click.option("--node", default="node", show_default=True, help="The Node.js to run.")
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@length_option
@picture_option
def main(files: Sequence[Path], peers: Path, node: str, rounds: int, length: int, picture: Path | None) -> None:
    print_machine(1, ["lanewise"])
    print_header("Model", "Lanewise, ms", "Peer, ms", "Speed-up", "Code, KB")
    speedups = []
    for model in files:
        ours, theirs, code_bytes = compare(model, peers, node, rounds, length, picture)
        speedups.append(theirs / ours)
        times = ours * 1e3, theirs * 1e3, theirs / ours
        print_row(model.stem, *(f"{figure:.2f}" for figure in times), f"{code_bytes / 1024:.0f}")
    print_row("**Geometric mean**", "", "", f"**{statistics.geometric_mean(speedups):.2f}**", "")


if __name__ == "__main__":
    main()
