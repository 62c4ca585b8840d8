"""Results that ONNX Runtime defines and that a plain reading of an operator would get wrong."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.onnx.models import assert_agrees, load, normal, onnx, parse

SPECIAL = [np.inf, -np.inf, np.nan, 1, -1]


def with_no_axes(model):
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("axes", [], attr_type=onnx.AttributeProto.INTS))
    return model


@pytest.mark.parametrize("bounds", ["", ", low", ", , high", ", fed", ", , fed", ", low, fed", ", nan, high"])
@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("float", "f4"), ("double", "f8")])
def test_clip_defaults_to_the_range_of_its_type(bounds, name, dtype):
    constants = {key: np.array(number, dtype) for key, number in [("low", -0.5), ("high", 0.5), ("nan", np.nan)]}
    model = parse(f"({name}[5] x, {name} fed) => ({name}[] y) {{ y = Clip(x{bounds}) }}", **constants)
    assert_agrees(model, [np.array(SPECIAL, dtype), np.array(0.25, dtype)])


def test_clip_with_attributes(backend):
    model = parse("(float[5] x) => (float[] y) { y = Clip<max = 0.0>(x) }", 10)
    assert_agrees(model, [np.float32(SPECIAL)], backend=backend)


def test_no_axes_normalize_over_all(rng):
    model, x = parse("(float[2, 3] x) => (float[] y) { y = MeanVarianceNormalization(x) }", 29), normal(rng, 2, 3)
    np.testing.assert_allclose(load(with_no_axes(model)).run(x)["y"], (x - x.mean()) / x.std(), 1e-5)


@pytest.mark.parametrize(
    "node",
    [
        "Pad(x, none, , none)",
        "Squeeze(x, none)",
        "ReduceSumSquare(x, none)",
        "ReduceL2<noop_with_empty_axes = 1>(x, none)",
        "ReduceSum(x, twice)",
        "MeanVarianceNormalization(x)",
    ],
)
def test_lists_of_axes(node, rng):
    model = parse(f"(float[2, 1, 3] x) => (float[] y) {{ y = {node} }}", 18, none=np.int64([]), twice=np.int64([2, -1]))
    assert_agrees(model, [normal(rng, 2, 1, 3)])


def test_the_mean_of_nothing_is_zero(backend, rng):
    model = parse("(float[2, N] x) => (float[] y) { y = ReduceMean<axes = [1]>(x) }")
    assert_agrees(model, [normal(rng, 2, 0)], [normal(rng, 2, 3)], backend=backend)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("op", "more"), [("AveragePool", ""), ("LpPool", ""), ("ConvTranspose", ", w")])
def test_same_padding_with_a_stride_above_the_window(op, more, mode, rng):
    node = f'{op}<kernel_shape = [2], strides = [6], auto_pad = "{mode}">(x{more})'
    model = parse(f"(float[1, 1, N] x) => (float[] y) {{ y = {node} }}", 19, w=normal(rng, 1, 1, 2))
    assert_agrees(model, *([normal(rng, 1, 1, length)] for length in range(7, 13)))


@pytest.mark.parametrize("scales", [(1.2, 1.2), (1.2, 2)])
def test_a_resize_that_keeps_the_shape_copies(scales, rng):
    model = parse(
        '(float[1, 1, 3, 4] x) => (float[] y) { y = Resize<mode = "linear">(x, , s) }', s=np.float32([1, 1, *scales])
    )
    assert_agrees(model, [normal(rng, 1, 1, 3, 4)])


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize(("height", "backend"), [("H", "native"), (3, "reference")])
def test_a_resize_copies_in_those_runs_that_keep_the_shape(mode, height, backend, rng):
    node = f'Resize<mode = "{mode}", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)'
    model = parse(f"(float[1, 1, {height}, W] x) => (float[] y) {{ y = {node} }}", s=np.float32([1, 1, 1.25, 1.125]))
    infinite = np.full((1, 1, 3, 2), np.inf, np.float32)
    assert_agrees(model, *([normal(rng, 1, 1, 3, width)] for width in (4, 9, 7)), [infinite], backend=backend)
    assert lw.load(model.SerializeToString()).outputs["y"].shape == (1, 1, 3 if height == 3 else None, None)


def test_flags_past_the_end_of_the_data_are_ignored():
    model = parse("(float[N] x, bool[M] flags) => (float[] y) { y = Compress(x, flags) }")
    assert_agrees(model, [np.float32([1, 2]), [False, True, True]])
