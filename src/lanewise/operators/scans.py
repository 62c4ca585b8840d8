"""Running sums and products along an axis."""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np

from lanewise.graph.declared import check_axis
from lanewise.graph.dtypes import Array
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.shapes import Shape
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, apply


class Cumulative(Operation):
    names = ("cumsum", "cumprod")
    takes_integers = True
    op: str  # type: ignore[misc]
    axis: int | None = attribute(checks.optional(checks.integer))
    exclusive: bool = attribute(checks.flag)
    reverse: bool = attribute(checks.flag)

    def scan_shape(self, x: Shape) -> Shape:
        """The shape as three axes, of which the middle one is scanned."""
        if self.axis is None:
            return 1, math.prod(x), 1
        axis = check_axis(self.axis, x)
        return math.prod(x[:axis]), x[axis], math.prod(x[axis + 1 :])

    def shapes(self, x: Shape) -> list[Shape]:
        length = self.scan_shape(x)[1]
        return [(length,) if self.axis is None else x]

    def evaluate(self, x: Array) -> Array:
        function, step = np.add if self.op == "cumsum" else np.multiply, -1 if self.reverse else 1
        shape: Any = self.scan_shape(x.shape)
        totals = function.accumulate(x.reshape(shape)[:, ::step], 1, x.dtype)
        if self.exclusive:
            totals = np.roll(totals, 1, 1)
            totals[:, :1] = function.identity
        return totals[:, ::step].reshape(-1 if self.axis is None else x.shape)


def cumsum(
    x: Operand, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False, **options: Unpack[Options]
) -> Result:
    """The running sum along `axis`, or of the flattened tensor by default, in the type of x.

    With `exclusive` an element is left out of its own sum, and with `reverse` the sums start at the end.
    """
    return apply(Cumulative("cumsum", axis, exclusive, reverse), [x], options)
