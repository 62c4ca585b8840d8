"""Small files that describe far too much."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import limits
from lanewise.formats.onnx import schema
from tests.formats.onnx.models import load, onnx, parse


def calling(depth, calls):
    """Functions that each call the next so many times."""

    def function(level):
        callee = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"t{n + 1} = {callee}(t{n})" for n in range(calls))
        return f'<domain: "local", opset_import: ["": 17, "local": 1]> F{level} (t0) => (t{calls}) {{ {body} }}'

    return parse("(float[1] x) => (float[1] y) { y = local.F0(x) }" + "".join(map(function, range(depth))))


def test_functions_nest_up_to_the_limit():
    assert load(calling(limits.MAX_NESTING, 1)).run([2.0])["y"] == -2
    with pytest.raises(lw.UnsupportedError, match="33 levels"):
        load(calling(limits.MAX_NESTING + 1, 1))


def test_far_deeper_nesting_is_no_recursion_error():
    with pytest.raises(lw.Error, match="nested too deeply"):
        load(calling(1200, 1))


def test_calls_that_multiply_are_counted_before_any_is_converted(monkeypatch):
    monkeypatch.setattr("lanewise.formats.onnx.reader.convert_graph", pytest.fail)
    with pytest.raises(lw.UnsupportedError, match="with those of the functions"):
        load(calling(30, 2))


def test_loops_that_are_each_converted_again_do_not_multiply(monkeypatch):
    monkeypatch.setattr(limits, "_SPARE_CONVERSIONS", 0)
    inner = "r14 = Identity(x)"
    for n in reversed(range(14)):  # the carried value grows, so each body is converted a second time
        ends = f"(int64 i{n}, bool c{n}, float[N] s{n}) => (bool c{n}, float[M] g{n})"
        inner = f"r{n} = Loop(n, , x) <body = b {ends} {{ {inner} g{n} = Concat<axis = 0>(s{n}, r{n + 1}) }}>"
    with pytest.raises(lw.UnsupportedError, match="too many times"):
        load(parse(f"(int64 n, float[1] x) => (float[K] r0) {{ {inner} }}"))


def test_a_loop_cannot_stack_results_without_end():
    body, omitted = "b (int64 i, bool c) => (bool c, float[1000] r) { r = Neg(x) }", '""'
    model = parse(f"(int64 n, float[1000] x) => (float[N, 1000] y) {{ y = Loop(n, {omitted}) <body = {body}> }}")
    runtime = lw.load(model.SerializeToString(), backends=["reference"], max_memory=1 << 20)
    assert runtime.run(np.int64(3), np.ones(1000))["y"].shape == (3, 1000)
    with pytest.raises(lw.OutOfMemoryError, match="the stacked results"):
        runtime.run(np.int64(2**62), np.ones(1000))


def test_max_memory_holds_while_the_file_is_read():
    nodes = "many = ConstantOfShape(size) most = ReduceMax(many) shape = Cast<to = 7>(most) y = Expand(x, shape)"
    model = parse(f"(float[1] x) => (float[N] y) {{ {nodes} }}", size=np.int64([10**8]))
    with pytest.raises(lw.OutOfMemoryError, match="max_memory is 1,000,000"):
        lw.load(model.SerializeToString(), max_memory=10**6)


def test_too_many_onnx_nodes_are_refused_before_they_are_read(monkeypatch):
    model = parse("(float[1] x) => (float[1] x) { }")
    model.graph.node.extend([onnx.NodeProto()] * 11)
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    monkeypatch.setattr(schema, "_node", pytest.fail)
    with pytest.raises(lw.UnsupportedError, match="11 nodes"):
        load(model)
