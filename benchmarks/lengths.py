"""What a new length costs a language model: time beside a repeated one, and memory over many. For Linux.

    python -m benchmarks.lengths [ENCODER.onnx] [DECODER.onnx] ...

A decoder is a model with inputs named `past...`. It is given one token, and its length is that of the past.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import lanewise as lw
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.serving import resident_megabytes
from lanewise import ops

_HEADS, _HEAD_SIZE = 2, 64


def feeds_for(runtime: lw.Runtime, length: int) -> dict[str, np.ndarray]:
    is_decoder = any(name.startswith("past") for name in runtime.inputs)

    def shape(name: str, declared: Any) -> tuple[int, ...]:
        if name.startswith("past"):
            return 1, declared[1], length, declared[3] if isinstance(declared[3], int) else _HEAD_SIZE
        return (1, length + 1 if name == "attention_mask" else 1) if is_decoder else (1, length)

    return {name: np.ones(shape(name, type.shape), type.dtype.numpy) for name, type in runtime.inputs.items()}


def new_and_repeated(runtime: lw.Runtime, longest: int, rounds: int) -> tuple[float, float]:
    """Medians, in seconds: of a repeated run, and of what the first run at its length took beyond that."""
    runtime.run(feeds_for(runtime, longest))
    pairs = []
    for length in np.random.default_rng(0).permutation(np.tile(np.arange(2, longest), rounds)).tolist():
        feeds, clock = feeds_for(runtime, length), [time.perf_counter()]
        for _ in range(3):
            runtime.run(feeds)
            clock.append(time.perf_counter())
        pairs.append(np.diff(clock))
    new, _, repeated = np.transpose(pairs)
    return float(np.median(repeated)), float(np.median(new - repeated))


def small_decoder() -> lw.Graph:
    """One layer of attention, which is quick enough to run at thousands of lengths."""
    graph, rng = lw.Graph(), np.random.default_rng(0)
    x = ops.take(rng.standard_normal((8, _HEADS, _HEAD_SIZE), "f"), graph.input("input_ids", (1, None), "int64"), 0)
    query = ops.transpose(x, (0, 2, 1, 3))
    present = ops.concat([graph.input("past", (1, _HEADS, None, _HEAD_SIZE)), query], 2)
    graph.output("present", present)
    graph.output("y", ops.softmax(ops.attention(query, present, present)))
    return graph


def watch_memory(lengths: int) -> None:
    runtime, readings = lw.Runtime(small_decoder(), threads=1), []
    runtime.run(feeds_for(runtime, lengths))
    for quarter in np.array_split(np.random.default_rng(0).permutation(lengths), 4):
        for length in quarter.tolist():
            runtime.run(feeds_for(runtime, length))
        readings.append(f"{resident_megabytes():.1f}")
    print(f"Resident MB after each quarter of {lengths:,} lengths of a small decoder: {', '.join(readings)}\n")


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--longest", default=64, show_default=True, help="The longest length that is timed.")
@click.option("--rounds", default=5, show_default=True, help="How often each length is timed.")
@click.option("--lengths", default=5000, show_default=True, help="Over how many the memory is watched.")
def main(models: tuple[Path, ...], longest: int, rounds: int, lengths: int) -> None:
    print_machine(1, ["numpy", "llvmlite"])
    watch_memory(lengths)
    print_header("Model", "Repeated, ms", "A new length adds, µs", f"Arena at {longest}, MB")
    for path in models:
        runtime = lw.load(path, threads=1, workspace=(workspace := lw.Workspace()))
        repeated, added = new_and_repeated(runtime, longest, rounds)
        print_row(
            f"{path.parent.name}/{path.name}",
            f"{repeated * 1e3:.2f}",
            f"{added * 1e6:.0f}",
            f"{workspace.nbytes / 1e6:.2f}",
        )


if __name__ == "__main__":
    main()
