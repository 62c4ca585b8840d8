"""A test case for any back end, and how it is checked.

A case is a function of a namespace and some tensors. Given `lanewise.ops` it builds a graph or runs eagerly; given
`tests.answers` it works the result out in plain loops. The reference back end is held to those, and every other back
end to the reference.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.buffers import Guarded, fenced
from tests.samples import raw, type_of
from tests.tolerances import BITS, Tolerance, assert_close

SIZES = ("fixed", "open")
"""Sizes that are baked into the kernels, and sizes that are their arguments."""


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    compute: Callable
    inputs: tuple
    tolerance: Tolerance
    is_one_call: bool = False
    """Whether `compute` is one call, which passes on options such as `out=`."""
    needs_sizes: bool = False
    """Whether the rank or the number of its results depends on a size, so that no graph can leave all open."""

    def __str__(self):
        return self.name

    @cached_property
    def answers(self):
        return _several(self.compute(answers, *self.inputs))

    @cached_property
    def reference_results(self):
        runtime = lw.Runtime(self.graph("fixed"), backends=["reference"])
        return tuple(runtime.run(*self.inputs).values())

    def graph(self, sizes):
        graph, values = lw.Graph(), []
        for index, tensor in enumerate(self.inputs):
            type = type_of(tensor, tensor.shape if sizes == "fixed" else [None] * len(tensor.shape))
            values.append(graph.input(f"x{index}", type.shape, type.dtype, type.quantization))
        for index, result in enumerate(_several(self.compute(ops, *values))):
            graph.output(f"y{index}", result)
        return graph


def call(op, inputs, tolerance, note="", **arguments):
    """The case of one operator. `inputs` is a tensor or a list of them."""
    inputs = tuple(inputs) if isinstance(inputs, list) else (inputs,)

    def compute(namespace, *tensors, **options):
        operands = [list(tensors)] if op in ("concat", "stack") else tensors
        return getattr(namespace, op)(*operands, **arguments, **options)

    kind = ("q" if isinstance(inputs[0], lw.Quantized) else "") + str(inputs[0].dtype)
    words = [op, note, kind, *map(_word, inputs), *(f"{name}={_word(given)}" for name, given in arguments.items())]
    return Case("-".join(filter(None, words)), compute, inputs, tolerance, is_one_call=True)


def sized(case):
    return replace(case, needs_sizes=True)


def check(case, backend, sizes, threads=1):
    """Run `case` on a back end (a name or an instance) with "fixed" or "open" sizes, and judge the results."""
    run = (_eager_runner if sizes == "open" and case.is_one_call else _graph_runner)(case, backend, sizes, threads)
    if backend == "reference":
        expected, tolerance = list(map(raw, case.answers)), _of_reference(case)
    else:
        expected, tolerance = case.reference_results, case.tolerance

    arrays = list(map(raw, case.inputs))
    inputs = [Guarded.holding(array) for array in arrays]
    outputs = [Guarded(array.shape, array.dtype) for array in expected]
    types = run([buffer.array for buffer in inputs], [buffer.array for buffer in outputs])
    for buffer in (*inputs, *outputs):
        buffer.assert_margins_intact()
    for buffer, array in zip(inputs, arrays, strict=True):
        assert_close(buffer.array, array, BITS)
    for buffer, array, quantization in zip(outputs, expected, types, strict=True):
        assert_close(buffer.array, array, tolerance, quantized=quantization is not None)
    if backend == "reference":
        assert types == [getattr(answer, "quantization", None) for answer in case.answers]
        return

    for side in ("start", "end"):
        again = [fenced(Guarded(array.shape, array.dtype).array, side) for array in expected]
        run([fenced(array, side) for array in arrays], again)
        for array, first in zip(again, outputs, strict=True):
            assert_close(array, first.array, BITS)


def _of_reference(case):
    """The reference rounds each node's result once, so only a tie in that rounding can part it from the answer."""
    tolerance = case.tolerance
    if not case.is_one_call:
        return replace(tolerance, of_largest=min(tolerance.of_largest, 3e-7))
    if case.inputs[0].dtype == "float64" or case.answers[0].dtype == "float64":
        return replace(tolerance, of_largest=1e-14 if tolerance.ulps else 0, absolute=0)
    if any(isinstance(tensor, lw.Quantized) for tensor in case.inputs):
        return tolerance
    return replace(
        tolerance,
        ulps=min(tolerance.ulps, 1),
        of_largest=min(tolerance.of_largest, 1e-12),
        absolute=min(tolerance.absolute, 1e-12),
    )


def _graph_runner(case, backend, sizes, threads):
    runtime = lw.Runtime(case.graph(sizes), backends=[backend], threads=threads)
    runtime.reshape({name: tensor.shape for name, tensor in zip(runtime.inputs, case.inputs, strict=True)})

    def run(inputs, outputs):
        runtime.setup(dict(zip([*runtime.inputs, *runtime.outputs], [*inputs, *outputs], strict=True)))
        runtime.invoke()
        return [type.quantization for type in runtime.outputs.values()]

    return run


def _eager_runner(case, backend, sizes, threads):
    def run(inputs, outputs):
        tensors = [
            lw.Quantized(array, tensor.quantization) if isinstance(tensor, lw.Quantized) else array
            for array, tensor in zip(inputs, case.inputs, strict=True)
        ]
        results = case.compute(ops, *tensors, out=outputs, backends=[backend], threads=threads)
        return [getattr(result, "quantization", None) for result in _several(results)]

    return run


def _several(results):
    return results if isinstance(results, tuple) else (results,)


def _word(given):
    if hasattr(given, "shape"):
        return "x".join(map(str, given.shape)) or "scalar"
    return "given" if isinstance(given, lw.Quantization) else str(given).replace(" ", "")
