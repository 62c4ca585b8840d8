"""Col2Im, or overlap-add: the half of a transposed convolution that comes after its products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise import limits
from lanewise.errors import UnsupportedError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.guards import require
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.shapes import Shape
from lanewise.operators import checks
from lanewise.operators.calls import Result, apply
from lanewise.operators.windows import Pair, WindowAxis, check_margins


class Col2Im(Operation):
    """From (planes, window's height, window's width, rows, columns) to planes of this `size`.

    Along each axis, tap t of position i is added to pixel `i * stride + t * dilation - before`, if there is one.
    """

    op = "col2im"
    rank = 5
    size: Shape = attribute(checks.several(checks.size_at_least(0), 2))
    stride: Pair = attribute(checks.pair)
    dilation: Pair = attribute(checks.pair)
    before: Shape = attribute(check_margins)

    def window_axes(self, x: Shape) -> list[WindowAxis]:
        return list(map(WindowAxis, self.size, x[1:3], self.stride, self.dilation, self.before, x[3:]))

    def shapes(self, x: Shape) -> list[Shape]:
        require((x[1] > 0) & (x[2] > 0), f"the shape {x} has an empty window")
        require(
            (x[1] * x[2] <= limits.MAX_TAPS) | (x[3] * x[4] > 0),
            f"the shape {x} has no positions, and a window past the limit of {limits.MAX_TAPS:,} taps",
            UnsupportedError,
        )
        return [(x[0], *self.size)]

    def evaluate(self, x: Array) -> Array:
        down, across = self.window_axes(x.shape)
        height, width = (max(along.reach + along.stride, along.before + along.size) for along in (down, across))
        limits.check_room(max(len(x), 1) * height * width * x.itemsize, "the padded result")
        full = np.zeros((len(x), height, width), x.dtype)
        for row, column in np.ndindex(*x.shape[1:3]):
            landing = full[:, row * down.dilation :: down.stride, column * across.dilation :: across.stride]
            landing[:, : down.outputs, : across.outputs] += x[:, row, column]
        return full[:, down.before : down.before + down.size, across.before : across.before + across.size]


def col2im(columns: Value, axes: Sequence[WindowAxis]) -> Result:
    size, _, stride, dilation, before, _ = zip(*axes, strict=True)
    return apply(Col2Im(size, stride, dilation, before), [columns], {})
