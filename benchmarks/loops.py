"""Small ONNX models whose work a run decides, beside ONNX Runtime: a loop, and non-maximum suppression."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx

from benchmarks.engines import LANEWISE, ONNXRUNTIME, Arrays
from benchmarks.models import difference
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import Worker, time_in_turns

_RECURRENCE = """
recurrence (int64 steps, float[100, 64] rows, float[1, 64] first) => (float[1, 64] last, float[?, 1, 64] states) {
    last, states = Loop (steps, , first) <body = step (int64 at, bool go, float[1, 64] state)
        => (bool again, float[1, 64] next, float[1, 64] kept) {
        again = Identity (go)
        row = Gather (rows, at)
        mixed = MatMul (state, weights)
        total = Add (mixed, row)
        next = Tanh (total)
        kept = Identity (next)
    }>
}"""
_SUPPRESSION = """
suppression (float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (int64[?, 3] kept) {
    kept = NonMaxSuppression (boxes, scores, most, overlap, least)
}"""
_LEAST_SCORE = 0.25
_TOLERANCE = 1e-4


def _model(text: str, **constants: Any) -> onnx.ModelProto:
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)


def cases() -> Iterator[tuple[str, onnx.ModelProto, Arrays]]:
    random = np.random.default_rng(0)
    weights, rows, first = (random.standard_normal((count, 64), np.float32) / 10 for count in (64, 100, 1))
    yield (
        "A `Loop` of 100 recurrent steps of 64 units",
        _model(_RECURRENCE, weights=weights),
        [np.array(100), rows, first],
    )

    detector = _model(_SUPPRESSION, most=100, overlap=np.float32(0.45), least=np.float32(_LEAST_SCORE))
    corners = random.uniform(0, 600, (1, 8400, 2))
    boxes = np.concatenate([corners, corners + random.uniform(10, 100, corners.shape)], -1).astype(np.float32)
    for candidates in 100, 5000:
        scores = random.uniform(0, _LEAST_SCORE, (1, 80, 8400)).astype(np.float32)
        scores.flat[random.choice(scores.size, candidates, replace=False)] = random.uniform(0.3, 1, candidates)
        yield f"`NonMaxSuppression` of a YOLO head with {candidates:,} candidates", detector, [boxes, scores]


def compare(rounds: int, seconds: float) -> Iterator[tuple[str, float, float]]:
    """Each case's title, and the times of Lanewise and of ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(contextlib.closing(Worker())) for engine in (LANEWISE, ONNXRUNTIME)}
        for number, (title, model, inputs) in enumerate(cases()):
            onnx.save(model, path := Path(folder, f"{number}.onnx"))
            ours, theirs = (worker.open(engine, path, 1, inputs) for engine, worker in workers.items())
            if (share := difference(ours, theirs)) > _TOLERANCE:
                raise click.ClickException(f"{title} differs by {share:.2g} of the peak")
            times = time_in_turns(workers, rounds, seconds, settling=0)
            yield title, times[LANEWISE], times[ONNXRUNTIME]


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.05, show_default=True, help="Of each turn.")
def main(rounds: int, seconds: float) -> None:
    print_machine(1, [LANEWISE.package, ONNXRUNTIME.package])
    print_header("Model", "Lanewise, ms", "ONNX Runtime, ms", "Speed-up")
    for title, ours, theirs in compare(rounds, seconds):
        print_row(title, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
