"""Operators with no inputs, whose values follow from shapes alone and are worked out once for each."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lanewise import limits
from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType
from lanewise.graph.operation import Movement, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.graph.unported import computed, is_size, size_function
from lanewise.operators import checks


class Source(Movement):
    dtype: DType = attribute(checks.dtype)

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        return [TensorType(self.dtype)]


class Sizes(Source):
    """Sizes as a tensor of this `shape`."""

    op = "sizes"
    sizes: tuple[int, ...] = attribute(checks.integers)
    shape: Shape = attribute(checks.integers)

    def shapes(self) -> list[Shape]:
        if any(size < 0 for size in self.shape) or math.prod(self.shape) != len(self.sizes):
            raise InvalidParameterError(f"{len(self.sizes)} sizes cannot have the shape {self.shape}")
        return [self.shape]

    def evaluate(self) -> Array:
        return np.array(list(map(int, self.sizes)), np.int64).astype(self.dtype.numpy).reshape(self.shape)


class Arange(Source):
    op = "arange"
    start: int = attribute(checks.integer)
    stop: int = attribute(checks.integer)
    step: int = attribute(checks.integer)

    def shapes(self) -> list[Shape]:
        if self.step == 0:
            raise InvalidParameterError("the step must not be 0")
        plain = self.start == 0 and self.step == 1 and is_size(self.stop)
        return [(self.stop if plain else computed(_count, self.start, self.stop, self.step),)]

    def evaluate(self) -> Array:
        limits.check_room(8 * int(self.shapes()[0][0]), "the range")
        return np.arange(int(self.start), int(self.stop), int(self.step), dtype=np.int64).astype(self.dtype.numpy)


@size_function("range_count")
def _count(start: int, stop: int, step: int) -> int:
    return max(-((start - stop) // step), 0) if step else 0
