"""Data movement, as views where the elements already lie right and as copies where they do not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_copy, add_gather, add_interleaving, are_strands, define_as
from lanewise.backends.native.elementwise.nests import broadcast_strides, merged_axes
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.triangle import Triangles, triangle
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import is_fixed, is_one, same, smaller
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.operators import assertions as assertions_operators
from lanewise.operators import blocks as blocks_operators
from lanewise.operators import layout as layout_operators
from lanewise.operators import regions
from lanewise.operators import regions as regions_operators
from lanewise.operators import sources as sources_operators
from lanewise.operators.regions import Region, element_of
from lanewise.simd.memory import Pointer
from lanewise.simd.types import RAW


class Movement(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        return ""

    def gather(self, steps: Steps, result: Value, source: Pointer, shape: Shape, strides: Shape) -> None:
        """Make `result` of the elements that `shape` and `strides` visit from `source`."""
        define_as(steps, result, source, shape, strides)


def _located(tensor: Tensor, region: Region) -> tuple[Pointer, Shape]:
    """The first element of a region, and its strides."""
    strides = tensor.strides
    offset = sum(int(start) * int(stride) for start, stride in zip(region.start, strides, strict=True))
    # A step can be huge where it is never taken.
    steps = [
        step if size > 1 or abs(step) < 1 << 16 else 1 for step, size in zip(region.step, region.shape, strict=True)
    ]
    return tensor.raw + offset, tuple(stride * step for stride, step in zip(strides, steps, strict=True))


@lowers(layout_operators.Copy, assertions_operators.RequireSize)
class Reshape(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        self.gather(steps, self.node.outputs[0], x.raw, (x.size,), (1,))


@lowers(layout_operators.Permutation)
class Permute(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        self.gather(steps, self.node.outputs[0], x.raw, *_permuted(*self.attributes.view(x.shape)))


def _permuted(shape: Shape, order: tuple[int, ...]) -> tuple[Shape, Shape]:
    """The sizes and the strides of a dense tensor, in another order."""
    strides = dense_strides(shape)
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@lowers(layout_operators.BroadcastTo)
class Broadcast(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x, shape = steps.tensor(self.node.inputs[0]), steps.shapes[self.node.outputs[0]]
        self.gather(steps, self.node.outputs[0], x.raw, shape, broadcast_strides(x.shape, shape))


@lowers(sources_operators.Source)
class Source(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        data = self.attributes.evaluate().reshape(-1)
        type = RAW[data.itemsize]
        self.gather(steps, self.node.outputs[0], steps.table(data.view(type.name), type), (passed(data.size),), (1,))


@lowers(regions_operators.Extraction)
class Extract(Movement):
    def takes_pitches(self, steps: Steps) -> bool:
        return self.node.op in ("split", "slice") and steps.pitched.isdisjoint(self.node.outputs)

    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        for result, region in zip(self.node.outputs, self.attributes.regions(x.shape), strict=True):
            start, strides = _located(x, region)
            channels_only = region.shape[:-1] == x.shape[:-1] and set(region.step) == {1} and is_fixed(*x.shape[-1:])
            if result in steps.sliceable and channels_only and steps.shapes[result] == region.shape != x.shape:
                steps.place(result, start, x.row_pitch)
            else:
                self.gather(steps, result, start, region.shape, strides)


def _scatter(steps: Steps, part: Tensor, result: Tensor, region: Region) -> None:
    start, strides = _located(result, region)
    own = dense_strides(region.shape) if part.pitch is None else part.strides
    axes = merged_axes(region.shape, [own, strides])
    contiguous = part.pitch is result.pitch is None and (not axes or (len(axes) == 1 and is_one(axes[0].strides[1])))
    in_place = part.raw.base is start.base and same(part.raw.offset, start.offset) and same(own, strides)
    if part.size and not in_place and not (contiguous and steps.move(part, start)):
        add_copy(steps, part.raw, start, axes)


@lowers(regions_operators.Concat)
class Concat(Movement):
    def takes_pitches(self, steps: Steps) -> bool:
        return self.node.op == "concat"

    def lower(self, steps: Steps, group: Group) -> None:
        parts, result = [steps.tensor(value) for value in self.node.inputs], steps.tensor(self.node.outputs[0])
        shape = parts[0].shape
        if (
            self.node.op == "stack"
            and self.attributes.axis in (-1, len(shape))
            and shape
            and are_strands(len(parts), shape[-1])
        ):
            add_interleaving(
                steps, [part.raw for part in parts], shape[-1], result.raw, math.prod(shape[:-1]), shape[-1]
            )
            return
        places = self.attributes.regions(*(part.shape for part in parts))
        for part, region in zip(parts, places, strict=True):
            _scatter(steps, part, result, region)


@lowers(regions_operators.Pad)
class Pad(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        self.pad(steps, self.attributes, steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0]))

    def pad(self, steps: Steps, pad: regions.Pad, x: Tensor, result: Tensor) -> None:
        filler = steps.constants.shared(self.node, pad.filler(self.node.inputs[0].type), x.raw.type)
        _add_padding(steps, pad, x, result, filler)


@lowers(blocks_operators.SpaceToBatch)
class SpaceToBatch(Pad):
    def lower(self, steps: Steps, group: Group) -> None:
        x = padded = steps.tensor(self.node.inputs[0])
        if self.attributes.has_margins:
            pad = self.attributes.pad(x.shape)
            padded = steps.temporary(pad.shapes(x.shape)[0], x.pointer.type)
            self.pad(steps, pad, x, padded)
        self.gather(steps, self.node.outputs[0], padded.raw, *_permuted(*self.attributes.view(padded.shape)))


@lowers(blocks_operators.BatchToSpace)
class BatchToSpace(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        source, walk = x.raw, _permuted(*self.attributes.view(x.shape))
        if self.attributes.has_margins:
            joined = steps.temporary(self.attributes.joined(x.shape), x.pointer.type)
            add_gather(steps, source, joined.raw, *walk)
            kept, _ = self.attributes.crop(x.shape).kept(joined.shape)
            source, strides = _located(joined, kept)
            walk = kept.shape, strides
        self.gather(steps, self.node.outputs[0], source, *walk)


def _add_padding(steps: Steps, pad: regions.Pad, x: Tensor, result: Tensor, filler: Pointer) -> None:
    if not result.size:
        return
    kept, inside = pad.kept(x.shape)
    if kept.shape == x.shape:
        _scatter(steps, x, result, inside)
    else:
        _copy_region(steps, x, kept, result, inside)
    # From the last axis, so that the margins of later ones are there to be repeated.
    for axis in reversed(range(len(x.shape))):
        first, length, size = inside.start[axis], inside.shape[axis], result.shape[axis]
        if pad.mode == "constant":
            for start, count in (0, first), (first + length, size - first - length):
                border = _band(result, inside, axis, start, count)
                corner, strides = _located(result, border)
                add_copy(steps, filler, corner, merged_axes(border.shape, [(0,) * len(strides), strides]))
        else:
            for start, count, source, step in _repeats(pad.mode, first, length, size):
                repeated = _band(result, inside, axis, source, count, step)
                _copy_region(steps, result, repeated, result, _band(result, inside, axis, start, count))


def _band(result: Tensor, inside: Region, axis: int, start: int, count: int, step: int = 1) -> Region:
    """Positions along one axis, within `inside` on the axes before it and all across those after it."""
    later = result.shape[axis + 1 :]
    return Region(
        (*inside.start[:axis], start, *[0] * len(later)),
        (*inside.shape[:axis], count, *later),
        (*[1] * axis, step, *[1] * len(later)),
    )


def _repeats(mode: str, first: int, length: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """The copies that grow `length` positions from `first` to all `size`: start, count, source and source's step."""
    low, high = first, first + length
    if mode == "edge" or length == 1:
        yield from ((0, low, low, 0), (high, size - high, high - 1, 0))
        return
    mirror, skipped = mode != "wrap", int(mode == "reflect")
    period = length - skipped
    while low > 0 or high < size:
        reach = (high - low - skipped) // period * period
        before, after = smaller(low, reach), smaller(size - high, reach)
        yield low - before, before, *((low + before - 1 + skipped, -1) if mirror else (low - before + reach, 1))
        yield high, after, *((high - 1 - skipped, -1) if mirror else (high - reach, 1))
        low, high = low - before, high + after


def _copy_region(steps: Steps, source: Tensor, taken: Region, destination: Tensor, place: Region) -> None:
    (start, strides), (first, pitches) = _located(source, taken), _located(destination, place)
    add_copy(steps, start, first, merged_axes(place.shape, [strides, pitches]))


@lowers(regions_operators.Triangle)
class Triangle(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0])
        zero = steps.constants.shared(self.node, element_of(self.node.inputs[0].type, 0), x.raw.type)
        upper = self.node.op == "triu"
        rows, columns, boundary = map(passed, (*x.shape[-2:], self.attributes.k + (0 if upper else 1)))
        tree, tasks = Triangles(x.raw, result.raw, zero, rows, columns, boundary, upper), math.prod(x.shape[:-1])
        steps.add(triangle, tree, tasks=tasks, cycles=tasks * 20 + x.size * x.raw.type.size / 16)
