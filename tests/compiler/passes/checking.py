"""Holding the passes to what the reference back end computes without them."""

import lanewise as lw
from lanewise.compiler.passes import PASSES, optimize
from tests.samples import numbers, raw, type_of
from tests.tolerances import SUMMED, assert_close


def graph_of(compute, *shapes, kind="float32"):
    """`compute` takes one input for each shape, and gives a value or a tuple of them."""
    graph, sample = lw.Graph(), numbers((1,), kind)
    quantization = type_of(sample, None).quantization
    results = compute(*(graph.input(f"x{n}", shape, sample.dtype, quantization) for n, shape in enumerate(shapes)))
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{index}", result)
    return graph


def assert_same_results(graph, sizes=None, kind="float32", tolerance=SUMMED):
    """`sizes` has a number for each name in the inputs' shapes."""
    shapes = [tuple((sizes or {}).get(size, size) for size in value.shape) for value in graph.inputs.values()]
    inputs = {name: raw(numbers(s, kind, n)) for n, (name, s) in enumerate(zip(graph.inputs, shapes, strict=True))}
    before, after = (lw.Runtime(graph, backends=["reference"], skip_passes=skip).run(inputs) for skip in (PASSES, ()))
    for name in before:
        assert_close(after[name], before[name], tolerance)


def optimized(compute, *shapes, sizes=None, kind="float32", tolerance=SUMMED):
    """The nodes that the passes leave, after checking that they compute what the graph did."""
    graph = graph_of(compute, *shapes, kind=kind)
    assert_same_results(graph, sizes, kind, tolerance)
    return optimize(graph).nodes


def names(nodes):
    return " ".join(node.op for node in nodes)
