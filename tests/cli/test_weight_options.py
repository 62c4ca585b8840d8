import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.samples import numbers, weights

OPTIONS = [("precision", "float16"), ("quantize_weights", "int8"), ("quantize_weights", "int4")]


@pytest.fixture(autouse=True)
def graph(command):
    graph = lw.Graph()
    graph.output("y", ops.fully_connected(graph.input("x", (1, 32)), weights(4, 32)))
    command.use(graph)
    return graph


@pytest.mark.parametrize(("option", "value"), OPTIONS)
def test_every_command_takes_them(command, graph, option, value):
    flag, x = f"--{option.replace('_', '-')}={value}", numbers((1, 32))
    np.save("x.npy", x)
    expected = lw.Runtime(graph, backends=["reference"], **{option: value}).run(x)["y"]
    np.testing.assert_array_equal(command.outputs("x.npy", flag)["y"], expected)
    assert (command.outputs("x.npy")["y"] != expected).any()
    assert "median" in command.succeeds("bench", flag, "--seconds=0")
    assert "fully_connected" in command.succeeds("info", flag)


def test_other_values_are_refused(command):
    assert "'int8', 'int4'" in command.fails("info", "--quantize-weights=int3")
