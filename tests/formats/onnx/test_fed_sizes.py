"""Sizes that are fed, or computed from data, are converted at load."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.graph.graph import every_node
from tests.formats.onnx.models import assert_agrees, load, normal, operators, parse

RNG = np.random.default_rng(0)
MOST, LEAST = 2**63 - 1, -(2**63)
MATRIX, EMPTY, IMAGE = normal(RNG, 4, 6), normal(RNG, 0, 6), normal(RNG, 1, 2, 4, 3)
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] front = {0}, int64[1] second = {1}, int64[1] last = {-1},
    int64[1] two = {2}, float[2] marks = {-1, 5}, float[2] units = {1, 1}>"""


def feeds(x, *others, dtype=np.int64):
    """Each of `others` has the numbers of every input after `x`."""
    return [[x, *(np.array(numbers, dtype) for numbers in run)] for run in others]


def each(x, *vectors, dtype=np.int64):
    return feeds(x, *([vector] for vector in vectors), dtype=dtype)


SLICES = [(1, 5, 2), (-2, MOST, 1), (LEAST, MOST, MOST), (MOST, LEAST, -1), (-99, LEAST, -2), (4, 1, 1), (3, MOST, -1)]
SLICES += [(MOST, LEAST, LEAST + 1), (-1, 2**31 - 1, -2)]

# The inputs after x, the nodes, feeds that ONNX Runtime takes, and feeds that it refuses with our message for each.
CASES = {
    "Slice": (
        "int64[1] a, int64[1] b, int64[1] c",
        "y = Slice(x, a, b, second, c)",
        feeds(MATRIX, *([[number] for number in entry] for entry in SLICES)),
        {"must not be 0": feeds(MATRIX, ([0], [2], [0]))},
    ),
    "Slice by vectors of any length": (
        "int64[A] a, int64[B] b",
        "y = Slice(x, a, b, second)",
        feeds(MATRIX, ([1], [-1]), ([0], [0])),
        {"needs 1 number": feeds(MATRIX, ([1, 1], [2]))},
    ),
    "Reshape": (
        "int64[3] s",
        "y = Reshape(x, s)",
        [*each(MATRIX, [2, 3, 4], [0, -1, 2], [-1, 0, 1], [0, 0, -1], [1, 24, 1]), *each(EMPTY, [0, 2, 3], [-1, 2, 3])],
        {
            "cannot become": each(MATRIX, [5, 5, 1], [5, -1, 1], [0, 0, 0]),
            "more than one negative": each(MATRIX, [-1, -1, 2], [-2, -12, 1]),
            "at least": each(MATRIX, [-2, 12, 1]),
        },
    ),
    "Reshape that allows 0": (
        "int64[2] s",
        "y = Reshape<allowzero = 1>(x, s)",
        [*each(MATRIX, [-1, 8]), *each(EMPTY, [5, 0], [0, 0])],
        {"cannot become": each(MATRIX, [0, 6])},
    ),
    "Expand": (
        "int64[3] s",
        "y = Expand(x, s)",
        each(MATRIX, [2, 4, 6], [3, 1, 1], [0, 4, 1]),
        {"do not broadcast": each(MATRIX, [1, 3, 6]), "at least 0": each(MATRIX, [-1, 4, 6])},
    ),
    "ConstantOfShape": ("int64[2] s", "y = ConstantOfShape(s)", each(MATRIX, [2, 3], [0, 1], [1, 1]), {}),
    "Tile": (
        "int64[A] r",
        "y = Tile(x, r)",
        each(MATRIX, [2, 1], [1, 3], [0, 2]),
        {"at least 0": each(MATRIX, [-1, 1])},
    ),
    "Pad": (
        "int64[4] p",
        "y = Pad(x, p)",
        each(MATRIX, [1, 0, 2, 3], [0, 0, 0, 0], [-1, 2, 0, -3]),
        {"crops more": each(MATRIX, [-5, 0, 0, 0])},
    ),
    "Pad by reflection": (
        "int64[4] p",
        'y = Pad<mode = "reflect">(x, p)',
        each(MATRIX, [1, 0, 3, 5], [0, 0, 0, 0]),
        {"reflected margin": each(MATRIX, [4, 0, 0, 0])},
    ),
    "Pad with a value": (
        "float v",
        "p = Concat<axis = 0>(two, front, last, second) y = Pad(x, p, v)",
        each(MATRIX, 3, -0.5, dtype=np.float32),
        {},
    ),
    "Range": (
        "int64 a, int64 b, int64 c",
        "r = Range(a, b, c) y = Cast<to = 1>(r)",
        feeds(MATRIX, (0, 5, 1), (7, -2, -3), (3, 3, 1), (4, 0, 2)),
        {"must not be 0": feeds(MATRIX, (0, 5, 0))},
    ),
    "Range of floats": (
        "float a, float b, float c",
        "y = Range(a, b, c)",
        feeds(MATRIX, (0, 1, 0.1), (2, -1, -0.75), (1, 0, 1), dtype=np.float32),
        {"must not be 0": feeds(MATRIX, (0, 5, 0), dtype=np.float32)},
    ),
    "TopK": ("int64[1] k", "y, i = TopK(x, k)", each(MATRIX, [2], [6], [0], [1]), {"7": each(MATRIX, [7])}),
    "Split": (
        "int64[2] n",
        "a, b = Split<axis = 1>(x, n) y = Concat<axis = 1>(b, a)",
        each(MATRIX, [2, 4], [0, 6], [5, 1]),
        {"must add up": each(MATRIX, [2, 3]), "is negative": each(MATRIX, [7, -1], [-1, 7])},
    ),
    "OneHot": (
        "int64 d",
        "i = ArgMax<axis = 1, keepdims = 0>(x) y = OneHot(i, d, marks)",
        each(MATRIX, 6, 1, 3),
        {"at least 1": each(MATRIX, 0, -2)},
    ),
    "OneHot with a float depth": (
        "float d",
        "i = ArgMax<axis = 1, keepdims = 0>(x) y = OneHot(i, d, marks)",
        each(MATRIX, 6, 2.5, dtype=np.float32),
        {"finite": each(MATRIX, np.nan, dtype=np.float32)},
    ),
    "Trilu": ("int64 k", "y = Trilu(x, k)", each(MATRIX, 0, 2, -1, 99, -99), {}),
    "Resize to sizes": (
        "int64[4] s",
        'y = Resize<mode = "linear">(x, , , s)',
        each(IMAGE, [1, 2, 7, 5], [1, 2, 4, 3], [1, 5, 2, 3]),
        {"at least|one pixel": each(IMAGE, [1, 2, -1, 5])},
    ),
    "Resize by scales": (
        "float[4] s",
        'y = Resize<mode = "linear">(x, , s)',
        each(IMAGE, [1, 1, 2, 1.7], [1, 1, 0.5, 1], [1, 1, 1.1, 1.1], [1, 1.5, 2, 1], dtype=np.float32),
        {"positive": each(IMAGE, [1, 1, -1, 1], dtype=np.float32)},
    ),
    "Resize an image by scales": (
        "float[2] s",
        "t = Concat<axis = 0>(units, s) y = Resize(x, , t)",
        each(IMAGE, [2, 1.7], [0.5, 3], dtype=np.float32),
        {},
    ),
    "the shape of a selection": (
        "float t",
        "c = Greater(x, t) i = NonZero(c) s = Shape(i) n = Mul(s, two) y = ConstantOfShape(n)",
        each(MATRIX, 0, 9, -9, dtype=np.float32),
        {},
    ),
    "arithmetic in float64": (
        "int64[1] n",
        """a = Cast<to = 11>(n) b = Sqrt(a) c = Ceil(b) e = Cast<to = 7>(c)
           y = Slice(x, front, e, second)""",
        each(MATRIX, [0], [5], [9], [1000]),
        {},
    ),
    "a size that wraps in int32": (
        "int64[1] n",
        "a = Cast<to = 6>(n) e = Cast<to = 7>(a) y = Slice(x, front, e, second)",
        each(MATRIX, [2], [MOST], [2**32 + 3]),
        {},
    ),
    "a quotient of data": (
        "int64[1] a, int64[1] b",
        "e = Div(a, b) y = Slice(x, front, e, second)",
        feeds(MATRIX, ([7], [2]), ([-7], [2]), ([7], [-3]), ([-9], [-2])),
        {"division by zero": feeds(MATRIX, ([7], [0]))},
    ),
}


def model_of(name):
    inputs, nodes, runs, _ = CASES[name]
    sizes = ", ".join("NMHW"[: runs[0][0].ndim])
    return parse(f"(float[{sizes}] x, {inputs}) => (float[] y) {CONSTANTS} {{ {nodes} }}")


@pytest.mark.parametrize("name", CASES)
def test_one_runtime_takes_every_size(name, backend):
    model, (*_, runs, refusals) = model_of(name), CASES[name]
    assert not {"deferred", "shape_of"} & set(operators(model))
    assert_agrees(model, *runs, backend=backend)
    runtime = load(model, backend)
    for message, bad_runs in refusals.items():
        for arrays in bad_runs:
            with pytest.raises(lw.InvalidParameterError, match=message):
                runtime.run(*arrays)


def test_the_constants_beside_data_stay_fixed():
    body = "u = Unsqueeze(n, front) s = Concat<axis = 0>(u, two, two) y = Expand(marks, s)"
    graph = lw.read(parse(f"(int64 n) => (float[] y) {CONSTANTS} {{ {body} }}").SerializeToString())
    assert graph.outputs["y"].shape == (None, 2, 2)


@pytest.mark.parametrize("code", [1, 11], ids=["float32", "float64"])
def test_floats_that_follow_from_sizes_are_one_node(code, backend):
    body = f"""s = Shape(x) t = Concat<axis = 0>(s, two) d = Cast<to = 11>(t) r = Sqrt(d) q = Mul(r, d)
        y = Cast<to = {code}>(q)"""
    model = parse(f"(float[N, M] x) => ({'float' if code == 1 else 'double'}[3] y) {CONSTANTS} {{ {body} }}")
    assert operators(model) == ["sizes"]
    assert_agrees(model, [MATRIX], [EMPTY], backend=backend)


def test_a_number_is_read_once():
    body = "a = Slice(x, front, n) m = Add(n, second) b = Slice(x, second, m) y = Add(a, b)"
    model = parse(f"(float[N] x, int64[1] n) => (float[] y) {CONSTANTS} {{ {body} }}")
    assert operators(model).count("read_numbers") == 1


def test_a_branch_reads_only_the_sizes_that_it_cannot_see(backend):
    text = f"""(float[N, M] x, float[K] z, bool c) => (float[] y) {CONSTANTS} {{
        s = Shape<start = 1>(x) t = Concat<axis = 0>(s, last) k = Shape(z) u = Concat<axis = 0>(k, two)
        y = If<then_branch = a () => (float[] p) {{ p = Reshape(x, t) }},
               else_branch = b () => (float[] q) {{ q = ConstantOfShape(u) }}>(c) }}"""
    operation = lw.read((model := parse(text)).SerializeToString()).nodes[-1].attributes
    assert "read_numbers" not in [node.op for node in operation.then_branch.nodes]
    assert [value.shape for value in operation.else_branch.outputs.values()] == [(None, 2)]
    runs = [[x, normal(RNG, k), c] for x, k in ((MATRIX, 3), (MATRIX[:1], 0)) for c in (True, False)]
    assert_agrees(model, *runs, backend=backend)


SQUEEZE = """s = Shape(x) n = Gather(s, last) c = Equal(n, second)
    r = If<then_branch = a () => (float[] p) { p = Squeeze(x, last) },
           else_branch = b () => (float[] q) { q = Identity(x) }>(c)"""


def test_a_squeeze_that_later_nodes_need_keeps_the_rank_known(backend):
    model = parse(f"(float[N, 6, T] x) => (float[] y) {CONSTANTS} {{ {SQUEEZE} y = Transpose<perm = [1, 0]>(r) }}")
    assert all(node.outputs[0].shape is not None for node in every_node(lw.read(model.SerializeToString()).nodes))
    assert_agrees(model, [MATRIX[..., None]], [MATRIX[:1, :, None]], backend=backend)
    with pytest.raises(lw.InvalidParameterError, match=r"must have the size 1|leads to an error"):
        load(model, backend).run(normal(RNG, 4, 6, 2))


def test_a_squeeze_that_later_nodes_forbid_is_checked(backend):
    model = parse(f"(float[N, 6, T] x) => (float[] y) {CONSTANTS} {{ {SQUEEZE} y = Transpose<perm = [1, 0, 2]>(r) }}")
    assert_agrees(model, [normal(RNG, 4, 6, 2)], backend=backend)
    with pytest.raises(lw.InvalidParameterError, match="leads to an error"):
        load(model, backend).run(MATRIX[..., None])


def test_a_squeeze_that_may_go_either_way_does(backend):
    model = parse(f"(float[N, 6, T] x) => (float[] y) {CONSTANTS} {{ {SQUEEZE} y = Relu(r) }}")
    assert_agrees(model, [MATRIX[..., None]], [normal(RNG, 4, 6, 2)], backend=backend)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("by_scale", [False, True], ids=["sizes", "scales"])
def test_an_image_with_four_fed_numbers_is_resized_in_two_dimensions(by_scale, mode, backend):
    fed, inputs = ("float", "x, , s") if by_scale else ("int64", "x, , , s")
    model = parse(f'(float[N, C, H, W] x, {fed}[4] s) => (float[] y) {{ y = Resize<mode = "{mode}">({inputs}) }}')
    assert operators(model).count("scaled_resize") == 2
    runtime = load(model, backend)
    for x, scales in (IMAGE, [1, 1, 2, 3]), (IMAGE, [3, 0.5, 1, 2]), (IMAGE, [1, 2, 2, 1]), (IMAGE[:0], [1, 1, 2, 2]):
        numbers = np.float32(scales) if by_scale else np.int64(np.multiply(x.shape, scales))
        stored = parse(
            f'(float{list(x.shape)} x) => (float[] y) {{ y = Resize<mode = "{mode}">({inputs}) }}', s=numbers
        )
        np.testing.assert_allclose(runtime.run(x, numbers)["y"], load(stored).run(x)["y"], 1e-5, 1e-5, strict=True)
    if not by_scale:
        with pytest.raises(lw.InvalidParameterError, match="an empty axis"):
            runtime.run(IMAGE[:0], np.int64([1, 2, 8, 6]))


@pytest.mark.parametrize("order", [1, 2])
def test_an_axis_that_is_normalized_may_become_empty(order, backend):
    model = parse(f"(float[N, M] x) => (float[] y) {{ y = LpNormalization<axis = 0, p = {order}>(x) }}")
    assert_agrees(model, [MATRIX], backend=backend)
    assert load(model, backend).run(EMPTY)["y"].shape == EMPTY.shape


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_largest_window_of_attention_is_no_limit(side, backend):
    def attended(attribute):
        text = f"(float[1, 2, S, 3] x) => (float[] y) {{ y = Attention{attribute}(x, x, x) }}"
        return load(parse(text, opset=24), backend).run(IMAGE)["y"]

    np.testing.assert_allclose(attended(f"<{side}_window_size = {MOST}>"), attended(""), 1e-5, 1e-6)


@pytest.mark.parametrize("is_fed", [False, True])
def test_the_largest_length_of_a_part_is_no_limit(is_fed, backend):
    body = "parts = SplitToSequence(x, n) y = SequenceAt(parts, last)"
    inputs, stored = (", int64 n", {}) if is_fed else ("", {"n": np.array(MOST)})
    model = parse(f"(float[N, M] x{inputs}) => (float[] y) {CONSTANTS} {{ {body} }}", **stored)
    np.testing.assert_array_equal(load(model, backend).run(MATRIX, *[np.array(MOST)] * is_fed)["y"], MATRIX)
