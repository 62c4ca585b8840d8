import pytest

from lanewise import ops
from tests.compiler.passes.checking import names, optimized
from tests.samples import weights


@pytest.mark.parametrize(
    ("outputs", "size", "options", "expected"),
    [
        (3, 2, {"stride": 2}, "conv2d depth_to_space"),
        (1, 3, {"stride": 3, "padding": "same"}, "conv2d depth_to_space"),
        (3, 3, {"stride": 2}, "conv_transpose2d"),
        (3, 2, {"stride": 2, "output_padding": 1}, "conv2d reshape transpose reshape pad"),
        (3, 2, {"stride": 2, "padding": ((1, 0), (0, 0))}, "conv2d reshape transpose reshape pad"),
        (16, 2, {"stride": 2}, "conv_transpose2d"),
    ],
)
def test_only_windows_of_whole_strides_are_widened(outputs, size, options, expected):
    def compute(x):
        return ops.tanh(ops.conv_transpose2d(x, weights(outputs, size, size, 5), weights(outputs), **options))

    assert names(optimized(compute, (2, "height", 3, 5), sizes={"height": 4})) == f"{expected} tanh"


def test_an_empty_image():
    def compute(x):
        return ops.tanh(ops.conv_transpose2d(x, weights(3, 2, 2, 5), stride=2))

    assert names(optimized(compute, (2, "height", 3, 5), sizes={"height": 0})) == "conv2d depth_to_space tanh"


@pytest.mark.parametrize(("outputs", "inputs", "adds_windows"), [(3, 64, True), (3, 32, False), (4, 64, False)])
def test_many_inputs_are_not_multiplied_in_partly_empty_vectors(outputs, inputs, adds_windows):
    def compute(x):
        return ops.tanh(ops.conv_transpose2d(x, weights(outputs, 4, 4, inputs), weights(outputs), stride=2))

    assert ("col2im" in names(optimized(compute, (2, 4, 3, inputs)))) == adds_windows
