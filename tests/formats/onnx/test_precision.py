"""Models of 16-bit floats compute in float32, and round at their outputs and where they cast."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.onnx.models import load, normal, parse

A, B = np.full((1, 64), 40, np.float16), np.full((64, 2), 30, np.float16)
OVERFLOWING = "float16[N, 64] a, float16[64, 2] b"
"""Their product is 76,800, which float16 cannot hold."""
ROOT = np.float16(np.sqrt(76_800))
ROOT_BRANCH = "g () => (float16[] r) { r = Sqrt(s) }"
PRODUCT_BRANCH = "g () => (float16[] r) { r = MatMul(a, b) }"
STORED_BRANCH = "g () => (float16[] r) { r = Identity(a) }"
LOOP = """g (int64 i, bool c, float16[N, 2] x) => (bool d, float16[] z, float16[] w) {
    d = Identity(c) z = Neg(x) w = Abs(s) }"""


def half(rng, *shape):
    return normal(rng, *shape).astype(np.float16)


def placed(model, backend="native"):
    return [placement.node for placement in load(model, backend).placements]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sqrt(s)",
        "t = Transpose(s) u = Concat<axis = 1>(t, t) v = ReduceMax(u) y = Sqrt(v)",
        "t = Reshape(s, shape) y = Sqrt(t)",
        "t = Cast<to = 1>(s) u = Sqrt(t) y = Cast<to = 10>(u)",
        "t = Relu(s) u = Clip(t, zero) y = Sqrt(u)",
        "t = Where(flag, s, zero) y = Sqrt(t)",
        "t = SplitToSequence<axis = 1>(s) u = ConcatFromSequence<axis = 0>(t) y = Sqrt(u)",
        f"y = If(flag) <then_branch = {ROOT_BRANCH}, else_branch = {ROOT_BRANCH}>",
        f"t = If(flag) <then_branch = {PRODUCT_BRANCH}, else_branch = {STORED_BRANCH}> y = Sqrt(t)",
        f"t, u = Loop(two, flag, s) <body = {LOOP}> y = Sqrt(t)",
        f"t, u = Loop(two, flag, s) <body = {LOOP}> y = Sqrt(u)",
        "t = Scan(s) <num_scan_inputs = 1, body = g (float16[2] x) => (float16[] z) { z = Abs(x) }> y = Sqrt(t)",
        "t = local.twice(s) y = Sqrt(t)",
    ],
)
def test_a_tensor_beyond_the_range_of_float16_reaches_its_reader(nodes, tmp_path):
    text = f"""({OVERFLOWING}, bool flag, int64[1] shape) => (float16[] y) <float16[2] t> {{ s = MatMul(a, b) {nodes} }}
        <domain: "local", opset_import: ["": 17]> twice (x) => (z) {{ t = Neg(x) z = Neg(t) }}"""
    graph = lw.read(parse(text, zero=np.float16(0), two=np.int64(2)).SerializeToString())
    lw.save(graph, tmp_path / "model.lw")
    for each in graph, lw.read(tmp_path / "model.lw"):
        y = lw.Runtime(each, backends=["reference"]).run(A, B, np.array(True), np.int64([2]))["y"]
        assert y.dtype == np.float16
        assert set(y.flat) == {ROOT}


def test_outputs_and_casts_round(backend):
    text = f"""({OVERFLOWING}) => (float16[] s, float16[] y, float16[] z, bool[] over) {{
        s = MatMul(a, b) y = Sqrt(s) t = Cast<to = 1>(s) u = Cast<to = 10>(t) z = Sqrt(u) over = IsInf(s) }}"""
    results = load(parse(text, 20), backend).run(A, B)
    assert [result[0, 0] for result in results.values()] == [np.inf, ROOT, np.inf, True]


@pytest.mark.parametrize(
    ("node", "wanted"),
    [("Gemm<alpha = 0.125>(a, b)", 9600), ("com.microsoft.FusedMatMul<alpha = 0.125>(a, b)", 9600)],
)
def test_an_operator_of_several_steps_rounds_once(node, wanted, backend):
    y = load(parse(f"({OVERFLOWING}) => (float16[] y) {{ y = {node} }}"), backend).run(A, B)["y"]
    np.testing.assert_array_equal(y, np.float16([[wanted] * 2]), strict=True)


def test_bfloat16_keeps_small_terms():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    model = parse("(bfloat16[1] a, bfloat16[1] b) => (bfloat16[] y) { s = Add(a, b) y = Sub(s, a) }")
    assert load(model).run(np.array([1024], bfloat16), np.array([1], bfloat16))["y"] == 1


def test_results_of_other_types_keep_them(rng):
    model = parse(
        "(float16[2, 4] x) => (float16[] y, float[] m, float[] d) { y, m, d = LayerNormalization(x, g) }",
        g=half(rng, 4),
    )
    assert [result.dtype for result in load(model).run(half(rng, 2, 4)).values()] == ["float16", "float32", "float32"]


def test_an_inner_tensor_is_found_by_its_name():
    model = parse(f"({OVERFLOWING}) => (float16[] y) {{ s = MatMul(a, b) y = Sqrt(s) }}")
    results = lw.load(model.SerializeToString(), backends=["reference"], extra_outputs=["s"]).run(A, B)
    assert results["s"][0, 0] == 76_800


def test_convolutions_are_those_of_the_float32_model(rng):
    text = """(T[1, 64, 28, 28] x) => (T[] y) { c = Conv<pads = [1, 1, 1, 1]>(x, w)
        n = BatchNormalization(c, g, g, g, g) r = Relu(n) y = Conv<pads = [1, 1, 1, 1]>(r, w) }"""
    w, g, x = half(rng, 64, 64, 3, 3) / 24, np.full(64, 0.5, np.float16), half(rng, 1, 64, 28, 28)
    narrow = parse(text.replace("T[", "float16["), w=w, g=g)
    wide = parse(text.replace("T[", "float["), w=np.float32(w), g=np.float32(g))
    assert [node.op for node in placed(narrow) if node.op != "cast"] == [node.op for node in placed(wide)]
    wanted = load(wide, "native").run(np.float32(x))["y"]  # the same bits need the same kernels
    np.testing.assert_array_equal(load(narrow, "native").run(x)["y"], np.float16(wanted))


def test_large_weights_stay_in_16_bits(rng):
    table = half(rng, 512, 256) / 16
    text = "(int64[N] ids) => (float16[] y) { e = Gather(w, ids) r = Relu(e) t = Transpose(w) y = MatMul(r, t) }"
    model = parse(text, w=table)
    assert {value.dtype for node in placed(model) for value in node.inputs if value.data is not None} == {"float16"}
    wanted = np.maximum(table[[3, 5]], 0).astype("d") @ table.T.astype("d")
    np.testing.assert_allclose(load(model, "native").run(np.int64([3, 5]))["y"], wanted, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        """ok = Concat<axis = 2>(pk, k) ov = Concat<axis = 2>(pv, k) t = Transpose<perm = [0, 1, 3, 2]>(ok)
        s = MatMul(k, t) w = Softmax(s) y = MatMul(w, ov)""",
        "y, ok, ov = Attention<scale = 1.0>(k, k, k, , pk, pv)",
    ],
)
def test_a_kv_cache_is_never_widened(nodes, backend, rng):
    inputs = "float16[1, 2, 1, 8] x, float16[1, 2, P, 8] pk, float16[1, 2, P, 8] pv"
    model = parse(f"({inputs}) => (float16[] y, float16[] ok, float16[] ov) {{ k = Neg(x) {nodes} }}", 23)
    widened = [value for node in placed(model, backend) for value in node.outputs if value.dtype == "float32"]
    assert all(isinstance(size, int) for value in widened for size in value.shape)
    x, pk, pv = half(rng, 1, 2, 1, 8), half(rng, 1, 2, 5, 8), half(rng, 1, 2, 5, 8)
    y, ok, ov = load(model, backend).run(x, pk, pv).values()
    np.testing.assert_array_equal([ok, ov], [np.concatenate([past, -x], 2) for past in (pk, pv)], strict=True)
    powers = np.exp(-np.float64(x) @ ok.swapaxes(2, 3))
    np.testing.assert_allclose(y, powers / powers.sum(3, keepdims=True) @ ov, 1e-3, 1e-4)
