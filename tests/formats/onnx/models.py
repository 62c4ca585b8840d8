"""Small models, written in ONNX's text syntax, and ONNX Runtime as their oracle."""

import numpy as np
import pytest

import lanewise as lw

onnx = pytest.importorskip("onnx")


def parse(text, opset=17, **weights):
    """`text` is a graph from its inputs on, and any functions, which are in the domain "local"."""
    others = '"local": 1' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, {others}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def load(model, backend="reference"):
    return lw.load(model.SerializeToString(), threads=1, backends=[backend])


def operators(model):
    return [node.op for node in lw.read(model.SerializeToString()).nodes]


def assert_agrees(model, *runs, backend="reference"):
    """Each of `runs` has one array for each input."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, runtime = onnxruntime.InferenceSession(model.SerializeToString(), options), load(model, backend)
    for arrays in runs:
        feeds = dict(zip(runtime.inputs, map(np.asarray, arrays), strict=True))
        for got, want in zip(runtime.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
