"""Fully connected layers and convolutions, as bands and tiles of the product kernel."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.expressions import Expression, Operand
from lanewise.backends.native.kernels.nests import Cut
from lanewise.backends.native.kernels.product import Depth, Panels, Pixels, Product, Staging, product
from lanewise.backends.native.lowering.base import Weighted
from lanewise.backends.native.lowering.expressions import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.lowering.panels import Packed, most_pixels, pack
from lanewise.backends.native.steps import Steps
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.graph.shapes import ceil_divide, derived, is_fixed, larger, round_up, smaller
from lanewise.operators.windows import Sweep
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

_BAND_BYTES = 16 << 10, 384 << 10
"""A band's inputs are as large as the weights, which are read once for each band, within these bounds."""
_BLOCK_BYTES = 96 << 10
_GATHERED_PIXELS = 8
"""The most pixels of a tile that each need an address register."""


class Geometry(NamedTuple):
    """A convolution of `batch` images, whose results land on the rows of its expression that `writes` gives."""

    source: Operand
    batch: int
    down: Sweep
    across: Sweep
    padded: bool
    writes: Pixels | None = None


def _flat(source: Operand, rows: int) -> Geometry:
    """A matrix, as an image that is one pixel wide."""
    return Geometry(source, 1, Sweep(rows, 1, 1, 1, 0, rows), Sweep(1, 1, 1, 1, 0, 1), padded=False)


def _add_product(steps: Steps, group: Group, geometry: Geometry, weights: Packed, expression: Expression) -> None:
    source, batch, down, across, padded, writes = geometry
    outputs, channels, width, pitch = weights.shape[0], weights.shape[3], across.outputs, source.pitch
    assert isinstance(pitch, int)
    if 0 in (batch, down.outputs, width, outputs):
        return
    flat = is_fixed(*across) and across.size == width == 1 == down.taps == down.stride and not padded
    staged = (padded or source.format.type is not f32) and math.prod(weights.shape) > 0
    pixel_stride, line_stride = (channels, across.reach * channels) if staged else (pitch, across.size * pitch)

    panels, evenly = _panels(steps.target, weights, width, flat)
    weight_bytes = math.prod(weights.shape) * 4
    line_bytes = max(int(line_stride) * down.stride * 4, int(width) * weights.panel, 1)
    budget = min(max(weight_bytes, _BAND_BYTES[0]), _BAND_BYTES[1]) // line_bytes
    bands = _bands(steps, geometry, panels, max(budget, 1 if flat else down.extent // down.stride))
    lines = int(bands.block)  # type: ignore[arg-type]

    def listed(line_step: int, step: int) -> Array:
        return np.add.outer(np.arange(lines) * int(line_step), np.arange(int(width)) * int(step)).ravel()

    step = pixel_stride * across.stride
    starts = None if flat else steps.table(listed(line_stride * down.stride, step))
    source_line = across.size * pitch
    reads = Pixels(down.size * source_line, source_line * (1 if staged else down.stride), step, starts, evenly)
    if writes:
        starts = steps.table(listed(writes.line_stride, writes.step))  # type: ignore[arg-type]
        writes = writes._replace(starts=starts, evenly=evenly and not flat)
    staging, staged_floats = None, 0
    if staged:
        left = smaller(larger(across.before, 0), across.reach)
        skipped = larger(-across.before, 0)
        copied = larger(smaller(across.size - skipped, across.reach - left), 0)
        right = across.reach - left - copied
        staging = Staging(down.size, down.before, down.stride, down.extent, channels, left, copied, right)
        source = source.moved(int(skipped) * pitch)
        staged_floats = round_up(((bands.block - 1) * down.stride + down.extent) * line_stride, 16)  # type: ignore[arg-type]
    depth = _depth(steps, weights, down, across, line_stride, pixel_stride)
    pixels = (lines * width, (down.outputs - 1) % lines * width + width) if is_fixed(down.outputs, width) else ()
    tree = Product(
        source=source,
        staging=staging,
        reads=reads,
        writes=writes or Pixels(down.outputs * width, width, 1),
        bands=bands,
        width=width,
        band_pixels=pixels,
        depth=depth,
        weights=weights.pointer,
        panels=panels,
        partial_sums=staged_floats if depth.blocks > 1 else 0,
        prefetch=weight_bytes >= 32 << 10,
        expression=expression,
    )
    vectors = int(batch) * int(down.outputs) * int(width) * ceil_divide(outputs, steps.target.lanes(f32))
    steps.add(
        product,
        tree,
        tasks=batch * bands.blocks * sum(each.number for each in panels),  # type: ignore[arg-type]
        cycles=vectors * (math.prod(weights.shape[1:]) / 2 + cycles_per_vector(expression)) + weight_bytes / 8,
        scratch_bytes=(staged_floats + (depth.blocks > 1) * lines * width * weights.panel) * 4,
        in_place=in_place(steps, group),
    )


def _panels(target: Target, weights: Packed, width: int, flat: bool) -> tuple[tuple[Panels, ...], bool]:
    """The kinds of panel, and whether their tiles divide a line."""
    number, rest = divmod(weights.shape[0], weights.panel)
    kinds = [
        Panels(n, columns, most_pixels(columns, target))
        for n, columns in ((number, weights.panel), (1, rest))
        if n * columns
    ]
    if flat:
        return tuple(kinds), True
    if is_fixed(width):
        dividing = [kind._replace(tile=max(n for n in range(1, kind.tile + 1) if width % n == 0)) for kind in kinds]
        if all(new.tile >= min(old.tile, _GATHERED_PIXELS) for new, old in zip(dividing, kinds, strict=True)):
            return tuple(dividing), True
    return tuple(kind._replace(tile=min(kind.tile, _GATHERED_PIXELS)) for kind in kinds), False


def _bands(steps: Steps, geometry: Geometry, panels: tuple[Panels, ...], most_lines: int) -> Cut:
    """Equal bands of whole tiles where possible, and enough of them to share among the threads."""
    lines, width = geometry.down.outputs, geometry.across.outputs
    count = ceil_divide(int(lines), max(most_lines, 1))
    if steps.threads > 1:
        others = int(geometry.batch) * sum(kind.number for kind in panels)
        count = max(count, min(ceil_divide(4 * steps.threads, others), int(lines * width) // (4 * panels[0].tile)))
        count = round_up(count, steps.threads) if count > 1 else 1
    block = ceil_divide(int(lines), count)
    unit = panels[0].tile // math.gcd(panels[0].tile, int(width))
    block = min(round_up(block, unit) if block >= unit or width == 1 else block, int(lines))
    return Cut(lines, derived(block, lines, width), derived(ceil_divide(int(lines), block), lines, width))


def _depth(steps: Steps, weights: Packed, down: Sweep, across: Sweep, line_stride: int, pixel_stride: int) -> Depth:
    """Cut a pixel's inputs into runs, and the runs into blocks whose weights fit the cache."""
    _, height, width, channels = weights.shape
    joined = across.dilation == 1 and pixel_stride == channels
    columns, length = (1, width * channels) if joined else (width, channels)
    if not height * width * channels:
        return Depth(1, 0, 0, None)
    most = _BLOCK_BYTES // (weights.panel * 4)
    pieces = next((n for n in range(ceil_divide(length, most), length // 64 + 1) if length % n == 0), 1)
    length //= pieces
    offsets = [
        row * down.dilation * int(line_stride) + column * across.dilation * pixel_stride + piece * length
        for row, column, piece in itertools.product(range(height), range(columns), range(pieces))
    ]
    runs = max(n for n in range(1, len(offsets) + 1) if len(offsets) % n == 0 and (n == 1 or n * length <= most))
    return Depth(len(offsets) // runs, runs, length, steps.table(offsets) if len(offsets) > 1 else None)


class FullyConnected(Weighted):
    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights, bias = self.weights_and_bias(0)
        self._weights = pack(weights[:, None, None], bias, constants, target)

    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        geometry = _flat(operand_of(x, self._weights.shape[3]), math.prod(x.shape[:-1]))
        _add_product(steps, group, geometry, self._weights, epilogue(steps, group))


class Convolution(Weighted):
    """One product for each group of channels."""

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights, bias = self.weights_and_bias(0)
        self._shape, groups = weights.shape, self.attributes.groups
        self._parts = [
            [pack(taps, part_bias, constants, target) for taps in self.windows(part)]
            for part, part_bias in zip(np.split(weights, groups), np.split(bias, groups), strict=True)
        ]

    def windows(self, weights: Array) -> list[Array]:
        """The weights of each plain convolution that this one is made of."""
        return [weights]

    def geometries(self, source: Operand, batch: int, down: Sweep, across: Sweep) -> list[tuple[Geometry, int]]:
        """For each of `windows`: its geometry, and the first pixel that it writes."""
        padding = self.attributes.padding
        if is_fixed(*down, *across):
            padded = any(sweep.before or sweep.reach > sweep.size for sweep in (down, across))
        else:
            padded = down.taps * across.taps > 1 if padding == "same" else padding not in ("valid", ((0, 0), (0, 0)))
        if not padded and all(sweep.taps == sweep.stride == 1 for sweep in (down, across)):
            return [(_flat(source, batch * down.size * across.size), 0)]
        return [(Geometry(source, batch, down, across, padded), 0)]

    def lower(self, steps: Steps, group: Group) -> None:
        x, expression, groups = steps.tensor(self.node.inputs[0]), epilogue(steps, group), len(self._parts)
        source, (down, across) = operand_of(x, self._shape[3] * groups), self.attributes.sweeps(x.shape, self._shape)
        for index, part in enumerate(self._parts):
            geometries = self.geometries(source.moved(index * self._shape[3]), x.shape[0], down, across)
            for weights, (geometry, first) in zip(part, geometries, strict=True):
                _add_product(steps, group, geometry, weights, expression.moved(first, index * weights.shape[0]))


class TransposedConvolution(Convolution):
    """The results at one offset within the stride see every so many taps, and are a plain convolution of their own."""

    def _phases(self, down: Sweep, across: Sweep) -> list[tuple[int, int]]:
        return list(itertools.product(range(down.stride), range(across.stride)))

    def windows(self, weights: Array) -> list[Array]:
        far = 1 << 40  # which taps a phase has does not depend on the image
        down, across = self.attributes.sweeps((1, far, far, 1), weights.shape)
        return [weights[:, _taps(down, y)][:, :, _taps(across, x)] for y, x in self._phases(down, across)]

    def geometries(self, source: Operand, batch: int, down: Sweep, across: Sweep) -> list[tuple[Geometry, int]]:
        writes = Pixels(down.size * across.size, across.size * down.stride, across.stride)
        geometries = []
        for y, x in self._phases(down, across):
            sweeps = _phase(down, y), _phase(across, x)
            padded = any(s.before or s.reach > s.size or not is_fixed(*s) for s in sweeps)
            geometries.append((Geometry(source, batch, *sweeps, padded, writes), y * across.size + x))
        return geometries


def _taps(sweep: Sweep, phase: int) -> list[int]:
    """The taps that reach this phase, in the order of the inputs that they read."""
    return [
        tap for tap in reversed(range(sweep.taps)) if (phase + sweep.before - tap * sweep.dilation) % sweep.stride == 0
    ]


def _phase(sweep: Sweep, phase: int) -> Sweep:
    taps = _taps(sweep, phase)
    before = (taps[0] * sweep.dilation - phase - sweep.before) // sweep.stride if taps else 0
    dilation = sweep.dilation // math.gcd(sweep.dilation, sweep.stride)
    return Sweep(sweep.outputs, max(len(taps), 1), 1, dilation, before, ceil_divide(sweep.size - phase, sweep.stride))
