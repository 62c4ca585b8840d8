"""The memory that several processes take for one language model, with and without the model cache. For Linux.

It is the sum of their proportional set sizes (PSS), in which a shared page counts once.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

import lanewise as lw
from benchmarks.lengths import feeds_for
from benchmarks.report import print_header, print_machine, print_row

_loaded: list[lw.Runtime] = []


def _load_and_run(model: Path, cache: bool) -> int:
    _loaded.append(runtime := lw.load(model, threads=1, cache=cache))
    runtime.run(feeds_for(runtime, 4))
    return os.getpid()


def total_megabytes(model: Path, processes: int, cache: bool) -> float:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(processes)]
        ids = [worker.submit(_load_and_run, model, cache).result() for worker in workers]
        rollups = [Path(f"/proc/{id}/smaps_rollup").read_text() for id in ids]
    return sum(int(rollup.partition("Pss:")[2].split()[0]) for rollup in rollups) / 1024


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--processes", type=click.IntRange(min=1), default=4, show_default=True)
def main(model: Path, processes: int) -> None:
    print_machine(1, ["lanewise"])
    print_header("Processes", "Memory, MB", "With the model cache, MB")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LANEWISE_CACHE_DIR"] = folder
        total_megabytes(model, 1, cache=True)  # fills both caches
        print_row(str(processes), *(f"{total_megabytes(model, processes, cache):,.0f}" for cache in (False, True)))


if __name__ == "__main__":
    main()
