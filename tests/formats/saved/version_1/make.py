"""Made the files beside it, with commit 448e816, the last to write version 1 of the format.

    PYTHONPATH=CHECKOUT/src:CHECKOUT python make.py

Each NAME.onnx is a saved model. NAME.npz has the inputs and the results of successive runs, as RUN/TENSOR. They stand
for the files that users hold, so they are never written again.
"""

from pathlib import Path

import numpy as np
import onnx

import lanewise as lw
from lanewise import ops
from tests.formats.builder import ModelBuilder, options


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def parsed(text):
    return lw.read(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}').SerializeToString())


def onnx_arithmetic():
    graph = parsed("""g (float[A, B] x)
    => (int64[?] integers, int64[?] truths, int64[?] floats, int64[?] doubles, float[?] cut)
    <int64[1] one = {1}, int64[1] three = {3}, int64[1] five = {5}, float[1] tenth = {0.1}, float[1] half = {0.5},
     float[1] large = {1e7}, double[1] fine = {0.1}, double[1] huge = {1e18}> {
        a = Shape<end = 1>(x)
        b = Shape<start = 1>(x)
        c = Sub(a, five)
        d = Sub(b, three)
        cd = Mul(c, d)
        i0 = Div(a, three)
        i1 = Div(c, d)
        i2 = Mod(c, d)
        i3 = Mod<fmod = 1>(c, d)
        i4 = Min(c, d)
        i5 = Max(c, d)
        i6 = Div(cd, d)
        ab = Add(a, b)
        s = Add(ab, one)
        square = Mul(s, s)
        fourth = Mul(square, square)
        i7 = Mul(fourth, fourth)
        lt = Less(c, d)
        i8 = Where(lt, a, b)
        integers = Concat<axis = 0>(i0, i1, i2, i3, i4, i5, i6, i7, i8)

        eq = Equal(c, d)
        le = LessOrEqual(c, d)
        gt = Greater(c, d)
        ge = GreaterOrEqual(c, d)
        ne = Cast<to = 9>(c)
        fa = Cast<to = 1>(a)
        fc = Cast<to = 1>(c)
        f0 = Mul(fc, tenth)
        small = Less(f0, half)
        some = Cast<to = 9>(f0)
        t = Concat<axis = 0>(lt, eq, le, gt, ge, ne, small, some)
        truths = Cast<to = 7>(t)

        f1 = Add(f0, half)
        f2 = Sub(f0, fa)
        f3 = Div(fc, fa)
        f4 = Mod<fmod = 1>(fc, tenth)
        f5 = Min(f0, f3)
        f6 = Max(f0, f3)
        f7 = Neg(f0)
        f8 = Floor(f0)
        f9 = Ceil(f0)
        f10 = Sqrt(fc)
        f11 = Where(small, f0, fa)
        f = Concat<axis = 0>(f0, f1, f2, f3, f4, f5, f6, f7, f8, f9, f10, f11)
        spread = Mul(f, large)
        floats = Cast<to = 7>(spread)

        cut = Cast<to = 1>(f2)

        dc = Cast<to = 11>(c)
        rest = Mod<fmod = 1>(dc, fine)
        digits = Mul(rest, huge)
        doubles = Cast<to = 7>(digits) }""")
    return graph, [
        [np.zeros(shape, np.float32)] for shape in ((1, 1), (5, 3), (8, 6), (2, 5), (14, 1), (0, 3), (23, 7))
    ]


def onnx_shapes():
    graph = parsed("""g (float[1, 2, H, W] image, float[A] u, float[B] v)
    => (int64[?] sizes, float[?, ?] flat, float[?, ?] rest, float[?] back, float[?] steps, float[?, ?, ?, ?] fitted)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[1] minus = {-1},
     int64[1] far = {-100}, int64 first = {1}, int64 stride = {2}, float begin = {0.25}, float delta = {0.7},
     float[4] scales = {1, 1, 1.3, 0.7}, int64[2] box = {7, 5}> {
        joined = Add(u, v)
        part = Slice(image, one, minus, three, two)
        scaled = Resize(image, , scales)
        fitted = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(image, , , box)
        n = Shape(u)
        count = Squeeze(n)
        odd = Range(first, count, stride)
        s0 = Shape(joined)
        s1 = Shape(part)
        s2 = Shape(scaled)
        s3 = Shape(fitted)
        s4 = Shape(odd)
        sizes = Concat<axis = 0>(s0, s1, s2, s3, s4)
        limit = Cast<to = 1>(count)
        steps = Range(begin, limit, delta)
        m = Shape(v)
        less = Sub(m, two)
        wanted = Concat<axis = 0>(less, one)
        column = Unsqueeze(u, one)
        flat = Reshape(column, wanted)
        is_few = Less(m, three)
        length = Where(is_few, minus, n)
        row = Concat<axis = 0>(one, length)
        rest = Reshape<allowzero = 1>(u, row)
        start = Sub(less, three)
        back = Slice(u, start, far, zero, minus) }""")
    cases = (4, 5, 6, 1), (3, 8, 2, 2), (9, 2, 1, 3), (2, 3, 1, 1)
    return graph, [[noise(1, 2, height, width), noise(a), noise(b)] for height, width, a, b in cases]


def onnx_recipes():
    """The axes of the sum decide a rank, so it is converted during the run in any release."""
    graph = parsed("""g (float[A, 4] x, int64[1] start, int64[1] stop, int64[2] shape, int64[K] axes)
    => (float[?, ?] part, float[?, ?] padded, float[?, ?] filled, float[] total)
    <float value = {7}> {
        part = Slice(x, start, stop)
        shaped = Reshape(part, shape)
        pads = Concat<axis = 0>(start, start, stop, start)
        padded = Pad(shaped, pads, value)
        counts = Concat<axis = 0>(stop, stop)
        filled = ConstantOfShape<value = float[1] {1.5}>(counts)
        total = ReduceSum<keepdims = 0>(x, axes) }""")
    cases = (3, [1], [3], [-1, 2], [0]), (5, [0], [4], [0, 4], [1, 0]), (2, [1], [2], [4, 1], [-1])
    return graph, [[noise(rows, 4), *map(np.int64, others)] for rows, *others in cases]


def onnx_control_flow():
    graph = parsed("""g (float[A] x, bool flag, int64 trips, int64[1] stop)
    => (float[?] chosen, float[?] grown, float[?] sums)
    <int64[1] zero = {0}, bool yes = {1}, float none = {0}> {
        chosen = If(flag) <
            then_branch = a () => (float[?] front) { front = Slice(x, zero, stop) },
            else_branch = b () => (float[?] ones) { n = Shape(x) twice = Add(n, n) ones = ConstantOfShape(twice) }>
        grown = Loop(trips, yes, x) <body = step (int64 i, bool going, float[?] v) => (bool on, float[?] next) {
            on = Identity(going)
            next = Concat<axis = 0>(v, x) }>
        last, sums = Scan(none, grown) <num_scan_inputs = 1, body = add (float t, float e) => (float u, float w) {
            u = Add(t, e)
            w = Identity(u) }> }""")
    cases = (3, True, 2, [2]), (2, False, 0, [1]), (1, True, 3, [0])
    return graph, [[noise(size), np.bool_(flag), np.int64(trips), np.int64(stop)] for size, flag, trips, stop in cases]


def tflite_shapes():
    m = ModelBuilder()
    x = m.input((6,), signature=[-1])

    def integers(name, *inputs):
        return m.operator(name, inputs, dtype="int32", shape=(1,))

    size = m.operator("SHAPE", [x], options("Shape", outType=2), dtype="int32", shape=(1,))
    less = integers("SUB", size, m.constant([4]))
    half = m.operator("MUL", [m.operator("CAST", [size], shape=(1,)), m.constant([0.5], "float32")], shape=(1,))
    offset = options("StridedSlice", offset=True)
    m.subgraph.outputs = [
        integers("FLOOR_DIV", less, m.constant([2])),
        integers("CAST", m.operator("ROUND", [half], shape=(1,))),
        m.operator("SLICE", [x, m.constant([1]), less], shape=(2,)),
        m.operator("STRIDED_SLICE", [x, m.constant([-3]), m.constant([2]), m.constant([1])], offset, shape=(2,)),
    ]
    return lw.read(m.content()), [[noise(size)] for size in (6, 3, 5, 4, 9)]


def tflite_recipes():
    """The constants of the transposition and of the padding lie in the file's buffers."""
    m = ModelBuilder()
    x, order, shape = m.input((2, 3)), m.input((2,), "int32"), m.input((2,), "int32")
    margins = m.input((2, 2), "int32")
    stored = {"dtype": "int8", "quantization": (0.5, 3)}
    m.subgraph.outputs = [
        m.operator("TRANSPOSE", [m.weights((2, 3)), order], shape=(3, 2)),
        m.operator("RESHAPE", [x, shape], shape=(3, 2)),
        m.operator("PAD", [m.constant([[1, -2], [3, 4]], **stored), margins], **stored, shape=(2, 2)),
    ]
    cases = ([1, 0], [3, 2], [[0, 1], [2, 0]]), ([0, 1], [-1, 6], [[0, 0], [0, 0]])
    return lw.read(m.content()), [[noise(2, 3), *map(np.int32, case)] for case in cases]


def built():
    """Quantized results that took their input's quantization by default, a variable and a scaled size."""
    graph = lw.Graph()
    stored = graph.input("stored", ("n", 4), "int8", lw.Quantization(0.05, -3))
    graph.output("sum", ops.add(stored, stored))
    graph.output("sigmoid", ops.sigmoid(stored))
    graph.output("softmax", ops.softmax(stored))
    graph.output("product", ops.fully_connected(stored, lw.Quantized.from_float(noise(3, 4), "int8")))
    total = graph.variable("total", noise(4))
    graph.assign(total, row := ops.add(total, ops.sum(ops.convert(stored, "float32"), 0)))
    graph.output("row", row)
    image = ops.resize(graph.input("image", (1, None, 2, 1)), scale=1.5)
    graph.output("lines", ops.reshape(image, (image.sizes[1], -1)))
    return graph, [[(noise(n, 4) * 127).astype(np.int8), noise(1, n + 1, 2, 1)] for n in (2, 1, 4)]


if __name__ == "__main__":
    for make in onnx_arithmetic, onnx_shapes, onnx_recipes, onnx_control_flow, tflite_shapes, tflite_recipes, built:
        graph, runs = make()
        lw.save(graph, path := Path(__file__).with_name(f"{make.__name__}.onnx"))
        runtime, arrays = lw.load(path, backends=["reference"]), {}
        for number, inputs in enumerate(runs):
            named = dict(zip(graph.inputs, inputs, strict=True))
            arrays |= {f"{number}/{name}": array for name, array in (named | dict(runtime.run(named))).items()}
        np.savez_compressed(path.with_suffix(".npz"), **arrays)
