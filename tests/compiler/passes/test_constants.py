import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize
from lanewise.operators.control_flow import read_numbers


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


def test_the_numbers_that_a_folded_node_writes_go_into_later_attributes():
    graph = lw.Graph()
    x, count = graph.input("x", (None,)), ops.nonzero(graph.constant([1, 0, 1, 1]))[0].sizes[0]
    (start,) = read_numbers(graph.constant(np.int64([1])), 1)
    ones = ops.broadcast_to(graph.constant(1.0), [count - start])
    graph.output("y", ops.add(ops.slice(x, [start], [count]), ones))
    cut, add = optimize(graph).nodes
    assert (cut.attributes.start, cut.attributes.stop, add.inputs[1].data.tolist()) == ((1,), (3,), [1, 1])


def test_nodes_that_only_attributes_depend_on_survive_every_pass(backend):
    graph = lw.Graph()
    x, given = graph.input("x", (None, 4)), graph.input("given", (1,), "int64")
    stops = [read_numbers(ops.abs(given), 1)[0] for _ in range(2)]
    parts = [ops.transpose(ops.slice(ops.transpose(x), [0], [stop])) for stop in stops]
    graph.output("y", ops.add(ops.add(*parts), ops.negative(graph.constant(1.0))))
    runtime = lw.Runtime(graph, backends=[backend])
    assert "transpose" not in [placement.node.op for placement in runtime.placements]
    for rows, stop in (2, 3), (1, -1), (0, 2), (3, 0):
        data = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
        np.testing.assert_array_equal(runtime.run(data, [stop])["y"], 2 * data[:, : abs(stop)] - 1)


@pytest.mark.parametrize("skipped", [[], ["fold_constants"]], ids=["folded", "unfolded"])
def test_a_graph_of_constants_alone_runs(skipped, backend):
    graph = lw.Graph()
    graph.output("y", ops.negative(ops.square(graph.constant([1.0, 2.0]))))
    runtime = lw.Runtime(graph, backends=[backend], skip_passes=skipped)
    runtime.run()["y"][...] = 0
    assert runtime.run({})["y"].tolist() == [-1, -4]
