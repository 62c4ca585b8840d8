"""Check and time models that PyTorch exports, against ONNX Runtime: `python -m benchmarks.from_pytorch [NAME...]`.

It needs torch, onnxscript and onnxruntime. Each model goes through both of PyTorch's exporters, with dynamic axes.
The error is the largest difference, as a share of the largest result. The status is 1 if one is too large.
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

import lanewise as lw
from benchmarks import report
from benchmarks.torch_models import MODELS, Model

EXPORTERS = ("script", "dynamo")
TOLERANCE = 1e-4


def sample(model: Model, shape: tuple[int, ...]) -> NDArray[Any]:
    random = np.random.default_rng(0)
    if not model.takes_tokens:
        return random.standard_normal(shape, np.float32)
    tokens = random.integers(1, 2000, shape)
    tokens[-1, -3:] = 0
    return tokens


def export(model: Model, exporter: str, path: Path) -> None:
    torch.manual_seed(0)
    module, example = model.build().eval(), torch.from_numpy(sample(model, model.shapes[0]))
    with torch.no_grad():
        for parameter in module.parameters():  # or an exporter drops the scales of 1 and the biases of 0
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    axes = [axis for axis, sizes in enumerate(zip(*model.shapes, strict=True)) if len(set(sizes)) > 1]
    options: dict[str, Any] = (
        {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)], "external_data": False}
        if exporter == "dynamo"
        else {"dynamic_axes": {"x": {axis: f"size{axis}" for axis in axes}}, "opset_version": 17}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), path, input_names=["x"], dynamo=exporter == "dynamo", verbose=False, **options
        )


def best_times(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The shortest time of each, taken in turns."""
    best, end = [float("inf")] * len(runs), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for index, run in enumerate(runs):
            for _ in range(3):
                start = time.perf_counter()
                run()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def compare(model: Model, path: Path, threads: int, seconds: float) -> bool:
    """Print a row for each shape, and say whether all agree. A `FallbackWarning` lists any node that is not native."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its workers spin through our turn
    session, runtime = onnxruntime.InferenceSession(path, options), lw.load(path, threads=threads)
    errors = []
    for shape in model.shapes:
        x = sample(model, shape)
        ours, theirs = functools.partial(runtime.run, x), functools.partial(session.run, None, {"x": x})
        pairs = zip(ours().values(), theirs(), strict=True)
        errors.append(
            np.max([np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs])
        )
        own, other = best_times([ours, theirs], seconds)
        times = f"{own * 1e3:.2f}", f"{other * 1e3:.2f}", f"{other / own:.2f}"
        report.print_row(path.stem, "x".join(map(str, shape)), f"{errors[-1]:.0e}", *times)
    return all(error <= TOLERANCE for error in errors)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--exporter", "exporters", multiple=True, default=EXPORTERS, type=click.Choice(EXPORTERS))
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), help="Keep and reuse the files here.")
@click.option("--threads", default=1, type=click.IntRange(1))
@click.option("--seconds", default=1.0, type=click.FloatRange(0.01), help="To spend timing each shape.")
def main(names: Sequence[str], exporters: Sequence[str], folder: Path | None, threads: int, seconds: float) -> None:
    report.print_machine(threads, ["torch", "onnxruntime"])
    report.print_header("Model", "Input", "Error", "Lanewise, ms", "ONNX Runtime, ms", "Speed-up")
    agreed = True
    with tempfile.TemporaryDirectory() as temporary:
        (folder := folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in names or MODELS:
            for exporter in exporters:
                if not (path := folder / f"{name}_{exporter}.onnx").exists():
                    export(MODELS[name], exporter, path)
                try:
                    agreed &= compare(MODELS[name], path, threads, seconds)
                except lw.Error as error:
                    print(f"{path.stem}: {error}", file=sys.stderr)
                    agreed = False
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
