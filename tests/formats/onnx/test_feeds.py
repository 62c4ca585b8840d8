"""A feed that ONNX Runtime refuses is an error here too, and its neighbour that it accepts gives its result."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.onnx.models import assert_agrees, load, normal, operators, parse

RNG = np.random.default_rng(0)
WEIGHTS = {"table": normal(RNG, 8, 4), "g": normal(RNG, 4), "parts": np.int64([2, 3]), "two": np.int64(2)}
WEIGHTS |= {"margins": np.int64([2, 0]), "w": normal(RNG, 4, 12), "b": normal(RNG, 12), "ten": np.int64([10])}
SEQUENCE, HEADS, TOKENS = normal(RNG, 3, 1), normal(RNG, 1, 1, 4, 4), normal(RNG, 1, 2, 8)


def vectors(good, *bad):
    return [[normal(RNG, length)] for length in (good, *bad)]


def varied(fixed, dtype, *feeds):
    return [[*fixed, np.array(feed, dtype)] for feed in feeds]


# The inputs, the nodes, and feeds of which the first is good and the others are bad.
CASES = {
    "Div": ("int32[2] a, int32[2] d", "y = Div(a, d)", varied([np.int32([7, -7])], "i", [2, 2], [2, 0])),
    "Mod": ("int64[2] a, int64[1] d", "y = Mod(a, d)", varied([np.int64([7, -7])], "l", [2], [0])),
    "Div by a size": ("float[N] x", "n = Shape(x) y = Div(ten, n)", vectors(3, 0)),
    "ReverseSequence": (
        "float[3, 1] x, int64[B] n",
        "y = ReverseSequence(x, n)",
        varied([SEQUENCE], "l", [2], [-1], [4], [1, 1]),
    ),
    "RotaryEmbedding": (
        "float[1, 2, 8] x, int64[1, S] at",
        "y = RotaryEmbedding<num_heads = 1>(x, table, table, at)",
        varied([TOKENS], "l", [[7, 0]], [[-1, 0]], [[8, 0]], [[1]]),
    ),
    "RotaryEmbedding from a first position": (
        "float[1, 2, 8] x, int64[1] at",
        "y = com.microsoft.RotaryEmbedding(x, at, table, table)",
        varied([TOKENS], "l", [6], [-1], [7]),
    ),
    "RotaryEmbedding with wide tables": (
        "float[1, 2, 8] x, int64[1, 2] at",
        "t = Neg(table) y = com.microsoft.RotaryEmbedding<num_heads = 1, rotary_embedding_dim = 4>(x, at, table, t)",
        varied([TOKENS], "l", [[7, 1]], [[-1, 0]], [[8, 0]]),
    ),
    "EmbedLayerNormalization": (
        "int32[1, 2] ids",
        "y, n = com.microsoft.EmbedLayerNormalization(ids, , table, table, , g, g)",
        varied([], "i", [[7, 0]], [[-1, 0]], [[8, 0]]),
    ),
    "Attention": (
        "float[1, 1, 4, 4] x, int64[1] n",
        "y = Attention(x, x, x, , , , n)",
        varied([HEADS], "l", [3], [-1], [5]),
    ),
    "Attention with ends and starts": (
        "float[1, 4, 4] x, int32[M] m",
        "y = com.microsoft.Attention<num_heads = 2>(x, w, b, m)",
        varied([HEADS[0]], "i", [3, 1], [-1, 0], [1, 2, 3]),
    ),
    "Attention with a GPU's mask": (
        "float[1, 4, 4] x, int32[M] m",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, , m)",
        varied([HEADS[0]], "i", [3, 1, 4, 0, 3], [3, 1]),
    ),
    "TensorScatter": (
        "float[1, 1, 4, 4] x, float[1, 1, 2, 4] u, int64[1] at",
        "y = TensorScatter(x, u, at)",
        varied([HEADS, -HEADS[:, :, :2]], "l", [2], [-1], [3]),
    ),
    "RoiAlign": (
        "float[1, 1, 4, 4] x, float[1, 4] boxes, int64[1] at",
        "y = RoiAlign<sampling_ratio = 1>(x, boxes, at)",
        varied([HEADS, np.float32([[0, 0, 2, 2]])], "l", [0], [-1], [1]),
    ),
    "MaxUnpool": (
        "float[1, 1, 2] x, int64[1, 1, 2] at",
        "y = MaxUnpool<kernel_shape = [2], strides = [2]>(x, at)",
        varied([TOKENS[:, :1, :2]], "l", [[[0, 3]]], [[[0, -1]]]),
    ),
    "Split": ("float[N] x", "z, y = Split(x, parts)", vectors(5, 7, 4)),
    "Split in a count": ("float[N] x", "u, v, z, y = Split<num_outputs = 4>(x)", vectors(7, 5)),
    "SplitToSequence": (
        "float[N] x",
        "s = SplitToSequence(x, parts) y = ConcatFromSequence<axis = 0>(s)",
        vectors(5, 7),
    ),
    "SequenceAt": ("float[N] x", "s = SplitToSequence(x, two) y = SequenceAt(s, two)", vectors(5, 4)),
    "Pad": ("float[N] x", 'y = Pad<mode = "reflect">(x, margins)', vectors(3, 2)),
    "Gemm": (
        "float[M, 4] x, float[N, 12] c",
        "y = Gemm(x, w, c)",
        [[normal(RNG, rows, 4), normal(RNG, 3, 12)] for rows in (3, 1)],
    ),
}


def model_of(inputs, nodes, opset=24):
    dtype = {"Div": "int32", "Mod": "int64"}.get(nodes[4:7], "int64" if "Shape" in nodes else "float")
    return parse(f"({inputs}) => ({dtype}[] y) {{ {nodes} }}", opset, **WEIGHTS)


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_bad_feeds_are_refused(name, backend):
    inputs, nodes, (good, *bad) = CASES[name]
    model = model_of(inputs, nodes, 21 if name == "RoiAlign" else 24)  # ONNX Runtime has no later one
    assert_agrees(model, good, backend=backend)
    for arrays in bad:
        with pytest.raises(lw.InvalidParameterError):
            load(model, backend).run(*arrays)


def test_before_opset_18_a_split_must_be_even():
    runtime = load(model_of("float[N] x", "z, y = Split(x)", 13))
    assert runtime.run(np.float32([1, 2]))["y"] == 2
    with pytest.raises(lw.InvalidParameterError, match="must add up"):
        runtime.run(np.float32([1, 2, 3]))


def test_what_is_known_at_load_costs_the_run_nothing():
    assert operators(parse("(int64[N] a) => (int64[] y) { y = Div(a, two) }", two=np.int64(2))) == ["divide"]
    assert operators(model_of("float[N, 5] x", "z, y = Split<axis = 1>(x, parts)")) == ["split"]
    with pytest.raises(lw.ModelFormatError, match="division by zero"):
        load(parse("(int64[N] a) => (int64[] y) { y = Div(a, zero) }", zero=np.int64(0)))
