"""One step of the GEMM kernel: cutting a convolution into bands and tiles, and listing where its inputs lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.buffers import Buffer
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.groups import cycles_per_vector, is_long
from lanewise.backends.native.elementwise.nests import Cut
from lanewise.backends.native.gemm.arithmetic import Arithmetic
from lanewise.backends.native.gemm.clipping import Clipping, reserve_parts, run_pitch
from lanewise.backends.native.gemm.geometry import Geometry
from lanewise.backends.native.gemm.kernel import MOST_STREAMS, GemmArgs, Panels, Pixels, gemm
from lanewise.backends.native.gemm.panels import Packed, most_pixels
from lanewise.backends.native.gemm.staging import Staging
from lanewise.backends.native.scratch import Scratch
from lanewise.backends.native.steps import Steps
from lanewise.errors import OutOfMemoryError
from lanewise.graph.dims import (
    Size,
    ceil_divide,
    is_fixed,
    is_one,
    larger,
    possibly,
    round_up,
    same,
    select,
    smaller,
    surely,
)
from lanewise.graph.guards import require
from lanewise.graph.inference import MEMORY_LIMIT
from lanewise.graph.shapes import as_ints
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import f32, i64

_BAND_BYTES = 16 << 10, 384 << 10
"""A band's inputs are as large as the weights, which are read once for each band, within these bounds."""
_LEAST_BAND_PIXELS = 48
"""With fewer, a deep product would wait for its weights. It is quicker to read its inputs from the third cache."""
_PREFETCHED_BYTES = 32 << 10
_CACHED_MODEL_BYTES = 512 << 10
_EXPANDING_ROWS = 16
"""From so many rows of floats on, a panel of nibbles is converted once and not by each tile."""
_GATHERED_PIXELS = 8
"""The most pixels of a tile that each need an address register."""
_BUSY_SUMS = 8
"""A tile of so many vectors hides the latency of float multiply-adds. One of fewer takes as long."""
_MANY_TILES = 32
"""Beside so many, one low tile does not matter."""
_SHALLOW = 128
"""Up to this depth, a tile of just `_BUSY_SUMS` is the quickest: its stores overlap with the next tile's work."""
_SPARE_BYTES = 8
"""After a staged band, for the step that reaches past the last value."""


def add_gemm(
    steps: Steps, geometry: Geometry, packed: Packed, expression: Expression, in_place: Sequence[tuple[Buffer, Buffer]]
) -> None:
    """Add the step that convolves `geometry` with `packed`."""
    has_real_nibbles = packed.weights.arithmetic.has_nibbles and packed.inputs.type is f32
    for expands in steps.choose(has_real_nibbles and geometry.down.outputs >= _EXPANDING_ROWS):
        _add_step(steps, geometry, packed, expression, in_place, expands)


def _add_step(
    steps: Steps,
    geometry: Geometry,
    packed: Packed,
    expression: Expression,
    in_place: Sequence[tuple[Buffer, Buffer]],
    expands: bool,
) -> None:
    outputs, _, window_width, channels = packed.shape
    if any(same(size, 0) for size in (geometry.batch, geometry.down.outputs, geometry.across.outputs, outputs)):
        return
    column_step = geometry.across.dilation * channels
    if geometry.is_one_line and not steps.by_lines:
        geometry = geometry.upright()
    source, pitch, batch, down, across = geometry[:5]
    width, inputs, depth = across.outputs, packed.inputs.type, packed.weights.depth
    staged = (
        geometry.padded or not _is_ready(source, packed) or (not same(pitch, channels) and surely(window_width > 1))
    )
    clips = packed.inputs.weight_zero is not None
    apart = channels if staged else pitch
    line_stride = (larger(across.reach, 0) if staged else across.size) * apart
    arithmetic = (packed.weights.expanded if expands else packed.weights).arithmetic
    panels, evenly = _panels(steps.target, packed, arithmetic, width, geometry.is_column or steps.by_lines or clips)
    lines, most_lines = _band_lines(steps, geometry, packed, panels, line_stride)
    bands = Cut(down.outputs, lines, ceil_divide(down.outputs, lines))

    scratch = Scratch()
    partial_sums = scratch.reserve(
        larger(most_lines * width, MOST_STREAMS) * packed.panel * (depth.blocks > 1 or clips or is_long(expression)),
        arithmetic.totals or arithmetic.sums,
    )
    expanded = scratch.reserve(channels * packed.panel) if expands else None
    staged_lines = larger((smaller(most_lines, down.outputs) - 1) * down.stride + down.extent, 0)
    staged_part = scratch.reserve(staged_lines * line_stride + _SPARE_BYTES // inputs.size if staged else 0, inputs)
    row = _clipped_row(packed, steps.target)
    clipping_parts = reserve_parts(scratch, most_lines * width, row) if clips else ()
    _require_room(scratch.nbytes, "the padded input")  # before the tables, whose offsets lie within it

    source_line = across.size * pitch
    reads = Pixels(down.size * source_line, source_line * (1 if staged else down.stride), apart * across.stride)
    writes = Pixels(*geometry.landing) if geometry.landing else Pixels(down.outputs * width, width, 1)
    if geometry.is_column:
        reads, writes = reads._replace(step=line_stride * down.stride), writes._replace(step=writes.line_stride)
    elif not steps.by_lines:
        reads = reads._replace(
            starts=_starts(steps, lines, width, line_stride * down.stride, reads.step), evenly=evenly
        )
        if geometry.landing:
            writes = writes._replace(starts=_starts(steps, lines, width, *geometry.landing[1:]), evenly=evenly)

    offsets = _run_offsets(steps, packed, down.dilation * line_stride, column_step)
    clipping = None
    if (weight_zero := packed.inputs.weight_zero) is not None:
        clipping = Clipping(
            passed(packed.inputs.pivot), passed(weight_zero), row // depth.runs, offsets, *clipping_parts
        )
        offsets = offsets and steps.table(range(0, row, row // depth.runs))
    stays_cached = steps.by_lines or steps.constants.rough_size < _CACHED_MODEL_BYTES
    rows_vary = geometry.is_column and not is_fixed(down.outputs)
    band_pixels = None if rows_vary else _band_pixels(bands, width)
    args = GemmArgs(
        source=source + larger(-across.before, 0) * pitch,
        staging=_staging(geometry, packed) if staged else None,
        reads=reads,
        writes=writes,
        batch_axes=geometry.batch_axes,
        bands=bands,
        width=width,
        may_have_one_row=geometry.is_column and possibly(down.outputs == 1) and not (expands or clips),
        rows_vary=rows_vary,
        weights=packed.weights._replace(depth=depth._replace(offsets=offsets)),
        panels=tuple(_with_heights(kind, band_pixels, arithmetic, steps.target) for kind in panels),
        staged=staged_part,
        partial_sums=partial_sums,
        expanded=expanded,
        clipping=clipping,
        prefetch=is_fixed(*packed.shape) and surely(packed.size >= _PREFETCHED_BYTES) and not stays_cached,
        expression=expression,
        long_expression=is_long(expression),
    )
    vectors = batch * down.outputs * width * ceil_divide(outputs, steps.target.lanes(f32))
    steps.add(
        gemm,
        args,
        tasks=batch * bands.blocks * _count(panels) * smaller(width, 1),
        cycles=vectors * (math.prod(packed.shape[1:]) // 2 + cycles_per_vector(expression)) + packed.size // 8,
        scratch_bytes=scratch.nbytes,
        in_place=in_place,
    )


def _require_room(size: Size, what: str) -> None:
    if isinstance(size, int):
        limits.check_room(size, what)
    else:
        require(size <= MEMORY_LIMIT, f"{what} would take {size:,} bytes, more than there is", OutOfMemoryError)


def _is_ready(source: Pointer, packed: Packed) -> bool:
    """Whether the steps can read the source as it is, and stay within its runs."""
    inputs, whole_steps = packed.inputs, surely(packed.weights.depth.length % packed.weights.arithmetic.step == 0)
    if inputs.weight_zero is not None:
        return True
    return source.type is inputs.type and (inputs.type is f32 or (inputs.type.size == 1 and whole_steps))


def _clipped_row(packed: Packed, target: Target) -> int:
    """The bytes of each pixel in the matrix that `clipping` makes, if it does."""
    depth = packed.weights.depth
    return 0 if packed.inputs.weight_zero is None else depth.runs * run_pitch(depth.length, target)


def _staging(geometry: Geometry, packed: Packed) -> Staging:
    down, across, inputs, channels = geometry.down, geometry.across, packed.inputs, packed.shape[3]
    left = smaller(larger(across.before, 0), across.reach)
    copied = larger(smaller(across.size - larger(-across.before, 0), across.reach - left), 0)
    columns = left, copied, across.reach - left - copied
    centre, border = (0, 0) if inputs.type is f32 else (passed(inputs.centre), passed(inputs.zero))
    pitch = None if same(geometry.pitch, channels) else geometry.pitch
    lines = down.size, down.before, down.stride, down.extent
    return Staging(*lines, channels, pitch, *columns, centre, border, geometry.is_column, geometry.padded)


def _run_offsets(steps: Steps, packed: Packed, line_step: Size, column_step: Size) -> Pointer | None:
    """Where each run starts, given the steps from one tap of the window to the next."""
    count = packed.weights.depth.blocks * packed.weights.depth.runs
    if count <= 1:
        return None
    _, height, width, channels = as_ints(packed.shape)  # only constant weights have several runs
    columns, run = (1, width * channels) if packed.joined else (width, channels)
    places = itertools.product(range(height), range(columns), range(0, run, height * columns * run // count))
    return steps.table([y * line_step + x * column_step + piece for y, x, piece in places])


class _Starts(NamedTuple):
    table: Pointer
    width: Word
    line_step: Word
    step: Word


def _starts(steps: Steps, lines: Size, width: Size, line_step: Size, step: Size) -> Pointer:
    """A table of where each pixel of a band lies."""
    if is_fixed(lines, width, line_step, step):
        height, count, down, across = as_ints((lines, width, line_step, step))
        limits.check_room(height * count * i64.size, "a table")
        return steps.table(np.add.outer(np.arange(height) * down, np.arange(count) * across))

    def fill() -> Pointer:
        table = steps.temporary((lines, width), i64).pointer
        steps.add(
            list_pixels, _Starts(table, *map(passed, (width, line_step, step))), tasks=lines, cycles=lines * width
        )
        return table

    return steps.once((list_pixels, lines, width, line_step, step), fill)


def list_pixels(k: Kernel, work: Work, s: _Starts) -> None:
    """Fill the table of `_starts`. A task is one line."""
    for line in k.loop(work.first, work.stop):
        for pixel in k.loop(0, s.width):
            s.table[line * s.width + pixel] = line * s.line_step + pixel * s.step


def _band_pixels(bands: Cut, width: Size) -> tuple[int, ...]:
    """The pixels of a whole band and of the last, if they are fixed."""
    if not is_fixed(*bands, width):
        return ()
    return bands.block * width, ((bands.size - 1) % bands.block + 1) * width


def _with_heights(
    panels: Panels, band_pixels: tuple[int, ...] | None, arithmetic: Arithmetic, target: Target
) -> Panels:
    """Choose how bands of so many pixels, or of any number, are cut into tiles."""
    tile, vectors = panels.tile, ceil_divide(panels.columns, target.lanes(f32))
    has_latency = arithmetic == Arithmetic(f32)
    if band_pixels is None:
        if has_latency:
            return panels._replace(even_heights=tuple(range(tile, 0, -1)))
        return panels._replace(band_pixels=tuple(range(tile)))
    waits = any(
        0 < (count % tile) * vectors < _BUSY_SUMS and tile < count < _MANY_TILES * tile for count in band_pixels
    )
    if not (has_latency and waits):
        return panels._replace(band_pixels=band_pixels)
    means = [count / ceil_divide(count, tile) for count in band_pixels]
    return panels._replace(even_heights=tuple(sorted({*map(math.floor, means), *map(math.ceil, means)}, reverse=True)))


def _panels(
    target: Target, packed: Packed, arithmetic: Arithmetic, width: Size, one_line: bool
) -> tuple[tuple[Panels, ...], bool]:
    """The kinds of panel, and whether their tiles divide a line."""
    if not isinstance(outputs := packed.shape[0], int):
        tile = most_pixels(packed.panel, arithmetic, target)
        return (Panels(ceil_divide(outputs, packed.panel), packed.panel, tile, outputs),), True
    whole, rest = divmod(outputs, packed.panel)
    kinds = [
        Panels(number, columns, most_pixels(columns, arithmetic, target))
        for number, columns in ((whole, packed.panel), (1, rest))
        if number * columns
    ]
    if arithmetic == Arithmetic(f32) and target.registers < 32 and surely(math.prod(packed.shape[1:]) <= _SHALLOW):
        lows = (ceil_divide(_BUSY_SUMS, ceil_divide(kind.columns, target.lanes(f32))) for kind in kinds)
        kinds = [kind._replace(tile=min(kind.tile, low)) for kind, low in zip(kinds, lows, strict=True)]
    if one_line:
        return tuple(kinds), True
    if isinstance(width, int):
        dividing = [kind._replace(tile=max(n for n in range(1, kind.tile + 1) if width % n == 0)) for kind in kinds]
        if all(new.tile >= min(old.tile, _GATHERED_PIXELS) for new, old in zip(dividing, kinds, strict=True)):
            return tuple(dividing), True
    return tuple(kind._replace(tile=min(kind.tile, _GATHERED_PIXELS)) for kind in kinds), False


def _count(panels: tuple[Panels, ...]) -> Size:
    count: Size = sum(kind.number for kind in panels)
    return count


def _band_lines(
    steps: Steps, geometry: Geometry, packed: Packed, panels: tuple[Panels, ...], line_stride: Size
) -> tuple[Size, Size]:
    """The height of a band, and a bound on it for the scratch, which is fixed wherever a line's size is."""
    down, width, tile, threads = geometry.down, geometry.across.outputs, panels[0].tile, steps.threads
    if steps.by_lines or surely(down.outputs <= 1):
        lines = down.outputs if geometry.matrices_are_lines or not steps.by_lines else 1
        return lines, lines
    line_bytes = larger(larger(line_stride * (down.stride * packed.inputs.type.size), width * packed.panel), 1)
    band_bytes = smaller(larger(packed.size, _BAND_BYTES[0]), _BAND_BYTES[1])
    if row := _clipped_row(packed, steps.target):
        line_bytes = larger(width * (row + packed.panel * 4), 1)
    least = larger(down.extent // down.stride, ceil_divide(_LEAST_BAND_PIXELS, larger(width, 1)))
    fitting = larger(band_bytes // line_bytes, least)
    unit = tile // math.gcd(tile, width) if isinstance(width, int) else 1

    def in_whole_tiles(lines: Size) -> Size:
        return select(is_one(width) or lines >= unit, round_up(lines, unit), lines) if unit > 1 else lines

    is_bounded = is_fixed(fitting) and not is_fixed(down.outputs)
    if is_bounded and threads == 1:
        return in_whole_tiles(fitting), in_whole_tiles(fitting)
    count = ceil_divide(down.outputs, fitting)  # of equal bands, and enough of them to share among the threads
    if threads > 1:
        # The size of a band may be baked in, so a batch that varies has no say in it.
        others = (geometry.batch if is_fixed(geometry.batch) else 1) * _count(panels)
        count = larger(count, smaller(ceil_divide(4 * threads, others), down.outputs * width // (4 * tile)))
        count = select(count > 1, round_up(count, threads), 1)
    lines = smaller(in_whole_tiles(ceil_divide(down.outputs, count)), down.outputs)
    return lines, in_whole_tiles(fitting) if is_bounded else lines
