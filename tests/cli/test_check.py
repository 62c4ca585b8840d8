import sys
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeProgram
from lanewise.cli import peers
from lanewise.compiler import passes
from lanewise.compiler.passes.rewriting import rewrite
from lanewise.operators.caches import write_rows

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.tflite"


def use_chain(command):
    graph = lw.Graph()
    graph.output("y", ops.sqrt(ops.exp(graph.input("x", (16,)))))
    command.use(graph)


def spoil(monkeypatch, operators, error):
    """Let native plans of just these operators get one element wrong."""
    runner = NativeProgram.runner

    def spoiled(self, *arguments):
        made = runner(self, *arguments)
        right = made.results

        def results(*arguments):
            outputs = right(*arguments)
            outputs[-1][3] += error
            return outputs

        if [node.op for node in self.segment.nodes] == operators:
            made.results = results
        return made

    monkeypatch.setattr(NativeProgram, "runner", spoiled)


@pytest.mark.parametrize("error", [0.002, np.nan])
@pytest.mark.parametrize(
    ("operators", "culprit"), [(["exp"], 'exp "exp_0":'), (["exp", "sqrt"], 'exp "exp_0" + sqrt "sqrt_1":')]
)
def test_a_faulty_node_or_fusion_is_named(command, monkeypatch, operators, culprit, error):
    use_chain(command)
    assert command("check", "model")[0] == 0
    spoil(monkeypatch, operators, error)
    status, out, _ = command("check", "model")
    assert status == 1 and f"The first to differ is {culprit}" in out and "at (3,)" in out


def test_a_faulty_pass_is_named(command, monkeypatch):
    def drop_exp(graph):
        return rewrite(graph, lambda _, node, inputs: inputs if node.op == "exp" else None)

    use_chain(command)
    monkeypatch.setitem(passes.PASSES, "fold_padding", drop_exp)
    status, out, _ = command("check", "model")
    assert status == 1 and out.count("skip_passes") == 1 and 'skip_passes=["fold_padding"]' in out


def test_variables_and_shapes_that_depend_on_data(command, monkeypatch):
    graph = lw.Graph()
    total = graph.variable("total", np.ones(16, np.float32))
    graph.assign(total, following := ops.add(total, graph.input("x", (16,))))
    graph.output("y", ops.cast(ops.nonzero(following)[0], dtype="float32"))
    Path("model").touch()
    monkeypatch.setattr("lanewise.formats.read_model", lambda *_: graph)
    assert command("check", "model")[::2] == (0, "")


def test_a_variable_that_is_updated_in_place(command, monkeypatch):
    graph = lw.Graph()
    cache = graph.variable("cache", np.ones((1, 6, 8), np.float32))
    graph.assign(cache, following := write_rows(cache, graph.input("x", (1, 2, 8)), None, axis=1))
    graph.output("y", ops.sum(following, 1))
    Path("model").touch()
    monkeypatch.setattr("lanewise.formats.read_model", lambda *_: graph)
    assert command("check", "model")[::2] == (0, "")


def test_against_a_peer(command, monkeypatch):
    use_chain(command)
    for error, status in ((1e-6, 0), (1e-2, 1)):
        monkeypatch.setitem(peers.PEERS, "litert", lambda _, feeds, __, e=error: [np.exp(feeds["x"] / 2) + e])
        assert command("check", "model", "--against", "litert")[0] == status


def test_a_peer_that_is_absent(command, monkeypatch):
    use_chain(command)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'onnxruntime'" in command.fails("check", "--against", "onnxruntime")


@pytest.mark.sweep
def test_the_example_agrees_with_litert(command):
    assert command("check", DIGITS, DIGITS.with_name("digit.png"), "--against", "litert")[0] == 0
    assert "onnxruntime cannot run" in command.fails("check", "--against", "onnxruntime", model=DIGITS)


def test_nodes_are_checked_without_winograd_if_the_model_runs_so(command, monkeypatch):
    chosen, start = [], lw.Runtime.__init__

    def recording(self, graph, **options):
        chosen.append(options.get("winograd"))
        start(self, graph, **options)

    use_chain(command)
    monkeypatch.setattr(lw.Runtime, "__init__", recording)
    assert command("check", "model", "--no-winograd")[0] == 0
    assert set(chosen) == {False}
