import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.runtime.graphs import graph_of, network
from tests.samples import numbers, weights
from tests.tolerances import BITS, TRANSFORMED, assert_close

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HALVES = lw.Quantization(0.5, 1)


@pytest.fixture
def difference(backend):
    return lw.Runtime(graph_of(ops.subtract, a=("n", 3), b=("n", 3)), backends=[backend])


def test_inputs_go_by_name_or_by_position(difference):
    assert difference.run({"b": X, "a": 3 * X})["y"].tolist() == difference.run(3 * X, X)["y"].tolist()
    assert difference.run(3 * X, X)["y"].tolist() == (2 * X).tolist()


def test_outputs_are_fresh_plain_arrays_in_the_graphs_order(backend):
    graph = graph_of(lambda x: {"z": ops.negative(x, quantization=HALVES), "a": x}, "int8", HALVES, x=(2,))
    runtime, x = lw.Runtime(graph, backends=[backend]), np.array([3, 5], np.int8)
    first, second = runtime.run(x), runtime.run(lw.Quantized(x, HALVES))
    assert [(name, type(y), y.tolist()) for name, y in second.items()] == [
        ("z", np.ndarray, [-1, -3]),
        ("a", np.ndarray, [3, 5]),
    ]
    assert all(y.flags.writeable and y.flags.owndata for y in first.values())
    assert not any(np.shares_memory(a, b) for a in first.values() for b in (x, *second.values()))


class Foreign:
    """An array of another library, which offers DLPack alone."""

    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


ARRAY_LIKES = {
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray(X),
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
    "float64": X.astype(np.float64),
    "big-endian": X.astype(">f4"),
    "subclass": X.view(np.recarray),
    "lists": [[0, 1, 2], [3, 4, 5]],
    "memoryview": memoryview(X),
    "dlpack": Foreign(),
}


@pytest.mark.parametrize("kind", ARRAY_LIKES)
def test_takes_any_array_like(kind, difference):
    assert_close(difference.run(ARRAY_LIKES[kind], 0 * X)["y"], X, BITS)


@pytest.mark.parametrize(
    ("inputs", "rule"),
    [
        (({"a": X, "c": X},), "there is no input 'c'; the names are ['a', 'b']"),
        (({"a": X},), "no array was given for the input(s) ['b']"),
        ((X,), "expected the inputs ['a', 'b'], but got 1 array(s)"),
        ((X, X[:, :2]), "input \"b\" has the shape ('n', 3), not (2, 2)"),
        ((X, X[0]), "input \"b\" has the shape ('n', 3), so it cannot be (3,)"),
        ((X, X[:1]), 'input "b": the size "n" is 2 elsewhere, but 1 in (1, 3)'),
        ((X, X.astype(np.uint8)), 'input "b": expected float32, but the values are uint8'),
        ((X, None), 'input "b": expected an array of real numbers'),
    ],
)
def test_bad_inputs_are_refused(inputs, rule, difference):
    with pytest.raises(lw.InvalidParameterError, match=re.escape(rule)):
        difference.run(*inputs)
    assert not difference.run(X, X)["y"].any()


@pytest.mark.parametrize(
    ("given", "rule"),
    [
        (np.ones(2, np.float32), "quantize or round them first"),
        (lw.Quantized(np.ones(2, np.int8), lw.Quantization(0.25)), "must be int8 .*0.5.*, not int8 .*0.25"),
    ],
)
def test_a_quantized_input_refuses_other_numbers(given, rule, backend):
    with pytest.raises(lw.InvalidParameterError, match=f'input "x": .*{rule}'):
        lw.Runtime(graph_of(ops.copy, "int8", HALVES, x=(2,)), backends=[backend]).run(given)


def test_a_shape_rule_that_waited_names_its_node(backend):
    graph = graph_of(lambda x: ops.space_to_depth(x, 3, name="stem/s2d"), x=(1, None, None, 3))
    with pytest.raises(lw.InvalidParameterError) as caught:
        lw.Runtime(graph, backends=[backend]).run(np.ones((1, 8, 8, 3)))
    assert (
        str(caught.value) == 'space_to_depth "stem/s2d": block_size 3 must divide the height and width of (1, 8, 8, 3)'
    )


def test_scales_along_a_varying_axis_are_counted_at_each_shape():
    graph = graph_of(lambda x: ops.convert(x, "float32"), "int8", lw.Quantization([1, 2], axis=0), x=(None,))
    runtime = lw.Runtime(graph, backends=["reference"])
    assert runtime.run([3, 3])["y"].tolist() == [3, 6]
    with pytest.raises(lw.InvalidParameterError, match=r'"x": .* needs scales of shape \(3,\), not \(2,\)'):
        runtime.run([3, 3, 3])


def test_follows_varying_sizes_and_redoes_same_padding(backend):
    runtime = lw.Runtime(graph_of(network, x=(None, None, None, 3)), backends=[backend])
    for size in [(1, 8, 8), (3, 7, 12), (1, 1, 1), (0, 4, 4), (2, 13, 2), (1, 8, 8)]:
        x = numbers((*size, 3))
        results = runtime.run(x)
        for name, expected in network(x, answers).items():
            assert_close(results[name], expected, TRANSFORMED)


def test_a_varying_size_may_broadcast_in_one_run_and_not_in_the_next(backend):
    def compute(x, other, o=ops):
        return o.relu(o.add(o.fully_connected(x, weights(3, 3)), other))

    runtime = lw.Runtime(graph_of(compute, x=(None, 3), other=(None, 3)), backends=[backend])
    for rows, other_rows in [(1, 1), (4, 4), (1, 4), (4, 1), (1, 0)]:
        inputs = numbers((rows, 3)), numbers((other_rows, 3), seed=1)
        assert_close(runtime.run(*inputs)["y"], compute(*inputs, answers), TRANSFORMED)


def test_more_shapes_than_are_remembered(difference):
    for rows in [*range(150), 0, 1]:
        assert difference.run(np.ones((rows, 3)), np.zeros((rows, 3)))["y"].sum() == 3 * rows


@pytest.mark.parametrize("threads", [1, 2])
def test_many_threads_may_run_at_once(threads, backend):
    runtime = lw.Runtime(graph_of(network, x=(None, None, None, 3)), backends=[backend], threads=threads)
    inputs = [numbers((1 + seed % 2, 40 + seed % 3, 48, 3), seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(runtime.run, inputs * 3))
    for results, alone in zip(together, list(map(runtime.run, inputs)) * 3, strict=True):
        for name in alone:
            assert_close(results[name], alone[name], BITS)


def test_the_thread_count_does_not_change_a_bit(backend):
    def compute(x):
        return {**network(x), "total": ops.sum(x), "odds": ops.softmax(ops.reshape(x, (-1,)))}

    graph, x = graph_of(compute, x=(2, 161, 157, 3)), numbers((2, 161, 157, 3))
    first, *others = (lw.Runtime(graph, backends=[backend], threads=threads).run(x) for threads in (1, 2, 5))
    for results in others:
        for name in first:
            assert_close(results[name], first[name], BITS)


def test_the_callers_denormals_survive_a_run(difference):
    difference.run(X, X)
    assert (np.array([1e-37], np.float32) / np.float32(1000)).view(np.uint32) != 0
