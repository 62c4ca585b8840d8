"""From `import` to the first result in a new process, with NumPy imported already, beside the format's own runtime.

Cold is with an empty kernel cache. Warm is the median of several processes after that, and cached is the
same with the model cache. Memory is the peak, on Linux.
"""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

import lanewise as lw
from benchmarks.engines import LANEWISE, Engine
from benchmarks.models import length_option, make_inputs, own_runtime
from benchmarks.networks import write_networks
from benchmarks.report import print_header, print_machine, print_row

_FIRST_RESULT = """
import pathlib, pickle, sys, time
model, inputs = sys.argv[1], pickle.loads(pathlib.Path(sys.argv[2]).read_bytes())
start = time.perf_counter()
{}
print(time.perf_counter() - start, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
_PROGRAMS = {
    "lanewise": "import lanewise; lanewise.load(model, threads=1).run(*inputs)",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model, num_threads=1)
interpreter.allocate_tensors()
for details, array in zip(interpreter.get_input_details(), inputs):
    interpreter.set_tensor(details["index"], array)
interpreter.invoke()
""",
    "onnx runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options)
session.run(None, {port.name: array for port, array in zip(session.get_inputs(), inputs)})
""",
}


def first_result(engine: Engine, model: Path, folder: str, cache: str = "warm") -> tuple[float, float]:
    """Seconds and megabytes."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "LANEWISE_CACHE_DIR": f"{folder}/{cache}"}
    environment["LANEWISE_CACHE_MODELS"] = "1" if cache == "models" else "0"
    program = _FIRST_RESULT.format(_PROGRAMS[engine.title.lower()])
    command = [sys.executable, "-c", program, str(model), f"{folder}/inputs"]
    printed = subprocess.run(command, env=environment | {"ORT_DISABLE_TELEMETRY": "1"}, capture_output=True, check=True)
    seconds, kilobytes = map(float, printed.stdout.split())
    return seconds, kilobytes / 1024


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@length_option
def main(files: Sequence[Path], rounds: int, length: int) -> None:
    print_machine(1, ["lanewise", "llvmlite"])
    print_header(
        "Model", "Cold, s", "Warm, s", "Cached, s", "Its runtime, s", "Memory, MB", "Cached, MB", "Its runtime's, MB"
    )
    with tempfile.TemporaryDirectory() as folder:
        for number, model in enumerate((*write_networks(["mobilenet_v2"], folder), *files)):
            Path(folder, "inputs").write_bytes(pickle.dumps(make_inputs(lw.read(model), length)))
            starts = (LANEWISE, "warm"), (LANEWISE, "models"), (own_runtime(model), "warm")
            runs = [
                [first_result(engine, model, folder, cache) for engine, cache in starts] for _ in range(rounds + 1)
            ][1:]
            cold = first_result(LANEWISE, model, folder, f"cold{number}")[0]
            times, memories = ([statistics.median(run[n][part] for run in runs) for n in range(3)] for part in (0, 1))
            print_row(model.stem, *(f"{time:.3f}" for time in (cold, *times)), *(f"{size:.0f}" for size in memories))


if __name__ == "__main__":
    main()
