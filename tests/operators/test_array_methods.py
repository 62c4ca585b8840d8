"""A graph's values, written like NumPy arrays, compute what NumPy does."""

import pickle
import typing

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

FEEDS = {
    "x": np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 2 - 3,
    "y": np.float32([1, -2, 0.5, 2.5]),
    "i": np.int32([7, -7, 1, 2]),
}
ARRAYS = {"row": np.float32([1, 2, -3, 4]), "matrix": np.arange(12.0).reshape(4, 3), "np": np}
EXPRESSIONS = """
    x + y; 1 - x; row * x; np.float32(3) / y; row - x; -x; +x; abs(x); x // y; x % y; 7 % y; x ** 2; 2 ** y
    [1, 2, 3, 4] + x; x - [1, 2, 3, 4]; i * True
    i / 2; i // 2; i % 3; i * 0.5; i + x; x * np.arange(4); i + np.int64(1 << 40); (x > 0) * x; (i > 0) + 1; i > 1.5
    i & 3; 8 | i; i ^ i[::-1]; ~i; i << 2; i >> 1; (x > 0) & (x < 3); ~(x > 0) | (y == 1); (x > 0) ^ True
    x == 0; x != 0; 0 == x; row == x; row < x; x <= y; 1 >= x; x == y; x != y; x == x; ~(x == y); (x == y)[0]; i == y
    (x == y) == (x > 0); x @ matrix; matrix @ x; x @ y; y @ matrix; row @ y; [1, 2, 3] @ x; x @ x.transpose(0, 2, 1)
    x[0]; x[-1, 1, 2]; x[:, 1:]; x[::-1]; x[..., ::-2]; x[None, ..., None, 0]; x[:, 2:0:-1, -3:99]; x[5:]; x[()]; x[...]
    x[np.int64(1), None]; x.T; x.transpose(); x.transpose((1, 0, -1)); x.reshape(-1); x.reshape((4, -1))
    x.reshape(x.shape[0], -1); x.reshape(-1, x.shape[0]); x.reshape(x.shape); x[:, : x.ndim - 1]
"""


def run(graph, result, feeds):
    graph.output("result", result)
    return lw.Runtime(graph, backends=["reference"]).run(feeds)["result"]


def check(expression, batch, backend):
    graph = lw.Graph()
    values = {name: graph.input(name, a.shape if a.ndim == 1 else (batch, 3, 4), a.dtype) for name, a in FEEDS.items()}
    graph.output("result", eval(expression, ARRAYS | values))
    result = lw.Runtime(graph, backends=[backend]).run(FEEDS)["result"]
    expected = np.asarray(eval(expression, ARRAYS | FEEDS))
    expected = expected.astype(np.float32) if expected.dtype == np.float64 else expected
    np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True, err_msg=expression)


@pytest.mark.parametrize(
    ("batch", "backend"),
    [(None, "reference"), ("n", "reference"), pytest.param(None, "native", marks=pytest.mark.sweep)],
)
def test_expressions_mean_what_they_do_in_numpy(batch, backend):
    for expression in EXPRESSIONS.strip().replace("\n", ";").split(";"):
        check(expression.strip(), batch, backend)


@pytest.fixture
def graph():
    graph = lw.Graph()
    graph.input("x", (None, 4))
    graph.input("y", (4,))
    return graph


def test_containers_find_a_value_by_identity_and_add_no_nodes(graph):
    x, y = graph.inputs.values()
    assert [None, y, x].index(x) == 2 and x not in (y, None, "x") and {x: 1, y: 2}[y] == 2
    assert x == x and x != y and (x, y) != (y, x) and "equal('x', 'y')" in repr(x == y)
    assert not graph.nodes


def test_a_comparison_becomes_one_node_of_plain_values(graph):
    x, y = graph.inputs.values()
    same, seen = x == y, graph.variable("seen", np.zeros(4, bool))
    graph.output("same", same)
    graph.assign(seen, y != y)
    chosen = ops.where(same, 9.0, x)
    assert [node.op for node in graph.nodes] == ["equal", "not_equal", "where"]
    assert chosen.producer.inputs[0] is graph.outputs["same"] is graph.nodes[0].outputs[0]
    assert graph.variables["seen"].next is graph.nodes[1].outputs[0]
    assert pickle.loads(pickle.dumps(same)).producer.op == "equal"
    assert run(graph, chosen, {"x": [[1, 2, 3, 4]], "y": [1, 0, 3, 0]}).tolist() == [[9, 2, 9, 4]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *[
            (f"bool({test})", "use ops.where")
            for test in ("x > 0", "x == 0", "x < y", "(x > 0) & (y > 0)", "0 < x < 1")
        ],
        *[(f"x[{entry}]", "use ops.take") for entry in ("[0, 1]", "x > 0", "True", "1.0", "0.5:", "y")],
        ("y[4]", "index 4 is out of range"),
        ("y[0, 0]", "too many"),
        ("x[..., ...]", "one ellipsis"),
        ("x[::0]", "step must not be 0"),
        *[
            (call, "no elements for NumPy")
            for call in ("x.graph.constant(x == y)", "np.argmax(y)", "np.size(y)", "np.dot(x, [1, 2, 3, 4])")
        ],
        ("x[::2].reshape(x.shape[0], -1)", "None could be any of"),
        ("x.graph.input('u', (1,), 'uint64') % np.array([10])", "no common type"),
        ("x.graph.input('u', (1,), 'uint64') < x.graph.input('i', (1,), 'int64')", "no common type"),
        ("x & y", "integer"),
        ("x + {1}", "add: expected an array"),
        ("x / x.shape[0]", "divide: .* a size that varies"),
        ("x.reshape('m', -1)", "no input of the graph has a size named 'm'"),
        ("x[1:].reshape(-1, x.shape[0])", r"any of the graph's 2 unnamed sizes .* x\.sizes\[0\]"),
    ],
)
def test_what_is_not_supported_says_why(graph, expression, message):
    with pytest.raises(lw.Error, match=message):
        eval(expression, {"np": np, **graph.inputs})


def test_a_value_is_not_iterable(graph):
    with pytest.raises(TypeError, match="unstack"):
        list(graph.inputs["x"])


def test_sizes_take_arithmetic(graph):
    x = graph.inputs["x"]
    feeds = {"x": np.arange(16).reshape(4, 4).tolist(), "y": [0] * 4}
    half = x[: x.sizes[0] // 2].reshape(2, x.sizes[0] // 2 * 2)
    assert run(graph, half, feeds).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("batch", [None, "n"])
@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("ops.reshape(x, (x.shape[0], -1))", (5, 6)),
        ("ops.broadcast_to(x[0, 0], x.shape)", (5, 2, 3)),
        ("ops.tile(x[0, 0], x.shape[0])", (15,)),
        ("ops.full([1, x.shape[0]], x[0, 0, 0])", (1, 5)),
        ("ops.pad(x[0, 0], [(0, x.shape[0])])", (8,)),
    ],
)
def test_an_entry_of_a_shape_serves_as_a_size(expression, shape, batch):
    graph = lw.Graph()
    x = graph.input("x", (batch, 2, 3))
    assert run(graph, eval(expression, {"ops": ops, "x": x}), np.zeros((5, 2, 3))).shape == shape
    assert x.shape == (batch, 2, 3)


def test_an_ambiguous_size_is_refused(graph):
    other = graph.input("other", (None, 1))
    with pytest.raises(lw.InvalidParameterError, match="broadcast_to: shape: None could be any of"):
        ops.broadcast_to(graph.inputs["y"], (other.shape[0], 4))


def test_reshape_does_not_guess_between_unnamed_sizes(graph):
    tokens = graph.input("tokens", (None, None, 4))
    with pytest.raises(lw.InvalidParameterError, match="None could be any of"):
        tokens.reshape(tokens.shape[1], -1)


@pytest.mark.parametrize(
    "expression",
    [
        "ops.reshape(x, (-1, x.{}[0]))",
        "ops.reshape(x.T, (x.{}[0], -1))",
        "ops.reshape(x[None], (x.{}[0], -1))",
        "ops.reshape(x.reshape(-1, 3), (x.{}[0], -1, 3))",
        "x.reshape(-1, 3).reshape(x.{}[0], -1, 3)",
    ],
)
def test_reshape_does_not_keep_an_axis_where_another_size_may_be_meant(expression):
    graph, array = lw.Graph(), np.arange(30.0).reshape(5, 2, 3)
    names = {"ops": ops, "x": graph.input("x", (None, 2, 3))}
    with pytest.raises(lw.InvalidParameterError, match=r"None .*could .* x\.sizes\[0\]"):
        eval(expression.format("shape"), names)
    expected = eval(expression.format("shape"), {"ops": np, "x": array})
    np.testing.assert_array_equal(run(graph, eval(expression.format("sizes"), names), array), expected)


@pytest.mark.parametrize(
    ("declared", "shape", "expected"),
    [
        ((None, 2, 3), (None, None, -1), (5, 2, 3)),
        ((None, None, 3), (None, -1), (5, 6)),
        (("n", None, 3), (None, -1), (5, 6)),
        (("n", 2, 3), (-1, None), (15, 2)),
        ((5, None, 3), (None, 6), (5, 6)),
    ],
)
def test_none_keeps_the_size_of_its_axis(declared, shape, expected):
    graph = lw.Graph()
    assert run(graph, ops.reshape(graph.input("x", declared), shape), np.zeros((5, 2, 3))).shape == expected


def test_none_keeps_its_axis_in_a_single_operator():
    operator = lw.Operator(ops.reshape, [lw.TensorType("float32", shape=(None, 2, 3))], shape=(-1, None))
    assert operator.run(np.zeros((5, 2, 3), np.float32)).shape == (15, 2)


@pytest.mark.parametrize(
    ("dtype", "operand", "promoted"),
    [("uint8", [2, 2], "int64"), ("float16", np.array([1e3, 1]), "float32"), ("float16", np.float64(1e3), "float32")],
)
def test_only_a_python_number_follows_a_narrow_type(dtype, operand, promoted):
    graph, x = lw.Graph(), np.array([200, 3], dtype)
    result = run(graph, graph.input("x", (2,), dtype) * operand, x)
    np.testing.assert_array_equal(result, (x.astype(promoted) * operand).astype(promoted), strict=True)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize(
    ("x", "expression"),
    [
        (np.int64([1_699_999_999, 1_700_000_001, 1_700_000_050]), "x > 1.7e9"),
        (np.int32([2**24, 2**24 + 1]), "x == np.float32([2**24])"),
        (np.float32([2**24]), "x < np.int32([2**24 + 1])"),
        (np.uint8([0, 255]), "(x < 256) & (x > -1) & (x != -1) & (x < 255)"),
        (np.int8([-128, 127]), "x < 200"),
    ],
)
def test_a_comparison_neither_rounds_nor_wraps_an_integer(x, expression, backend):
    graph = lw.Graph()
    graph.output("y", eval(expression, {"np": np, "x": graph.input("x", x.shape, x.dtype)}))
    np.testing.assert_array_equal(lw.Runtime(graph, backends=[backend]).run(x)["y"], eval(expression), strict=True)


def test_every_annotation_of_an_operator_can_be_evaluated():
    for name in (name for name in vars(ops) if not name.startswith("_")):
        assert typing.get_type_hints(getattr(ops, name).__wrapped__)
