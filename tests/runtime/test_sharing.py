import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native import buffers

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((16, 16), np.float32)


def two_layers(rows=None):
    graph = lw.Graph()
    graph.output("y", ops.fully_connected(ops.fully_connected(graph.input("x", (rows, 16)), WEIGHTS), WEIGHTS))
    return graph


@pytest.fixture
def packed(monkeypatch):
    """The arrays that have been packed so far."""
    arrays, take = [], buffers.Constants._take

    def recording(self, count):
        arrays.append(weakref.ref(taken := take(self, count)))
        return taken

    monkeypatch.setattr(buffers.Constants, "_take", recording)
    return arrays


def test_runtimes_of_one_graph_pack_once(packed):
    graph, x = two_layers(), RANDOM.standard_normal((5, 16), np.float32)
    first = lw.Runtime(graph, threads=1)
    count = len(packed)
    second = lw.Runtime(graph, threads=2, workspace=lw.Workspace())
    assert len(packed) == count > 0
    expected = first.run(x)["y"]
    del first
    np.testing.assert_array_equal(second.run(x)["y"], expected)
    del second
    gc.collect()
    assert not any(array() is not None for array in packed)


def test_a_changed_graph_or_option_is_prepared_again():
    graph, x = two_layers(), RANDOM.standard_normal((5, 16), np.float32)
    first, halved = lw.Runtime(graph), lw.Runtime(graph, precision="float16")
    assert not np.array_equal(first.run(x)["y"], halved.run(x)["y"])
    graph.output("z", ops.negative(graph.outputs["y"]))
    assert (list(lw.Runtime(graph).run(x)), list(first.run(x))) == (["y", "z"], ["y"])


def test_a_workspace_holds_the_largest_arena_once():
    alone, together = lw.Workspace(), lw.Workspace()
    lw.Runtime(two_layers(4096), threads=1, workspace=alone)
    runtimes = {rows: lw.Runtime(two_layers(rows), threads=1, workspace=together) for rows in (8, 4096, 64)}
    assert together.nbytes == alone.nbytes >= 4096 * 16 * 4

    def check(rows):
        x = np.full((rows, 16), rows / 64, np.float32)
        np.testing.assert_allclose(runtimes[rows].run(x)["y"], x @ WEIGHTS.T @ WEIGHTS.T, rtol=1e-4)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, list(runtimes) * 20))


def test_a_workspace_must_be_one():
    with pytest.raises(lw.InvalidParameterError, match=r"lw\.Workspace"):
        lw.Runtime(two_layers(), workspace=bytearray(8))
