"""ONNX's quantized forms agree with ONNX Runtime, and run on the integer kernels.

Signed weights keep to 7 bits here, because ONNX Runtime's sums of pairs saturate on some CPUs.
"""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise.compiler.passes import optimize

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper
sweep = pytest.mark.sweep


class Model:
    """A model under construction. A node's operands are names or constant arrays."""

    def __init__(self):
        self.nodes, self.constants, self.feeds, self.random = [], [], {}, np.random.default_rng(0)

    def numbers(self, shape, dtype="float32"):
        if dtype == "float32":
            return self.random.uniform(-1, 2, shape).astype(dtype)
        return self.random.integers(*((0, 256) if dtype == "uint8" else (-63, 64)), shape).astype(dtype)

    def scales(self, *shape):
        return self.random.uniform(0.002, 0.004, shape).astype("float32")

    def feed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = np.asarray(array)
        return name

    def input(self, shape, dtype="float32"):
        return self.feed(self.numbers(shape, dtype))

    def __call__(self, op, *operands, outputs=1, **attributes):
        names = [given if isinstance(given, str) else self._constant(given) for given in operands]
        results = [f"y{len(self.nodes)}_{index}" for index in range(outputs)]
        domain = "" if onnx.defs.has(op) else "com.microsoft"
        self.nodes.append(helper.make_node(op, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def _constant(self, array):
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def file(self, results):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = map(helper.make_empty_tensor_value_info, [results] if isinstance(results, str) else results)
        graph = helper.make_graph(self.nodes, "test", inputs, list(outputs), self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def expected(file, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options).run(None, feeds)


def check(build, backend, tolerance=None):
    """Bytes are within a step, sums exact, and floats within rounding. Gives the optimized nodes."""
    model = Model()
    file = model.file(build(model))
    results = lw.load(file, threads=1, backends=[backend]).run(model.feeds).values()
    for got, wanted in zip(results, expected(file, model.feeds), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        usual = 1e-5 * np.abs(wanted).max() if got.dtype.kind == "f" else int(got.itemsize == 1)
        np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=usual if tolerance is None else tolerance)
    return optimize(lw.read(file)).nodes


def pair(scale, zero_point, dtype="uint8"):
    return np.float32(scale), np.array(zero_point, dtype)


def activations(m, *shape, dtype="uint8"):
    return m.input(shape, dtype), *pair(0.02, 110, dtype)


def channels(m, axis, *shape):
    return m.numbers(shape, "int8"), m.scales(shape[axis]), np.zeros(shape[axis], "int8")


def convolution(shape, weights, **attributes):
    def build(m):
        bias = m.numbers(weights[0], "int32") * 50
        return m("QLinearConv", *activations(m, *shape), *channels(m, 0, *weights), *pair(0.02, 99), bias, **attributes)

    return build


def round_trip(scales, dtype, *, fed=False, **attributes):
    def build(m):
        terms = [m.scales(*scales) * 9, m.numbers(scales, dtype)]
        terms = list(map(m.feed, terms)) if fed else terms
        integers = m("QuantizeLinear", m.input((3, 7, 2)), *terms, **attributes)
        return integers, m("DequantizeLinear", integers, *terms, **attributes)

    return build


def dynamic(m, op, x, weights, by_channel, **attributes):
    integers, scale, zero_point = x
    sums = m(op, integers, m.numbers(weights, "int8"), zero_point, np.int8(0), **attributes)
    scaled = m("Mul", m("Cast", sums, to=1), m("Mul", scale, m.scales(*by_channel)))
    return m("Add", m.numbers(by_channel), scaled)


def ranged(m, *shape):
    return m("DynamicQuantizeLinear", m.input(shape), outputs=3)


def packed(bits, depth, zero_points=None, **attributes):
    def build(m):
        blocks = -(-depth // 16)
        scales = m.scales(5 * blocks) * m.random.choice([-1, 0, 1, 1], 5 * blocks).astype("float32")
        zeros = {None: "", "packed": m.numbers(5 * -(-blocks * bits // 8), "uint8"), "float": m.numbers(5 * blocks)}
        operands = m.input((2, 3, depth)), m.numbers((5, blocks, 2 * bits), "uint8"), scales, zeros[zero_points]
        return m("MatMulNBits", *operands, "", m.numbers(5), K=depth, N=5, bits=bits, block_size=16, **attributes)

    return build


def unary(op, *shape, **attributes):
    return lambda m: m(op, *activations(m, *shape), *pair(1 / 256, 0), **attributes)


def binary(op):
    return lambda m: m(op, *activations(m, 3, 5), m.numbers(5, "uint8"), *pair(0.01, 7), *pair(0.04, 100))


def gemm(m, bias, *result, **attributes):
    weights = channels(m, 0, 5, 8) if attributes.get("transB") else channels(m, 1, 8, 5)
    return m("QGemm", *activations(m, 8, 8), *weights, m.numbers(bias, "int32") * 40, *result, **attributes)


def sums(m, a, b, *zero_points):
    return m("MatMulInteger", m.input(a, "uint8"), b, *zero_points)


CASES = {
    "one scale": round_trip((), "uint8"),
    "16 bits": round_trip((), "int16"),
    "one scale, fed": round_trip((), "int8", fed=True),
    "by axis": round_trip((7,), "int8"),
    "by axis, fed": round_trip((2,), "uint8", fed=True, axis=-1),
    "ragged blocks": round_trip((3, 3, 2), "int8", block_size=3),
    "scales of any sign": lambda m: m(
        "Mul", m.input(3), m("DequantizeLinear", m.numbers((2, 3), "int8"), np.float32([-2, 0, 1]), np.int8([3, 4, 5]))
    ),
    "weights quantized in the file": lambda m: m(
        "MatMul",
        m.input((2, 4)),
        m("DequantizeLinear", m("QuantizeLinear", m.numbers((4, 3)), *pair(0.1, 9)), *pair(0.1, 9)),
    ),
    "convolution": convolution((2, 4, 7, 6), (6, 2, 3, 2), group=2, strides=(2, 1), pads=(1, 0, 2, 1)),
    "depthwise": convolution((1, 4, 7, 6), (4, 1, 3, 3), group=4, auto_pad="SAME_LOWER"),
    "1-D convolution": convolution((1, 3, 9), (5, 3, 2), dilations=(2,)),
    "layer": lambda m: m("QLinearMatMul", *activations(m, 2, 3, 8), *channels(m, 1, 8, 5), *pair(0.02, 99)),
    "matmul": lambda m: m("QLinearMatMul", *activations(m, 2, 3, 8), *activations(m, 8), *pair(0.2, 99)),
    "gemm": lambda m: gemm(m, 5, *pair(0.02, 99), transA=1, transB=1, alpha=0.5),
    "gemm with a matrix added": lambda m: gemm(m, (8, 5), *pair(0.02, 99)),
    "gemm to floats": lambda m: gemm(m, 5),
    "add": binary("QLinearAdd"),
    "multiply": binary("QLinearMul"),
    "sigmoid": unary("QLinearSigmoid", 3, 9),
    "leaky relu": unary("QLinearLeakyRelu", 3, 9, alpha=0.2),
    "softmax": unary("QLinearSoftmax", 2, 3, 4, axis=1, opset=13),
    "old softmax": unary("QLinearSoftmax", 2, 3, 4, axis=1, opset=11),
    "pool": unary("QLinearAveragePool", 1, 3, 6, 5, kernel_shape=(3, 2), pads=(1, 0, 1, 0)),
    "global pool": unary("QLinearGlobalAveragePool", 2, 3, 6, 5, channels_last=1),
    "concat": lambda m: m("QLinearConcat", *pair(0.03, 9), *activations(m, 2, 3), *activations(m, 2, 4), axis=1),
    "sums": lambda m: sums(m, (2, 3, 9), m.numbers((9, 5), "uint8"), np.uint8(7), m.numbers(5, "uint8")),
    "sums, fed": lambda m: sums(m, (2, 3, 9), m.input((9, 5), "uint8"), m.input((), "uint8"), m.input(5, "uint8")),
    "convolution sums": lambda m: m(
        "ConvInteger",
        m.input((1, 2, 5, 4), "uint8"),
        m.numbers((3, 2, 2, 3), "uint8"),
        m.input((), "uint8"),
        np.uint8(3),
        pads=(1, 1, 0, 2),
    ),
    "depthwise sums": lambda m: m(
        "ConvInteger", m.input((1, 3, 5, 4), "uint8"), m.numbers((3, 1, 3, 3), "uint8"), np.uint8(9), group=3
    ),
    "range": lambda m: ranged(m, 3, 701),
    "range of zeros": lambda m: m("DynamicQuantizeLinear", m.feed(np.zeros(3, "float32")), outputs=3),
    "dynamic, in one node": lambda m: m("DynamicQuantizeMatMul", m.input((3, 8)), *channels(m, 1, 8, 5), m.numbers(5)),
    "sums to floats": lambda m: m(
        "MatMulIntegerToFloat",
        m.input((3, 8), "uint8"),
        m.numbers((8, 5), "int8"),
        m.scales(1),
        m.scales(5),
        np.uint8(9),
    ),
    "4 bits": packed(4, 32),
    "4 bits, padded, with zero points": packed(4, 40, "packed"),
    "4 bits with float zero points": packed(4, 40, "float"),
    "8 bits": packed(8, 32, "packed"),
}
NATIVE_BY_DEFAULT = {"convolution", "sums", "depthwise sums", "range", "4 bits"}


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees(name):
    check(CASES[name], "reference")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in NATIVE_BY_DEFAULT else sweep) for name in CASES]
)
def test_the_kernels_agree(name):
    check(CASES[name], "native")


def test_sums_do_not_saturate():
    m = Model()
    file = m.file(m("MatMulInteger", m.feed(np.full((2, 64), 255, "uint8")), np.full((64, 2), 127, "int8")))
    (result,) = lw.load(file, backends=["native"]).run(m.feeds).values()
    assert result.tolist() == [[2_072_640] * 2] * 2


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_dynamic_chain_is_one_product_with_one_scale_for_all_rows(backend):
    def build(m):
        x = ranged(m, 2, 3, 40)
        return [dynamic(m, "MatMulInteger", x, (40, 5), (5,)) for _ in range(2)]

    assert [node.op for node in check(build, backend)] == ["fully_connected"] * 2


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=sweep)])
@pytest.mark.parametrize(("shape", "weights", "group"), [((2, 4, 5, 6), (4, 4, 3, 2), 1), ((2, 4, 9), (4, 1, 3), 4)])
def test_a_dynamic_convolution_is_one_product(shape, weights, group, backend):
    by_channel = (4, *[1] * (len(shape) - 2))
    nodes = check(lambda m: dynamic(m, "ConvInteger", ranged(m, *shape), weights, by_channel, group=group), backend)
    assert not {"dynamic_quantize", "cast", "multiply", "add"} & {node.op for node in nodes}


def test_products_share_the_quantizing_of_an_input_whatever_their_shapes(monkeypatch, capsys):
    def build(m):
        inputs = ranged(m, 2, 3, 40), ranged(m, 2, 3, 40)
        return [dynamic(m, "MatMulInteger", x, (40, width), (width,)) for x in inputs for width in (8, 5, 5)]

    monkeypatch.setenv("LANEWISE_DEBUG", "2")
    check(build, "native")
    assert len(re.findall(r"quantize_whole +\d+ tasks", capsys.readouterr().err)) == 2


def with_another_scale(m):
    integers, _, zero_point = ranged(m, 3, 8)
    return dynamic(m, "MatMulInteger", (integers, ranged(m, 3, 8)[1], zero_point), (8, 3), (3,))


@pytest.mark.parametrize(
    "build", [with_another_scale, lambda m: dynamic(m, "MatMulInteger", ranged(m, 3, 8), (8, 3), (3, 1))]
)
def test_other_factors_stay_outside_the_product(build):
    assert "cast" in [node.op for node in check(build, "reference")]


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
def test_a_range_that_is_not_finite_gives_a_scale_of_nan(wild, backend):
    m = Model()
    file = m.file(ranged(m, 3, 701))
    m.feeds["x0"][1, 5] = wild
    integers, scale, _ = lw.load(file, threads=1, backends=[backend]).run(m.feeds).values()
    assert np.isnan(scale)
    assert not integers.any()


def test_packed_weights_stay_packed_and_may_ask_for_an_integer_input():
    (node,) = check(packed(4, 32, accuracy_level=4), "reference", tolerance=32 * 8 * 0.004 * 3 / 255)
    assert (node.inputs[1].dtype, node.attributes.quantize_input) == ("uint4", True)


def test_a_quantized_network_runs_in_integers():
    def again(m, x, scale):
        return m("DequantizeLinear", m("QuantizeLinear", x, *pair(scale, 100)), *pair(scale, 100))

    def build(m):
        x = again(m, m.input((1, 4, 6, 6)), 0.02)
        y = m("Relu", m("Conv", x, m("DequantizeLinear", *channels(m, 0, 4, 4, 3, 3), axis=0), pads=(1, 1, 1, 1)))
        pooled = again(m, m("GlobalAveragePool", again(m, m("Add", x, again(m, y, 0.03)), 0.04)), 0.04)
        weights = m("DequantizeLinear", *channels(m, 0, 5, 4), axis=0)
        return m("QuantizeLinear", m("Gemm", m("Flatten", pooled), weights, m.numbers(5), transB=1), *pair(0.03, 80))

    nodes = check(build, "reference")
    assert all(node.outputs[0].dtype == "uint8" for node in nodes if node.op != "transpose")


DAMAGED = {
    "too few scales": lambda m: m("DequantizeLinear", m.input((2, 3), "int8"), m.scales(2)),
    "too few blocks": lambda m: m("QuantizeLinear", m.input((2, 8)), m.scales(2, 2), block_size=2),
    "a zero point of another type": lambda m: m("DequantizeLinear", m.input(3, "int8"), *pair(1, 0)),
    "too few channels": lambda m: m("QLinearMatMul", *activations(m, 3, 8), *channels(m, 0, 8, 5), *pair(1, 0)),
    "too few bytes": lambda m: m(
        "MatMulNBits", m.input((1, 32)), m.numbers((5, 1, 8), "uint8"), m.scales(10), K=32, N=5, block_size=16
    ),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_refused(name):
    m = Model()
    with pytest.raises(lw.ModelFormatError):
        lw.load(m.file(DAMAGED[name](m)))
