"""One plan of a product serves every size, and checks the product's rules."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.simd import host
from tests.guards import guarded
from tests.samples import numbers, weights

STEPS = lw.Quantization(0.02, 3)


def integers(*shape, dtype="int8", **grouping):
    return lw.Quantized.from_float(weights(*shape), dtype, **(grouping or {"axis": 0}))


def quantized(x):
    return ops.convert(x, "int8", quantization=STEPS)


def graph_of(compute, shapes):
    graph = lw.Graph()
    graph.output("y", compute(*(graph.input(f"x{index}", shape) for index, shape in enumerate(shapes))))
    return graph


def check(compute, declared, sequence, threads=1):
    """Each entry of `sequence` gives the sizes that `declared` names, in the order of the alphabet."""
    graph = graph_of(compute, declared)
    names = sorted({size for shape in declared for size in shape if isinstance(size, str)})
    native = lw.Runtime(graph, backends=[guarded(host.runnable()[0]) if threads == 1 else "native"], threads=threads)
    reference = lw.Runtime(graph, backends=["reference"])
    for sizes in sequence:
        known = dict(zip(names, sizes, strict=True))
        feed = {f"x{index}": numbers(tuple(known.get(s, s) for s in shape)) for index, shape in enumerate(declared)}
        actual, expected = native.run(feed)["y"], reference.run(feed)["y"]
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=str(known))


ROWS = {
    "float": lambda x: ops.relu(ops.fully_connected(x, weights(43, 64), weights(43))),
    "sparse": lambda x: ops.fully_connected(x, weights(64, 64) * np.eye(64, dtype="f4")),
    "dynamic": lambda x: ops.fully_connected(x, integers(43, 64), quantize_input=True),
    "blocks": lambda x: ops.fully_connected(x, integers(43, 64, dtype="int4", block_size=32), quantize_input=True),
    "static": lambda x: ops.fully_connected(quantized(x), integers(43, 64), quantization=STEPS),
}


@pytest.mark.parametrize("name", ROWS)
def test_fully_connected(name):
    check(ROWS[name], [("b", "r", 64)], [(1, 1), (2, 7), (0, 3), (1, 0), (1, 5), (3, 100)])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_row_by_large_weights_has_the_bits_that_it_has_among_others(dtype, threads):
    """It meets several panels at a time. These are deep enough to have several blocks."""
    matrix, x = weights(203, 8192) if dtype == "float32" else integers(203, 8192), numbers((3, 8192))
    compute = lambda x: ops.fully_connected(x, matrix, weights(203), quantize_input=dtype == "int8")  # noqa: E731
    backend = guarded(host.runnable()[0]) if threads == 1 else "native"
    runtime = lw.Runtime(graph_of(compute, [(None, 8192)]), backends=[backend], threads=threads)
    np.testing.assert_array_equal(runtime.run(x[:1])["y"], runtime.run(x)["y"][:1])


IMAGES = {
    "pointwise": lambda x: ops.conv2d(x, weights(9, 1, 1, 16), padding="same"),
    "winograd": lambda x: ops.conv2d(x, weights(32, 3, 3, 16), weights(32), padding="same"),
    "strided": lambda x: ops.conv2d(x, weights(20, 3, 2, 8), stride=(2, 3), groups=2, padding="same"),
    "skipping": lambda x: ops.conv2d(x, weights(8, 1, 1, 16), stride=3, padding="same"),
    "dilated": lambda x: ops.conv2d(x, weights(8, 2, 3, 16), dilation=2, padding=((3, 0), (1, 4))),
    "dynamic": lambda x: ops.conv2d(x, integers(8, 3, 3, 16), padding="same", quantize_input=True),
    "static": lambda x: ops.conv2d(quantized(x), integers(8, 3, 3, 16), padding="same", quantization=STEPS),
    "transposed": lambda x: ops.conv_transpose2d(x, weights(8, 4, 2, 16), weights(8), stride=(2, 3), padding="same"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_convolutions(name):
    sizes = [(1, 9, 14), (2, 1, 1), (0, 4, 4), (1, 0, 5), (1, 5, 0), (1, 41, 23), (1, 2, 3)]
    check(IMAGES[name], [("b", "h", "w", 16)], sizes)


LINES = {
    "dilated": lambda x: ops.conv2d(x, weights(16, 1, 5, 16), dilation=(1, 12), padding="same"),
    "strided": lambda x: ops.conv2d(x, weights(5, 1, 3, 16), stride=(1, 2), padding=((0, 0), (1, 2))),
    "grouped": lambda x: ops.conv2d(x, weights(6, 1, 3, 8), groups=2, padding="same"),
    "static": lambda x: ops.conv2d(quantized(x), integers(8, 1, 3, 16), padding="same", quantization=STEPS),
    "transposed": lambda x: ops.conv_transpose2d(x, weights(8, 1, 8, 16), stride=(1, 4), padding=((0, 0), (2, 2))),
}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("threads", [1, 2])
def test_one_dimensional_convolutions(name, threads):
    check(LINES[name], [("b", 1, "w", 16)], [(1, 1), (2, 7), (1, 0), (1, 1500), (2, 300)], threads)


def test_unpadded_line():
    check(lambda x: ops.conv2d(x, weights(7, 1, 4, 3), stride=(1, 2)), [(2, 1, "w", 3)], [(4,), (5,), (4001,)])


def test_padding_that_follows_from_a_size():
    def compute(x):
        padding = (0, 0), (x.sizes[2] % 3, 1)
        y = ops.conv_transpose2d(x, weights(4, 1, 5, 3), stride=(1, 2), padding=padding)
        return ops.conv2d(y, weights(4, 2, 2, 4), padding=padding)

    check(compute, [(1, 2, "w", 3)], [(3,), (4,), (5,), (1,)])


def test_volumes():
    sizes = [(1, 3, 4, 5), (2, 1, 1, 1), (1, 0, 2, 2), (1, 2, 2, 0), (1, 6, 1, 9)]
    compute = lambda x: ops.conv3d(x, weights(6, 3, 2, 3, 2), stride=(2, 1, 1), groups=2, padding="same")  # noqa: E731
    check(compute, [("b", "d", "h", "w", 4)], sizes)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("prepare", [lambda x: x, quantized], ids=["float", "quantized"])
def test_matmul(transpose_b, prepare):
    """The sizes are those of the two batches, the depth, the rows and the columns."""
    b = ("b", 2, "n", "k") if transpose_b else ("b", 2, "k", "n")
    sizes = [(2, 2, 9, 7, 21), (1, 1, 13, 1, 150), (3, 1, 4, 2, 7), (1, 3, 1, 3, 1), (2, 2, 0, 1, 3), (2, 2, 0, 5, 3)]
    sizes += [(0, 1, 3, 3, 3), (1, 1, 3, 0, 3), (1, 1, 3, 1, 0), (1, 1, 3, 4, 0)]
    options = {"transpose_b": transpose_b, "quantization": STEPS if prepare is quantized else None}
    check(lambda a, b: ops.matmul(prepare(a), prepare(b), **options), [("a", 1, "m", "k"), b], sizes)


def test_matmul_whose_sums_outgrow_int32():
    graph = lw.Graph()
    a, b = (graph.input(name, (None, None), "uint8", quantization=lw.Quantization(1.0, 0)) for name in "ab")
    graph.output("y", ops.matmul(a, b, quantization=lw.Quantization(2.0**24, 0)))
    runtime = lw.Runtime(graph, backends=["native"])
    for depth in 1000, 50_000:
        y = runtime.run({"a": np.full((1, depth), 255, np.uint8), "b": np.full((depth, 2), 255, np.uint8)})["y"]
        assert y.tolist() == [[round(depth * 255**2 / 2**24)] * 2]


@pytest.mark.parametrize(("transpose_b", "columns"), [(False, 83), (True, 830)])
def test_a_row_has_the_same_bits_alone_as_among_others(transpose_b, columns):
    """A transposed matrix is summed in another order once it is packed, so this one is too large for that."""
    graph = graph_of(lambda a, b: ops.matmul(a, b, transpose_b=transpose_b), [(None, None)] * 2)
    runtime, a = lw.Runtime(graph, backends=["native"]), numbers((9, 77))
    b = numbers((columns, 77) if transpose_b else (77, columns))
    np.testing.assert_array_equal(runtime.run({"x0": a[:1], "x1": b})["y"], runtime.run({"x0": a, "x1": b})["y"][:1])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_large_fed_matrix_by_few_rows_or_columns(transpose_b, threads):
    """The sizes are those of the two batches, the depth, the rows and the columns. Some take several strips."""
    b = ("b", "n", "k") if transpose_b else ("b", "k", "n")
    sizes = [(1, 1, 67, 1, 1001), (2, 1, 70, 8, 301), (1, 2, 251, 31, 1103), (1, 1, 5, 1, 40_001)]
    sizes += [(1, 1, 67, 1001, 1), (1, 2, 83, 70, 5), (2, 1, 131, 4500, 8), (2, 2, 64, 64, 0)]
    compute = lambda a, b, c: ops.add(ops.matmul(a, b, transpose_b=transpose_b), c)  # noqa: E731
    check(compute, [("a", "m", "k"), b, ("n",)], sizes, threads)


@pytest.mark.parametrize(
    ("compute", "shapes", "message"),
    [
        (ROWS["float"], [(2, 63)], "weights of (43, 64) need an input that ends in 64, not (2, 63)"),
        (ops.matmul, [(2, 3), (4, 5)], "needs the shapes (..., M, K) and (..., K, N), not (2, 3) and (4, 5)"),
        (ops.matmul, [(2, 1, 1), (3, 1, 1)], "the shapes (2,) and (3,) do not broadcast"),
        (IMAGES["pointwise"], [(1, 2, 2, 15)], "need 16 input channels, not the shape (1, 2, 2, 15)"),
        (lambda x: ops.conv2d(x, weights(2, 3, 3, 1)), [(1, 2, 5, 1)], "does not fit in (1, 2, 5, 1)"),
        (lambda x: ops.depthwise_conv2d(x, weights(1, 1, 1, 4)), [(1, 2, 2, 3)], "the input (1, 2, 2, 3) needs"),
        (lambda x: ops.depthwise_conv2d(x, weights(1, 1, 1, 4)), [(1, 2, 2, 0)], "the input (1, 2, 2, 0) needs"),
        (
            lambda x: ops.conv_transpose2d(x, weights(1, 2, 2, 1), padding=2),
            [(1, 1, 9, 1)],
            "crops more than the whole result for (1, 1, 9, 1)",
        ),
    ],
)
def test_a_broken_rule_gives_the_actual_sizes(compute, shapes, message):
    runtime = lw.Runtime(graph_of(compute, [(None,) * len(shape) for shape in shapes]), backends=["native"])
    with pytest.raises(lw.InvalidParameterError, match=re.escape(message)):
        runtime.run({f"x{index}": numbers(shape) for index, shape in enumerate(shapes)})
