"""That a chain from bytes to bytes is one step with one table, and that scales are arguments."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.elementwise.expressions import Linear, Lookup, Ramp, Sum
from lanewise.backends.native.steps import Steps
from lanewise.simd import host, jit
from lanewise.testing._tables.quantized import CHAINS
from tests.guards import guarded

RAMPS = {"change-of-sign", "new-zero-point", "clamps", "constant-result"}


def runtime_of(compute, inputs=1, scale=0.05, zero_point=-3):
    graph, quantization = lw.Graph(), lw.Quantization(scale, zero_point)
    graph.output("y", compute(ops, *(graph.input(f"x{i}", (9, 50), "int8", quantization) for i in range(inputs))))
    return lw.Runtime(graph, threads=1, backends=["native"])


@pytest.fixture
def instructions(monkeypatch):
    """For each step that gets planned, the kinds of its instructions."""
    kinds, add = [], Steps.add

    def record(steps, kernel, tree, **options):
        kinds.append([type(instruction) for instruction in tree.expression.instructions])
        add(steps, kernel, tree, **options)

    monkeypatch.setattr(Steps, "add", record)
    return kinds


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_instruction_of_one_step(name, instructions):
    runtime_of(CHAINS[name])
    assert instructions == [[Ramp if name in RAMPS else Linear if name == "requantize" else Lookup]]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("alpha", [1, 0.1, 0])
def test_lines_give_every_entry_of_their_table(dtype, alpha, instructions, rng):
    least = np.iinfo(dtype).min
    x = np.resize(np.arange(least, least + 256, dtype=dtype), 256 + 45)
    for target in host.runnable()[0], host.runnable()[-1]:
        for _ in range(6):
            given, wanted = (lw.Quantization(rng.uniform(0.02, 0.1), least + int(rng.integers(20, 236))) for _ in "ab")
            graph = lw.Graph()
            y = ops.leaky_relu(graph.input("x", x.shape, dtype, given), alpha, quantization=wanted)
            graph.output("y", ops.clamp(y, -2, 4))
            got, want = (lw.Runtime(graph, backends=[each]).run(x)["y"] for each in (guarded(target), "reference"))
            np.testing.assert_array_equal(got, want)
    assert instructions.count([Linear]) > 0.7 * len(instructions)


def test_a_clamp_is_folded_into_a_sum(instructions):
    runtime_of(lambda o, a, b: o.clamp(o.add(a, b, quantization=a.quantization), 0, 6), inputs=2)
    assert instructions == [[Sum]]


def test_work_on_two_tensors_and_the_table_after_it_are_two_steps(instructions):
    runtime_of(lambda o, a, b: CHAINS["swish"](o, o.add(a, b, quantization=a.quantization)), inputs=2)
    assert instructions == [[Sum], [Lookup]]


def test_new_scales_compile_nothing():
    def compute(o, a, b):
        steps = lw.Quantization(0.1, 5)
        return o.multiply(o.tanh(o.relu(o.add(a, b, quantization=steps))), b, quantization=steps)

    runtime_of(compute, inputs=2)
    before = jit.counts.compiled + jit.counts.from_disk
    runtime_of(compute, inputs=2, scale=0.7, zero_point=0)
    assert jit.counts.compiled + jit.counts.from_disk == before
