"""Run the command in this process, in an empty folder, on models given as graphs."""

from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.cli import main
from lanewise.compiler.passes.rewriting import prune


class Command:
    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def use(self, graph):
        """Make the file "model" read as a fresh copy of this graph."""
        Path("model").touch()
        self._monkeypatch.setattr("lanewise.formats.read_model", lambda *_: prune(graph))

    def use_copy(self, shape, dtype="float32", quantization=None, *, names=("x",)):
        """A model that copies each input, "x", to an output, "x_out"."""
        graph = lw.Graph()
        for name in names:
            graph.output(f"{name}_out", ops.copy(graph.input(name, shape, dtype, quantization)))
        self.use(graph)

    def __call__(self, *arguments):
        """The status, stdout and stderr."""
        return main([str(argument) for argument in arguments]), *self._capsys.readouterr()

    def succeeds(self, verb, *arguments, model="model"):
        status, out, err = self(verb, model, "--backends", "reference", *arguments)
        assert (status, err) == (0, "")
        return out

    def fails(self, verb, *arguments, model="model"):
        status, out, err = self(verb, model, "--backends", "reference", *arguments)
        assert status in (1, 2) and not out
        assert err.startswith("lanewise: error: ") and err.count("\n") == 1
        return err

    def outputs(self, *arguments, model="model"):
        self.succeeds("run", *arguments, "-o", "out.npz", model=model)
        with np.load("out.npz") as saved:
            return dict(saved)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Command(capsys, monkeypatch)
