import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

RANDOM = np.random.default_rng(0)
SHAPE = (2, 5, 4, 6)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.sweep)


CALLS = [
    (ops.conv2d, [SHAPE], {"weights": floats(7, 1, 1, 6)}, True),
    (ops.conv2d, [SHAPE], {"weights": floats(7, 3, 2, 6), "padding": "same"}, True),
    slow(ops.conv2d, [SHAPE], {"weights": floats(8, 3, 1, 3), "groups": 2, "stride": 2}, True),
    slow(ops.conv_transpose2d, [SHAPE], {"weights": floats(3, 2, 2, 6), "stride": 2}, True),
    (ops.depthwise_conv2d, [SHAPE], {"weights": floats(1, 3, 3, 6), "padding": "same"}, True),
    slow(ops.depthwise_conv2d, [SHAPE], {"weights": floats(1, 2, 2, 12)}, False),
    slow(ops.fully_connected, [(9, 6)], {"weights": floats(5, 6)}, True),
    slow(ops.max_pool2d, [SHAPE], {"window": 2}, True),
    slow(ops.average_pool2d, [SHAPE], {"window": 2}, True),
    (ops.add, [SHAPE, SHAPE], {}, True),
    slow(ops.add, [SHAPE, (5, 4, 1)], {}, True),
    slow(ops.sigmoid, [(7, 1)], {}, True),
    (ops.softmax, [SHAPE], {}, False),
    (ops.reshape, [SHAPE], {"shape": (10, 24)}, False),
    slow(ops.transpose, [SHAPE], {"perm": (0, 3, 1, 2)}, False),
    slow(ops.concat, [SHAPE, SHAPE], {"axis": 0}, False),
    slow(ops.argmax_pool2d, [SHAPE], {"window": 2}, False),
]


def sliced(array):
    wide = np.full((*array.shape[:-1], array.shape[-1] + 5), 77, array.dtype)
    wide[..., 2:-3] = array
    return wide[..., 2:-3]


@pytest.mark.parametrize(("function", "shapes", "arguments", "in_place"), CALLS)
def test_slices_give_what_dense_arrays_do(function, shapes, arguments, in_place, backend, monkeypatch, capsys):
    operator = lw.Operator(function, [lw.TensorType("float32")] * len(shapes), backends=[backend], **arguments)
    inputs = [floats(*shape) for shape in shapes]
    expected = operator.run(*inputs)
    expected = expected if isinstance(expected, tuple) else [expected]
    operator.reshape(*shapes)
    outputs = [sliced(np.zeros_like(array)) for array in expected]
    monkeypatch.setenv("LANEWISE_DEBUG", "2")
    operator.setup(*map(sliced, inputs), *outputs)
    operator.invoke()
    for output, array in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, array)
        assert (output.base[..., :2] == 77).all() and (output.base[..., -3:] == 77).all()
    if in_place and backend == "native":
        last_plan = capsys.readouterr().err.rpartition("plan on")[2]  # sizes that broadcast need a second one
        usual = [line for line in last_plan.splitlines() if "for some sizes only" not in line]
        assert sum(" elementwise " in line for line in usual) == (function in (ops.add, ops.sigmoid))


def test_one_array_can_hold_the_input_and_the_output(backend):
    operator, both = (
        lw.Operator(ops.negative, [lw.TensorType("float32", shape=(4, 3))], backends=[backend]),
        floats(4, 7),
    )
    expected = np.concatenate([-both[:, :3], -both[:, :3], both[:, 6:]], axis=1)
    for output in both[:, 3:6], both[:, :3]:
        operator.setup(both[:, :3], output)
        operator.invoke()
    np.testing.assert_array_equal(both, expected)
    with pytest.raises(lw.InvalidParameterError, match="overlaps"):
        operator.setup(both[:, :3], both[:, 2:5])


@pytest.mark.parametrize(
    "array",
    [
        floats(2, 4, 6)[..., ::2],
        floats(2, 5, 4)[:, :4, :3],
        floats(2, 4, 3)[:, ::-1],
        np.broadcast_to(floats(3), (2, 4, 3)),
    ],
)
def test_other_strides_are_refused(array):
    operator = lw.Operator(ops.negative, [lw.TensorType("float32", shape=(2, 4, 3))])
    with pytest.raises(lw.InvalidParameterError, match="a slice of the last axis"):
        operator.setup(array, np.empty((2, 4, 3), np.float32))
