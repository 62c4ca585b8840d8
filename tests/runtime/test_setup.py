import gc
import re
import weakref

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests.runtime.graphs import graph_of, network
from tests.samples import numbers


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture
def negation(backend):
    runtime = lw.Runtime(graph_of(ops.negative, x=(None, 3)), backends=[backend])
    runtime.reshape({"x": (2, 3)})
    return runtime


def test_buffers_are_used_in_place(negation):
    x, y = floats(2, 3), floats(2, 3)
    negation.setup({"x": x, "y": y})
    x[...] = 4
    negation.invoke()
    assert (y == -4).all()


def test_invoking_twice_gives_the_same_and_never_writes_the_input(backend):
    runtime = lw.Runtime(graph_of(network, x=(1, 8, 8, 3)), backends=[backend])
    x, outputs = read_only(numbers((1, 8, 8, 3))), {name: floats(*t.shape) for name, t in runtime.outputs.items()}
    runtime.setup({"x": x, **outputs})
    expected = runtime.run(x.copy())
    for _ in range(2):
        runtime.invoke()
        for name, y in outputs.items():
            assert np.array_equal(y, expected[name])
            y[...] = np.nan
    assert np.array_equal(x, numbers(x.shape))


def test_buffers_are_kept_alive_until_the_setup_is_void(negation):
    x, y = np.ones((2, 3), np.float32), floats(2, 3)
    negation.setup({"x": x, "y": y})
    watched = weakref.ref(x)
    del x
    gc.collect()
    negation.invoke()
    assert watched() is not None
    assert (y == -1).all()
    negation.reshape({"x": (1, 3)})
    gc.collect()
    assert watched() is None


def test_calls_out_of_order_are_refused(backend):
    runtime = lw.Runtime(graph_of(ops.negative, x=(None, 3)), backends=[backend])
    with pytest.raises(lw.InvalidStateError, match="call reshape first"):
        runtime.setup({"x": floats(2, 3), "y": floats(2, 3)})
    runtime.reshape({"x": (2, 3)})
    with pytest.raises(lw.InvalidStateError, match="call setup first"):
        runtime.invoke()


def test_only_a_reshape_to_another_shape_voids_the_setup(negation):
    y = floats(2, 3)
    negation.setup({"x": np.ones((2, 3), np.float32), "y": y})
    negation.reshape({"x": (2, 3)})
    for rows in range(140):
        negation.run(floats(rows, 3))
    negation.invoke()
    assert (y == -1).all()
    assert negation.outputs["y"].shape == (2, 3)
    negation.reshape({"x": (1, 3)})
    negation.reshape({"x": (2, 3)})
    with pytest.raises(lw.InvalidStateError, match="again after a reshape"):
        negation.invoke()


@pytest.mark.parametrize(
    ("changed", "rule"),
    [
        ({"y": floats(1, 3)}, 'the buffer of "y": must be float32 of the shape (2, 3), not float32 of (1, 3)'),
        ({"y": floats(6)}, "not float32 of (6,)"),
        ({"x": np.ones((2, 3))}, 'the buffer of "x": must be float32 of the shape (2, 3), not float64'),
        ({"x": np.ones((2, 3), ">f4")}, "not >f4"),
        ({"x": floats(3, 2).T}, "must be C-contiguous, not with the strides (4, 8)"),
        ({"y": read_only(floats(2, 3))}, 'the buffer of "y": must be writable'),
        ({"x": [[0.0] * 3] * 2}, "must be a NumPy array, not a list"),
        ({"z": floats(2, 3)}, "there is no buffer 'z'; the names are ['x', 'y']"),
    ],
)
def test_a_refused_setup_leaves_the_earlier_one(changed, rule, negation):
    y = floats(2, 3)
    negation.setup({"x": np.ones((2, 3), np.float32), "y": y})
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        negation.setup({"x": floats(2, 3), "y": floats(2, 3), **changed})
    negation.invoke()
    assert (y == -1).all()


def test_every_buffer_is_needed(negation):
    with pytest.raises(lw.InvalidParameterError, match=re.escape("no array was given for the buffer(s) ['y']")):
        negation.setup({"x": floats(2, 3)})


IN_PLACE = {
    "one node": lambda a, b: ops.subtract(a, b),
    "read again at the end": lambda a, b: ops.subtract(ops.square(ops.add(a, b)), a),
    "read by another kind of node": lambda a, b: ops.subtract(ops.transpose(a), b),
    "read by a later output": lambda a, b: {"y": ops.subtract(ops.square(b), a), "z": ops.transpose(a)},
}


@pytest.mark.parametrize(
    ("name", "inputs_are_one"),
    [(name, one) for name in IN_PLACE for one in (False, True) if not (one and "another kind" in name)],
)
def test_an_elementwise_output_may_be_its_input(name, inputs_are_one, backend):
    runtime = lw.Runtime(graph_of(IN_PLACE[name], a=(19, 19), b=(19, 19)), backends=[backend])
    a = numbers((19, 19))
    b = a if inputs_are_one else numbers((19, 19), seed=1)
    expected = runtime.run(a, b)
    outputs = {output: b if output == "y" else floats(19, 19) for output in expected}
    runtime.setup({"a": a, "b": b, **outputs})
    runtime.invoke()
    assert all(np.array_equal(outputs[output], expected[output]) for output in expected)


OVERLAPS = {
    "shifted": (ops.negative, lambda memory: {"x": memory[:4], "y": memory[1:5]}),
    "narrower": (lambda x: ops.convert(x, "float16"), lambda memory: {"x": memory[:4], "y": memory.view("f2")[:4]}),
    "two outputs": (
        lambda x: {"z": ops.abs(x), "y": ops.abs(x)},
        lambda memory: {"x": memory[:4], "y": memory[4:], "z": memory[4:]},
    ),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_any_other_overlap_is_refused(name, backend):
    compute, carve = OVERLAPS[name]
    with pytest.raises(lw.InvalidParameterError, match=r'the buffer of "y" overlaps that of "[xz]"'):
        lw.Runtime(graph_of(compute, x=(4,)), backends=[backend]).setup(carve(floats(8)))


def test_any_output_may_be_the_whole_of_an_input(backend):
    runtime, x = lw.Runtime(graph_of(ops.transpose, x=(19, 19)), backends=[backend]), numbers((19, 19))
    runtime.setup({"x": x, "y": x})
    runtime.invoke()
    assert np.array_equal(x, numbers((19, 19)).T)


def test_buffers_may_touch(negation):
    memory = floats(4, 3)
    negation.setup({"x": memory[:2], "y": memory[2:]})
    negation.invoke()
    assert np.array_equal(memory[2:], -floats(2, 3))
