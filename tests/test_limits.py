"""Each limit refuses with an `lw.Error`, before the memory is taken or a kernel is compiled."""

import gc
import pickle
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest

import lanewise as lw
from lanewise import limits, ops, settings
from lanewise.graph.dims import Dim, substitute
from lanewise.graph.graph import add_node
from lanewise.operators.control_flow import If
from lanewise.simd import jit, targets
from lanewise.simd.kernel import Kernel
from tests.runtime.graphs import graph_of

MIB = 1 << 20
PIXEL = np.ones((1, 1, 1, 1), np.float32)
MOST = 2**31 - 1


def ones(*shape):
    return np.ones(shape, np.float32)


def spread(x, *shape):
    """A constant that is small until it is folded."""
    return ops.broadcast_to(x.graph.constant(np.float32(1)), shape)


@pytest.fixture
def frugally(monkeypatch):
    """The test must take little memory, and compile nothing but what packs weights."""
    monkeypatch.setattr("lanewise.backends.native.program.addresses_of", lambda *_: pytest.fail("compiled"))
    monkeypatch.setattr(lw.Workspace, "take", lambda *_: pytest.fail("took an arena"))
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MIB


@pytest.fixture(autouse=True, scope="module")
def _target_checked():
    lw.backends.get("native")


PAST_A_LIMIT = {
    "rank": (lambda x: ops.reshape(x, (1,) * 9), "up to 8"),
    "elements": (lambda x: ops.tile(x, (2**20,) * 4), "at most 72,057,594,037,927,936 elements"),
    "elements around an empty axis": (lambda x: ops.tile(x, (0, 2**30, 2**30, 1)), "at most 72,057"),
    "a loop over nothing": (lambda x: ops.softmax(ops.tile(x, (2**25, 2**25, 1, 0))), "more than there is"),
    "taps": (lambda x: ops.argmax_pool2d(x, 2**15, padding="same")[0], "taps"),
    "cropped taps": (lambda x: ops.unpool2d(x, ops.cast(x, "uint32"), 2**15, padding=((0, 2**15 - 1),) * 2), "taps"),
    "dilation": (lambda x: ops.max_pool2d(x, 3, dilation=MOST, padding="same"), "pixels across a window"),
    "padding": (lambda x: ops.max_pool2d(x, 1, stride=MOST, padding=2**40), "at most 2147483647"),
    "padded input": (lambda x: ops.conv2d(x, ones(1, 2, 2, 1), dilation=2**30, padding="same"), "the padded input"),
    "stride": (lambda x: ops.conv_transpose2d(x, PIXEL, stride=1000), "1,000,000 pieces"),
    "groups of nothing": (lambda x: ops.conv2d(ops.tile(x, 0), ones(0, 1, 1, 0), groups=2**60), "pieces"),
    "operands": (lambda x: ops.concat([x] * (limits.MAX_PIECES + 1)), "32,769 pieces"),
    "sections": (lambda x: ops.split(x, 2**40)[0], "too many"),
}


@pytest.mark.parametrize(("compute", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_graph_past_a_limit(compute, message, frugally):
    with pytest.raises(lw.Error, match=message):
        lw.Runtime(graph_of(compute, x=(1, 1, 1, 1)), threads=1, backends=["native"])


def widened_and_summed(x):
    return ops.sum(ops.softmax(ops.tile(x, (1, 4096, 4096, 1)), 1))


def eight_constants(x):
    return ops.concat([ops.sum(ops.add(x, spread(x, 3 * MIB + n)), keepdims=True) for n in range(8)])


PAST_32_MIB = {
    "outputs": (lambda x: {name: ops.tile(x, 3 * MIB) for name in "abc"}, "the outputs"),
    "arena": (widened_and_summed, "the arena"),
    "scratch": (lambda x: ops.conv2d(x, ones(1, 2, 2, 1), dilation=4096, padding="same"), "the padded input"),
    "folded constants": (eight_constants, "the folded constants"),
    "work on constants": (
        lambda x: ops.add(x, ops.max_pool2d(spread(x, 1, 1, 1, 1), 1, stride=8000, padding=4000)),
        "the padded",
    ),
    "a narrow layer, once packed": (lambda x: ops.fully_connected(ops.tile(x, 3 * MIB), NARROW), "the packed weights"),
    "a table of pixels": (lambda x: ops.sum(ops.resize(x, (1, 4 * MIB))), "the table"),
}
NARROW = np.broadcast_to(np.float32(1), (1, 3 * MIB))


@pytest.mark.parametrize(("compute", "culprit"), PAST_32_MIB.values(), ids=PAST_32_MIB)
def test_what_max_memory_counts(compute, culprit, request):
    graph = graph_of(compute, x=(1, 1, 1, 1))
    request.getfixturevalue("frugally")
    with pytest.raises(lw.OutOfMemoryError, match=f"{culprit}.* but max_memory is 33,554,432"):
        lw.Runtime(graph, threads=1, backends=["native"], max_memory=32 * MIB)


def test_the_reference_back_end_counts_its_float64():
    graph = graph_of(ops.tanh, x=(MIB,))
    lw.Runtime(graph, backends=["reference"], max_memory=32 * MIB)
    with pytest.raises(lw.OutOfMemoryError, match="on the reference back end"):
        lw.Runtime(graph, backends=["reference"], max_memory=16 * MIB)


def test_winograd_weights_count_as_they_are_packed():
    weights = ones(128, 3, 3, 128)
    graph = graph_of(lambda x: ops.conv2d(x, weights), x=(1, 30, 30, 128))
    with pytest.raises(lw.OutOfMemoryError, match="the packed weights"):
        lw.Runtime(graph, max_memory=3 * weights.nbytes, threads=1)
    lw.Runtime(graph, max_memory=3 * weights.nbytes, threads=1, winograd=False)


def test_weights_that_another_runtime_packed_count_too():
    graph = graph_of(lambda x: ops.fully_connected(x, ones(256, 256)), x=(None, 256))
    roomy = lw.Runtime(graph)
    with pytest.raises(lw.OutOfMemoryError, match="the weights"):
        lw.Runtime(graph, max_memory=200_000)
    assert roomy.inputs


def test_max_memory_holds_for_later_shapes_and_after_pickling(backend):
    made = lw.Runtime(graph_of(ops.negative, x=(None,)), backends=[backend], max_memory=MIB)
    for runtime in (made, pickle.loads(pickle.dumps(made))):
        with pytest.raises(lw.OutOfMemoryError):
            runtime.run(ones(MIB))
        with pytest.raises(lw.OutOfMemoryError):
            runtime.reshape({"x": (MIB,)})
        assert runtime.run(ones(2))["y"].tolist() == [-1, -1]


def test_an_operator_takes_max_memory():
    with pytest.raises(lw.OutOfMemoryError):
        lw.Operator(ops.fully_connected, [lw.TensorType("float32")], weights=ones(64, 64), max_memory=10_000)


@pytest.mark.parametrize("given", [0, -1, 1e9, "1G", True])
def test_a_bad_max_memory(given):
    with pytest.raises(lw.InvalidParameterError, match="max_memory must be"):
        lw.Runtime(graph_of(ops.abs, x=(2,)), max_memory=given)
    with pytest.raises(lw.InvalidParameterError, match="max_memory must be"):
        lw.load(b"", max_memory=given)


@pytest.mark.parametrize("given", [None, 2**80])
def test_the_process_bounds_any_max_memory(given, monkeypatch, frugally):
    monkeypatch.setattr(settings, "memory_bytes", lambda: 32 * MIB)
    with pytest.raises(lw.OutOfMemoryError, match="the process may use 33,554,432"):
        lw.Runtime(graph_of(PAST_32_MIB["outputs"][0], x=(1,)), max_memory=given)


def test_a_failed_allocation_is_one_of_our_errors(monkeypatch):
    monkeypatch.setattr("lanewise.backends.native.gemm.panels._panels", lambda *_: bytearray(2**62))
    with pytest.raises(lw.OutOfMemoryError, match="the process is out of memory"):
        lw.Runtime(graph_of(lambda x: ops.fully_connected(x, ones(2, 2)), x=(1, 2)))


@pytest.mark.skipif(sys.platform != "linux", reason="about RLIMIT_AS")
def test_under_a_limit_on_the_address_space():
    script = """
        import resource, numpy as np, lanewise as lw
        from lanewise import ops
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (limit := mapped + (1 << 30),) * 2)
        for size in (limit + 1, limit - (1 << 20), 8):
            graph = lw.Graph()
            graph.output("y", ops.broadcast_to(graph.input("x", (1,), "uint8"), (size,)))
            try:
                print(len(lw.Runtime(graph, threads=1, backends=["native"]).run(np.uint8([1]))["y"]))
            except lw.OutOfMemoryError:
                print("refused")
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True, timeout=120)
    assert output.split() == ["refused", "refused", "8"]


def test_llvm_is_not_called_without_room_for_it(monkeypatch):
    monkeypatch.setattr(settings, "unmapped_bytes", lambda: MIB)
    with pytest.raises(lw.OutOfMemoryError, match="compiling needs"):
        jit.address_of("never", (), targets.TARGETS["portable"], pytest.fail)


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    x = lw.Graph().input("x", (1,))
    ops.abs(ops.concat([x] * 9))
    with pytest.raises(lw.UnsupportedError, match="11 nodes are past the limit of 10"):
        ops.abs(x)
    assert len(x.graph.nodes) == 2


def branching(depth, other_branch):
    inner = graph_of(ops.copy, "bool", x=())
    for _ in range(depth):
        operation = If((lw.TensorType("bool", shape=()),), inner, other_branch(inner))
        inner = graph_of(lambda x, op=operation: add_node(x.graph, op, [x, x]).outputs[0], "bool", x=())
    return inner


def test_control_flow_nests_up_to_the_limit(tmp_path):
    def never(_):
        return lw.InvalidParameterError("not taken")

    lw.save(branching(limits.MAX_NESTING, never), tmp_path / "deep.onnx")
    assert lw.load(tmp_path / "deep.onnx", backends=["reference"]).run(np.array(True))["y"]
    with pytest.raises(lw.UnsupportedError, match="33 levels"):
        branching(limits.MAX_NESTING + 1, never)


def test_a_graph_that_serves_as_both_branches_counts_twice():
    with pytest.raises(lw.UnsupportedError, match="nodes are past the limit"):
        branching(20, lambda inner: inner)


def test_too_many_different_kernels(monkeypatch, frugally):
    monkeypatch.setattr(limits, "MAX_KERNELS", 4)
    graph = graph_of(lambda x: {f"y{n}": ops.max_pool2d(x, (1, n)) for n in range(2, 7)}, x=(1, 1, 9, 1))
    with pytest.raises(lw.UnsupportedError, match="5 different kernels"):
        lw.Runtime(graph, threads=1)


def test_a_kernel_cannot_grow_without_end():
    k = Kernel(targets.TARGETS["portable"], [])
    with pytest.raises(lw.UnsupportedError, match="instructions in one kernel"):
        for _ in range(limits.MAX_INSTRUCTIONS + 1):
            k.keep_order()


def test_sizes_nest_deeper_than_python_recurses(tmp_path):
    def halved(x):
        (size,) = x.sizes
        for _ in range(sys.getrecursionlimit() // 2):
            size = (size + 3) // 2
        return ops.slice(x, [0], [size])

    lw.save(graph_of(halved, x=(None,)), tmp_path / "deep.onnx")
    assert lw.load(tmp_path / "deep.onnx", backends=["reference"]).run(ones(100))["y"].shape == (3,)


def test_squaring_a_size_again_and_again_stays_small():
    size = source = Dim.of_input("n")
    for _ in range(100):
        size *= size
    assert substitute(size, {source.atom: 1}) == 1
    with pytest.raises(OverflowError):
        substitute(size, {source.atom: 2})


def lines_to_load(content):
    """The lines of Python that run, which unlike a time are the same on a busy machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    gc.collect()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        lw.load(content, threads=1, backends=["native"])
    finally:
        sys.settrace(before)
    return count


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["TFLite", "ONNX", "saved"])
@pytest.mark.parametrize("shape", ["chain", "fan", "ladder", "outputs", "joins"])
def test_the_work_of_loading_is_linear(shape, format):
    scaling = pytest.importorskip("benchmarks.scaling")
    few, many = (scaling.FORMATS[format](scaling.NETWORKS[shape](nodes)) for nodes in (60, 600))
    for content in (few, many):
        lw.load(content, threads=1)
    assert lines_to_load(many) < 11 * lines_to_load(few)
