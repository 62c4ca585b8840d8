import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.runtime.graphs import graph_of


def test_shows_the_declared_types(backend):
    quantization = lw.Quantization(0.5, -3)
    graph = graph_of(lambda x: ops.space_to_depth(x, 2), "int8", quantization, x=(None, 8, 8, 3))
    runtime = lw.Runtime(graph, backends=[backend])
    assert dict(runtime.inputs) == {"x": lw.TensorType("int8", quantization, shape=(None, 8, 8, 3))}
    assert dict(runtime.outputs) == {"y": lw.TensorType("int8", quantization, shape=(None, 4, 4, 12))}


def test_later_changes_to_the_graph_and_its_arrays_do_not_reach_it(backend):
    weights = np.eye(2, dtype=np.float32)
    graph = graph_of(lambda x: ops.fully_connected(x, weights), x=(None, 2))
    weights[0] = 5
    runtime = lw.Runtime(graph, backends=[backend])
    weights[1] = 7
    graph.output("later", ops.abs(graph.input("another", (1,))))
    assert {name: y.tolist() for name, y in runtime.run([[1, 2]]).items()} == {"y": [[1, 2]]}


def test_threads_default_to_the_setting(monkeypatch):
    monkeypatch.setenv("LANEWISE_THREADS", "3")
    graph = graph_of(ops.abs, x=(2,))
    assert [lw.Runtime(graph, backends=["reference"], threads=given).threads for given in (None, 2)] == [3, 2]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"graph": "model.tflite"}, "expected an lw.Graph, not a str; lw.load opens a file"),
        ({"graph": lw.Graph()}, "the graph has no outputs"),
        ({"threads": 0}, "threads must be a whole number of at least 1, not 0"),
        ({"threads": 1.5}, "not 1.5"),
        ({"winograd": "no"}, "winograd must be True or False, not 'no'"),
        ({"backends": "reference"}, "backends must be a list"),
        ({"backends": []}, "backends must be a list"),
        ({"backends": ["gpu"]}, "there is no back end 'gpu'"),
        ({"skip_passes": ["inline"]}, "there is no pass 'inline'; the passes are "),
    ],
)
def test_bad_options_are_refused(options, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        lw.Runtime(**{"graph": graph_of(ops.abs, x=(2,)), "backends": ["reference"], **options})


def test_a_tensor_larger_than_memory_is_refused_before_anything_runs(backend):
    graph = graph_of(lambda x: ops.sum(ops.pad(x, (2**25, 2**25), name="vast")), x=(1, 1))
    with pytest.raises(lw.OutOfMemoryError, match=r'"vast" of the shape \(67108865, 67108865\) needs'):
        lw.Runtime(graph, backends=[backend])


@pytest.mark.filterwarnings("error")
def test_weights_that_are_signalling_nan_give_no_warning():
    weights = np.full((4, 1), 0x7FA00000, np.uint32).view(np.float32)
    results = lw.Runtime(graph_of(lambda x: ops.lstm(x, weights, weights)[0], x=(2, 1, 1))).run(np.ones((2, 1, 1)))
    assert np.isnan(results["y"]).all()
