import sys

import numpy as np
import pytest
from PIL import Image

import lanewise as lw
from benchmarks import dense, eager, jobs, loops, models, operators
from benchmarks.engines import LANEWISE, LITERT
from benchmarks.networks import NETWORKS
from lanewise import ops
from tests.examples.test_digits import MODEL
from tests.formats.onnx.models import parse

MILLIONS_OF_WEIGHTS = {"mobilenet_v1": 4.2, "mobilenet_v2": 3.5, "mobilenet_v3_small": 2.5, "resnet18": 11.7}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_have_their_usual_size_and_agree_with_litert(name, backend, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(NETWORKS[name]())
    assert path.stat().st_size / 4e6 == pytest.approx(MILLIONS_OF_WEIGHTS[name.removesuffix("_sparse")], abs=0.06)
    inputs = models.make_inputs(lw.read(path))
    expected = LITERT.open(path, 1)(inputs)
    assert 0.1 < expected[0].std() < 1000
    assert models.difference(list(lw.load(path, backends=[backend]).run(*inputs).values()), expected) < 1e-4


def test_wrong_outputs_are_noticed():
    expected = [np.float32([1, -4])]
    assert models.difference([np.float32([2, -4])], expected) == 0.25
    assert models.difference([np.float32([np.nan, -4])], expected) > 1
    assert models.difference([np.float32([[1, -4]])], expected) > 1


def test_a_quantized_model_is_judged_by_its_whole_outputs():
    floats, quantized, expected = lw.Graph(), lw.Graph(), np.ones(100)
    ops.relu(floats.input("x", (100,)))
    ops.relu(quantized.input("x", (100,), "int8", lw.Quantization(0.1)))
    one_element_off = expected + 0.5 * np.eye(100)[0]
    assert "0.5 of the peak" in models.disagreement(floats, [one_element_off], [expected])
    assert not models.disagreement(quantized, [one_element_off], [expected])
    assert all(models.disagreement(quantized, [wrong], [expected]) for wrong in (expected * 1.2, expected * np.nan))


def test_engines_are_timed_in_their_own_processes():
    timings = models.compare(MODEL, [LANEWISE, LITERT], threads=1, rounds=2, seconds=0)
    assert list(timings) == [LANEWISE, LITERT] and all(
        seconds > 0 and is_right for seconds, is_right in timings.values()
    )


def test_a_picture_fills_image_inputs_in_their_layout_and_range(tmp_path):
    Image.new("RGB", (2, 2), (255, 0, 51)).save(picture := tmp_path / "picture.png")
    graph = lw.Graph()
    graph.input("nhwc", (None, 4, 5, 3), "int8")
    graph.input("nchw", (1, 3, 4, 5))
    nhwc, nchw = models.make_inputs(graph, picture=picture)
    np.testing.assert_array_equal(nhwc, np.tile(np.int8([127, -128, -77]), (1, 4, 5, 1)), strict=True)
    np.testing.assert_allclose(nchw[0, :, 3, 4], [1, 0, 0.2], rtol=1e-6)


@pytest.mark.sweep
def test_loops_agree_with_onnx_runtime():
    assert [min(times) > 0 for _, *times in loops.compare(rounds=1, seconds=0)] == [True] * 3


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_job_gives_both_engines_the_same_tokens(tmp_path):
    model = parse(
        """(int64[1, n] input_ids, float[1, 1, past, 1] "past_key_values.0.key")
        => (float[1, 1, 1, 1] logits, float[1, 1, total, 1] "present.0.key") {
            real = Cast<to = 1>(input_ids)
            rows = Reshape(real, column)
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", rows)
            logits = ReduceSum("present.0.key")
        }""",
        column=np.int64([1, 1, -1, 1]),
    )
    (path := tmp_path / "decoder.onnx").write_bytes(model.SerializeToString())
    ours, theirs, difference = jobs.compare("decode", [path], jobs.Settings(prompt=3, tokens=4), rounds=1)
    assert difference == 0 and min(*ours, *theirs) > 0


@pytest.mark.parametrize("package", ["lanewise", "onnxruntime"])
def test_the_dense_layer_is_right_in_4_bit_blocks(package):
    variants = [v for v in dense.VARIANTS if (v.package, v.dtype) == (package, "int4")]
    times = dense.compare(variants, size=64, threads=1, rounds=1, seconds=0)
    assert len(times) == 2 and min(times.values()) > 0


def test_an_operator_is_checked_and_timed_at_both_sizes():
    ((name, usual, large),) = operators.compare(["relu"], threads=1, rounds=1, seconds=0)
    assert name == "relu" and min(*usual, *large) > 0


@pytest.mark.sweep
def test_every_operator_agrees_with_onnx_runtime_at_both_sizes():
    assert [name for name, *_ in operators.compare(list(operators.CASES), 1, 1, 0)] == list(operators.CASES)


def test_transposes_have_4_to_16_megabytes():
    for case in eager.TRANSPOSES:
        assert all(4e6 <= np.prod(shape) * size <= 16e6 for shape, size in zip(case.shapes, (1, 2, 4), strict=True))
