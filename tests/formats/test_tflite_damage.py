"""A damaged file raises ModelFormatError, which says where."""

import contextlib
import struct

import pytest

import lanewise as lw
from lanewise.operators import layout
from tests.formats.builder import options, schema, small_network

# The part of `small_network`, its field, the new value and the message.
DAMAGE = [
    (lambda m: m.model, "version", 2, "schema version"),
    (lambda m: m.model, "subgraphs", [], "no subgraph 0"),
    (lambda m: m.subgraph, "inputs", [99], "no tensor 99"),
    (lambda m: m.subgraph, "inputs", [0, 0], "listed twice"),
    (lambda m: m.subgraph, "outputs", [-1], "no tensor -1"),
    (lambda m: m.subgraph, "outputs", [], "no outputs"),
    (lambda m: m.operators[0], "opcodeIndex", 9, "no operator code 9"),
    (lambda m: m.operators[0], "inputs", [0], r"operator 0 \(CONV_2D\): input 1 is missing"),
    (lambda m: m.operators[0], "inputs", [0, 2, 2], "ranks"),
    (lambda m: m.operators[0], "inputs", [0, 1, -2], "no tensor -2"),
    (lambda m: m.operators[0], "inputs", [0, 1, 2, 2], "takes 3 input"),
    (lambda m: m.operators[0], "outputs", [], "no outputs"),
    (lambda m: m.operators[0], "outputs", [3, 5], "gives 1 output"),
    (lambda m: m.operators[1], "inputs", [5, 4], r"operator 1 \(PAD\): tensor 5 't5': .*no earlier operator"),
    (lambda m: m.operators[1], "inputs", [7, 4], "no earlier operator"),
    (lambda m: m.operators[1], "inputs", [3, 6], "paddings must be 8 integer"),
    (lambda m: m.operators[1], "outputs", [3], "already"),
    (lambda m: m.operators[1], "outputs", [0], "already"),
    (lambda m: m.operators[1], "outputs", [6], "already"),
    (lambda m: m.operators[0].builtinOptions, "strideH", 0, "stride must be at least 1"),
    (lambda m: m.operators[0].builtinOptions, "padding", 7, "any padding"),
    (lambda m: m.operators[0].builtinOptions, "fusedActivationFunction", -1, "any fused activation"),
    (lambda m: m.tensors[0], "shape", [1, -4, 5, 2], "sizes of 0 or more"),
    (lambda m: m.tensors[0], "shapeSignature", [-1], "signature"),
    (lambda m: m.tensors[1], "shape", [3, 2, 2, 3], "tensor 1 't1': .*takes 36 bytes, but its buffer holds 24"),
    (lambda m: m.tensors[1], "shape", [3, 2**31 - 1, 2**31 - 1, 2**31 - 1], "its buffer holds 24"),
    (lambda m: m.tensors[1], "buffer", 99, "no buffer 99"),
    (lambda m: m.tensors[1], "buffer", 0, "has no data"),
    (lambda m: m.tensors[1], "type", 99, "any tensor type"),
    (lambda m: m.tensors[1].quantization, "scale", [1, -1, 1], "tensor 1 't1': a scale must be positive"),
    (lambda m: m.tensors[1].quantization, "quantizedDimension", 1, "needs scales"),
    (lambda m: m.tensors[0].quantization, "zeroPoint", [300], "zero point 300"),
    (lambda m: m.tensors[3], "type", schema.TensorType.FLOAT32, "CONV_2D.*(declared as float32|quantization)"),
    (lambda m: m.tensors[5], "type", schema.TensorType.INT16, r"operator 1 \(PAD\): .*declared as int16"),
]


@pytest.mark.parametrize(("part", "field", "value", "message"), DAMAGE, ids=[row[1] for row in DAMAGE])
def test_damaged_field(part, field, value, message):
    m = small_network()
    setattr(part(m), field, value)
    with pytest.raises(lw.ModelFormatError, match=message):
        lw.read(m.content())


@pytest.mark.parametrize(
    ("name", "constants", "table", "message"),
    [
        ("SLICE", [[0, 2], [1, 2]], None, "does not lie in"),
        ("STRIDED_SLICE", [[5], [6], [1]], options("StridedSlice", shrinkAxisMask=1), "index 5 is out of range"),
        ("STRIDED_SLICE", [[0], [1], [0]], None, "step must not be 0"),
        ("SPLIT_V", [[2], 1], None, "do not make up"),
        ("SQUEEZE", [], options("Squeeze", squeezeDims=[0]), "size 1"),
        ("UNPACK", [], options("Unpack", num=1), "size 1"),
        ("EXPAND_DIMS", [3], None, "cannot be added"),
        ("TRANSPOSE", [[0, 0]], None, "each axis once"),
        ("MEAN", [[2]], None, "out of range"),
        ("RESHAPE", [[4]], None, "cannot become"),
        ("QUANTIZE", [], None, "must be quantized"),
        ("Convolution2DTransposeBias", [], b"\1", "12 bytes"),
    ],
)
def test_impossible_operator(m, name, constants, table, message):
    m.operator(name, [m.input((2, 3)), *map(m.constant, constants)], table)
    with pytest.raises(lw.ModelFormatError, match=f"operator 0 .*{name}.*{message}"):
        lw.read(m.content())


@pytest.mark.parametrize(
    ("name", "constants", "table"),
    [
        ("TOPK_V2", [1], None),
        ("UNIQUE", [], None),
        ("SPLIT_V", [[], 0], None),
        ("Convolution2DTransposeBias", [], struct.pack("<3i", 1, 1, 1)),
    ],
)
def test_an_operator_without_outputs(m, name, constants, table):
    m.operator(name, [x := m.input((2,)), *map(m.constant, constants)], table, count=0)
    m.subgraph.outputs = [x]
    with pytest.raises(lw.ModelFormatError, match="has no outputs"):
        lw.read(m.content())


def test_a_converter_that_trips_blames_the_operator(m, monkeypatch):
    monkeypatch.setattr(layout, "squeeze", lambda x, axes, name: x.shape[9])
    m.operator("SQUEEZE", [m.input((1,))])
    with pytest.raises(lw.ModelFormatError, match=r"operator 0 \(SQUEEZE\): .*do not fit the operator"):
        lw.read(m.content())


def test_truncation():
    content = small_network().content()
    for length in range(0, len(content) - 8, 3):
        with pytest.raises(lw.ModelFormatError):
            lw.read(content[:length])


@pytest.mark.filterwarnings("error")
def test_changed_bytes_raise_only_our_errors(rng):
    content = small_network().content()
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= int(rng.choice([1, 4, 0x80, 0xFF]))
        with contextlib.suppress(lw.ModelFormatError, lw.UnsupportedError):
            lw.read(damaged)
