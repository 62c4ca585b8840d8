"""A large matrix is read, converted and packed a piece at a time, with the results that it has as a whole."""

import tracemalloc

import numpy as np
import pytest

import lanewise as lw
from lanewise.graph import lazy
from tests.samples import numbers, weights

onnx = pytest.importorskip("onnx")
OPTIONS = [{}, {"precision": "float16"}, {"quantize_weights": "int8"}, {"quantize_weights": "int4"}]
DEPTH, OUTPUTS = 1120, 2003


@pytest.fixture(params=[False, True], ids=["by depth", "by output"])
def path(request, tmp_path):
    matrix = weights(OUTPUTS, DEPTH).copy()
    matrix[5] = 0
    stored = onnx.numpy_helper.from_array(matrix if request.param else matrix.T, "w")
    node = onnx.helper.make_node("Gemm", ["x", "w"], ["y"], transB=int(request.param))
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [2, size]) for name, size in (("x", DEPTH), ("y", OUTPUTS)))
    graph = onnx.helper.make_graph([node], "g", [x], [y], [stored])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_pieces_give_the_same_bits_in_less_memory(path, options, monkeypatch):
    monkeypatch.setattr(lazy, "_PIECE_BYTES", 1 << 40)
    x = numbers((2, DEPTH))
    expected = lw.load(path, **options).run(x)["y"]
    monkeypatch.setattr(lazy, "_PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(lazy, "_STREAMED_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        runtime, peak = lw.load(path, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(runtime.run(x)["y"], expected)
    assert peak < DEPTH * OUTPUTS * 4
