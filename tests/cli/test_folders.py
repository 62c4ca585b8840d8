import json
import sys
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops


@pytest.fixture(autouse=True)
def folder(command, monkeypatch):
    graph = lw.Graph()
    total = graph.variable("total", np.zeros(1, np.float32))
    graph.assign(total, following := ops.add(total, graph.input("x", (1,))))
    graph.output("y", following)
    Path("model").touch()
    monkeypatch.setattr("lanewise.formats.read_model", lambda *_: graph)
    Path("in/inner").mkdir(parents=True)
    for name, text in {"a.txt": "1", "c.txt": "3", ".hidden": ""}.items():
        Path("in", name).write_text(text)


def test_a_bad_file_loses_no_other_result(command):
    Path("in/b.png").write_text("not a picture")
    status, out, err = command("run", "model", "in", "--backends", "reference", "-o", "out.npz", "--json")
    assert status == 1 and err.count("\n") == 1 and "b.png" in err
    assert [outputs["y"]["values"] for outputs in json.loads(out)["files"].values()] == [[1], [3]]
    assert list(json.loads(out)["errors"]) == [str(Path("in/b.png"))]
    with np.load("out.npz") as saved:
        assert {name: array.item() for name, array in saved.items()} == {"a.txt/y": 1, "c.txt/y": 3}


def test_only_a_terminal_gets_a_bar(command, monkeypatch):
    plain = command.succeeds("run", "x=in")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = command("run", "model", "in", "--backends", "reference")
    assert out == plain and "c.txt" in out and "2/2" in err


def test_refusals(command):
    assert "holds no files" in command.fails("run", "in/inner")
    assert "only one input may be a folder" in command.fails("run", "in", "in/inner")
    assert "give their folder" in command.fails("run", "in/a.txt", "in/c.txt")
    assert "names no file" in command.fails("run", "")
    assert "there is no folder absent" in command.fails("run", "in", "-o", "absent/out.npz")


def test_a_process_without_stderr(command, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert "c.txt" in command.succeeds("run", "in")
