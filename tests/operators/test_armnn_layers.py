"""The cases from Arm NN's layer tests that these operators can express. Its images are mostly NCHW."""

import json

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops

DTYPES = {"Float32": "float32", "QAsymmU8": "uint8"}


def _padding(given):
    return (given["pad_top"], given["pad_bottom"]), (given["pad_left"], given["pad_right"])


def _pool(given, x, **options):
    options |= {"stride": given["stride_hw"], "padding": _padding(given)}
    if given["algorithm"] == "Max":
        return ops.max_pool2d(x, given["pool_hw"], **options)
    return ops.average_pool2d(x, given["pool_hw"], count_padding=given["padding_method"] == "IgnoreValue", **options)


def _resize(given, x, **options):
    legacy = "align_corners" if given["align_corners"] else "asymmetric"
    mode = "bilinear" if given["method"] == "Bilinear" else "nearest"
    coordinates = "half_pixel" if given["half_pixel_centers"] else legacy
    return ops.resize(x, given["target_hw"], mode=mode, coordinates=coordinates, **options)


def _convolution(function):
    def convolve(given, x, weights, **options):
        weights = weights.transpose(0, 2, 3, 1) if given["weights_layout"] == "OIHW" else weights
        geometry = {"stride": given["stride_hw"], "dilation": given.get("dilation_hw", 1), "padding": _padding(given)}
        return function(x, weights, **geometry, **options)

    return convolve


OPERATORS = {
    "Pooling2d": _pool,
    "Resize": _resize,
    "Convolution2d": _convolution(ops.conv2d),
    "DepthwiseConvolution2d": _convolution(ops.depthwise_conv2d),
    "TransposeConvolution2d": _convolution(ops.conv_transpose2d),
    "SpaceToDepth": lambda given, x, **options: ops.space_to_depth(x, **given, **options),
    "DepthToSpace": lambda given, x, **options: ops.depth_to_space(x, **given, **options),
    "Softmax": lambda given, x, **options: ops.softmax(x, **given, **options),
    "StridedSlice": lambda given, x, **options: ops.slice(x, given["begin"], given["end"], given["stride"], **options),
    "Prelu": lambda given, x, alpha, **options: ops.prelu(x, alpha, **options),
    "Mean": lambda given, x, **options: ops.mean(x, given["axes"], keepdims=given["keep_dims"], **options),
}
NAMES = [
    *("maxpool_exclude_window_only_padding", "maxpool_ignore_negative", "avgpool_ignore_counts_padding"),
    *(f"resize_bilinear_{name}" for name in ("shrink", "grow", "half_pixel", "align_corners_to_one")),
    *("resize_nearest_shrink", "resize_nearest_half_pixel", "space_to_depth_nchw", "depth_to_space_nhwc"),
    *("transpose_conv_padded", "transpose_conv_stride2_bias", "depthwise_multiplier2", "depthwise_dilation3"),
    *("conv_dilation2_stride3_pad1", "softmax_axis0", "softmax_beta2", "strided_slice_reverse"),
    *("prelu_qasymmu8", "mean_two_axes_keep"),
]


@pytest.fixture(scope="module")
def cases(shared):
    return {case["name"]: case for case in json.loads((shared / "cases" / "armnn_layers.json").read_text())}


def _tensor(described):
    array = np.array(described["values"], DTYPES[described["dtype"]]).reshape(described["shape"])
    return (
        lw.Quantized(array, lw.Quantization(described["scale"], described["offset"])) if "scale" in described else array
    )


@pytest.mark.parametrize("name", NAMES)
def test_layer(name, cases, backend):
    case = cases[name]
    arguments, expected = {key: _tensor(given) for key, given in case["inputs"].items()}, _tensor(case["expected"])
    if case.get("layout") == "NCHW":
        arguments["x"], expected = arguments["x"].transpose(0, 2, 3, 1), expected.transpose(0, 2, 3, 1)
    quantization = getattr(expected, "quantization", None)
    result = OPERATORS[case["operator"]](case["params"], **arguments, quantization=quantization, backends=[backend])
    if quantization:
        result, expected = result.data, expected.data
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=case["rtol"], atol=case["atol"])
