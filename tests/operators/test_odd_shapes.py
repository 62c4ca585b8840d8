"""Guards are all that stands between a wrong shape and a kernel, so one plan is given many shapes near a right one."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.simd import host
from tests.guards import guarded
from tests.operators.cases import CASES
from tests.samples import raw
from tests.tolerances import assert_close

OPEN_CASES = [case for case in CASES if not case.needs_sizes]


def odd_shapes(shapes):
    """Each size in turn becomes 0, 1 and one more: alone, and together with the sizes that were equal to it."""
    found = {}
    for number, shape in enumerate(shapes):
        for axis, old in enumerate(shape):
            for new in (0, 1, old + 1):
                found[*shapes[:number], (*shape[:axis], new, *shape[axis + 1 :]), *shapes[number + 1 :]] = None
                found[tuple(tuple(new if size == old else size for size in own) for own in shapes)] = None
    return list(found)


def outcome(runtime, arrays):
    try:
        return list(runtime.run(*arrays).values())
    except lw.Error as error:
        return error


def disagreements(case):
    graph, samples = case.graph("open"), list(map(raw, case.inputs))
    native, reference = (lw.Runtime(graph, backends=[b], threads=1) for b in (guarded(host.current()), "reference"))
    for shapes in odd_shapes([sample.shape for sample in samples]):
        arrays = [np.resize(sample, shape) for sample, shape in zip(samples, shapes, strict=True)]
        expected, actual = outcome(reference, arrays), outcome(native, arrays)
        if type(actual) is not type(expected):
            yield f"{shapes}: {actual!r:.200} for {expected!r:.200}"
        elif isinstance(actual, list):
            for result, answer, output in zip(actual, expected, native.outputs.values(), strict=True):
                try:
                    assert_close(result, answer, case.tolerance, quantized=bool(output.quantization))
                except AssertionError as error:
                    yield f"{shapes}: {error}"


@pytest.mark.parametrize("case", OPEN_CASES[::60], ids=str)
def test_a_few_cases_with_odd_shapes(case):
    assert not list(disagreements(case))


@pytest.mark.sweep
@pytest.mark.parametrize("case", OPEN_CASES, ids=str)
def test_every_case_with_odd_shapes(case):
    assert not list(disagreements(case))
