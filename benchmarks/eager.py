"""Eager calls beside NumPy: large transposes, and the fixed cost of a small call. Every result is checked."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
import numpy as np

from benchmarks.report import print_header, print_machine, print_row
from lanewise import ops

Call = Callable[[], Any]

_ELEMENTS = ("uint8", "uint16", "uint32")
_SMALL_CALLS = 2000


class Transpose(NamedTuple):
    """One shape for each of `_ELEMENTS`, so that each tensor has 4 to 16 MB."""

    title: str
    perm: tuple[int, ...]
    shapes: Sequence[tuple[int, ...]]


_FEW_CHANNELS = [(1, 3, 1080, 1920), (1, 3, 1080, 1920), (1, 3, 720, 1280)]
_MANY_CHANNELS = [(2, 256, 112, 112), (8, 192, 56, 56), (2, 64, 112, 112)]
TRANSPOSES = [
    Transpose("square", (1, 0), [(3000, 3000), (2000, 2000), (1500, 1500)]),
    Transpose("oblong", (1, 0), [(1234, 5677), (4321, 999), (701, 3001)]),
    Transpose("power of two", (1, 0), [(2048, 2048), (1024, 4096), (2048, 1024)]),
    Transpose("NCHW to NHWC", (0, 2, 3, 1), _FEW_CHANNELS),
    Transpose("NCHW to NHWC", (0, 2, 3, 1), _MANY_CHANNELS),
    Transpose("NHWC to NCHW", (0, 3, 1, 2), [(n, h, w, c) for n, c, h, w in _FEW_CHANNELS]),
    Transpose("NHWC to NCHW", (0, 3, 1, 2), [(n, h, w, c) for n, c, h, w in _MANY_CHANNELS]),
]


def race(ours: Call, numpy: Call, rounds: int, calls: int = 1) -> tuple[float, float]:
    """The median time of one call of each, timed in turn."""
    times = [(timeit.timeit(ours, number=calls), timeit.timeit(numpy, number=calls)) for _ in range(rounds)]
    return statistics.median(t[0] for t in times) / calls, statistics.median(t[1] for t in times) / calls


def time_transpose(
    shape: tuple[int, ...], perm: tuple[int, ...], dtype: str, threads: int, rounds: int
) -> tuple[float, float]:
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=np.dtype(dtype))
    if not np.array_equal(ops.transpose(x, perm, threads=threads), x.transpose(perm)):
        raise click.ClickException(f"the transpose {perm} of {dtype} {shape} is wrong")
    return race(
        lambda: ops.transpose(x, perm, threads=threads), lambda: np.ascontiguousarray(x.transpose(perm)), rounds
    )


def print_transposes(threads: int, rounds: int) -> None:
    print_header("Transpose", "Element, bytes", "MB", "Lanewise, ms", "NumPy, ms", "Speed-up")
    speedups = []
    for title, perm, shapes in TRANSPOSES:
        for dtype, shape in zip(_ELEMENTS, shapes, strict=True):
            ours, numpy = time_transpose(shape, perm, dtype, threads, rounds)
            speedups.append(numpy / ours)
            size = np.dtype(dtype).itemsize
            figures = np.prod(shape) * size / 1e6, ours * 1e3, numpy * 1e3, speedups[-1]
            print_row(f"{title} {shape}", str(size), *(f"{figure:.2f}" for figure in figures))
    print_row("**Geometric mean**", "", "", "", "", f"**{statistics.geometric_mean(speedups):.2f}**")


def print_small_calls(rounds: int) -> None:
    a, b = np.random.default_rng(0).random((2, 16, 16), np.float32)
    out, expected = np.empty_like(a), np.empty_like(a)
    cases: list[tuple[str, Call, Call]] = [
        ("add", lambda: ops.add(a, b), lambda: np.add(a, b, out=expected)),
        ("add, out=", lambda: ops.add(a, b, out=out), lambda: np.add(a, b, out=expected)),
        ("sqrt", lambda: ops.sqrt(a), lambda: np.sqrt(a, out=expected)),
        ("sqrt, out=", lambda: ops.sqrt(a, out=out), lambda: np.sqrt(a, out=expected)),
        ("transpose", lambda: ops.transpose(a, (1, 0)), lambda: np.copyto(expected, a.transpose(1, 0))),
        ("transpose, out=", lambda: ops.transpose(a, (1, 0), out=out), lambda: np.copyto(expected, a.transpose(1, 0))),
    ]
    print_header(f"Call on float32 {a.shape}", "Lanewise, µs", "NumPy with out=, µs", "Ratio")
    for title, call, numpy_call in cases:
        numpy_call()
        if not np.allclose(call(), expected):
            raise click.ClickException(f"{title} is wrong")
        ours, numpy = race(call, numpy_call, rounds, _SMALL_CALLS)
        print_row(title, f"{ours * 1e6:.2f}", f"{numpy * 1e6:.2f}", f"{ours / numpy:.1f}")


@click.command(help=__doc__)
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True, help="For the transposes.")
@click.option("--rounds", type=click.IntRange(min=1), default=15, show_default=True)
def main(threads: int, rounds: int) -> None:
    print_machine(threads, ["lanewise", "numpy"])
    print_transposes(threads, rounds)
    print()
    print_small_calls(rounds)


if __name__ == "__main__":
    main()
