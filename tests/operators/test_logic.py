import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

TRUTHS = np.array([True, False])
FLOATS, INTEGERS = np.float32([1, 2]), np.int32([1, 2])


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64"])
def test_a_python_number_follows_the_other_choice(dtype):
    x = np.array([1, 2], dtype)
    graph = lw.Graph()
    graph.output("y", ops.where(graph.input("condition", (2,), "bool"), 7, x))
    for result in (ops.where(TRUTHS, 7, x), lw.Runtime(graph, backends=["reference"]).run(TRUTHS)["y"]):
        assert (result.dtype, result.tolist()) == (x.dtype, [7, 2])


def test_where_takes_two_numbers_or_a_listed_condition():
    assert ops.where(TRUTHS, 1.5, 0).tolist() == [1.5, 0]
    graph = lw.Graph()
    graph.output("y", ops.where([True, False], graph.input("x", (2,)), 0))
    assert lw.Runtime(graph).run(FLOATS)["y"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("function", "operands", "rule"),
    [
        (ops.where, (FLOATS, FLOATS, FLOATS), "condition must be bool"),
        (ops.where, (TRUTHS, FLOATS, INTEGERS), "one type"),
        (ops.less, (FLOATS, INTEGERS), "one type"),
        (ops.logical_and, (INTEGERS, INTEGERS), "takes bool"),
        (ops.isnan, (INTEGERS,), "takes float"),
        (ops.left_shift, (FLOATS, FLOATS), "plain integer"),
    ],
)
def test_wrong_types_are_refused(function, operands, rule):
    with pytest.raises(lw.InvalidParameterError, match=rule):
        function(*operands)
