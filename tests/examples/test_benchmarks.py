import numpy as np
import pytest

import lanewise as lw
from benchmarks import dense, eager, models, operators
from benchmarks.engines import LANEWISE, LITERT
from benchmarks.networks import NETWORKS
from tests.examples.test_digits import MODEL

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


def test_engines_are_timed_in_their_own_processes():
    times = models.compare(MODEL, [LANEWISE, LITERT], threads=1, rounds=2, seconds=0)
    assert list(times) == [LANEWISE, LITERT] and min(times.values()) > 0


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
