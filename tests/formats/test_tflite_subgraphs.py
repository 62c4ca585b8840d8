"""Control flow, composites, resource variables and signatures."""

import numpy as np
import pytest
from click.testing import CliRunner

import lanewise as lw
from lanewise.cli.info import info
from lanewise.formats.tflite.reader import import_tflite
from tests.formats.builder import litert_outputs, open_litert, options, schema


def unary(m, name):
    inner = m.another()
    inner.operator(name, [inner.input((2,))])
    return inner.index


def branch(m, condition, inputs, first, second, **result):
    table = options("If", thenSubgraphIndex=first, elseSubgraphIndex=second)
    return m.operator("IF", [condition, *inputs], table, **result)


def composite(m, inputs, index):
    table = options("StableHLOComposite", name="any", decompositionSubgraphIndex=index, compositeAttributes=[])
    return m.operator("STABLEHLO_COMPOSITE", inputs, table, shape=(2,))


def repeat(m, trips, inputs, shapes, step):
    """A loop over a counter and float tensors. `step` gives the next ones, in the body's builder."""
    condition, body = m.another(), m.another()
    for inner in (condition, body):
        inner.input((), "int32")
        for shape in shapes:
            inner.input(shape)
    condition.operator("LESS", [0, condition.constant(trips)], dtype="bool")
    results = step(body, *body.subgraph.inputs[1:])
    body.subgraph.outputs = [body.operator("ADD", [0, body.constant(1)], dtype="int32"), *results]
    table = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    counter = m.operator("WHILE", [m.constant(0), *inputs], table, count=1 + len(inputs))
    m.tensors[counter].type = schema.TensorType.INT32


def handle(m):
    return m.operator("VAR_HANDLE", [], options("VarHandle", container="", sharedName="total"), dtype="resource")


def resource_input(m):
    m.subgraph.inputs.append(m.tensor((), "resource"))
    return m.subgraph.inputs[-1]


def read_total(m):
    return m.operator("READ_VARIABLE", [handle(m)], shape=(2,))


def add_to_total(m, x, resource=None):
    resource = handle(m) if resource is None else resource
    total = m.operator("ADD", [m.operator("READ_VARIABLE", [resource], shape=(2,)), x], shape=(2,))
    m.operator("ASSIGN_VARIABLE", [resource, total], count=0)
    m.subgraph.outputs = [total]
    return total


def start_total(m):
    inner = m.another()
    inner.operator("ASSIGN_VARIABLE", [handle(inner), inner.constant([10, 20], "float32")], count=0)
    m.operator("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=inner.index), count=0)


def check_runs(m, backend, runs):
    runtime, interpreter = lw.load(m.content(), backends=[backend]), open_litert(m.content())
    expected = [litert_outputs(interpreter, feeds) for feeds in runs]
    for _ in range(2):
        for feeds, want in zip(runs, expected, strict=True):
            np.testing.assert_allclose(list(runtime.run(*feeds).values()), want, rtol=1e-5)
        runtime.reset()


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_if(m, backend, flag, stored):
    condition = m.constant([flag], "bool") if stored else m.input((1,), "bool", feed=[flag])
    branch(m, condition, [m.input((2,))], unary(m, "NEG"), unary(m, "SQUARE"))
    assert (lw.read(m.content()).nodes[0].op == "if") != stored
    m.check(backend)
    assert m.run(backend, [*m.feeds[:-1], m.random((5,))])[0].shape == (5,)


@pytest.mark.parametrize("trips", [0, 3])
def test_while_keeps_weights_constant(m, backend, trips):
    def step(body, x, weights):
        return body.operator("FULLY_CONNECTED", [x, weights, -1], options("FullyConnected"), shape=(1, 3)), weights

    repeat(m, trips, [m.input((1, 3)), m.weights((3, 3))], [(1, 3), (3, 3)], step)
    (loop,) = (node.attributes for node in lw.read(m.content()).nodes if node.op == "loop")
    assert loop.carried == 1
    m.check(backend)


def test_while_whose_tensor_grows(m, backend):
    repeat(m, 3, [m.input((2,))], [(2,)], lambda b, x: [b.operator("CONCATENATION", [x, x], options("Concatenation"))])
    m.check(backend)


def test_a_composite_is_its_decomposition(m, backend):
    index = unary(m, "SQUARE")
    composite(m, [composite(m, [m.input((2,))], index)], index)
    assert [node.op for node in lw.read(m.content()).nodes] == ["square", "square"]
    np.testing.assert_allclose(m.run(backend)[0], m.feeds[0] ** 4, rtol=1e-5)


def test_a_resource_lasts_between_runs(m, backend):
    start_total(m)
    add_to_total(m, m.input((2,)))
    assert list(lw.read(m.content()).variables) == ["total"]
    check_runs(m, backend, [[m.random((2,))] for _ in range(3)])


def test_a_resource_in_one_branch(m, backend):
    start_total(m)
    adding, other = m.another(), m.another()
    add_to_total(adding, adding.input((2,)), resource_input(adding))
    other.operator("NEG", [other.input((2,))])
    resource_input(other)
    branch(m, m.input((1,), "bool", feed=[True]), [m.input((2,)), handle(m)], adding.index, other.index)
    read_total(m)
    check_runs(m, backend, [[np.array([flag]), m.random((2,))] for flag in (True, False, True)])


def test_a_resource_in_a_loop(m, backend):
    start_total(m)
    repeat(m, 2, [m.input((2,))], [(2,)], lambda body, x: [add_to_total(body, x)])
    read_total(m)
    check_runs(m, backend, [[m.random((2,))] for _ in range(2)])


def calls_itself(m):
    composite(m, [m.input((2,))], 0)


def calls_too_often(m):
    inner = m
    for _ in range(25):
        below = m.another()
        composite(inner, [composite(inner, [inner.input((2,))], below.index)], below.index)
        inner = below
    inner.subgraph.outputs = [inner.input((2,))]


def changes_a_variables_shape(m):
    start_total(m)
    add_to_total(m, m.input((3, 2)))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (calls_itself, lw.UnsupportedError, "calls itself"),
        pytest.param(calls_too_often, lw.UnsupportedError, "too many times", marks=pytest.mark.sweep),
        (read_total, lw.UnsupportedError, "'total' is read before"),
        (changes_a_variables_shape, lw.UnsupportedError, "must keep its type and shape"),
        (lambda m: composite(m, [m.input((2,))], 7), lw.ModelFormatError, "no subgraph 7"),
        (lambda m: composite(m, [], unary(m, "NEG")), lw.ModelFormatError, "subgraph 1: takes 1 input"),
        (lambda m: branch(m, m.input((1,)), [], 0, 0), lw.ModelFormatError, "one bool tensor"),
        (lambda m: m.operator("READ_VARIABLE", [m.input((1,))]), lw.ModelFormatError, "needs a resource"),
    ],
)
def test_refused(m, build, error, message):
    build(m)
    with pytest.raises(error, match=message):
        lw.read(m.content())


@pytest.fixture
def signed(m):
    def ports(**indices):
        return [schema.TensorMapT(name=name, tensorIndex=index) for name, index in indices.items()]

    m.operator("NEG", [m.input((2,))])
    other = m.another()
    other.operator("SUB", [other.input((2,)), other.input((2,))])
    m.model.signatureDefs = [
        schema.SignatureDefT(inputs=ports(x=0), outputs=ports(y=1), signatureKey="negate", subgraphIndex=0),
        schema.SignatureDefT(inputs=ports(a=1, b=0), outputs=ports(gap=2), signatureKey="subtract", subgraphIndex=1),
    ]
    return m


def test_signatures(signed):
    content, feeds = signed.content(), {"a": signed.random((2,)), "b": signed.random((2,))}
    assert list(lw.read(content).inputs) == ["t0"]
    expected = open_litert(content).get_signature_runner("subtract")(**feeds)
    np.testing.assert_equal(lw.load(content, signature="subtract").run(feeds), expected)
    imported = import_tflite(content, "subtract")
    assert (imported.inputs, imported.outputs) == ({"a": 1, "b": 0}, {"gap": 2})
    assert imported.tensors.values[2] is imported.graph.outputs["gap"]
    with pytest.raises(lw.InvalidParameterError, match="no signature 'add'; the model has 'negate', 'subtract'"):
        lw.read(content, signature="add")


def test_info_lists_and_takes_signatures(signed, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(signed.content())
    output = CliRunner().invoke(info, [str(path), "--signature", "subtract"]).output
    assert "Signatures: negate, subtract" in output
    assert "gap" in output
