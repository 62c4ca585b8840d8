import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize


def with_narrow_weights():
    graph = lw.Graph()
    weights = ops.transpose(ops.convert(graph.constant([[1, 2], [3, 4]], dtype="float16"), "float32"))
    graph.output("y", ops.fully_connected(graph.input("x", (None, 2)), weights))
    return graph


def test_a_chain_on_constants_becomes_one_constant(backend):
    (node,) = optimize(with_narrow_weights()).nodes
    weights = node.inputs[1].data
    assert (weights.dtype, weights.tolist()) == (np.float32, [[1, 3], [2, 4]])
    assert weights.flags.c_contiguous
    assert not weights.flags.writeable
    assert lw.Runtime(with_narrow_weights(), backends=[backend]).run([[1, 10]])["y"].tolist() == [[31, 42]]


def test_the_pass_can_be_skipped():
    runtime = lw.Runtime(with_narrow_weights(), backends=["reference"], skip_passes=["fold_constants"])
    assert [placement.node.op for placement in runtime.placements] == ["convert", "transpose", "fully_connected"]
    assert runtime.run([[1, 10]])["y"].tolist() == [[31, 42]]


def test_a_node_with_one_fed_operand_stays():
    graph = lw.Graph()
    graph.output("y", ops.abs(ops.multiply(0, graph.input("x", (3,)))))
    assert [node.op for node in optimize(graph).nodes] == ["multiply", "abs"]


def test_each_result_is_folded_with_its_quantization():
    graph, quantization = lw.Graph(), lw.Quantization(0.5, 1)
    parts = ops.split(graph.constant(lw.Quantized(np.arange(4, dtype=np.int8), quantization)), 2)
    graph.output("y", ops.concat([parts[1], graph.input("x", (1,), "int8", quantization), parts[0]]))
    (node,) = optimize(graph).nodes
    assert [node.inputs[index].data.tolist() for index in (0, 2)] == [[2, 3], [0, 1]]
    assert node.outputs[0].quantization == quantization


@pytest.mark.parametrize("skipped", [[], ["fold_constants"]], ids=["folded", "unfolded"])
def test_a_graph_of_constants_alone_runs(skipped, backend):
    graph = lw.Graph()
    graph.output("y", ops.negative(ops.square(graph.constant([1.0, 2.0]))))
    runtime = lw.Runtime(graph, backends=[backend], skip_passes=skipped)
    runtime.run()["y"][...] = 0
    assert runtime.run({})["y"].tolist() == [-1, -4]
