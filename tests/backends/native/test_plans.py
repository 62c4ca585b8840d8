"""Fusion, views and the reuse of memory: that they happen, and that they change no answer."""

import random

import pytest

import lanewise as lw
from lanewise import ops
from lanewise.backends.native.backend import NativeBackend
from lanewise.simd import host
from tests.backends.native.networks import assert_agrees, convolved, graph_of
from tests.samples import weights
from tests.tolerances import IEEE

IMAGE = (1, 8, 8, 16)
IMAGE_BYTES = 4096


def swish(x):
    return ops.multiply(x, ops.sigmoid(x))


def also_negated(x):
    return x, ops.negative(x)


STEPS = {
    "bias, residual and activation": (lambda x: ops.relu(ops.add(convolved(x, 16), x)), 1),
    "a result used twice": (lambda x: swish(convolved(x, 16)), 1),
    "depthwise and activation": (lambda x: ops.hardswish(ops.depthwise_conv2d(x, weights(1, 3, 3, 16))), 1),
    "pooling and a scale per channel": (lambda x: ops.multiply(ops.max_pool2d(x, 2), weights(16)), 1),
    "an elementwise chain": (lambda x: ops.abs(ops.subtract(ops.square(x), x)), 1),
    "padding before a convolution": (
        lambda x: ops.conv2d(ops.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), weights(4, 3, 3, 16)),
        1,
    ),
    "an output is not fused away": (lambda x: also_negated(ops.abs(x)), 2),
    "reshape of an input": (lambda x: ops.abs(ops.reshape(x, (-1,))), 1),
    "reshape into an output": (lambda x: ops.reshape(ops.abs(x), (-1,)), 1),
    "a transpose that moves nothing": (lambda x: ops.abs(ops.transpose(x, (1, 2, 0, 3))), 1),
    "concat into an output": (lambda x: ops.concat([ops.abs(x), ops.negative(x)], axis=1), 2),
    "split": (lambda x: ops.add(*ops.split(x, 2, axis=1)), 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_and_no_tensor_between_them(name, planned):
    compute, steps = STEPS[name]
    graph = graph_of(compute, IMAGE)
    runtime, plan = planned(graph)
    assert len(plan.kernels) == steps
    assert plan.arena_bytes < IMAGE_BYTES // 4
    assert_agrees(runtime, graph)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("target", [t for t in host.runnable() if t.masked_bits <= 32], ids=lambda t: t.name)
def test_a_residual_padded_with_channels_is_read_where_it_lies(target, groups, planned):
    graph = graph_of(
        lambda x: ops.add(convolved(x, 20, groups=groups), ops.pad(x, ((0, 0), (0, 0), (0, 0), (0, 14)))), (1, 3, 3, 6)
    )
    runtime, plan = planned(graph, backend=NativeBackend(target))
    assert plan.kernels == ["gemm"]
    assert_agrees(runtime, graph)


def arena_tensors(compute, planned):
    """The size of the arena in images, for a graph that gives the right answer."""
    graph = graph_of(compute, IMAGE)
    runtime, plan = planned(graph)
    assert_agrees(runtime, graph)
    return plan.arena_bytes // IMAGE_BYTES


def test_a_chain_takes_turns_with_two_tensors(planned):
    def chain(x):
        for _ in range(6):
            x = convolved(x, 16)
        return x

    assert arena_tensors(chain, planned) == 2


def test_a_result_replaces_an_operand_that_dies(planned):
    def negated_between(x):
        return ops.softmax(ops.negative(ops.softmax(x)))

    def residual_between(x):
        return ops.softmax(ops.add(convolved(x, 16), ops.softmax(x)))

    assert arena_tensors(negated_between, planned) == arena_tensors(residual_between, planned) == 1


def test_a_result_spares_an_operand_that_is_still_needed(planned):
    def read_later(x):
        kept = ops.softmax(x)
        return ops.add(ops.softmax(ops.negative(kept)), kept)

    def read_by_the_window(x):
        kept = ops.softmax(x)
        return ops.softmax(ops.add(convolved(kept, 16, 3), kept))

    assert arena_tensors(read_later, planned) >= 2
    assert arena_tensors(read_by_the_window, planned) == 2


def tangle(x, choices):
    """Random exact steps and views of matrices, whose lives overlap in many ways."""
    values = [x]
    for _ in range(30):
        a = choices.choice(values[-4:])
        b = choices.choice([value for value in values if value.shape == a.shape])
        moves = [
            lambda a, b: [ops.negative(a)],
            lambda a, b: [ops.subtract(a, ops.negative(b))],
            lambda a, b: [ops.reshape(ops.reshape(a, (-1,)), a.shape)],
            lambda a, b: [ops.reshape(ops.transpose(a), a.shape)],
            lambda a, b: [ops.concat([a, b])] if a.shape[0] < 16 else [],
            lambda a, b: [ops.pad(a, ((a.shape[0], 0), (0, 0)), value=1)] if a.shape[0] < 16 else [],
            lambda a, b: ops.split(a, 2) if a.shape[0] > 1 else [],
        ]
        values += choices.choice(moves)(a, b)
    return values[-1], choices.choice(values), ops.concat(choices.sample(values, 6))


@pytest.mark.parametrize("seed", range(40))
def test_live_tensors_never_overlap(seed, planned):
    graph = graph_of(lambda x: tangle(x, random.Random(seed)), (4, 300))
    runtime, _ = planned(graph)
    assert_agrees(runtime, graph, IEEE)


def test_the_columns_of_a_shown_plan_line_up_after_long_kernel_names(monkeypatch, capsys):
    graph = lw.Graph()
    x = graph.input("x", (1, 1, 1, 4))
    graph.output("y", ops.softmax(ops.attention(x, x, x)))
    monkeypatch.setenv("LANEWISE_DEBUG", "2")
    lw.Runtime(graph, backends=["native"])
    lines = [line for line in capsys.readouterr().err.splitlines() if " tasks  " in line]
    assert len(lines) > 1
    assert len({line.index(" tasks  ") for line in lines}) == 1
