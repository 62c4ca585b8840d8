"""Graphs that the runtime's tests share."""

import lanewise as lw
from lanewise import ops
from tests.samples import weights


def graph_of(compute, dtype="float32", quantization=None, **shapes):
    """The graph of `compute(*inputs)`, whose one result is named "y" unless it gives a dict."""
    graph = lw.Graph()
    results = compute(*(graph.input(name, shape, dtype, quantization) for name, shape in shapes.items()))
    for name, value in (results if isinstance(results, dict) else {"y": results}).items():
        graph.output(name, value)
    return graph


def network(x, o=ops):
    """A small classifier of RGB images, with a residual block, on `ops` or on the plain-loop answers."""
    stem = o.relu(o.conv2d(x, weights(24, 3, 3, 3), weights(24), stride=2, padding="same"))
    spread = o.depthwise_conv2d(stem, weights(1, 3, 3, 24), padding="same")
    features = o.max_pool2d(o.add(o.conv2d(spread, weights(24, 1, 1, 24)), stem), 2, padding="same")
    return {"features": features, "logits": o.fully_connected(o.mean(features, (1, 2)), weights(10, 24))}
