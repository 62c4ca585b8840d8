"""Graphs that use much of the format.

`python -m tests.formats.saved.graphs NAME` saves the varied one as NAME.onnx, with its inputs and results in NAME.npz,
and the one with formulas as NAME_formulas. Such a pair stands for the files that users hold, so it is never written
again.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import lanewise as lw
from lanewise import ops
from lanewise.graph import reals
from lanewise.graph.dims import larger, select, smaller
from lanewise.graph.graph import add_node
from lanewise.graph.guards import with_rule
from lanewise.operators.control_flow import If, Loop, Scan, read_numbers
from lanewise.operators.sources import Sizes

FOLDER = Path(__file__).parent


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def feeds():
    return {"image": noise(2, 6, 6, 4), "bytes": (noise(2, 32) * 127).astype(np.int8), "flag": np.array(True)}


def small_graph(inputs, compute):
    graph = lw.Graph()
    values = [graph.input(f"x{index}", shape, dtype) for index, (shape, dtype) in enumerate(inputs)]
    for index, result in enumerate(compute(*values)):
        graph.output(f"y{index}", result)
    return graph


def varied():
    graph = lw.Graph()
    graph.metadata.update(labels="cat, dög", empty="")
    image = graph.input("image", ("batch", None, 6, 4))
    stored = graph.input("bytes", ("batch", 32), "int8", lw.Quantization(0.02, -3))
    flag = graph.input("flag", (), "bool")

    x = ops.relu(ops.conv2d(image, noise(4, 3, 3, 4), noise(4), padding="same", name="stem"))
    x = ops.depthwise_conv2d(x, noise(1, 3, 3, 4), padding=((1, 1), (1, 1)))
    x = ops.average_pool2d(ops.max_pool2d(ops.resize(x, (8, 8)), 2), 2)
    x = ops.pad(ops.transpose(ops.space_to_depth(x, 2), (0, 3, 1, 2)), ((0, 0), (1, 0), (0, 0), (0, 0)))
    graph.output("pooled", ops.softmax(ops.layer_norm(ops.mean(ops.clamp(x, -np.inf, 6), (2, 3)), noise(17))))
    batch, height = image.sizes[:2]
    graph.output("rows", ops.reshape(image, (batch * height // smaller(height, 2), -1)))

    blocks = lw.Quantized.from_float(noise(8, 32), "int4", block_size=16)
    channels = lw.Quantized.from_float(noise(8, 32), "int8", axis=0)
    real = ops.convert(stored, "float32")
    graph.output("quantized", ops.fully_connected(stored, channels, quantization=lw.Quantization(0.1, 5)))
    shared = graph.constant(noise(8, 8), name="shared")
    y = ops.gelu(ops.matmul(ops.matmul(ops.fully_connected(real, blocks), shared), shared))
    graph.output("best", ops.argmax(ops.where(ops.greater(y, 0), ops.cumsum(y, 1), ops.leaky_relu(y, 0.25)), 1))
    graph.output("taken", ops.take(ops.concat(ops.split(y, 2, 1)[::-1], 1), [0, -1], 1))
    graph.output("sequence", ops.lstm(ops.expand_dims(y, 1), noise(12, 8), noise(12, 3))[0])

    total = graph.variable("total", noise(8))
    graph.assign(total, row := ops.add(total, ops.sum(y, 0)))
    vector, counters = ((8,), "float32"), [((), "int64"), ((), "bool")]
    branches = [small_graph([vector], lambda v, f=f: [f(v)]) for f in (ops.tanh, ops.negative)]
    body = small_graph([*counters, vector], lambda _, going, v: [going, ops.multiply(v, noise(8))])
    step = small_graph([vector], lambda v: [ops.max(v)])
    for name, operation, inputs in (
        ("chosen", If((row.type,), *branches), [flag, row]),
        ("looped", Loop((row.type,), body, 1, True), [graph.constant(np.int64(3)), flag, row]),
        ("scanned", Scan((lw.TensorType("float32", shape=(None,)),), step, 0, ((0, -1),), ((0, 1),)), [y]),
    ):
        graph.output(name, *add_node(graph, operation, inputs).outputs)
    return graph


def formula_feeds():
    return {
        "x": noise(5, 3),
        "other": noise(1, 1),
        "counts": np.int64([2, -7]),
        "factor": np.float32([1.75]),
        "axes": np.int64([0]),
    }


def with_formulas():
    """Sizes of every kind in attributes, and an operator that is converted during the run."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g (float[N, ?] x, float[M, 1] other, int64[2] counts, float[1] factor, int64[K] axes) => (float[] total) {
            total = ReduceSum<keepdims = 0>(x, axes) }""")
    graph = lw.read(model.SerializeToString())
    x, other, counts, factor, _ = graph.inputs.values()
    (rows, columns), (count, offset), (scale,) = x.sizes, read_numbers(counts, 2), read_numbers(factor, 1)
    found = ops.nonzero(x)[0].sizes[0]
    ratio = reals.sqrt(reals.to_float32(scale * rows + 0.5) / found) - 0.25
    sizes = [
        (rows + columns + count + offset + found + 1) * (rows + 1) * (rows + columns + count + offset + found + 2),
        select(offset < count, rows // 2, larger(offset, smaller(count, columns))),
        with_rule(ops.add(x, other).sizes[0], count != 0, "the count must not be 0"),
        reals.truncate(reals.select_real(ratio < scale, reals.floor(ratio * 9), reals.round_even(scale))),
        reals.float32_bits(ratio) + (scale == 2.0),
    ]
    graph.output("sizes", *add_node(graph, Sizes.of("int64", sizes, [len(sizes)]), []).outputs)
    return graph


def results(graph, inputs):
    """Those of the second run, so that variables count."""
    runtime = lw.Runtime(graph, backends=["reference"])
    runtime.run(inputs)
    return runtime.run(inputs)


if __name__ == "__main__":
    for name, graph, inputs in (
        (sys.argv[1], varied(), feeds()),
        (f"{sys.argv[1]}_formulas", with_formulas(), formula_feeds()),
    ):
        lw.save(graph, FOLDER / f"{name}.onnx")
        np.savez(FOLDER / f"{name}.npz", **inputs, **results(graph, inputs))
