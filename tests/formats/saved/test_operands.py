"""A saved node may name any operands, which no function of `lanewise.ops` would give its operator."""

import contextlib

import numpy as np
import onnx
import pytest

import lanewise as lw
from lanewise import testing
from lanewise.graph.graph import add_node
from lanewise.operators.selection import NonMaxSuppression
from tests.formats.saved.test_refusals import sealed
from tests.samples import raw

pytestmark = pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")

CASES = [test._case for test in testing.cases()]
STRANGERS = (
    np.float32(2),
    np.ones((0, 3), np.float32),
    np.int32([1, 0]),
    np.array([True]),
    lw.Quantized(np.ones((2, 2), np.int8), lw.Quantization(0.5)),
)


def other_operands(own, strangers):
    """Each list that is one removal, change or insertion away, or cut short."""
    for at in range(len(own) + 1):
        yield own[:at]
        yield own[:at] + own[at + 1 :]
        for other in (*strangers, *own[:1]):
            yield [*own[:at], other, *own[at:]]
            yield [*own[:at], other, *own[at + 1 :]]


def count_runs(graph, arrays, path):
    """Any error but an `lw.Error` escapes."""
    op, feeds = graph.nodes[-1].op, dict(zip(graph.inputs, arrays, strict=True))
    for number, stranger in enumerate(STRANGERS):
        graph.output(f"stranger{number}", graph.constant(stranger, name=f"stranger{number}"))
    lw.save(graph, path)
    model, ran = onnx.load(path), 0
    model.graph.node.sort(key=lambda node: node.op_type != "graph.constant")  # a node reads only what comes before it
    node = next(node for node in reversed(model.graph.node) if node.op_type == op)
    strangers = [output.input[0] for output in model.graph.node if output.op_type == "graph.output"][-len(STRANGERS) :]
    for operands in dict.fromkeys(map(tuple, other_operands(list(node.input), strangers))):
        node.input[:] = operands
        with contextlib.suppress(lw.Error):
            ran += bool(lw.load(sealed(model), threads=1).run(feeds))
    return ran


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("instance_norm", "group_norm") else [pytest.mark.sweep])
        for name in dict.fromkeys(case.operator for case in CASES)
    ],
)
def test_an_operator_with_other_operands_runs_or_is_refused(name, tmp_path):
    graphs = [(case.graph("fixed"), case.inputs) for case in CASES if case.operator == name]
    by_types = {tuple(value.dtype for value in graph.nodes[-1].inputs): (graph, inputs) for graph, inputs in graphs}
    for graph, inputs in by_types.values():
        assert count_runs(graph, map(raw, inputs), tmp_path / "model.onnx")


def test_so_does_a_suppression(tmp_path):
    graph, arrays = lw.Graph(), [np.ones((1, 3, 4), np.float32), np.ones((1, 1, 3), np.float32)]
    inputs = [graph.input(f"x{number}", array.shape) for number, array in enumerate(arrays)]
    limits = graph.constant(np.int64(2)), graph.constant(np.float32(0.5))
    graph.output("y", add_node(graph, NonMaxSuppression(False), [*inputs, *limits]).outputs[0])
    assert count_runs(graph, arrays, tmp_path / "model.onnx")
