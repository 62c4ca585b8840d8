"""Graphs for the native back end's tests, and a comparison with the reference."""

import lanewise as lw
from lanewise import ops
from tests.samples import numbers, weights
from tests.tolerances import TRANSFORMED, assert_close


def graph_of(compute, *shapes):
    """The graph of a function of float32 tensors, which gives one result or a tuple."""
    graph = lw.Graph()
    results = compute(*(graph.input(f"x{index}", shape, "float32") for index, shape in enumerate(shapes)))
    for index, result in enumerate(results if isinstance(results, tuple) else (results,)):
        graph.output(f"y{index}", result)
    return graph


def convolved(x, outputs, size=1, *, groups=1, **options):
    kernel = weights(outputs, size, size, x.shape[3] // groups)
    return ops.conv2d(x, kernel, weights(outputs), groups=groups, padding="same", **options)


def classifier(image):
    """One layer of each kind, for RGB images of any size. Gives a feature map and the scores."""
    stem = ops.hardswish(convolved(image, 8, 3, stride=2))
    wide = ops.relu(ops.depthwise_conv2d(convolved(stem, 20), weights(1, 3, 3, 20), padding="same"))
    gate = ops.sigmoid(convolved(ops.global_average_pool2d(wide), 20))
    block = ops.add(convolved(ops.multiply(wide, gate), 8), stem)
    pooled = ops.max_pool2d(block, 3, stride=1, padding="same")
    enlarged = ops.resize(ops.concat([pooled, stem], axis=3), scale=2)
    features = ops.transpose(ops.pad(enlarged, ((0, 0), (1, 0), (0, 2), (0, 0)), value=0.5), (0, 3, 1, 2))
    return features, ops.softmax(ops.fully_connected(ops.mean(features, axis=(2, 3)), weights(10, 16)))


def busy_runtime(threads):
    """A runtime of one kernel with enough work to share, and an input for it."""
    shape = (1, 48, 48, 16)
    graph = graph_of(lambda x: convolved(convolved(x, 16, 3), 16, 3), shape)
    return lw.Runtime(graph, threads=threads, backends=["native"]), numbers(shape)


def assert_same_outputs(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_close(actual[name], array, tolerance)


def assert_agrees(runtime, graph, tolerance=TRANSFORMED):
    """Compare with the reference back end, at the runtime's current shapes."""
    inputs = [numbers(type.shape, seed=seed) for seed, type in enumerate(runtime.inputs.values())]
    assert_same_outputs(runtime.run(*inputs), lw.Runtime(graph, backends=["reference"]).run(*inputs), tolerance)
