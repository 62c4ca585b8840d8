"""Checks that importers put on a feed, where a format's own runtime refuses what `lanewise.ops` would compute.

Each passes a tensor through unchanged, natively as a view. The check runs if that result is used, so give it a tensor
that the checked operator reads. A small one that is not constant is best, such as the indices themselves: no fusion
crosses the check, and a constant that goes through it stops being one.
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.errors import InvalidParameterError
from lanewise.graph.dims import same
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.operation import Movement, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, check_axis
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import apply


class Require(Movement):
    op = "require"
    message: str

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        x, condition = inputs
        if condition.dtype != "bool":
            raise InvalidParameterError(f"the condition must be bool, not {condition.dtype}")
        return [x.with_shape(None)]

    def shapes(self, x: Shape, condition: Shape) -> list[Shape]:
        return [x]

    def evaluate(self, x: Array, condition: Array) -> Array:
        if not condition.all():
            raise InvalidParameterError(self.message)
        return x


class RequireSize(Movement):
    op = "require_size"
    message: str
    axis: int = attribute(checks.integer)
    least: int = attribute(checks.integer)
    most: int | None = attribute(checks.optional(checks.integer))

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        (x,) = inputs
        return [x.with_shape(None)]

    def shapes(self, x: Shape) -> list[Shape]:
        size = x[check_axis(self.axis, x)]
        if size < self.least:
            wanted = f"{self.least}" if self.most == self.least else f"at least {self.least}"
        elif self.most is not None and size > self.most:
            wanted = f"{self.most}" if self.most == self.least else f"at most {self.most}"
        else:
            return [x]
        raise InvalidParameterError(f"{self.message}: axis {self.axis} of the shape {x} must have {wanted} elements")

    def evaluate(self, x: Array) -> Array:
        return x


def require(x: Value, condition: Value, message: str) -> Value:
    """`x`. The run fails with `message` unless the bool `condition`, of any shape, is true throughout."""
    result: Value = apply(Require(message), [x, condition], {})
    return result


def require_size(x: Value, axis: int, least: int, most: int | None, message: str) -> Value:
    """`x`, whose size along `axis` must be from `least` to `most`. The bounds may be symbolic.

    The shape rule checks that, so it costs a run nothing. No node is added where the sizes already prove it.
    """
    check = RequireSize.of(message, axis, least, most)
    if x.sizes is not None:
        check.shapes(x.sizes)
        size = x.sizes[axis]
        if (same(size, least) or size >= least) and (most is None or same(size, most) or size <= most):
            return x
    result: Value = apply(check, [x], {})
    return result
