"""The inner loop of every dense product: a tile of pixels by one panel of packed weights, summed in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import NamedTuple

from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.simd.dots import NIBBLE_DEPTH, interleave_sums, separate_sums
from lanewise.simd.kernel import Kernel, Variable
from lanewise.simd.memory import CACHE_LINE, Pointer, Span
from lanewise.simd.targets import Target
from lanewise.simd.types import f32, i16
from lanewise.simd.values import Size, Value

_MOST_LINES = 4


class Prefetch(NamedTuple):
    start: Pointer
    cursor: Variable
    step: Size
    """Elements to advance for each row of weights."""
    reach: int = 0
    """Elements to fetch for each row where only the run knows the `step`. At least a cache line is fetched."""

    def advance(self, rows: int) -> None:
        line = CACHE_LINE // self.start.type.size
        fetched = (self.step if isinstance(self.step, int) else self.reach) * rows
        for offset in range(0, min(max(fetched, 1), _MOST_LINES * line), line):
            (self.start + self.cursor.value + offset).prefetch(level=2)
        self.cursor.value += self.step * rows


class Panel(NamedTuple):
    """One block of one panel, or of a few panels that are `spacing` output channels apart."""

    column: Size
    pitch: int
    vectors: list[Span]
    first_run: Size
    rows: Pointer
    ahead: Prefetch | None
    total_rows: Size = 0
    """Of each panel, if there are several."""
    spacing: Size = 0

    def locate(self, vector: Span, rows: Size = 1) -> Span:
        """Where a vector of the sums has its first terms, in an array with so many `rows` for each panel."""
        panel, within = vector.start // self.pitch, vector.start % self.pitch
        return vector._replace(start=self.spacing * rows * panel + within if panel else within)


def accumulate(
    k: Kernel,
    arithmetic: Arithmetic,
    panel: Panel,
    sums: Sequence[Sequence[Variable]],
    inputs: Sequence[Pointer],
    rows: Pointer,
    length: Size,
    zeros: Sequence[Value] | None = None,
) -> None:
    """Add `length` inputs of each pixel, times their rows of weights, to a tile that stays in registers.

    `zeros` has a zero point for each vector, if the weights need one taken from them.
    """
    together = arithmetic.steps_per_load(k.target)
    chunk = _chunk_length(k.target, arithmetic, len(sums) * len(panel.vectors))
    if not isinstance(length, int):  # a row at a time; weights that are packed during a run have one step to a row
        chunk, length = arithmetic.row, (length + (arithmetic.row - 1)) // arithmetic.row * arithmetic.row
    packed = list(zip((panel.locate(v, panel.total_rows) for v in panel.vectors), zeros or repeat(None), strict=False))
    one_row_in_blocks = len(sums) == 1 and arithmetic.inputs is i16 and arithmetic.totals is f32
    with _grouped(k, arithmetic.pixels, inputs, sums) as groups:
        for index, count in _chunks(k, length, chunk, unroll=4 if one_row_in_blocks else 1):
            chunk_rows = rows + index * (chunk // arithmetic.row * panel.pitch)
            if panel.ahead:
                panel.ahead.advance(-(-count // arithmetic.row))
            loaded: list[list[Value]] = [[] for _ in groups]
            for offset in range(0, count, arithmetic.step):
                k.keep_order()
                row, step = divmod(offset // arithmetic.step, arithmetic.row // arithmetic.step)
                weights = [arithmetic.load_weights(chunk_rows + row * panel.pitch, v, step, zero) for v, zero in packed]
                ahead = together if offset + (together - 1) * arithmetic.step < count else 1
                for waiting, (pixels, totals) in zip(loaded, groups, strict=True):
                    starts = [pixel + index * chunk + offset for pixel in pixels]
                    waiting += () if waiting else arithmetic.load_inputs(starts, ahead, panel.vectors[0].lanes)
                    x = waiting.pop(0)
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = arithmetic.multiply_add(total.value, x, weight)


def _chunk_length(target: Target, arithmetic: Arithmetic, sums: int) -> int:
    """The inputs that one turn of the inner loop takes from each pixel, for a tile of so many vectors."""
    if arithmetic.has_nibbles and arithmetic.inputs is not f32:
        return NIBBLE_DEPTH
    together = arithmetic.steps_per_load(target)
    crowded = sums * arithmetic.step > min(target.registers - 1, 16)
    steps = together if together > 1 else 2 if crowded or not target.fma else 4  # products need registers too
    return max(steps * arithmetic.step, arithmetic.row)


@contextmanager
def _grouped(
    k: Kernel, size: int, pixels: Sequence[Pointer], sums: Sequence[Sequence[Variable]]
) -> Iterator[list[tuple[Sequence[Pointer], Sequence[Variable]]]]:
    """The pixels that each step takes together, with their sums. The last pixel fills up the last group."""
    if size == 1:
        yield [([pixel], row) for pixel, row in zip(pixels, sums, strict=True)]
        return
    members = [[min(n, len(sums) - 1) for n in range(first, first + size)] for first in range(0, len(sums), size)]
    joint = [
        [k.variable(interleave_sums([sums[n][vector].value for n in group])) for vector in range(len(sums[0]))]
        for group in members
    ]
    yield [([pixels[n] for n in group], totals) for group, totals in zip(members, joint, strict=True)]
    for group, totals in zip(members, joint, strict=True):
        for vector, total in enumerate(totals):
            for n, own in zip(group, separate_sums(total.value, size), strict=True):
                sums[n][vector].value = own


def _chunks(k: Kernel, length: Size, size: int, unroll: int) -> Iterator[tuple[Size, int]]:
    """The number and the length of each chunk."""
    yield from ((index, size) for index in k.loop(0, length // size, unroll=unroll))
    if isinstance(length, int) and length % size:
        yield length // size, length % size
