"""Random numbers. NumPy draws them afresh in each run, between the native segments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array, DType, as_dtype
from lanewise.graph.operation import ControlFlow, Function, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.limits import check_room
from lanewise.operators import checks
from lanewise.operators.control_flow import Compile


class Noise(ControlFlow):
    """`offset + scale * draw`, in the input's shape. It counts as control flow so that nothing folds or merges it.

    With a `seed`, every runtime goes through the same series of results.
    """

    op = "noise"
    distribution: str = attribute(checks.one_of("normal", "uniform"))
    offset: float = attribute(checks.finite)
    scale: float = attribute(checks.finite)
    dtype: DType = attribute(lambda _, given: as_dtype(given))
    seed: int | None = attribute(checks.optional(checks.at_least(0)))

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if not self.dtype.is_float:
            raise InvalidParameterError(f"draws floats, not {self.dtype}")
        return [TensorType(self.dtype)]

    def shapes(self, x: Shape | None, symbols: Sequence[Any] = ()) -> list[Any]:
        return [x]

    def start(self, compile: Compile) -> Function:
        seeded = None if self.seed is None else np.random.default_rng(self.seed)

        def run(arrays: Sequence[Array]) -> list[Array]:
            check_room(16 * arrays[0].size, "the random numbers")
            generator = seeded or np.random.default_rng()  # one that was kept would repeat itself after a fork
            draw = generator.standard_normal if self.distribution == "normal" else generator.random
            with np.errstate(over="ignore"):
                return [np.asarray(self.offset + self.scale * draw(arrays[0].shape)).astype(self.dtype.numpy)]

        return run
