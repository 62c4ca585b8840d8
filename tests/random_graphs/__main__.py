"""Try many random graphs: `python -m tests.random_graphs --count 20000 --seed 0`.

Graph n is made from the seed n alone. They run in child processes, so that a crash is reported with its seed. Each
verdict is appended to a log, and a seed that has passed there is not run again, so an interrupted run can be resumed.
"""

import argparse
import contextlib
import faulthandler
import gc
import random
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

_BATCH = 1000
"""Loaded kernels are never unloaded, so no process lives for long."""
_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def _natively():
    yield [None]


@contextlib.contextmanager
def _on_the_reference():
    """Tries the passes alone, which is far quicker as it compiles nothing."""
    yield ["reference"]


@contextlib.contextmanager
def _under_qemu():
    from tests.emulation.machine import emulated_backends
    from tests.emulation.tools import CPUS

    with tempfile.TemporaryDirectory() as folder, emulated_backends(Path(folder)) as backend:
        yield [backend(name) for name in CPUS]


PLACES = {"native": _natively, "reference": _on_the_reference, "qemu": _under_qemu}
"""Each gives the back ends that the seeds take in turn."""


def work(seeds, backends):
    """Prints a line for each seed. The details of a failure go to stderr."""
    from tests.random_graphs.trials import check, random_trial

    faulthandler.enable()
    gc.set_threshold(50_000)
    for seed in seeds:
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
        trial, verdict = None, "passed"
        try:
            check(trial := random_trial(random.Random(seed)), backends[seed % len(backends)])
        except Exception as error:
            print(f"seed {seed} {trial}\n{traceback.format_exc(-4)}", file=sys.stderr)
            verdict = f"failed: {error!r}"[:200]
        print(verdict, flush=True)


def verdicts(seeds, place):
    while seeds:
        batch = seeds[:_BATCH]
        command = [sys.executable, "-m", __package__, "--on", place, "--only", *map(str, batch)]
        done = 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for done, line in enumerate(child.stdout, 1):
                yield batch[done - 1], line.strip()
        if done < len(batch):
            yield batch[done], f"crashed with the status {child.returncode}"
            done += 1
        seeds = seeds[done:]


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--log", type=Path, help="by default in build/; delete it to start afresh")
    parser.add_argument("--on", choices=PLACES, default="native", help="what runs the optimized graphs")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run these here, and log nothing")
    given = parser.parse_args()
    if given.only:
        with PLACES[given.on]() as backends:
            return work(given.only, backends)
    given.log = given.log or Path("build", f"random-graphs-{given.on}.log")
    given.log.parent.mkdir(parents=True, exist_ok=True)
    with given.log.open("a+", buffering=1) as log:
        log.seek(0)
        known = {int(seed): verdict.strip() for seed, _, verdict in (line.partition(" ") for line in log)}
        wanted = range(given.seed, given.seed + given.count)
        seeds, start = [seed for seed in wanted if known.get(seed) != "passed"], time.monotonic()
        for done, (seed, verdict) in enumerate(verdicts(seeds, given.on), 1):
            known[seed] = verdict
            print(seed, verdict, file=log)
            if verdict != "passed":
                print(f"seed {seed} {verdict}", flush=True)
            if done % 500 == 0:
                print(f"{done} of {len(seeds)}, {done / (time.monotonic() - start):.1f} a second", flush=True)
    failed = [seed for seed in wanted if known[seed] != "passed"]
    print(f"{len(wanted) - len(failed)} of {len(wanted)} graphs passed; {given.log} has {len(known)} in all")
    return f"to see one again: {parser.prog} --on {given.on} --only {failed[0]}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
