import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.samples import numbers, weights
from tests.tolerances import BITS, TRANSFORMED, assert_close

FLOAT = lw.TensorType("float32")


def test_the_verbs_and_run_agree_and_weights_are_a_snapshot(backend):
    x, arguments = numbers((2, 7, 6, 3)), {"weights": weights(8, 3, 3, 3), "bias": weights(8)}
    expected = answers.conv2d(x, **arguments, stride=2, padding="same")
    op = lw.Operator(ops.conv2d, inputs=[FLOAT], **arguments, stride=2, padding="same", backends=[backend])
    for array in arguments.values():
        array[...] = 0
    assert op.reshape(x.shape) is True
    y = np.empty(op.outputs[0].shape, "float32")
    op.setup(x, y)
    op.invoke()
    assert_close(y, expected, TRANSFORMED)
    assert_close(op.run(x), y, BITS)
    assert op.inputs == (FLOAT.with_shape(x.shape),)


def test_an_open_rank_may_change_at_each_reshape(backend):
    op = lw.Operator(ops.negative, [FLOAT], backends=[backend])
    assert op.outputs[0].shape is None
    for shape in [(2, 3), (), (1, 2, 3, 4)]:
        op.reshape(shape)
        assert op.outputs[0].shape == shape
        assert_close(op.run(np.ones(shape)), np.full(shape, -1, np.float32), BITS)


def test_a_full_shape_needs_no_reshape(backend):
    op, y = lw.Operator(ops.negative, [FLOAT.with_shape((2,))], backends=[backend]), np.zeros(2, np.float32)
    op.setup(np.ones(2, np.float32), y)
    op.invoke()
    assert y.tolist() == [-1, -1]


def test_inputs_fill_the_operands_that_the_arguments_leave(backend):
    def run(inputs, *arrays, **arguments):
        return lw.Operator(ops.subtract, inputs, backends=[backend], **arguments).run(*arrays).tolist()

    assert [run([FLOAT, FLOAT], [5], [2]), run([FLOAT], [5], b=1), run([FLOAT], [5], a=1)] == [[3], [4], [-4]]


def test_lists_of_inputs_and_tuples_of_outputs(backend):
    assert lw.Operator(ops.concat, [FLOAT] * 3, backends=[backend]).run([1], [2, 3], [4]).tolist() == [1, 2, 3, 4]
    for sections, expected in [(1, [[1, 2]]), (2, [[1], [2]])]:
        parts = lw.Operator(ops.split, [FLOAT], sections=sections, backends=[backend]).run([1, 2])
        assert (type(parts), [part.tolist() for part in parts]) == (tuple, expected)


def test_quantized_results_are_plain_arrays_described_by_the_outputs(backend):
    given, wanted = lw.Quantization(0.5), lw.Quantization(0.25, 1)
    op = lw.Operator(ops.abs, [lw.TensorType("int8", given)], quantization=wanted, backends=[backend])
    assert (op.run([-3]).tolist(), op.outputs[0].quantization) == ([7], wanted)


@pytest.mark.parametrize(
    ("function", "inputs", "arguments", "rule"),
    [
        (np.abs, [FLOAT], {}, "needs a function of lanewise.ops"),
        (ops.abs, FLOAT, {}, "inputs must be a list of lw.TensorType"),
        (ops.abs, ["float32"], {}, "inputs must be a list of lw.TensorType"),
        (ops.abs, [], {}, "abs: cannot take 0 input(s)"),
        (ops.clamp, [FLOAT, FLOAT], {}, "clamp: cannot take 2 input(s)"),
        (ops.concat, [], {}, "concat: needs at least one tensor"),
        (ops.add, [FLOAT], {}, "add: missing a required argument: 'b'"),
        (ops.transpose, [FLOAT], {"perm": (0, 0), "name": "swap"}, 'transpose "swap": perm must name each axis once'),
        (ops.abs, [FLOAT], {"out": np.ones(1)}, "out is for eager calls only"),
    ],
)
def test_bad_definitions_are_refused(function, inputs, arguments, rule):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        lw.Operator(function, inputs, backends=["reference"], **arguments)


def test_bad_calls_are_refused(backend):
    op, x = lw.Operator(ops.transpose, [FLOAT], perm=(1, 0), backends=[backend]), np.ones((2, 3), np.float32)
    with pytest.raises(lw.InvalidStateError, match="call reshape first"):
        op.setup(x, x.T.copy())
    with pytest.raises(lw.InvalidParameterError, match=re.escape("a shape for each of ['x'], but got 2")):
        op.reshape(2, 3)
    with pytest.raises(lw.InvalidParameterError, match=re.escape("each axis of the shape (2, 3, 4)")):
        op.reshape((2, 3, 4))
    op.reshape(x.shape)
    with pytest.raises(lw.InvalidParameterError, match=re.escape("an array for each of ['x', 'out'], but got 1")):
        op.setup(x)
    with pytest.raises(lw.InvalidParameterError, match=re.escape("of the shape (3, 2), not float32 of (3, 1)")):
        op.setup(x, np.ones((3, 1), np.float32))
    with pytest.raises(lw.InvalidStateError, match="call setup first"):
        op.invoke()
