"""ONNX's own tests of single operators. Each gives the right answer or is refused; select some with `-k`."""

import functools
import warnings

import numpy as np
import pytest

import lanewise as lw

onnx = pytest.importorskip("onnx")

LEAST_PASSING = 1500
NATIVE = ["native", "reference"]
RANDOM = ("bernoulli", "training_dropout", "random")


@functools.cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node") if not any(w in case.name for w in RANDOM)}


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, backends):
    inputs, wanted = case.data_sets[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.FallbackWarning)
        runtime = lw.load(case.model.SerializeToString(), threads=1, backends=backends)
        results = runtime.run({entry.name: plain(x) for entry, x in zip(case.model.graph.input, inputs, strict=True)})
    for got, want in zip(results.values(), map(plain, wanted), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want, case.name)
        else:
            relative = 1e-2 if want.dtype.itemsize == 2 else case.rtol
            np.testing.assert_allclose(
                got.astype("d"), want.astype("d"), relative, max(case.atol, 1e-5), True, case.name
            )


def count_passing(chosen, backends):
    passing, faults = 0, []
    for case in chosen:
        try:
            check(case, backends)
            passing += 1
        except lw.Error:
            pass
        except Exception as error:
            faults.append(f"{case.name}: {error!r:.300}")
    assert not faults, "\n".join(faults)
    return passing


def test_all_on_the_reference_and_a_sample_natively():
    assert count_passing(cases().values(), ["reference"]) >= LEAST_PASSING
    assert count_passing(list(cases().values())[::100], NATIVE) > 0


@pytest.mark.sweep
def test_all_natively():
    assert count_passing(cases().values(), NATIVE) >= LEAST_PASSING


def pytest_generate_tests(metafunc):
    """ONNX takes many seconds to make its cases, so they are listed only for `pytest <this file> -k <words>`."""
    if "name" in metafunc.fixturenames:
        config = metafunc.config
        listed = config.option.keyword and any("test_node_cases" in argument for argument in config.args)
        metafunc.parametrize("name", list(cases()) if listed else [])


@pytest.mark.parametrize("backends", [["reference"], NATIVE], ids=["reference", "native"])
def test_case(name, backends):
    try:
        check(cases()[name], backends)
    except lw.Error as error:
        pytest.skip(str(error))
