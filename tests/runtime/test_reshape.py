import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph.signature import Signature
from tests import answers
from tests.runtime.graphs import graph_of, network
from tests.samples import numbers
from tests.tolerances import TRANSFORMED, assert_close


def test_grew_compares_with_every_earlier_shape(backend):
    runtime = lw.Runtime(graph_of(ops.negative, x=(None, None)), backends=[backend])
    shapes = [(2, 3), (2, 3), (1, 1), (3, 2), (7, 1), (2, 3), (7, 1)]
    assert [runtime.reshape({"x": shape}) for shape in shapes] == [True, False, False, False, True, False, False]


def test_grew_if_any_one_output_did(backend):
    graph = graph_of(lambda a, b: {"y": ops.negative(a), "z": ops.negative(b)}, a=(100,), b=(1,))
    runtime = lw.Runtime(graph, backends=[backend])
    assert runtime.reshape({"a": (1,), "b": (2,)})
    assert not runtime.reshape({"a": (50,)})
    assert [type.shape for type in runtime.outputs.values()] == [(50,), (2,)]


def test_native_grew_if_only_the_arena_did():
    runtime = lw.Runtime(graph_of(lambda x: ops.max(ops.softmax(x)), x=(None, 8)), backends=["native"])
    assert [runtime.reshape({"x": (rows, 8)}) for rows in (1, 5000, 10)] == [True, True, False]


def test_a_fixed_size_varies_once_it_is_reshaped(backend):
    runtime = lw.Runtime(graph_of(network, x=(1, 8, 8, 3)), backends=[backend])
    x = numbers((1, 11, 8, 3))
    with pytest.raises(lw.InvalidParameterError, match="reshape can change a fixed size"):
        runtime.run(x)
    runtime.reshape({"x": (1, 20, 8, 3)})
    assert (runtime.inputs["x"].shape, runtime.outputs["features"].shape) == ((1, 20, 8, 3), (1, 5, 2, 24))
    assert_close(runtime.run(x)["features"], network(x, answers)["features"], TRANSFORMED)
    with pytest.raises(lw.InvalidParameterError, match=re.escape("(1, None, 8, 3), not (2, 8, 8, 3)")):
        runtime.run(numbers((2, 8, 8, 3)))


def test_a_fixed_one_that_broadcast_may_grow(backend):
    def compute(a, b, o=ops):
        return o.abs(o.subtract(o.max_pool2d(a, 1), b))

    runtime = lw.Runtime(graph_of(compute, a=(2, 3, 1, 1), b=(1, 1, 1, 1)), backends=[backend])
    a, b = numbers((1, 3, 1, 5)), numbers((2, 3, 4, 5))
    runtime.reshape({"a": a.shape, "b": b.shape})
    assert_close(runtime.run(a, b)["y"], compute(a, b, answers), TRANSFORMED)


@pytest.mark.parametrize(
    ("shapes", "error", "rule"),
    [
        ({"image": (1, 8, 8, 3)}, lw.InvalidParameterError, "there is no input 'image'"),
        ((1, 8, 8, 3), lw.InvalidParameterError, "expected a dict by input name, not a tuple"),
        ({"x": (None, 8, 8, 3)}, lw.InvalidParameterError, 'input "x": reshape needs every size as a number'),
        ({"x": (-1, 8, 8, 3)}, lw.InvalidParameterError, 'input "x": a shape lists sizes of 0 or more'),
        ({"x": (8, 8, 3)}, lw.InvalidParameterError, "so it cannot be (8, 8, 3)"),
        ({"x": (2, 8, 8, 4)}, lw.InvalidParameterError, "need 3 input channels, not the shape (2, 8, 8, 4)"),
        ({"x": (2**20, 2**20, 2**20, 3)}, lw.OutOfMemoryError, "more than there is"),
        ({"x": (0, 2**40, 2**40, 3)}, lw.OutOfMemoryError, "more than there is"),
    ],
)
def test_a_refused_reshape_changes_nothing(shapes, error, rule, backend):
    runtime = lw.Runtime(graph_of(network, x=(1, 8, 8, 3)), backends=[backend])
    buffers = {name: np.ones(type.shape, type.dtype) for name, type in {**runtime.inputs, **runtime.outputs}.items()}
    runtime.setup(buffers)
    with pytest.raises(error, match=re.escape(rule)):
        runtime.reshape(shapes)
    runtime.invoke()
    assert np.array_equal(buffers["logits"], runtime.run(buffers["x"])["logits"])
    with pytest.raises(lw.InvalidParameterError, match="reshape can change a fixed size"):
        runtime.run(np.ones((2, 8, 8, 3)))


def test_only_the_sizes_that_change_are_opened():
    signature = Signature({"x": (None, 8, 8, 3)})
    assert signature.widened([(5, 8, 8, 3)]) is signature
    assert signature.widened([(5, 9, 8, 3)]).declared == {"x": (None, None, 8, 3)}
