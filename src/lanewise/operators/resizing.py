"""Resizing an NHWC image.

Each axis is a table: for every new position, the old ones that it reads and their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from lanewise import limits
from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.quantization import round_to_integer, saturate
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.graph.unported import computed, size_function
from lanewise.operators import checks, integer_sums
from lanewise.operators.calls import Operand, Options, Result, apply
from lanewise.operators.windows import Pair, PairLike

_TIE = 1e-6
"""How near to halfway a position counts as halfway."""


def _symmetric(i: Array, old: Any, new: Any, scale: Any) -> Any:
    offset = old / 2 * (1 - new / (scale * old))
    return (offset + (i.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)


_POSITIONS: dict[str, Callable[[Array, Any, Any, Any], Array]] = {
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, old, new, scale: i / scale,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5 if new > 1 else i,
    "half_pixel_symmetric": _symmetric,
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - (0.5 + _TIE)),
    "round_prefer_ceil": lambda at: np.floor(at + (0.5 + _TIE)),
}
_BYTES_PER_TAP = 48
"""While a table is worked out."""
_LARGEST_RATIO = 2.0**64
"""Of two scales. Any more would saturate just the same, and could overflow."""
_UPWARD_NUDGE = 2.0**-16
"""The least that float32 can add to every 8-bit number. It makes halves round up."""
_FITS: dict[str, Callable[..., Any]] = {"not_larger": min, "not_smaller": max}


def cubic_near(distance: Any, a: float) -> Any:
    """The weight of Keys' cubic within one pixel. It takes arrays, or a kernel's values."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1.0


def cubic_far(distance: Any, a: float) -> Any:
    """The same between one pixel and two."""
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


class Resize(Operation):
    op = "resize"
    rank = 4
    size: Pair | None = attribute(checks.optional(checks.pair))
    scale: tuple[float, ...] | None = attribute(checks.optional(checks.several(checks.finite, 2)))
    mode: str = attribute(checks.one_of("bilinear", "nearest", "bicubic"))
    coordinates: str = attribute(checks.one_of("half_pixel", "align_corners", "asymmetric"))
    antialias: bool = attribute(checks.flag, False)
    cubic_a: float = attribute(checks.finite, -0.75)
    exclude_outside: bool = attribute(checks.flag, False)
    """Whether taps outside the image are dropped, and the rest made to sum to 1. Otherwise they read its edge."""
    arithmetic: str = attribute(checks.one_of("exact", "float32", "8-bit", "16-bit"), "exact")
    """All but "exact" are LiteRT's, whose positions are multiples of a float32 step. "8-bit" also rounds the weights to
    11 bits, and halves up. "16-bit" has a step with 10 bits after the point, and rounds halves away from zero."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size is None) == (self.scale is None):
            raise InvalidParameterError(f"resize: give either size or scale, not {self.size} and {self.scale}")
        if not all(0 < scale <= 1 << 62 for scale in self.scale or ()):
            raise InvalidParameterError(f"resize: scale must be positive and at most 2**62, not {self.scale}")
        if self.antialias and self.mode == "nearest":
            raise InvalidParameterError("resize: antialias does not apply to the nearest neighbour")

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.mode == "nearest"

    @property
    def is_filter(self) -> bool:
        """Whether a pixel may read more than the two old ones around it, and so needs `taps`, not `samples`."""
        return self.mode == "bicubic" or self.antialias

    def shapes(self, x: Shape) -> list[Shape]:
        size = self.new_size(x)
        if any(length < 1 for length in (*x[1:3], *size)):
            raise InvalidParameterError(f"an image needs at least one pixel; cannot resize {x} to {size}")
        return [(x[0], *size, x[3])]

    def new_size(self, x: Shape) -> Shape:
        return self.size or tuple(computed(_scaled, *pair) for pair in zip(x[1:3], self.scale or (), strict=True))

    def ratio(self, x: Shape, axis: int) -> float:
        """New pixels for each old one."""
        return int(self.new_size(x)[axis - 1]) / int(x[axis])

    def positions(self, x: Shape, axis: int) -> Array:
        """Where each new pixel lies in the old image. An exact one is a quotient of integers, which keeps ties."""
        old, new = int(x[axis]), int(self.new_size(x)[axis - 1])
        if self.arithmetic != "exact":
            return self._stepped_positions(old, new)
        index = np.arange(new, dtype=np.float64)
        if self.coordinates == "half_pixel":
            return ((2 * index + 1) * old - new) / (2 * new)
        return index * old / new if self.coordinates == "asymmetric" else index * (old - 1) / max(new - 1, 1)

    def _stepped_positions(self, old: int, new: int) -> Array:
        index, is_centred = np.arange(new), self.coordinates == "half_pixel"
        if self.coordinates == "align_corners" and new > 1:
            old, new = old - 1, new - 1
        if self.arithmetic == "16-bit":
            step = (1024 * old + new // 2) // new
            return (index * step + (step // 2 - 512 if is_centred else 0)) / 1024
        offset = np.float32(0.5 * is_centred)
        at: Array = (index.astype(np.float32) + offset) * (np.float32(old) / np.float32(new))
        if self.mode == "nearest":
            return np.floor(at.astype(np.float64) + 0.5 * (self.coordinates == "align_corners"))
        at = (at - offset).astype(np.float64)
        return np.rint(at * 2048) / 2048 if self.arithmetic == "8-bit" else at

    def rounding_along(self, x: Shape, axis: int) -> str:
        return "floor" if self.coordinates == "asymmetric" else "round_prefer_ceil"

    def _check_room(self, x: Shape, axis: int, taps: int) -> None:
        limits.check_room(int(self.new_size(x)[axis - 1]) * taps * _BYTES_PER_TAP, "the table of its pixels")

    def samples(self, x: Shape, axis: int) -> tuple[Array, Array, Array]:
        """For each new position along an axis: the two old ones around it, and the weight of the second."""
        self._check_room(x, axis, 1)
        at = self.positions(x, axis)
        if self.mode == "nearest":
            at = _ROUNDINGS[self.rounding_along(x, axis)](at)
        at = np.minimum(np.maximum(at, 0), int(x[axis]) - 1)
        first = at.astype(np.int64)
        return first, first + (at > first), at - first

    def taps(self, x: Shape, axis: int) -> tuple[Array, Array]:
        """For each new position along an axis: a row of old ones, and a row of their weights."""
        narrowing = min(self.ratio(x, axis), 1.0) if self.antialias else 1.0
        reach = math.ceil((2 if self.mode == "bicubic" else 1) / narrowing)
        self._check_room(x, axis, 2 * reach)
        at, last = self.positions(x, axis)[:, None], int(x[axis]) - 1
        old = np.floor(at).astype(np.int64) + np.arange(1 - reach, 1 + reach)
        distance = np.abs(old - at) * narrowing
        if self.mode == "bicubic":
            far = cubic_far(distance, self.cubic_a) * (distance < 2)
            weights = np.where(distance <= 1, cubic_near(distance, self.cubic_a), far)
        else:
            weights = np.maximum(1 - distance, 0)
        if self.exclude_outside:
            weights *= (old >= 0) & (old <= last)
        totals = weights.sum(1, keepdims=True)
        return np.clip(old, 0, last), weights / np.where(totals == 0, 1, totals)

    def evaluate(self, x: Array) -> Array:
        shape = x.shape
        for axis in (2, 1):
            column = (-1, *[1] * (3 - axis))
            if self.is_filter:
                old, weights = self.taps(shape, axis)
                terms = (x.take(at, axis) * weight.reshape(column) for at, weight in zip(old.T, weights.T, strict=True))
                x = sum(terms, np.zeros(()))
                continue
            first, second, weight = self.samples(shape, axis)
            a = x.take(first, axis)
            x = a if self.mode == "nearest" else a + (x.take(second, axis) - a) * weight.astype(x.dtype).reshape(column)
        return x

    def decoding(self, x: TensorType, result: TensorType) -> tuple[float, float]:
        """What to subtract from a stored integer, and then to multiply it by, to have it in steps of the result."""
        assert x.quantization and result.quantization
        ratio = float(np.float32(x.quantization.scale)) / float(np.float32(result.quantization.scale))
        return x.quantization.zero_point - _UPWARD_NUDGE * (self.arithmetic == "8-bit"), min(ratio, _LARGEST_RATIO)

    def reference(
        self, arrays: Sequence[Array], inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> list[Array]:
        """Quantized pixels are blended in float32 steps of the result, operation for operation as by the kernels."""
        (result,) = outputs
        if self.is_filter or not (result.quantization and integer_sums.sums_integers(inputs[0])):
            return super().reference(arrays, inputs, outputs)
        offset, factor = map(np.float32, self.decoding(inputs[0], result))
        steps = self.evaluate((arrays[0].astype(np.float32) - offset) * factor).astype(np.float64)
        whole = round_to_integer(steps, half_away=self.arithmetic == "16-bit")
        return [saturate(whole + result.quantization.zero_point, result.dtype)]


class ScaledResize(Resize):
    """A resize whose positions come from a float32 scale, in float32 arithmetic, which decides ties.

    The scale is the given one rather than new / old. An axis with a scale of 1 stays as it is.
    """

    op = "scaled_resize"
    coordinates: str = attribute(checks.one_of(*_POSITIONS))
    rounding: str = attribute(checks.one_of(*_ROUNDINGS, "outward"), "round_prefer_floor")
    """Of the nearest neighbour. "outward" is "ceil" along an axis that shrinks, and otherwise "floor"."""
    fit: str | None = attribute(checks.optional(checks.one_of(*_FITS)), None)
    """If set, `size` is a box, and both axes take the least or the greatest of the scales that reach it."""
    batch: int | None = attribute(checks.optional(checks.integer), None)
    channels: int | None = attribute(checks.optional(checks.integer), None)
    """The sizes that the other two axes were asked to have, which must be their own."""

    def new_size(self, x: Shape) -> Shape:
        if any(wanted is not None and wanted != own for wanted, own in ((self.batch, x[0]), (self.channels, x[3]))):
            raise InvalidParameterError(f"cannot give {x} a batch of {self.batch} and {self.channels} channels")
        if self.size and self.fit:
            return tuple(computed(_fitted, old, self.fit, *x[1:3], *self.size) for old in x[1:3])
        return self.size or tuple(map(scaled_in_float32, x[1:3], self.scale or ()))

    def ratio(self, x: Shape, axis: int) -> float:
        if self.size and self.fit:
            return float(_fitting_scale(self.fit, *map(int, (*x[1:3], *self.size))))
        return self.scale[axis - 1] if self.scale else super().ratio(x, axis)

    def positions(self, x: Shape, axis: int) -> Array:
        index = np.arange(int(self.new_size(x)[axis - 1]), dtype=np.float32)
        old, new, scale = map(np.float32, (int(x[axis]), len(index), self.ratio(x, axis)))
        return (index if scale == 1 else _POSITIONS[self.coordinates](index, old, new, scale)).astype(np.float64)

    def rounding_along(self, x: Shape, axis: int) -> str:
        return self.rounding if self.rounding != "outward" else "ceil" if self.ratio(x, axis) < 1 else "floor"


@size_function("scaled")
def _scaled(size: int, scale: float) -> int:
    return int(size * scale)


def scaled_in_float32(size: int, scale: float) -> int:
    """A whole scale keeps a symbolic size a plain product."""
    return size * int(scale) if scale == int(scale) else computed(_float32_product, size, scale)


@size_function("scaled_in_float32")
def _float32_product(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale))


def _fitting_scale(fit: str, height: int, width: int, box_height: int, box_width: int) -> Any:
    return np.float32(_FITS[fit](box_height / max(height, 1), box_width / max(width, 1)))


@size_function("fitted")
def _fitted(size: int, fit: str, *sizes: int) -> int:
    return math.floor(float(np.float32(size) * _fitting_scale(fit, *sizes)) + 0.5)


def resize(
    x: Operand,
    size: PairLike | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    coordinates: str = "half_pixel",
    antialias: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Resize an NHWC image to `size` (height, width), or to its own size times `scale`, rounded down.

    `mode` is "bilinear", "nearest" or "bicubic" (Keys' cubic with a = -0.75). `coordinates` says where new pixel i
    lies in the old image: "half_pixel" at (i + 0.5) * old / new - 0.5, "align_corners" at i * (old - 1) / (new - 1),
    and the legacy "asymmetric" at i * old / new. The nearest neighbour rounds halves up, except that "asymmetric"
    rounds down. With `antialias`, the filter of an axis that shrinks is widened by old / new.
    """
    return apply(Resize.of(size, scale, mode, coordinates, antialias), [x], options)
