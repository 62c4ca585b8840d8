import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import lanewise as lw


class Plan(NamedTuple):
    threads: int
    arena_bytes: int
    kernels: list[str]


@pytest.fixture
def planned(monkeypatch, capsys):
    """Makes a native runtime of a graph with fixed shapes, and gives it with the plan that `LANEWISE_DEBUG` shows."""

    def plan(graph, threads=1, backend="native"):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setenv("LANEWISE_DEBUG", "2")
            runtime = lw.Runtime(graph, threads=threads, backends=[backend])
        text = capsys.readouterr().err
        ((used, size),) = re.findall(r"plan on (\d+) thread\(s\), ([\d,]+) bytes", text)
        return runtime, Plan(int(used), int(size.replace(",", "")), re.findall(r"^  (\w+) +\d+ tasks", text, re.M))

    return plan


@pytest.fixture
def python():
    """Runs a script in a new interpreter, which must end cleanly, and gives the words that it printed."""

    def run(script, **environment):
        folders = Path(lw.__file__).parents[1], Path(__file__).parents[3]
        ended = subprocess.run(
            [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout.split()

    return run
