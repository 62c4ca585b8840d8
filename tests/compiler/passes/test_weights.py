import gc
import tracemalloc

import numpy as np
import pytest

import lanewise as lw
from benchmarks.tflite_writer import Writer
from lanewise import ops
from tests.samples import numbers, weights

BOTH = {"precision": "float16", "quantize_weights": "int8"}


def dense(matrix, dtype="float32"):
    graph = lw.Graph()
    x = graph.input("x", (None, matrix.shape[1]), dtype)
    graph.output("y", ops.fully_connected(x, graph.constant(matrix, name="kernel"), name="dense"))
    return graph


def network():
    graph = lw.Graph()
    x = ops.pad(graph.input("x", (None, 2, 2, 3)), ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = ops.relu(ops.conv2d(x, weights(8, 3, 3, 3), weights(8)))
    x = ops.reshape(ops.depthwise_conv2d(x, weights(1, 3, 3, 8), padding="same"), (None, 32))
    x = ops.fully_connected(x, ops.convert(graph.constant(weights(20, 32, kind="float16")), "float32"), weights(20))
    graph.output("y", ops.fully_connected(x, weights(5, 20)))
    return graph


def stored_weights(runtime):
    return [p.node.inputs[1] for p in runtime.placements if len(p.node.inputs) > 1]


@pytest.mark.parametrize(
    ("options", "dtypes", "error"),
    [
        ({"precision": "float32"}, ["float32"] * 4, 1e-5),
        ({"precision": "float16"}, ["float16"] * 4, 2e-3),
        ({"quantize_weights": "int8"}, ["float32", "float32", "int8", "int8"], 0.02),
        ({"quantize_weights": "int4"}, ["float32", "float32", "int4", "int8"], 0.15),
        ({"precision": np.float16, "quantize_weights": np.int8}, ["float16", "float16", "int8", "int8"], 0.02),
    ],
    ids=str,
)
def test_a_network_keeps_its_interface_and_nearly_its_results(options, dtypes, error, backend):
    graph, x = network(), numbers((3, 2, 2, 3))
    runtime = lw.Runtime(graph, backends=[backend], **options)
    assert [value.dtype for value in stored_weights(runtime)] == dtypes
    expected, actual = lw.Runtime(graph, backends=["reference"]).run(x)["y"], runtime.run(x)["y"]
    assert actual.dtype == np.float32
    assert np.linalg.norm(actual - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("option", "depth", "dtype", "grouping"),
    [
        ("int8", 64, "int8", {"axis": 0}),
        ("int4", 64, "int4", {"block_size": 32}),
        ("int4", 48, "int4", {"block_size": 16}),
        ("int4", 50, "int8", {"axis": 0}),
    ],
)
def test_one_layer_is_quantized_at_both_levels(option, depth, dtype, grouping):
    matrix, x = weights(7, depth), numbers((3, depth))
    quantized = lw.Quantized.from_float(matrix, dtype, **grouping)
    expected = ops.fully_connected(x, quantized, quantize_input=True, backends=["reference"])
    options = {"quantize_weights": option, "backends": ["reference"]}
    np.testing.assert_array_equal(lw.Runtime(dense(matrix), **options).run(x)["y"], expected)
    operator = lw.Operator(ops.fully_connected, [lw.TensorType("float32")], weights=matrix, **options)
    np.testing.assert_array_equal(operator.run(x), expected)


def test_one_layer_is_halved_at_both_levels(backend):
    matrix, options = np.float32([[1 / 3], [65504]]), {"precision": "float16", "backends": [backend]}
    expected = [[float(np.float16(1 / 3)) * 4, 65504 * 4]]
    assert lw.Runtime(dense(matrix), **options).run([[4]])["y"].tolist() == expected
    operator = lw.Operator(ops.matmul, [lw.TensorType("float32")], b=matrix.T, **options)
    assert operator.run([[4]]).tolist() == expected


@pytest.mark.parametrize("column", [[1, 7e4], [-1e30, np.inf], [1e-9, 3e-6]])
def test_weights_beyond_the_range_of_float16_stay_as_they_are(column, backend):
    matrix = np.float32([column]).T
    assert lw.Runtime(dense(matrix), precision="float16", backends=[backend]).run([[1]])["y"].tolist() == [
        matrix.ravel().tolist()
    ]


def test_other_layers_are_left_alone():
    fed = lw.Graph()
    fed.output("y", ops.fully_connected(fed.input("x", (1, 4)), fed.input("w", (2, 4))))
    graphs = [fed, dense(np.ones((2, 4)), "float64"), dense(lw.Quantized.from_float(np.ones((2, 4)), "int2"))]
    for graph in graphs:
        ((node, _, _),) = lw.Runtime(graph, backends=["reference"], **BOTH).placements
        assert (node.inputs[1].type, node.attributes) == (graph.nodes[0].inputs[1].type, graph.nodes[0].attributes)


@pytest.mark.parametrize("option", BOTH)
def test_shared_weights_stay_shared(option):
    graph = lw.Graph()
    matrix = graph.constant(weights(4, 4))
    graph.output("y", ops.fully_connected(ops.fully_connected(graph.input("x", (1, 4)), matrix), matrix))
    first, second = stored_weights(lw.Runtime(graph, backends=["reference"], **{option: BOTH[option]}))
    assert first is second and first.dtype == BOTH[option]


def test_weights_that_cannot_be_quantized_are_named():
    with pytest.raises(lw.InvalidParameterError, match=r'fully_connected "dense": the weights "kernel": .* not nan'):
        lw.Runtime(dense(np.float32([[1, np.nan]])), quantize_weights="int8")


@pytest.mark.parametrize("given", ["int2", "half-ish", "", True, 8, ["int8"], "float64"], ids=repr)
@pytest.mark.parametrize("option", BOTH)
def test_bad_options(option, given):
    with pytest.raises(lw.InvalidParameterError, match=f"{option} must be '"):
        lw.Runtime(network(), **{option: given})
    with pytest.raises(lw.InvalidParameterError, match=f"{option} must be '"):
        lw.Operator(ops.relu, [lw.TensorType("float32")], **{option: given})


def bytes_held_by(create):
    """What Python and NumPy hold for the result of `create`, without the help of the cycle collector."""
    create()
    gc.disable()
    tracemalloc.start()
    try:
        _kept = create()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(("option", "share"), [("precision", 1 / 2), ("quantize_weights", 1 / 4)])
def test_the_file_and_the_float32_weights_are_released(option, share, tmp_path):
    matrix, bias, writer = weights(1024, 1024), weights(1024), Writer("x", (1, 1024))
    path = tmp_path / "model.tflite"
    path.write_bytes(writer.finish("y", writer.softmax(writer.dense(writer.input, matrix, bias))))
    options = {option: BOTH[option], "backends": ["reference"]}
    for create in (
        lambda: lw.load(path, **options),
        lambda: lw.Operator(ops.fully_connected, [lw.TensorType("float32")], weights=matrix, bias=bias, **options),
    ):
        assert share <= bytes_held_by(create) / matrix.nbytes < share + 0.05
