import itertools
import pickle

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.backends.native.ops.products import winograd
from lanewise.backends.native.ops.products.outliers import Patch, PatchPart, RangeCheck
from lanewise.simd import host
from lanewise.simd.memory import spans
from lanewise.simd.primitives import cast
from lanewise.simd.types import f32, i32
from tests.backends.native.networks import assert_agrees, convolved, graph_of
from tests.buffers import fenced
from tests.guards import guarded
from tests.samples import numbers, weights
from tests.simd.harness import build

sweep = pytest.mark.sweep
LAYERS = [
    ((2, 9, 14, 19), 37, "same"),
    pytest.param((1, 1, 1, 16), 1, "same", marks=sweep),
    pytest.param((1, 30, 27, 64), 80, "valid", marks=sweep),
    pytest.param((3, 5, 4, 130), 200, ((0, 4), (3, 1)), marks=sweep),
    pytest.param((1, 56, 56, 32), 32, "same", marks=sweep),
]
TARGETS = [pytest.param(t, id=t.name, marks=[sweep] * (t is not host.runnable()[0])) for t in host.runnable()]


@pytest.fixture(params=[2, 4])
def side(request, monkeypatch):
    """Make Winograd's method with tiles of this side look the quickest."""
    monkeypatch.setattr(winograd, "_cycles", lambda node, transform, target: -float(transform.side == request.param))


def block(shape, outputs, padding):
    def compute(x):
        y = ops.conv2d(x, weights(outputs, 3, 3, shape[3]), weights(outputs), padding=padding)
        return ops.relu(ops.add(y, ops.broadcast_to(ops.mean(x), (outputs,))))

    return graph_of(compute, shape)


def check(graph, runtime, shape):
    x = numbers(shape)
    expected = lw.Runtime(graph, backends=["reference"]).run(x)["y0"]
    runtime.reshape({"x0": shape})
    for edge in "start", "end":
        runtime.setup({"x0": fenced(x, edge), "y0": (y := fenced(np.full_like(expected, np.nan), edge))})
        runtime.invoke()
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * max(np.abs(expected).max(initial=0), 1))
    assert not y.size or "winograd" in [row.kernel for row in runtime.profile(x, runs=1)]
    return y


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "outputs", "padding"), LAYERS, ids=str)
def test_layers_agree_with_the_reference_for_any_threads(shape, outputs, padding, side, target):
    graph = block(shape, outputs, padding)
    one, two = (check(graph, lw.Runtime(graph, threads=n, backends=[NativeBackend(target)]), shape) for n in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_sizes_that_vary(side):
    graph = block((None, None, None, 24), 20, "same")
    runtime = lw.Runtime(graph, backends=["native"])
    for sizes in (1, 1, 1), (2, 4, 4), (1, 7, 2), (3, 33, 18):
        check(graph, runtime, (*sizes, 24))


def kernels(shape, outputs, size=3, stride=1, **options):
    runtime = lw.Runtime(graph_of(lambda x: convolved(x, outputs, size, stride=stride), shape), **options)
    return [row.kernel for row in runtime.profile(numbers(shape), runs=1)]


def test_it_is_chosen_where_it_pays_and_can_be_turned_off():
    assert kernels((1, 16, 16, 32), 32) == ["winograd"]
    assert kernels((1, 16, 16, 32), 32, winograd=False) == ["gemm"]
    assert kernels((1, 16, 16, 32), 32, stride=2) == kernels((1, 1, 1, 32), 32) == ["gemm"]


def test_it_stays_off_in_a_pickle():
    graph = graph_of(lambda x: convolved(x, 32, 3), shape := (1, 16, 16, 32))
    runtime = pickle.loads(pickle.dumps(lw.Runtime(graph, backends=[NativeBackend()], winograd=False)))
    assert [row.kernel for row in runtime.profile(numbers(shape), runs=1)] == ["gemm"]


@sweep
@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
@pytest.mark.parametrize("padding", ["same", ((2, 2), (2, 2))], ids=str)
def test_empty_images(sizes, padding, side):
    graph = graph_of(
        lambda x: ops.conv2d(x, weights(20, 3, 3, 24), weights(20), padding=padding), (None, None, None, 24)
    )
    check(graph, lw.Runtime(graph, backends=["native"]), (*sizes, 24))


@pytest.mark.filterwarnings("error")
def test_weights_that_are_not_finite_take_the_plain_way():
    filters = weights(32, 3, 3, 32).copy()
    filters[0, 0, 0, :2] = np.inf, -np.inf
    runtime = lw.Runtime(graph_of(lambda x: ops.conv2d(x, filters, padding="same"), shape := (1, 16, 16, 32)))
    assert [row.kernel for row in runtime.profile(numbers(shape), runs=1)] == ["gemm"]


OUTLIERS = -9999, 1e9, 3e38, np.nan, np.inf, -np.inf
PLACES = np.s_[0, 5, 6, 3], np.s_[0, 0, 13], np.s_[0, 7, :, 18], np.s_[0, :, 8], np.s_[0, 3:, 5:], np.s_[0, :6, :, :2]
SHAPE, FILTERS = (2, 13, 14, 19), weights(21, 3, 3, 19) / 64


def layer(target=None, threads=1, shape=SHAPE, filters=FILTERS):
    graph = graph_of(lambda x: ops.conv2d(x, filters, padding="same"), shape)
    return lw.Runtime(graph, threads=threads, backends=[NativeBackend(target)])


def assert_as_exact_as_direct(y, x, filters=FILTERS):
    """Each output's error must be small beside its own terms."""
    with np.errstate(all="ignore"):
        exact, terms = (
            ops.conv2d(f(x).astype("f8"), f(filters).astype("f8"), padding="same", backends=["reference"])
            for f in (np.asarray, np.abs)
        )
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    assert (np.abs(y[finite] - exact[finite]) <= 1e-5 * terms[finite]).all()


@pytest.mark.parametrize("target", TARGETS)
def test_an_outlier_reaches_only_its_own_windows(side, target):
    one, several = layer(target), layer(target, threads=3, shape=(None, None, None, 19))
    for outlier, place in itertools.product(OUTLIERS, PLACES):
        x = numbers(SHAPE).copy()
        x[place] = outlier
        y = one.run(x)["y0"]
        assert_as_exact_as_direct(y, x)
        for images in np.s_[:], np.s_[:1], np.s_[1:]:
            np.testing.assert_array_equal(several.run(x[images])["y0"], y[images])
    assert [row.kernel for row in one.profile(x, runs=1)] == ["winograd"]


@pytest.mark.parametrize("scale", [1e-24, 1, 1e30])
@pytest.mark.parametrize("step", [0, 1e-6])
def test_a_weak_region_keeps_its_precision_beside_a_strong_one(scale, step, side):
    x = numbers(SHAPE) * np.float32(scale)
    x[:, 5:, 3:] *= np.float32(step)
    assert_as_exact_as_direct(layer().run(x)["y0"], x)


def test_a_channel_in_larger_units_hides_no_outlier(side):
    x, filters = numbers(SHAPE).copy(), FILTERS.copy()
    x[..., 0] *= 1e6
    filters[..., 0] /= 1e6
    x[0, 5, 6, 3] = -99999
    assert_as_exact_as_direct(layer(filters=filters).run(x)["y0"], x, filters)


def test_a_direct_tile_has_its_bias_and_fused_operators(side):
    def compute(x, other):
        return ops.relu(ops.add(ops.conv2d(x, FILTERS, weights(21), padding="same"), ops.negative(other)))

    graph, x, other = graph_of(compute, SHAPE, (*SHAPE[:3], 21)), numbers(SHAPE).copy(), numbers((*SHAPE[:3], 21))
    x[1, 6, 6] = np.nan
    native, expected = (lw.Runtime(graph, backends=[name]).run(x, other)["y0"] for name in ("native", "reference"))
    np.testing.assert_allclose(native, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 13, 14), pytest.param((None, None, None), marks=sweep)], ids=str)
def test_a_join_is_read_from_its_parts(shape):
    filters, a, b = weights(16, 3, 3, 48), numbers((2, 13, 14, 16)), numbers((2, 13, 14, 32)).copy()
    b[0, 5, 6, 3] = -9999
    graph = graph_of(lambda *x: ops.conv2d(ops.concat(x, axis=3), filters, padding="same"), (*shape, 16), (*shape, 32))
    joined = layer(shape=(*shape, 48), filters=filters).run(np.concatenate([a, b], axis=3))["y0"]
    np.testing.assert_array_equal(lw.Runtime(graph, backends=[guarded(host.runnable()[0])]).run(a, b)["y0"], joined)
    assert [row.kernel for row in lw.Runtime(graph).profile(a, b, runs=1) if row.kernel != "view"] == ["winograd"]


@sweep
def test_a_join_that_is_needed_whole_is_made():
    def compute(a, b):
        x = ops.concat([a, b], axis=3)
        return ops.add(convolved(x, 32, 3), x), convolved(other := ops.concat([b, a], axis=3), 32, 3), other

    graph = graph_of(compute, (1, 16, 16, 16), (1, 16, 16, 16))
    assert_agrees(lw.Runtime(graph, backends=[guarded(host.runnable()[0])]), graph)


def test_a_join_that_a_shortcut_pads_is_made():
    def compute(a, b):
        x = ops.concat([a, b], axis=3)
        return ops.add(convolved(x, 48, 3), ops.pad(x, [(0, 0), (0, 0), (0, 0), (0, 16)]))

    graph = graph_of(compute, (1, 16, 16, 16), (1, 16, 16, 16))
    assert_agrees(lw.Runtime(graph, backends=[guarded(host.runnable()[0])]), graph)


@pytest.mark.parametrize("size", [4, 6])
def test_only_a_weak_window_makes_a_patch_extreme(size):
    def body(k, pixels, gains, verdict):
        part = PatchPart(pixels, size * 16, 16, 0, 16)
        check = RangeCheck(k, Patch([part], size, size - 2, size - 2), gains)
        for span in spans(k, 16, k.target.lanes(f32)):
            with check.reading(part, span) as measure:
                for x in range(size):
                    measure(x, [part.load(y, x, span) for y in range(size)])
        verdict[0] = cast(check.is_extreme(), i32)

    function = build(host.runnable()[0], body, [f32, f32, i32])

    def is_extreme(zeros):
        pixels, verdict = np.maximum(numbers((size, size, 16)), 0), np.zeros(1, np.int32)
        pixels[zeros] = 0
        function(pixels, np.ones(16, np.float32), verdict)
        return verdict[0]

    assert not any(map(is_extreme, [np.s_[:0], np.s_[:], np.s_[:2], np.s_[2, 2], np.s_[..., 4:]]))
    assert all(map(is_extreme, [np.s_[:3, :3], np.s_[-3:, 1:4]]))
