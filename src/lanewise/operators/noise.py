"""Random numbers, from the counter-based generator Threefry-4x32-20.

It is that of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", and only adds, rotates and XORs 32-bit
words. The key is the seed and the run's number. The counter is a block's index and the count of the node's earlier
draws in this run. Each of those has two words, the low one first. A block's four words make four consecutive elements,
or two of float64, so an element depends on neither the shape, the threads nor the width of a vector.
"""

from __future__ import annotations

import math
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
from lanewise.plan import draws

_ROUNDS = 20
_ROTATIONS = (10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)
_KEY_PARITY = 0x1BD11BDA
_UNIFORM_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}
"""The random bits of a uniform number: as many as the type holds, so that no fraction rounds up to 1."""


def threefry(counter: Sequence[Any], key: Sequence[Any]) -> list[Any]:
    """Four random words from a counter and a key of four words each. All are uint32: NumPy's arrays, or a kernel's
    values."""
    schedule = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ _KEY_PARITY]
    x = [word + part for word, part in zip(counter, key, strict=True)]
    for number in range(_ROUNDS):
        for a, b, bits in zip((0, 2), (3, 1) if number % 2 else (1, 3), _ROTATIONS[number % 8], strict=True):
            x[a] = x[a] + x[b]
            x[b] = (x[b] << bits | x[b] >> 32 - bits) ^ x[a]
        if number % 4 == 3:
            injection = number // 4 + 1
            x = [word + schedule[(injection + at) % 5] for at, word in enumerate(x)]
            x[3] = x[3] + injection
    return x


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

    @property
    def fraction_bits(self) -> int:
        """How many of an element's random bits, from the highest, make its fraction in [0, 1)."""
        if self.dtype == "float64":
            return 52
        return 32 if self.distribution == "normal" else _UNIFORM_BITS[self.dtype.name]

    def start(self, compile: Compile) -> Function:
        node = object()

        def run(arrays: Sequence[Array]) -> list[Array]:
            check_room(48 * arrays[0].size, "the random numbers")
            _, number, counts = draws.current_run.get()
            seed = draws.fresh_seed() if self.seed is None else self.seed
            result = self.draw(arrays[0].size, seed, number, counts[node])
            counts[node] += 1
            return [result.reshape(arrays[0].shape)]

        return run

    def draw(self, size: int, seed: int, run: int, count: int) -> Array:
        """The first elements of a stream. Normal ones come in pairs, by Box and Muller's transform."""
        width = 64 if self.dtype == "float64" else 32
        blocks = np.arange(-(-size * width // 128), dtype=np.int64)
        key = _halves(np.array([seed], np.int64), np.array([run], np.int64))
        words = np.stack(threefry(_halves(blocks, np.array([count], np.int64)), key), axis=1).ravel()
        real = (words.view(f"uint{width}") >> width - self.fraction_bits) * 2.0**-self.fraction_bits
        if self.distribution == "normal":
            radius, angle = np.sqrt(-2 * np.log(1 - real[::2])), 2 * math.pi * (real[1::2] - 0.5)
            real[::2], real[1::2] = radius * np.cos(angle), radius * np.sin(angle)
        with np.errstate(over="ignore"):
            result: Array = (self.offset + self.scale * real[:size]).astype(f"float{width}").astype(self.dtype.numpy)
        return result


def _halves(*numbers: Array) -> list[Array]:
    return [(number >> shift).astype(np.uint32) for number in numbers for shift in (0, 32)]
