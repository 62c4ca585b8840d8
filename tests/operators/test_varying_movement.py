"""One plan of an operator that moves or indexes serves all sizes, from the inputs' shapes and from data."""

import itertools
import re

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph.dims import Dim, is_one, same
from lanewise.graph.graph import add_node
from lanewise.operators.assertions import require_size
from lanewise.operators.control_flow import read_numbers
from lanewise.operators.regions import Slice, slice_range
from lanewise.operators.sources import Arange, Sizes
from lanewise.simd import host
from tests.guards import guarded

MOST, LEAST = 2**63 - 1, -(2**63)
NATIVE = guarded(host.current())


def runtimes(function, declared, numbers=0):
    """On each back end, for `function(*inputs, *sizes)`, where the sizes are read from one more input."""
    graph = lw.Graph()
    inputs = [graph.input(f"x{index}", shape) for index, shape in enumerate(declared)]
    sizes = read_numbers(graph.input("numbers", (numbers,), "int64"), numbers) if numbers else ()
    results = function(*inputs, *sizes)
    for index, result in enumerate(results if isinstance(results, tuple) else (results,)):
        graph.output(f"y{index}", result)
    return [lw.Runtime(graph, backends=[backend], threads=2) for backend in (NATIVE, "reference")]


def feed(shapes, numbers=()):
    rng = np.random.default_rng(0)
    inputs = {
        f"x{index}": rng.permutation(np.prod(shape, dtype=int)).reshape(shape) for index, shape in enumerate(shapes)
    }
    inputs = {name: array.astype(np.float32) for name, array in inputs.items()}
    return inputs | ({"numbers": np.array(numbers, np.int64)} if len(numbers) else {})


def assert_alike(pair, inputs):
    native, reference = (runtime.run(inputs) for runtime in pair)
    for name, expected in reference.items():
        np.testing.assert_array_equal(native[name], expected, err_msg=str(inputs.get("numbers")), strict=True)


def source(x, operation):
    return add_node(x.graph, operation, []).outputs[0]


def indices_into(x, axis):
    return ops.argmax(x, axis, keepdims=True)


ANY = [(2, 3, 5), (1, 1, 1), (0, 3, 2), (4, 0, 1), (3, 2, 0), (1, 37, 1), (19, 1, 33), (2, 18, 17)]
FILLED = [shape for shape in ANY if 0 not in shape]
OF_SHAPES = {
    "reshape": (lambda x: ops.reshape(x, (None, x.sizes[2], x.sizes[1])), ANY),
    "reshape with a rest": (lambda x: ops.reshape(x, (None, -1)), ANY),
    "fuse and split": (lambda x: ops.split_dims(ops.fuse_dims(x, 0, 2), 0, x.sizes[1::-1]), ANY),
    "transposes": (lambda x: tuple(ops.transpose(x, perm) for perm in itertools.permutations(range(3))), ANY),
    "slices": (lambda x: (ops.slice(x, [1], [None]), ops.slice(x, [-1, 1, None], [MOST, -1, LEAST], [1, 2, -3])), ANY),
    "a slice by another size": (lambda x: ops.slice(x, [0, x.sizes[0]], [x.sizes[2], None]), ANY),
    "flip": (ops.flip, ANY),
    "split": (lambda x: ops.split(x, [1, -1], 1), [(2, 3, 5), (0, 2, 1), (3, 9, 20)]),
    "concat": (lambda x: tuple(ops.concat([ops.abs(x), x, ops.negative(x)], axis) for axis in range(3)), ANY),
    "stack": (lambda x: tuple(ops.stack([x, ops.negative(x)], axis) for axis in range(4)), ANY),
    "broadcast_to": (lambda x: ops.broadcast_to(x, (2, 4, 1, 5)), [(4, 3, 5), (1, 1, 1), (4, 0, 1), (1, 2, 5)]),
    "tile": (lambda x: ops.tile(x, (x.sizes[2], 1, 2)), ANY),
    "tril": (lambda x: (ops.tril(x, x.sizes[0] - 2), ops.triu(x, 1)), ANY),
    "constant margins": (lambda x: ops.pad(x, [(1, 0), (x.sizes[0], 2), (0, 3)], value=7), ANY),
    "space_to_batch": (lambda x: ops.space_to_batch(x, [4], padding=[(0, -x.sizes[1] % 4)]), ANY),
    "batch_to_space": (lambda x: ops.batch_to_space(x, [2], crops=[(1, 0)]), [(2, 3, 5), (0, 1, 1), (4, 1, 0)]),
    "argmax": (lambda x: tuple(ops.argmax(x, axis) for axis in (0, 1, 2, None)), FILLED),
    "top_k": (lambda x: ops.top_k(x, x.sizes[1] // 2, 1), ANY),
    "take": (lambda x: ops.take(x, ops.argmax(x, 1), 1), FILLED),
    "take_along_axis": (lambda x: tuple(ops.take_along_axis(x, indices_into(x, a), a) for a in range(3)), FILLED),
    "gather_nd": (lambda x: ops.gather_nd(x, ops.expand_dims(ops.argmax(x, 0), -1)), FILLED),
    "one_hot": (lambda x: ops.one_hot(ops.argmax(x, 1), x.sizes[1], axis=1), FILLED),
    "sizes": (
        lambda x: tuple(
            source(x, Sizes.of(dtype, (*x.sizes, 300), (2, 2)))
            for dtype in ("int64", "int32", "uint8", "bool", "float16", "float32", "float64")
        ),
        ANY,
    ),
}


@pytest.mark.parametrize("name", OF_SHAPES)
def test_one_runtime_serves_every_shape(name):
    function, shapes = OF_SHAPES[name]
    pair = runtimes(function, [(None,) * 3])
    for shape in shapes:
        assert_alike(pair, feed([shape]))


@pytest.mark.parametrize("declared", [(None, None, 3), (None, 3, None)])
def test_planes_of_any_length_are_interleaved(declared):
    pair = runtimes(lambda x: ops.transpose(x, (0, 2, 1)), [declared])
    for length in 1031, 1, 0, 5, 1024:
        assert_alike(pair, feed([(2, length, 3) if declared[2] else (2, 3, length)]))


def test_any_number_of_planes_is_interleaved():
    pair = runtimes(lambda x: ops.transpose(x, (0, 2, 1)), [(None,) * 3])
    for ways in range(10):
        assert_alike(pair, feed([(2, 1031, ways)]))
        assert_alike(pair, feed([(2, ways, 1031)]))


def test_operands_stretch_along_any_axis():
    pair = runtimes(lambda a, b: ops.subtract(a, b), [(None, None)] * 2)
    for shapes in itertools.product([(3, 19), (1, 19), (3, 1), (1, 1)], repeat=2):
        assert_alike(pair, feed(shapes))


BOUNDS = [LEAST, -7, -2, 0, 1, 5, MOST]
STEPS = [LEAST, -2, -1, 1, 3, MOST]


def test_a_slice_takes_any_int64_from_data():
    native, _ = runtimes(lambda x, a, b, c: ops.slice(x, [None, a], [None, b], [1, c]), [(None, None)], 3)
    for columns, *numbers in itertools.product([0, 1, 6], BOUNDS, BOUNDS, STEPS):
        inputs = feed([(2, columns)], numbers)
        np.testing.assert_array_equal(native.run(inputs)["y0"], inputs["x0"][:, slice(*numbers)], strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_margins_from_data(mode):
    pair = runtimes(lambda x, a, b, c, d: ops.pad(x, [(a, b), (c, d)], mode=mode), [(None, None)], 4)
    margins = [(0, 0), (1, 2), (13, 0), (3, 22), (-1, 9), (8, -1)]
    for shape, rows, columns in itertools.product([(2, 2), (5, 4)], margins, margins):
        assert_alike(pair, feed([shape], [*rows, *columns]))
    assert_alike(pair, feed([(0, 3)], [0, 0, 1, 1]))


OF_DATA = {
    "strided_slice": (
        lambda x, a, b: ops.strided_slice(x, [a, b], [0, 0], [1, b], end_mask=2, shrink_axis_mask=1),
        [(0, 1), (-3, -1), (2, LEAST), (1, MOST)],
    ),
    "a view that is read": (lambda x, a, b: ops.negative(ops.slice(x, [a], [b])), [(0, 1), (1, MOST), (-1, 0)]),
    "strict": (lambda x, a, b: add_node(x.graph, Slice.of([a], [b], None, True), [x]).outputs, [(0, 3), (2, 2)]),
    "split": (lambda x, a, b: ops.split(x, [a, b], 1), [(0, 0), (1, -1), (4, 4)]),
    "reshape": (lambda x, a, b: ops.reshape(x, (a, -1, b)), [(1, 12), (2, 3)]),
    "tile": (lambda x, a, b: ops.tile(x, (a, b)), [(0, 2), (1, 1), (3, 5)]),
    "broadcast_to": (lambda x, a, b: ops.broadcast_to(x, (a, b, 4)), [(2, 3), (0, 1), (1, 1)]),
    "triu": (lambda x, a, b: (ops.triu(x, a), ops.tril(x, b)), [(0, 1), (MOST, MOST), (LEAST, LEAST)]),
    "cropping all": (lambda x, a, b: ops.pad(x, [(a, b), (0, 0)]), [(-3, 0), (-9, 8), (8, -9), (2**40, -(2**40))]),
    "arange": (
        lambda x, a, b: (source(x, Arange.of("int64", a, 40, b)), source(x, Arange.of("float32", 3, a, -1))),
        [(0, 1), (-5000, 2), (39, MOST), (50, -3), (50, 1), (0, -1)],
    ),
}


@pytest.mark.parametrize("name", OF_DATA)
def test_sizes_from_data(name):
    function, cases = OF_DATA[name]
    pair = runtimes(function, [(None, None)], 2)
    for numbers in cases:
        assert_alike(pair, feed([(3, 4)], numbers))


BROKEN = [
    (lambda x, n: ops.reshape(x, (n, 5)), 2, "the shape (3, 4) cannot become (2, 5)"),
    (lambda x, n: ops.reshape(x, (n, -1)), 0, "the shape (3, 4) cannot become (0, -1)"),
    (lambda x, n: ops.reshape(x, (n, n, 3)), -2, "shape must be at least"),
    (lambda x, n: ops.split_dims(x, 1, (n, -1)), 3, "axis 1 of the shape (3, 4) cannot become (3, -1)"),
    (lambda x, n: ops.squeeze(x, 0), 0, "axis 0 of the shape (3, 4) must have the size 1 to be dropped"),
    (lambda x, n: ops.broadcast_to(x, (n, 1)), 2, "the shapes (3, 4) and (2, 1) do not broadcast"),
    (lambda x, n: ops.channel_shuffle(x, 3), 0, "groups 3 must divide the channels of (3, 4)"),
    (lambda x, n: ops.slice(x, [0], [2], [n]), 0, "a step must not be 0: (0,)"),
    (
        lambda x, n: add_node(x.graph, Slice.of([n], [3], None, True), [x]).outputs,
        4,
        "the range 4:3 does not lie in axis 0 of the shape (3, 4)",
    ),
    (
        lambda x, n: ops.strided_slice(x, [n], [0], shrink_axis_mask=1),
        -4,
        "index -4 is out of range for the shape (3, 4)",
    ),
    (lambda x, n: ops.split(x, 2), 0, "2 sections must divide axis 0 of the shape (3, 4)"),
    (lambda x, n: ops.split(x, [n]), 4, "the cuts (4,) must rise within axis 0 of the shape (3, 4)"),
    (lambda x, n: ops.unstack(x, count=2), 0, "axis 0 of the shape (3, 4) must have the size 2"),
    (lambda x, n: ops.concat([x, ops.transpose(x)]), 0, "the shapes (3, 4), (4, 3) may differ along axis 0 only"),
    (lambda x, n: ops.stack([x, ops.transpose(x)]), 0, "the inputs must have one shape, not (3, 4), (4, 3)"),
    (lambda x, n: ops.pad(x, [(n, 0), 0]), -4, "padding ((-4, 0), (0, 0)) crops more than all of the shape (3, 4)"),
    (lambda x, n: ops.pad(x, [(n, 1), 0], mode="wrap"), -3, "finds nothing to repeat in the shape (3, 4)"),
    (lambda x, n: ops.tile(x, n), -1, "reps must be at least 0, not -1"),
    (lambda x, n: ops.top_k(x, n), 5, "k is 5, which is more than axis 1 of the shape (3, 4) holds"),
    (lambda x, n: ops.argmax(ops.slice(x, [0], [n]), 0), 0, "an empty axis of the shape (0, 4) has no argmax"),
    (lambda x, n: ops.take(x, source(x, Sizes.of("int64", [n], [])), 0), 3, "out of range for the shape (3, 4)"),
    (lambda x, n: ops.space_to_batch(x, [n]), 3, "the block (3,) must divide (3, 4), padded by ((0, 0),)"),
    (lambda x, n: ops.space_to_batch(x, [n]), 0, "block_shape must be at least 1, not 0"),
    (lambda x, n: source(x, Arange.of("int32", 0, 3, n)), 0, "the step must not be 0"),
    (lambda x, n: require_size(x, 0, n, None, "short"), 4, "short: axis 0 of the shape (3, 4) must have at least 4"),
]


@pytest.mark.parametrize(("function", "number", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_a_broken_rule_gives_the_actual_sizes(function, number, message):
    for runtime in runtimes(function, [(None, None)], 1):
        with pytest.raises(lw.InvalidParameterError, match=re.escape(message)):
            runtime.run(feed([(3, 4)], [number]))


def test_a_size_is_checked_before_it_is_relied_on_though_the_rest_of_its_rule_needs_data():
    graph = lw.Graph()
    early = ops.abs(graph.input("x0", (None, 8)))
    graph.output("total", ops.sum(early))
    (columns,) = read_numbers(ops.abs(graph.input("numbers", (1,), "int64")), 1)
    updates, indices = ops.slice(early, [0, 0], [None, columns]), np.zeros((1 << 20, 1), np.int64)
    graph.output("y", ops.scatter_nd(graph.input("x1", (5, 3)), indices, updates))
    with pytest.raises(lw.InvalidParameterError, match=r"the updates must have the shape \(1048576, 3\), not \(1, "):
        lw.Runtime(graph, backends=["native"]).run(feed([(1, 8), (5, 3)], [3]))


def test_ranks_that_follow_from_sizes(backend):
    squeeze = lw.Operator(ops.squeeze, [lw.TensorType("float32")], backends=[backend])
    gather = lw.Operator(ops.gather_nd, [lw.TensorType("float32"), lw.TensorType("int64")], backends=[backend])
    for shape in (2, 1, 3), (1, 1, 3), (2, 2, 2):
        x = feed([shape])["x0"]
        np.testing.assert_array_equal(squeeze.run(x), x.squeeze(), strict=True)
        for depth in 1, 3, 2:
            np.testing.assert_array_equal(gather.run(x, np.full((1, depth), -1)), x[([-1],) * depth], strict=True)


def test_common_slices_have_short_formulas():
    size = Dim.new()
    assert same(slice_range(size, 0, MOST, 1), (0, size))
    assert same(slice_range(size, None, size, 1), (0, size))
    assert same(slice_range(size, 1, None, 1)[1], slice_range(size, None, -1, 1)[1])
    assert is_one(slice_range(size + 1, size, size + 1, 1)[1])
