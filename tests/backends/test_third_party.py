from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.backends.toy import ToyBackend

pytestmark = pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")


def mixed_graph():
    graph = lw.Graph()
    x = graph.input("x", (None,))
    shifted = ops.add(ops.negative(x), 1)
    squared = ops.square(shifted, name="squaring")
    graph.output("total", ops.add(ops.add(squared, shifted), x))
    graph.output("squared", squared)
    return graph


def test_nodes_go_to_the_first_back_end_that_takes_them(backend):
    toy = ToyBackend()
    runtime = lw.Runtime(mixed_graph(), backends=[toy, backend])
    assert [placement.backend.name for placement in runtime.placements] == ["toy", "toy", backend, "toy", "toy"]
    assert runtime.placements[2].refusals == ("toy: it only adds and negates",)
    for size in (3, 0, 5):
        x = np.arange(size, dtype=np.float32)
        results = runtime.run(x)
        assert results["squared"].tolist() == ((1 - x) ** 2).tolist()
        assert results["total"].tolist() == ((1 - x) ** 2 + 1).tolist()
    assert toy.executed == [["negative", "add"], ["add", "add"]] * 3


def test_a_later_back_end_gets_nothing_that_an_earlier_one_takes(backend):
    runtime = lw.Runtime(mixed_graph(), backends=[backend, ToyBackend()])
    assert {placement.backend.name for placement in runtime.placements} == {backend}


def test_no_taker_is_an_error_with_each_reason():
    with pytest.raises(lw.UnsupportedError, match=r'square "squaring" \(toy: it only adds and negates\)'):
        lw.Runtime(mixed_graph(), backends=[ToyBackend()])


def test_operators_and_eager_calls_take_an_instance():
    toy, x = ToyBackend(), np.array([1, 2], np.float32)
    assert lw.Operator(ops.negative, [lw.TensorType("float32")], backends=[toy]).run(x).tolist() == [-1, -2]
    assert ops.add(x, x, backends=[toy]).tolist() == [2, 4]
    assert toy.executed == [["negative"], ["add"]]


def test_concurrent_runs_take_turns_at_its_tensors():
    runtime = lw.Runtime(mixed_graph(), backends=[ToyBackend(), "reference"])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: runtime.run(np.full(2000, n, np.float32))["squared"], range(60)))
    assert all((result == (1 - n) ** 2).all() for n, result in enumerate(results))
