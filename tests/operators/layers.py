"""One product in some number format, which can run at each level of the interface and knows its own answer."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

import lanewise as lw
from lanewise import ops
from tests import answers
from tests.answers import product_formats
from tests.buffers import Guarded, fenced
from tests.samples import raw, type_of
from tests.tolerances import BITS, SUMMED, TRANSFORMED, Tolerance, assert_close

LEVELS = ("fixed", "open", "operator", "eager")
"""A graph whose sizes are fixed or open, an `Operator`, and an eager call."""

RESCALED = Tolerance(ulps=2, of_largest=2.0**-21)
"""Exact integer sums, then a few float32 operations in any order: four ULP of the largest sum."""


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    op: str
    x: object
    weights: object
    bias: object = None
    arguments: dict = field(default_factory=dict)
    bounds: tuple | None = None
    """Those of a clamp that follows, where (0, None) is a relu."""
    feeds_weights: bool = False

    def __str__(self):
        return self.name

    @cached_property
    def answer(self):
        result = product_formats.product(self.op, self.x, self.weights, self.bias, **self.arguments)
        return raw(self._activated(answers, result))

    @property
    def tolerance(self):
        """For native results. Quantized ones are exact."""
        if isinstance(self.x, lw.Quantized):
            return BITS
        if self.arguments.get("quantize_input"):
            return RESCALED
        return TRANSFORMED if self.op == "conv2d" and self.weights.shape[1:3] == (3, 3) else SUMMED

    def check(self, backend, level, tolerance, threads=1):
        """Compare with the answer, in buffers that show a stray read or write. Only a graph has the clamp."""
        if self.bounds and level in ("operator", "eager"):
            replace(self, bounds=None).check(backend, level, tolerance, threads)
            return
        run, arrays = self._runner(level, backends=[backend], threads=threads), [raw(x) for x in self._fed]
        inputs, output = list(map(Guarded.holding, arrays)), Guarded(self.answer.shape, self.answer.dtype)
        run([buffer.array for buffer in inputs], output.array)
        for buffer in (*inputs, output):
            buffer.assert_margins_intact()
        for buffer, array in zip(inputs, arrays, strict=True):
            assert_close(buffer.array, array, BITS)
        assert_close(output.array, self.answer, tolerance)
        for side in ("start", "end"):
            again = fenced(np.zeros_like(output.array), side)
            run([fenced(array, side) for array in arrays], again)
            assert_close(again, output.array, BITS)

    @property
    def _fed(self):
        return [self.x, self.weights] if self.feeds_weights else [self.x]

    @property
    def _keywords(self):
        weights = {} if self.feeds_weights else {"b" if self.op == "matmul" else "weights": self.weights}
        return {**weights, **({} if self.bias is None else {"bias": self.bias}), **self.arguments}

    def _activated(self, namespace, y):
        if self.bounds is None:
            return y
        return namespace.relu(y) if self.bounds == (0, None) else namespace.clamp(y, *self.bounds)

    def _runner(self, level, **options):
        function, shapes = getattr(ops, self.op), [x.shape for x in self._fed]

        def eagerly(inputs, out):
            pairs = zip(inputs, self._fed, strict=True)
            tensors = [lw.Quantized(a, x.quantization) if isinstance(x, lw.Quantized) else a for a, x in pairs]
            function(*tensors, out=out, **self._keywords, **options)

        def by_operator(inputs, out):
            operator.setup(*inputs, out)
            operator.invoke()

        def by_graph(inputs, out):
            runtime.setup({**dict(zip(runtime.inputs, inputs, strict=True)), "y": out})
            runtime.invoke()

        if level == "eager":
            return eagerly
        if level == "operator":
            operator = lw.Operator(function, [type_of(x, None) for x in self._fed], **self._keywords, **options)
            operator.reshape(*shapes)
            return by_operator
        graph, values = lw.Graph(), []
        for name, x in zip("xw", self._fed, strict=False):
            shape = x.shape if level == "fixed" else [None] * len(x.shape)
            values.append(graph.input(name, shape, x.dtype, getattr(x, "quantization", None)))
        graph.output("y", self._activated(ops, function(*values, **self._keywords)))
        runtime = lw.Runtime(graph, **options)
        runtime.reshape(dict(zip(runtime.inputs, shapes, strict=True)))
        return by_graph
