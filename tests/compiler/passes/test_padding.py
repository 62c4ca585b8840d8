import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import PASSES, optimize
from tests.samples import numbers, type_of, weights
from tests.tolerances import SELECTED, assert_close

SPATIAL = (0, (1, 2), (3, 0), 0)


def weights_for(x, *shape):
    return lw.Quantized.from_float(weights(*shape), x.dtype) if x.quantization else weights(*shape)


def conv(x, **arguments):
    return ops.conv2d(
        x, weights_for(x, 4, 3, 2, x.shape[3]), weights(4), stride=(2, 1), quantization=x.quantization, **arguments
    )


def depthwise(x, **arguments):
    return ops.depthwise_conv2d(x, weights_for(x, 1, 3, 2, 3), quantization=x.quantization, **arguments)


def optimized(compute, kind="float32"):
    """The nodes that the passes leave, after checking that they compute what the graph did."""
    x, graph = numbers((1, 5, 6, 3), kind), lw.Graph()
    results = compute(graph.input("x", x.shape, x.dtype, type_of(x, None).quantization))
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{index}", result)
    before, after = (lw.Runtime(graph, backends=["reference"], skip_passes=skip).run(x) for skip in (PASSES, ()))
    for name in before:
        assert_close(after[name], before[name], SELECTED)
    return optimize(graph).nodes


@pytest.mark.parametrize("kind", ["float32", "quint8"])
@pytest.mark.parametrize("layer", [conv, depthwise])
@pytest.mark.parametrize(("own", "total"), [("valid", ((1, 2), (3, 0))), (((1, 0), (0, 2)), ((2, 2), (3, 2)))])
def test_zero_padding_joins_the_convolution(layer, own, total, kind):
    (node,) = optimized(lambda x: layer(ops.pad(x, SPATIAL), padding=own, name="layer"), kind)
    assert (node.name, node.attributes.padding) == ("layer", total)


def test_a_pad_with_another_reader_stays_for_that_reader():
    pad, layer = optimized(lambda x: (padded := ops.pad(x, SPATIAL), conv(padded)))
    assert (pad.op, layer.inputs[0]) == ("pad", pad.inputs[0])


KEPT = {
    "not zeros": lambda x: conv(ops.pad(x, SPATIAL, value=1)),
    "batch": lambda x: conv(ops.pad(x, ((1, 0), 1, 1, 0))),
    "channels": lambda x: conv(ops.pad(x, (0, 1, 1, (0, 1)))),
    "same padding": lambda x: conv(ops.pad(x, SPATIAL), padding="same"),
    "max pooling": lambda x: ops.max_pool2d(ops.pad(x, SPATIAL), 2),
    "average pooling": lambda x: ops.average_pool2d(ops.pad(x, SPATIAL), 2),
    "transposed": lambda x: ops.conv_transpose2d(ops.pad(x, SPATIAL), weights(4, 3, 2, 3)),
    "padded weights": lambda x: ops.conv2d(numbers((1, 9, 9, 3)), ops.pad(x, SPATIAL)),
}


@pytest.mark.parametrize("reason", KEPT)
def test_other_padding_stays(reason):
    pad, layer = optimized(KEPT[reason])
    assert pad.outputs[0] in layer.inputs
