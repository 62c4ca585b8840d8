"""The geometry of a window that slides over an NHWC image or an NDHWC volume."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lanewise import limits
from lanewise.errors import InvalidParameterError
from lanewise.graph.dims import ceil_divide, larger
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import Shape
from lanewise.operators import checks

Pair: TypeAlias = tuple[int, ...]
PairLike: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | tuple[Pair, ...]
PaddingLike: TypeAlias = str | int | Sequence[PairLike]


def check_padding(name: str, value: Any, axes: int = 2) -> Padding:
    """ "valid", "same" or ((top, bottom), (left, right)), where one number stands for both of a pair."""
    if isinstance(value, str):
        return checks.one_of("valid", "same")(name, value)
    return checks.several(checks.margins, axes)(name, value)


class Sweep(NamedTuple):
    """A window's travel along one axis: tap t of output o reads input `o * stride + t * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How much of the padded input the outputs read."""
        return (self.outputs - 1) * self.stride + self.extent


def sweeps(x: Shape, window: Pair, stride: Pair, dilation: Pair, padding: Padding) -> tuple[Sweep, Sweep]:
    """The travel down and across the image `x`."""
    down, across = all_sweeps(x, window, stride, dilation, padding)
    return down, across


def check_taps(x: Shape, window: Shape) -> None:
    """Nothing else would bound the work of a window that lies mostly outside its image."""
    if (taps := math.prod(window)) > limits.MAX_TAPS and taps > math.prod(x[1 : 1 + len(window)]):
        limits.check_count(taps, limits.MAX_TAPS, f"taps, in a window of {window} that is larger than {x},")


def all_sweeps(x: Shape, window: Shape, stride: Shape, dilation: Shape, padding: Padding) -> tuple[Sweep, ...]:
    """The travel along each axis that the window has."""
    result = []
    check_taps(x, window)
    for axis, size in enumerate(x[1 : 1 + len(window)]):
        extent = (window[axis] - 1) * dilation[axis] + 1
        limits.check_count(extent, limits.MAX_SPAN, "pixels across a window")
        if padding == "same":
            outputs = ceil_divide(size, stride[axis])
            needed = extent - 1 if stride[axis] == 1 else larger((outputs - 1) * stride[axis] + extent - size, 0)
            before = needed // 2
        else:
            before, after = (0, 0) if isinstance(padding, str) else padding[axis]
            if size + before + after < extent:
                raise InvalidParameterError(
                    f"a window of {window} with dilation {dilation} does not fit in {x} with padding {padding!r}"
                )
            outputs = (size + before + after - extent) // stride[axis] + 1
        result.append(Sweep(size, window[axis], stride[axis], dilation[axis], before, outputs))
    return tuple(result)


def all_taps(x: Array, travel: Sequence[Sweep], fill: float) -> Iterator[tuple[Shape, Array]]:
    """For each position in the window, the pixel that every output reads there."""
    margins = [(sweep.before, max(sweep.reach - sweep.before - sweep.size, 0)) for sweep in travel]
    pixels = math.prod(int(sweep.size + sum(pair)) for sweep, pair in zip(travel, margins, strict=True))
    limits.check_room(max(len(x), 1) * pixels * max(x.shape[-1], 1) * x.itemsize, "the padded input")
    padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    for place in np.ndindex(*(sweep.taps for sweep in travel)):
        read = padded[:, *(slice(tap * s.dilation, None, s.stride) for tap, s in zip(place, travel, strict=True))]
        yield place, read[:, *(slice(sweep.outputs) for sweep in travel)]
