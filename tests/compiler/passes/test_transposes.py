import contextlib
import math
import random

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize
from lanewise.graph.dims import is_fixed
from tests.compiler.passes.checking import assert_same_results, graph_of, names, optimized
from tests.samples import numbers, weights
from tests.tolerances import TRANSFORMED

SIZES = {"n": 2, "h": 3, "w": 5}
IMAGES = [(2, 3, 5, 8), (1, 3, 5, 8), ("n", "h", "w", 8)]


def first(x):
    return ops.transpose(x, (0, 3, 1, 2))


def last(x):
    return ops.transpose(x, (0, 2, 3, 1))


def conv(x, channels=8):
    """On NCHW, as an importer spells it."""
    return first(ops.conv2d(last(x), weights(channels, 1, 1, x.shape[1])))


def shuffled(x):
    n, c, h, w = x.sizes
    return ops.reshape(ops.transpose(ops.reshape(x, (n, 2, c // 2, h, w)), (0, 2, 1, 3, 4)), (n, c, h, w))


def pixel_shuffled(x):
    n, c, h, w = x.sizes
    return ops.reshape(
        ops.transpose(ops.reshape(x, (n, c // 4, 2, 2, h, w)), (0, 1, 4, 2, 5, 3)), (n, -1, h * 2, w * 2)
    )


def excited(x):
    gate = ops.sigmoid(ops.fully_connected(ops.mean(x, (2, 3)), weights(8, 8)))
    return ops.multiply(ops.reshape(gate, (None, 8, 1, 1)), x)


def upsampled(x):
    n, c, h, w = x.sizes
    return ops.reshape(ops.broadcast_to(ops.expand_dims(x, (3, 5)), (2, 1, 2)), (n, c, h * 2, w * 2))


CHANNELS_LAST = {
    "residual": (lambda x: ops.add(ops.relu(conv(x)), x), "conv2d relu add"),
    "lower rank": (lambda x: ops.prelu(x, weights(8, 1, 1)), "prelu"),
    "both operands": (lambda x: ops.multiply(x, x), "multiply"),
    "where": (lambda x: ops.where(ops.less(x, 0), weights(8, 1, 1), x), "less where"),
    "concat": (lambda x: ops.concat([x, conv(x)], -3), "conv2d concat"),
    "split": (lambda x: ops.add(*ops.split(x, 2, 1)), "split add"),
    "slice": (lambda x: ops.slice(x, (0, 1, None), (None, 6, None), (1, 2, -1)), "slice"),
    "pad": (lambda x: ops.pad(x, (0, (0, 2), (1, 0), (2, 3)), value=1), "pad"),
    "softmax": (lambda x: ops.softmax(x, 1), "softmax"),
    "argmax": (lambda x: ops.cast(ops.argmax(x, 1, keepdims=True), "float32"), "argmax cast"),
    "mean": (lambda x: ops.multiply(conv(ops.mean(x, (2, 3), keepdims=True)), x), "mean conv2d multiply"),
    "excitation": (excited, "mean fully_connected sigmoid reshape multiply"),
    "channel shuffle": (lambda x: ops.add(*ops.split(shuffled(x), 2, 1)), "reshape transpose reshape split add"),
    "pixel shuffle": (lambda x: ops.relu(pixel_shuffled(x)), "relu reshape transpose reshape"),
    "upsampling": (upsampled, "reshape broadcast_to reshape"),
    "flat pixels": (lambda x: ops.reshape(ops.exp(ops.reshape(x, (None, 8, -1))), x.sizes), "exp"),
}


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("case", CHANNELS_LAST)
def test_a_network_stays_channels_last(case, shape):
    compute, expected = CHANNELS_LAST[case]
    assert names(optimized(lambda x: last(compute(first(x))), shape, sizes=SIZES)) == expected


def test_quantized_tensors_stay_channels_last():
    def compute(x):
        real = ops.convert(ops.add(first(x), first(x), quantization=x.quantization), "float32")
        return last(ops.convert(ops.abs(ops.exp(real)), "int8", quantization=lw.Quantization(0.1, 3)))

    assert names(optimized(compute, IMAGES[0], kind="quint8")) == "add convert exp abs convert"


def test_scales_along_an_axis_keep_their_axis():
    def compute(x):
        quantization = lw.Quantization(np.linspace(0.1, 0.2, 8), axis=1)
        return last(ops.convert(ops.convert(first(x), "int8", quantization=quantization), "float32"))

    assert names(optimized(compute, IMAGES[0])) == "transpose convert convert transpose"


@pytest.mark.parametrize("shape", [(1, 8, 5), ("n", 8, "w")])
def test_a_stack_of_1d_convolutions_keeps_four_axes(shape):
    def conv1d(x):
        return ops.squeeze(conv(ops.expand_dims(x, 2)), 2)

    def compute(x):
        y = ops.relu(conv1d(x))
        return conv1d(ops.add(conv1d(ops.pad(ops.prelu(y, weights(8, 1)), (0, (0, 1), 0))), y))

    layers = "conv2d relu prelu pad conv2d add conv2d"
    assert names(optimized(compute, shape, sizes=SIZES)) == f"transpose reshape {layers} transpose reshape"


def test_sizes_that_depend_on_data_stay_channels_last():
    def compute(x):
        rows = ops.gather_nd(x, ops.expand_dims(ops.nonzero(ops.greater(ops.sum(x, (1, 2, 3)), -1e9))[0], 1))
        assert not is_fixed(rows.sizes[0])
        return last(conv(ops.expand_dims(ops.relu(ops.mean(first(rows), 2)), 2)))

    assert names(optimized(compute, IMAGES[0])).endswith("gather_nd mean relu reshape conv2d")


def test_an_intermediate_output_is_transposed_once():
    def compute(x):
        y = ops.relu(first(x))
        return y, ops.reshape(y, (2, -1)), last(conv(y))

    assert names(optimized(compute, IMAGES[0])) == "relu conv2d transpose reshape"


COSTLIER = {
    "two readers": (lambda x: (ops.exp(y := first(x)), ops.abs(y)), "transpose exp abs"),
    "growth": (lambda x: ops.pad(first(x), (0, 0, 4, 4)), "transpose pad"),
    "wider type": (lambda x: ops.cast(first(x), "float64"), "transpose cast"),
    "contiguous rows": (lambda x: ops.softmax(first(x)), "transpose softmax"),
    "flat argmax": (lambda x: ops.argmax(first(x)), "transpose argmax"),
    "axes cut across": (lambda x: ops.reshape(first(x), (2, 5, 24)), "transpose reshape"),
}


@pytest.mark.parametrize("case", COSTLIER)
def test_a_transpose_stays_where_it_is_cheapest(case):
    compute, expected = COSTLIER[case]
    assert names(optimized(compute, IMAGES[0])) == expected


MERGED = {
    "transposes": (lambda x: first(first(x)), (2, 3, 4, 5), "transpose"),
    "inverse transposes": (lambda x: last(first(x)), (2, 3, 4, 5), "copy"),
    "reshapes": (lambda x: ops.reshape(ops.expand_dims(ops.reshape(x, (4, 6)), 0), (8, 3)), (2, 3, 4), "reshape"),
    "same shape": (lambda x: ops.exp(ops.reshape(x, (None, -1))), ("n", 4), "exp"),
    "axes of size 1": (lambda x: ops.exp(last(x)), (2, 2, 1, 1), "exp reshape"),
    "empty": (lambda x: ops.reshape(first(x), (0, 7)), (2, 0, 3, 4), "transpose reshape"),
}


@pytest.mark.parametrize("case", MERGED)
def test_neighbours_merge(case):
    compute, shape, expected = MERGED[case]
    assert names(optimized(compute, shape, sizes=SIZES)) == expected


def test_an_axis_of_size_1_can_grow_later():
    runtime, x = (
        lw.Runtime(graph_of(lambda x: ops.abs(first(x)), (2, 1, 1, 3)), backends=["reference"]),
        numbers(IMAGES[0]),
    )
    runtime.reshape({"x0": x.shape})
    np.testing.assert_array_equal(runtime.run(x)["y0"], np.abs(x).transpose(0, 3, 1, 2))


def test_a_reshape_that_may_not_fit_still_refuses():
    graph = graph_of(lambda x: ops.reshape(ops.reshape(x, (5, -1)), -1), ("n",))
    with pytest.raises(lw.InvalidParameterError, match="cannot become"):
        lw.Runtime(graph, backends=["reference"]).run(numbers((7,)))


@pytest.mark.parametrize("transpose_b", [False, True])
def test_matmul_reads_a_transposed_right_side(transpose_b):
    def compute(a, b):
        return ops.matmul(a, ops.transpose(b, (0, 2, 1)), transpose_b=transpose_b)

    (node,) = optimized(compute, (2, 3, 4), (2, 4, 4))
    assert node.attributes.transpose_b is not transpose_b


def test_one_transpose_as_both_sides_of_a_matmul():
    runtime = lw.Runtime(graph_of(lambda x: ops.matmul(r := first(x), r), (1, 2, 2, 2)), backends=["reference"])
    result = runtime.run(np.arange(1.0, 9).reshape(1, 2, 2, 2))["y0"]
    assert result.ravel().tolist() == [16, 24, 40, 64, 28, 40, 60, 88]


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        (None, "reshape"),
        ({"axis": 0}, "reshape"),
        ({"axis": 1}, "transpose reshape"),
        ({"block_size": 8}, "transpose reshape"),
    ],
)
def test_weights_follow_a_flattened_image(scales, expected):
    w = lw.Quantized.from_float(weights(4, 120), "int8", **scales) if scales else weights(4, 120)
    nodes = optimized(lambda x: ops.fully_connected(ops.reshape(first(x), (None, -1)), w, weights(4)), IMAGES[0])
    assert names(nodes) == f"{expected} fully_connected"


def random_step(rng, x, values):
    """One operator on x. It may be refused."""
    rank, sizes = len(x.sizes), list(x.sizes)
    axis = rng.randrange(-rank, rank) if rank else 0
    place, other = axis % max(rank, 1), rng.choice(values)
    constant = numbers(tuple(s if type(s) is int and rng.random() < 0.6 else 1 for s in sizes[rng.randint(0, rank) :]))
    alike = rng.choice([value for value in values if value.shape == x.shape and None not in x.shape] or [x])
    steps = [
        *[lambda: ops.transpose(x, rng.sample(range(rank), rank))] * 6,
        lambda: ops.reshape(x, (*sizes[:place], math.prod(sizes[place : place + 2]), *sizes[place + 2 :])),
        lambda: ops.reshape(
            x, (*sizes[:place], 2, -1, *sizes[place + 1 :]) if x.shape[place] in (2, 4, 6, 8, 12) else -1
        ),
        lambda: ops.reshape(x, rng.sample(sizes, rank)),
        lambda: ops.expand_dims(x, axis),
        lambda: ops.squeeze(x, [n for n, size in enumerate(x.shape) if size == 1][:1]),
        lambda: ops.broadcast_to(x, [3 if size == 1 else 1 for size in [1, *x.shape]][rng.randint(0, rank) :]),
        lambda: ops.abs(x),
        lambda: ops.subtract(constant, x),
        lambda: ops.maximum(x, constant.ravel()[:1].reshape((1,) * rng.randint(0, 5))),
        lambda: ops.subtract(x, alike),
        lambda: ops.minimum(other, x) if all(type(size) is int for size in other.sizes + x.sizes) else x,
        lambda: ops.concat([x, alike], axis),
        lambda: rng.choice(ops.split(x, [1], axis)),
        lambda: ops.slice(x, [None] * place + [-2], [None] * (place + 1), [1] * place + [rng.choice([1, -1])]),
        lambda: ops.pad(x, [(rng.randrange(2), 0) for _ in sizes], value=2),
        lambda: ops.sum(x, rng.sample(range(rank), min(rank, rng.randint(1, 2))), keepdims=rng.random() < 0.5),
        lambda: ops.softmax(x, axis),
        lambda: ops.matmul(x, ops.transpose(alike, (*range(rank - 2), rank - 1, rank - 2))),
        lambda: ops.fully_connected(x, weights(3, x.shape[-1])) if type(x.sizes[-1]) is int else x,
    ]
    return rng.choice(steps if rank else [lambda: other])()


def moved(nodes):
    return sum(math.prod(node.outputs[0].shape) for node in nodes if node.op == "transpose")


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 12))])
@pytest.mark.parametrize("varying", [(), ("n", "w")])
def test_random_graphs(varying, batch):
    for seed in range(batch * 60, batch * 60 + 60):
        rng = random.Random(seed)

        def compute(*inputs, rng=rng):
            values = list(inputs)
            for _ in range(14):
                with contextlib.suppress(lw.InvalidParameterError):
                    y = random_step(rng, rng.choice(values[-3:]), values)
                    if 0 < math.prod(size if type(size) is int else 10 for size in y.sizes) < 5000:
                        values.append(y)
            return values[-1], *rng.sample(values, rng.randrange(3))

        shape = [rng.choice([1, 1, 2, 3, 4, 6, *varying]) for _ in range(rng.randint(2, 4))]
        graph = graph_of(compute, shape, rng.sample(shape, len(shape)))
        assert_same_results(graph, SIZES, tolerance=TRANSFORMED)
        assert varying or moved(optimize(graph).nodes) <= moved(optimize(graph, ["push_transposes"]).nodes), seed


def test_transposes_cancel_across_a_slice_of_no_ranges():
    assert names(optimized(lambda x: ops.transpose(ops.slice(ops.transpose(x), (), (), ())), (2, 3))) == "slice"
