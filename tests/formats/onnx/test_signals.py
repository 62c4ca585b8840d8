"""Fourier transforms and random numbers, which models of speech use."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.onnx.models import assert_agrees, load, normal, operators, parse

HANN = np.hanning(17)[:16].astype(np.float32)


@pytest.mark.parametrize(("shape", "sides"), [("N, L", 1), ("N, L, 1", 0), ("N, L, 2", 0)])
def test_stft_of_a_length_that_varies(shape, sides, backend, rng):
    text = f"(float[{shape}] x) => (float[] y) <int64 hop = {{5}}> {{ y = STFT<onesided = {sides}>(x, hop, w) }}"
    model, parts = parse(text, w=HANN), [int(size) for size in shape.split(",")[2:]]
    assert "deferred" not in operators(model)
    assert_agrees(model, [normal(rng, 1, 16, *parts)], [normal(rng, 1, 43, *parts)], backend=backend)


def test_a_phase_that_is_spelled_out_is_pi_on_the_negative_axis_and_never_nan(backend):
    text = "(float[1, L] x) => (float[] y) <int64 hop = {4}, int64 frame = {4}> { y = STFT(x, hop, , frame) }"
    y = load(parse(text), backend).run(np.float32([[-1] * 4 + [0] * 4]))["y"][0]
    np.testing.assert_allclose(y[0], [[-4, 0], [0, 0], [0, 0]], atol=1e-12)
    assert (y[0, :, 1] > 0).all() and not y[1].any()


@pytest.mark.parametrize("length", [5, 6, 9])
def test_dft_crops_and_pads_and_inverts(length, rng):
    text = f"""(float[N, 6, 3, 1] x) => (float[] y, float[] z) <int64 n = {{{length}}}> {{
        y = DFT<onesided = 1>(x, n) z = DFT<onesided = 1, inverse = 1>(y, n) }}"""
    x = normal(rng, 2, 6, 3, 1)
    y, z = load(parse(text)).run(x).values()
    np.testing.assert_allclose(y[..., :1] + 1j * y[..., 1:], wanted := np.fft.rfft(x, length, 1), atol=1e-5)
    np.testing.assert_allclose(z, np.fft.irfft(wanted, length, 1), atol=1e-5)


def test_a_transform_too_long_for_a_table_is_refused():
    with pytest.raises(lw.UnsupportedError, match="100,000 points"):
        load(parse("(float[1, 100000, 1] x) => (float[] y) { y = DFT(x) }"))


def test_random_numbers_are_new_for_each_node_and_run():
    text = """(float[N] x) => (float[] a, float[] b, double[] c) { a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        c = RandomUniform<shape = [9000], low = -4.0, high = -2.0, dtype = 11>() }"""
    runtime, x = load(parse(text), "native"), np.zeros(10_000, np.float32)
    (a, b, c), again = runtime.run(x).values(), runtime.run(x)
    assert (a.shape, a.dtype, c.dtype) == (x.shape, x.dtype, np.float64)
    np.testing.assert_allclose([a.mean(), a.std(), c.min(), c.max()], [3, 2, -4, -2], atol=0.2)
    assert (a != b).any() and (a != again["a"]).any() and (c != again["c"]).any()


def test_a_seed_repeats_the_series_of_runs_also_once_saved(tmp_path):
    model = parse("(float[N] x) => (float[] y) { r = RandomUniformLike<seed = 1.5>(x) s = Shape(r) y = Expand(r, s) }")
    assert "deferred" not in operators(model)
    lw.save(lw.read(model.SerializeToString()), path := tmp_path / "saved.onnx")
    first, second = ([each.run(np.zeros(5))["y"] for _ in range(2)] for each in (load(model), lw.load(path)))
    np.testing.assert_array_equal(first, second)
    assert (first[0] != first[1]).any()
