"""Resizing an NHWC image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.shapes import Shape, computed
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, apply
from lanewise.operators.windows import Pair, PairLike


@dataclass(frozen=True)
class Resize(Operation):
    op = "resize"
    rank = 4
    size: Pair | None = attribute(checks.optional(checks.pair))
    scale: tuple[float, ...] | None = attribute(checks.optional(checks.several(checks.finite, 2)))
    mode: str = attribute(checks.one_of("bilinear", "nearest"))
    coordinates: str = attribute(checks.one_of("half_pixel", "align_corners", "asymmetric"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size is None) == (self.scale is None):
            raise InvalidParameterError(f"resize: give either size or scale, not {self.size} and {self.scale}")
        if not all(0 < scale <= 1 << 62 for scale in self.scale or ()):
            raise InvalidParameterError(f"resize: scale must be positive and at most 2**62, not {self.scale}")

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.mode == "nearest"

    def shapes(self, x: Shape) -> list[Shape]:
        scaled = zip(x[1:3], self.scale or (), strict=False)
        size = self.size or tuple(computed(_scaled, old, scale) for old, scale in scaled)
        if any(length < 1 for length in (*x[1:3], *size)):
            raise InvalidParameterError(f"an image needs at least one pixel; cannot resize {x} to {size}")
        return [(x[0], *size, x[3])]

    def samples(self, old: int, new: int) -> tuple[Array, Array, Array]:
        """For each new position along an axis: the two old ones around it, and the weight of the second.

        The position is kept as an exact fraction, so that no rounding moves a nearest neighbour.
        """
        index = np.arange(new, dtype=np.int64)
        numerator, denominator = {
            "half_pixel": ((2 * index + 1) * old - new, 2 * new),
            "align_corners": (2 * index * (old - 1), 2 * max(new - 1, 1)),
            "asymmetric": (index * old, new),
        }[self.coordinates]
        if self.mode == "nearest" and self.coordinates != "asymmetric":
            numerator = numerator + denominator // 2
        first, remainder = np.divmod(np.clip(numerator, 0, (old - 1) * denominator), denominator)
        return first, first + (remainder > 0), remainder / denominator

    def evaluate(self, x: Array) -> Array:
        shape = self.shapes(x.shape)[0]
        for axis in (2, 1):
            first, second, weight = self.samples(x.shape[axis], shape[axis])
            if self.mode == "nearest":
                x = x.take(first, axis)
            else:
                a, b = x.take(first, axis), x.take(second, axis)
                x = a + (b - a) * weight.reshape(-1, *[1] * (3 - axis))
        return x


def _scaled(size: int, scale: float) -> int:
    return int(size * scale)


def resize(
    x: Operand,
    size: PairLike | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    coordinates: str = "half_pixel",
    **options: Unpack[Options],
) -> Result:
    """Resize an NHWC image to `size` (height, width), or to its own size times `scale`, rounded down.

    `mode` is "bilinear" or "nearest". `coordinates` says where new pixel i lies in the old image: "half_pixel" at
    (i + 0.5) * old / new - 0.5, "align_corners" at i * (old - 1) / (new - 1), and the legacy "asymmetric" at
    i * old / new. The nearest neighbour rounds halves up, except that "asymmetric" rounds down.
    """
    return apply(Resize.of(size, scale, mode, coordinates), [x], options)
