import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.backends.native.networks import assert_agrees, graph_of
from tests.guards import guarded
from tests.samples import numbers, weights


def test_a_row_has_the_same_bits_whatever_is_measured_with_it():
    runtime = lw.Runtime(graph_of(ops.layer_norm, (None, 44)), backends=["native"])
    x = numbers((21, 44), low=1000, high=1008).copy()
    x[4] = np.nan
    together = runtime.run(x)["y0"]
    np.testing.assert_array_equal(np.concatenate([runtime.run(row[None])["y0"] for row in x]), together)
    assert np.isfinite(np.delete(together, 4, axis=0)).all()


@pytest.mark.parametrize("norm", [ops.instance_norm, pytest.param(ops.layer_norm, marks=pytest.mark.sweep)])
def test_norms_read_and_write_the_parts_of_a_join_in_place(norm):
    def compute(x):
        first = norm(x, weights(16))
        return ops.negative(ops.concat([first, norm(first, weights(16))], axis=3))

    graph = graph_of(compute, shape := (2, 17, 19, 16))
    assert_agrees(lw.Runtime(graph, backends=[guarded(host.runnable()[0])]), graph)
    assert "concat" not in [
        row.node.op for row in lw.Runtime(graph).profile(numbers(shape), runs=1) if row.kernel != "view"
    ]
