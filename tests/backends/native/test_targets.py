"""The operators' cases on the targets that this CPU can run but would not choose."""

import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.simd import host
from tests.backends.native.networks import graph_of
from tests.operators.cases import CASES, SIZES, check
from tests.targets import OTHERS, is_drawn

ONE_IN = 8


@pytest.mark.parametrize(
    ("case", "sizes", "target"),
    [
        pytest.param(case, sizes, target, id=f"{case}-{sizes}-{target.name}")
        for target in OTHERS
        for sizes in SIZES
        for case in CASES
        if is_drawn(f"{case} {sizes}", target, ONE_IN)
    ],
)
def test_some_cases(case, sizes, target):
    check(case, NativeBackend(target), sizes)


@pytest.mark.sweep
@pytest.mark.parametrize("target", OTHERS, ids=lambda target: target.name)
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case(case, sizes, target):
    check(case, NativeBackend(target), sizes)


def test_turning_winograd_off_keeps_the_target():
    target = host.runnable()[-1]
    graph = graph_of(ops.abs, (3,))
    (placement,) = lw.Runtime(graph, backends=[NativeBackend(target)], winograd=False).placements
    assert placement.backend.target is target
