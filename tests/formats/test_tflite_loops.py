"""`WHILE` as Keras and TensorFlow write it: counters, tensor lists, nested loops, and state that changes its shape."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.graph.graph import every_node
from tests.formats.builder import litert_outputs, open_litert, options, schema

UNITS = 4
pytestmark = pytest.mark.filterwarnings("error::lanewise.FallbackWarning")


def integer(m, name, inputs, table=None, shape=()):
    return m.operator(name, inputs, table, dtype="int32", shape=shape)


def loop(m, limit, inputs, step, *, start=0, stride=1):
    """`step(body, counter, *tensors)` gives the next float tensors. Gives the last counter and the last tensors."""
    condition, body = m.another(), m.another()
    for inner in (condition, body):
        inner.input((), "int32"), inner.input((), "int32")
        for index in inputs:
            inner.input(m.tensors[index].shape)
    condition.operator("LESS", [0, 1], dtype="bool")
    results = step(body, 0, *body.subgraph.inputs[2:])
    body.subgraph.outputs = [integer(body, "ADD", [0, body.constant(stride)]), 1, *results]
    table = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    m.operator("WHILE", [m.constant(start), limit, *inputs], table, count=2 + len(inputs))
    counter, kept, *tensors = m.subgraph.outputs
    m.tensors[counter].type = m.tensors[kept].type = schema.TensorType.INT32
    m.subgraph.outputs = [counter, *tensors]
    return m.subgraph.outputs


def starting_with(m, first, rest):
    vector = integer(m, "RESHAPE", [first, m.constant([1])], shape=[1])
    return integer(m, "CONCATENATION", [vector, m.constant(rest)], options("Concatenation"), shape=[3])


def joined(m, rows, at, row):
    after = integer(m, "ADD", [at, m.constant(1)])
    head = m.operator("SLICE", [rows, m.constant([0, 0, 0]), starting_with(m, at, [-1, -1])])
    tail = m.operator("SLICE", [rows, starting_with(m, after, [0, 0]), m.constant([-1, -1, -1])])
    return m.operator("CONCATENATION", [head, row, tail], options("Concatenation"))


def updated(m, rows, at, row):
    return m.operator("DYNAMIC_UPDATE_SLICE", [rows, row, starting_with(m, at, [0, 0])])


def recurrent(m, write, *, varying=False, reads_list=False, **counting):
    """The inputs are the count of trips, a state, a list and a sequence."""

    def step(b, at, state, rows, sequence):
        x = b.operator("GATHER", [rows if reads_list else sequence, b.constant(0) if reads_list else at], gather)
        weights = b.constant(b.random((UNITS, UNITS)) / 8, "float32")
        product = b.operator("FULLY_CONNECTED", [state, weights, -1], options("FullyConnected"))
        state = b.operator("TANH", [b.operator("ADD", [product, x])], shape=(2, UNITS))
        return state, write(b, rows, at, b.operator("EXPAND_DIMS", [state, b.constant(0)])), sequence

    gather, limit = options("Gather"), m.input((), "int32", feed=3)
    shapes = (2, UNITS), (3, 2, UNITS), (5, 2, UNITS)
    inputs = [m.input(shape, signature=[*[-1] * (len(shape) - 1), UNITS] if varying else None) for shape in shapes]
    loop(m, limit, inputs, step, **counting)


def check_runs(m, backend, runs):
    runtime = lw.load(m.content(), backends=[backend], threads=1)
    for feeds in runs:
        expected = litert_outputs(open_litert(m.content()), feeds)
        for got, want in zip(runtime.run(*feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    return runtime


def operators_in_loops(m):
    nodes = lw.read(m.content()).nodes
    return {inner.op for node in nodes for graph in node.attributes.graphs for inner in every_node(graph.nodes)}


def with_trips(m, *counts):
    return [[np.array(count, np.int32), *m.feeds[1:]] for count in counts]


@pytest.mark.parametrize("write", [joined, updated])
def test_a_list_is_not_copied_in_each_trip(m, backend, write):
    recurrent(m, write)
    assert not operators_in_loops(m) & {"concat", "scatter", "take", "deferred"}
    runtime = check_runs(m, backend, with_trips(m, 3, 0, 1, 2))
    assert [type.shape for type in runtime.outputs.values()][1:3] == [(2, UNITS), (3, 2, UNITS)]


def test_trips_past_the_end_of_an_updated_list_replace_its_last_row(m, backend):
    recurrent(m, updated)
    check_runs(m, backend, with_trips(m, 4, 5))


@pytest.mark.parametrize(("write", "trips"), [(joined, 4), (updated, 6)])
def test_trips_past_the_end_of_a_slice_are_refused(m, backend, write, trips):
    recurrent(m, write)
    (feeds,) = with_trips(m, trips)
    with pytest.raises(RuntimeError):
        litert_outputs(open_litert(m.content()), feeds)
    with pytest.raises(lw.InvalidParameterError, match=rf"the range ({trips}|{trips - 1}):\d does not lie in axis 0"):
        m.run(backend, feeds)


@pytest.mark.parametrize("write", [joined, updated])
def test_a_list_whose_sizes_vary(m, backend, write):
    recurrent(m, write, varying=True)
    runs = [
        [np.array(trips, np.int32), m.random((batch, UNITS)), *m.random((2, length, batch, UNITS))]
        for trips, length, batch in [(3, 3, 2), (1, 1, 1), (0, 2, 3), (4, 6, 1)]
    ]
    check_runs(m, backend, runs)


@pytest.mark.parametrize("write", [joined, updated])
@pytest.mark.parametrize("form", [{"reads_list": True}, {"start": 1}, {"stride": 2}], ids=str)
def test_a_list_that_must_be_carried(m, backend, write, form):
    recurrent(m, write, **form)
    assert operators_in_loops(m) & {"concat", "scatter"}
    check_runs(m, backend, with_trips(m, 3, 0, 2))


def test_nested_loops_whose_state_grows(m, backend):
    def inner(b, at, x):
        number = b.operator("CAST", [integer(b, "RESHAPE", [at, b.constant([1])])])
        return [b.operator("CONCATENATION", [x, number], options("Concatenation"), shape=[1])]

    loop(m, m.input((), "int32", feed=3), [m.input((1,))], lambda b, at, x: loop(b, at, [x], inner)[1:])
    check_runs(m, backend, with_trips(m, 4, 0, 1, 3))


def test_arithmetic_on_a_counter_wraps_around(m, backend):
    def step(b, at, x):
        rest = integer(b, "FLOOR_MOD", [integer(b, "MUL", [at, b.constant(2**30 + 1)]), b.constant(7)])
        return [b.operator("ADD", [x, b.operator("CAST", [rest])], shape=[1])]

    loop(m, m.input((), "int32", feed=5), [m.input((1,))], step)
    check_runs(m, backend, with_trips(m, 5))
