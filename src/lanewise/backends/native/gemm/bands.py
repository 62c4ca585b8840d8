"""One step of the product kernel: cutting a convolution into bands and tiles, and listing where its inputs lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.groups import cycles_per_vector, is_long
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.gemm.kernel import Panels, Pixels, Product, product
from lanewise.backends.native.gemm.panels import Packed, most_pixels
from lanewise.backends.native.gemm.staging import Staging
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed, larger, round_up, smaller
from lanewise.graph.unported import derived
from lanewise.operators.windows import WindowAxis
from lanewise.simd.memory import CACHE_LINE, Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

_BAND_BYTES = 16 << 10, 384 << 10
"""A band's inputs are as large as the weights, which are read once for each band, within these bounds."""
_PREFETCHED_BYTES = 32 << 10
_CACHED_MODEL_BYTES = 512 << 10
_GATHERED_PIXELS = 8
"""The most pixels of a tile that each need an address register."""


class Geometry(NamedTuple):
    """A convolution of `batch` images whose pixels are `pitch` apart."""

    source: Pointer
    pitch: int
    batch: int
    down: WindowAxis
    across: WindowAxis
    padded: bool = False
    landing: tuple[int, int, int] | None = None
    """If the results are not dense: the rows of the expression from one image, line and pixel to the next."""
    pairings: Pointer | None = None
    matrices_are_lines: bool = False

    @classmethod
    def of_matrices(cls, source: Pointer, pitch: int, rows: int, batch: int = 1) -> Geometry:
        """Matrices, as images that are one pixel wide."""
        return cls(source, pitch, batch, WindowAxis(rows, 1, 1, 1, 0, rows), WindowAxis(1, 1, 1, 1, 0, 1))

    @property
    def overhangs(self) -> bool:
        """Whether a window reaches past the image, at the sizes in hand."""
        return any(along.before or along.reach > along.size for along in (self.down, self.across))

    @property
    def is_pointwise(self) -> bool:
        return not self.padded and all(along.taps == along.stride == 1 for along in (self.down, self.across))

    @property
    def is_matrix(self) -> bool:
        return is_fixed(*self.across) and self.across.size == self.across.outputs == 1 and self.is_pointwise


def add_product(
    steps: Steps, geometry: Geometry, packed: Packed, expression: Expression, in_place: Sequence[tuple[Buffer, Buffer]]
) -> None:
    source, pitch, batch, down, across = geometry[:5]
    outputs, channels, width, inputs = packed.shape[0], packed.shape[3], across.outputs, packed.inputs.type
    if 0 in (batch, down.outputs, width, outputs):
        return
    staged = geometry.padded or not _is_ready(source, packed) or (pitch != channels and packed.shape[2] > 1)
    apart = channels if staged else pitch
    line_stride = (across.reach if staged else across.size) * apart
    panels, evenly = _panels(steps.target, packed, width, geometry.is_matrix or steps.by_lines)
    line_bytes = max(int(line_stride) * down.stride * inputs.size, int(width) * packed.panel, 1)
    most_lines = min(max(packed.size, _BAND_BYTES[0]), _BAND_BYTES[1]) // line_bytes
    lines = _band_lines(steps.threads, geometry, panels, max(int(most_lines), down.extent // down.stride))
    if steps.by_lines:
        lines = down.outputs if geometry.matrices_are_lines else 1
    lines = derived(lines, *packed.shape)
    bands = derived(ceil_divide(int(down.outputs), int(lines)), lines)

    def listed(line_step: int, step: int) -> Pointer:
        limits.check_room(int(lines) * int(width) * 8, "a table")
        return steps.table(np.add.outer(np.arange(lines) * int(line_step), np.arange(width) * int(step)))

    # The bytes to spare are for the step that reaches past the last value.
    staged_bytes = (
        round_up(((lines - 1) * down.stride + down.extent) * line_stride * inputs.size + 8, CACHE_LINE) * staged
    )
    limits.check_room(int(staged_bytes), "the padded input")  # before the tables, whose offsets lie within it
    step, source_line = apart * across.stride, across.size * pitch
    starts = None if geometry.is_matrix or steps.by_lines else listed(line_stride * down.stride, step)
    writes = Pixels(down.outputs * width, width, 1)
    if geometry.landing:
        writes = Pixels(*geometry.landing, listed(*geometry.landing[1:]), evenly and not geometry.is_matrix)
    depth, fixed = packed.weights.depth, is_fixed(lines)
    stays_cached = steps.by_lines or steps.constants.rough_size < _CACHED_MODEL_BYTES
    tree = Product(
        source=source + int(larger(-across.before, 0)) * pitch,
        staging=_staging(geometry, packed) if staged else None,
        reads=Pixels(down.size * source_line, source_line * (1 if staged else down.stride), step, starts, evenly),
        writes=writes,
        pairings=geometry.pairings,
        bands=Cut(down.outputs, lines, bands),
        width=width,
        band_pixels=(lines * width, ((down.outputs - 1) % lines + 1) * width) if fixed else (),
        weights=packed.weights._replace(
            depth=depth._replace(offsets=_run_offsets(steps, geometry, packed, line_stride))
        ),
        panels=panels,
        partial_sums=staged_bytes if depth.blocks > 1 else 0,
        prefetch=is_fixed(*packed.shape) and packed.size >= _PREFETCHED_BYTES and not stays_cached,
        expression=expression,
        long_expression=is_long(expression),
    )
    vectors = int(batch) * int(down.outputs) * int(width) * ceil_divide(outputs, steps.target.lanes(f32))
    steps.add(
        product,
        tree,
        tasks=batch * bands * _count(panels),
        cycles=vectors * (math.prod(packed.shape[1:]) / 2 + cycles_per_vector(expression)) + packed.size / 8,
        scratch_bytes=staged_bytes + (depth.blocks > 1) * lines * width * packed.panel * 4,
        in_place=in_place,
    )


def _is_ready(source: Pointer, packed: Packed) -> bool:
    """Whether the steps can read the source as it is, and stay within its runs."""
    inputs, length = packed.inputs, packed.weights.depth.length
    whole_steps = isinstance(length, int) and is_fixed(length) and length % packed.weights.arithmetic.step == 0
    return source.type is inputs.type and (inputs.type is f32 or (inputs.type.size == 1 and whole_steps))


def _staging(geometry: Geometry, packed: Packed) -> Staging:
    down, across, inputs = geometry.down, geometry.across, packed.inputs
    left = smaller(larger(across.before, 0), across.reach)
    copied = larger(smaller(across.size - larger(-across.before, 0), across.reach - left), 0)
    columns = left, copied, across.reach - left - copied
    centre, border = (0, 0) if inputs.type is f32 else (passed(inputs.centre), passed(inputs.zero))
    pitch = None if geometry.pitch == packed.shape[3] else geometry.pitch
    lines = down.size, down.before, down.stride, down.extent
    return Staging(*lines, packed.shape[3], pitch, *columns, centre, border, geometry.is_matrix)


def _run_offsets(steps: Steps, geometry: Geometry, packed: Packed, line_stride: int) -> Pointer | None:
    (_, height, width, channels), depth = packed.shape, packed.weights.depth
    if depth.blocks * depth.runs <= 1:
        return None
    columns, run = (1, width * channels) if packed.joined else (width, channels)
    line, column = geometry.down.dilation * int(line_stride), geometry.across.dilation * channels
    places = itertools.product(
        range(height), range(columns), range(0, run, height * columns * run // (depth.blocks * depth.runs))
    )
    return steps.table([y * line + x * column + piece for y, x, piece in places])


def _panels(target: Target, packed: Packed, width: int, one_line: bool) -> tuple[tuple[Panels, ...], bool]:
    """The kinds of panel, and whether their tiles divide a line."""
    if not is_fixed(outputs := packed.shape[0]):
        tile = most_pixels(packed.panel, packed.weights.arithmetic, target)
        return (Panels(ceil_divide(outputs, packed.panel), packed.panel, tile, outputs),), True
    whole, rest = divmod(packed.shape[0], packed.panel)
    kinds = [
        Panels(number, columns, most_pixels(columns, packed.weights.arithmetic, target))
        for number, columns in ((whole, packed.panel), (1, rest))
        if number * columns
    ]
    if one_line:
        return tuple(kinds), True
    if is_fixed(width):
        dividing = [kind._replace(tile=max(n for n in range(1, kind.tile + 1) if width % n == 0)) for kind in kinds]
        if all(new.tile >= min(old.tile, _GATHERED_PIXELS) for new, old in zip(dividing, kinds, strict=True)):
            return tuple(dividing), True
    return tuple(kind._replace(tile=min(kind.tile, _GATHERED_PIXELS)) for kind in kinds), False


def _count(panels: tuple[Panels, ...]) -> int:
    return sum(kind.number for kind in panels if isinstance(kind.number, int))


def _band_lines(threads: int, geometry: Geometry, panels: tuple[Panels, ...], most: int) -> int:
    """Equal bands, of whole tiles where possible, and enough of them to share among the threads."""
    lines, width, tile = int(geometry.down.outputs), int(geometry.across.outputs), panels[0].tile
    count = ceil_divide(lines, max(most, 1))
    if threads > 1:
        # The size of a band may be baked in, so a batch that varies has no say in it.
        others = (geometry.batch if is_fixed(geometry.batch) else 1) * _count(panels)
        count = max(count, min(ceil_divide(4 * threads, others), lines * width // (4 * tile)))
        count = round_up(count, threads) if count > 1 else 1
    block, unit = ceil_divide(lines, count), tile // math.gcd(tile, width)
    block = round_up(block, unit) if block >= unit or width == 1 else block
    return derived(min(block, lines), geometry.down.outputs, geometry.across.outputs)
