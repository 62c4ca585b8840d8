"""Operators that importers need for the stored integers of quantized tensors. None is public."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.graph import Value, add_node, adopt_constant
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.layout import Copy
from lanewise.operators.product_formats import quantize_whole


class Relabel(Copy):
    """The same integers with another quantization, or with none. Unlike other copies, it changes the type."""

    op = "relabel"

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if not inputs[0].dtype.is_integer or inputs[0].dtype.bits < 8:
            raise InvalidParameterError(f"takes integers of 8 bits or more, not {inputs[0].dtype}")
        return [TensorType(inputs[0].dtype, quantization)]


class Table(Elementwise):
    """Any function between quantized 8-bit tensors. `entries` has the result for each input, from the least."""

    op = "table"
    dtype: DType = attribute(checks.dtype)
    entries: tuple[int, ...] = attribute(checks.several(checks.integer, 256))

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        self._check_arity(len(inputs))
        result = TensorType(self.dtype, quantization)
        if not all(type.quantization and type.dtype.bits == 8 for type in (inputs[0], result)):
            raise InvalidParameterError(f"maps one quantized 8-bit type to another, not {inputs[0]} to {result}")
        if outside := [entry for entry in self.entries if not self.dtype.limits[0] <= entry <= self.dtype.limits[1]]:
            raise InvalidParameterError(f"the entry {outside[0]} is outside the range of {self.dtype}")
        return [result]

    def reference(
        self, arrays: Sequence[Array], inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> list[Array]:
        return [np.array(self.entries, self.dtype.numpy)[arrays[0].astype(np.intp) - inputs[0].dtype.limits[0]]]


class DynamicQuantize(Operation):
    """Plain uint8 integers, and the scale and zero point that `quantize_whole` chooses for them."""

    op = "dynamic_quantize"

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if not inputs[0].dtype.is_float:
            raise InvalidParameterError(f"takes a float tensor, not {inputs[0]}")
        return [TensorType("uint8"), TensorType("float32"), TensorType("uint8")]

    def shapes(self, x: Shape) -> list[Shape]:
        return [x, (), ()]

    def evaluate(self, x: Array) -> list[Array]:
        steps, scale, zero_point = quantize_whole(x)
        return [steps + zero_point, scale, zero_point]


def relabel(x: Value, quantization: Quantization | None) -> Value:
    """x with this quantization. It adds no node for a constant, or where it undoes an earlier `relabel`."""
    if x.producer and isinstance(x.producer.attributes, Relabel):
        x = x.producer.inputs[0]
    if x.quantization == quantization:
        return x
    if x.constant is not None:
        return adopt_constant(x.graph, x.constant, TensorType(x.dtype, quantization, shape=x.shape), x.name)
    return add_node(x.graph, Relabel(), [x], name=f"{x.name}/relabel", quantization=quantization).outputs[0]
