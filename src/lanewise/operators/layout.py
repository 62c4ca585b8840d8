"""Operators that keep every element and change only where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from lanewise.errors import InvalidParameterError, LimitError
from lanewise.graph.declared import check_axis, is_complete
from lanewise.graph.dims import (
    Condition,
    Size,
    any_of,
    floor_divide,
    is_fixed,
    is_one,
    same,
    surely,
)
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.guards import need_fixed, require
from lanewise.graph.operation import Movement, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, as_ints, broadcast
from lanewise.graph.tensors import TensorType
from lanewise.limits import MAX_RANK
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, apply


class Copy(Movement):
    """A copy, and the base of the operators that leave the elements in order."""

    op = "copy"

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if type(self) is Copy and quantization in (None, inputs[0].quantization) and inputs[0].dtype.bits >= 8:
            return [inputs[0].with_shape(None)]  # the axes stay, so scales along one can too
        return super().types(inputs, quantization)

    def shapes(self, x: Shape) -> list[Shape]:
        return [x]

    def evaluate(self, x: Array) -> Array:
        return x.reshape(as_ints(self.shapes(x.shape)[0]))


def _size_or_rest(name: str, value: Any) -> Size:
    """Check a reshape's size. Only a fixed -1 means that the size is inferred."""
    return checks.size_at_least(-1 if is_fixed(value) else 0)(name, value)


def _resolved(sizes: Shape, count: Size) -> tuple[Shape, Condition]:
    """The sizes with what is left of `count` elements for their -1, and whether they then hold that many."""
    given = [size for size in sizes if not same(size, -1)]
    known = math.prod(given)
    if len(given) == len(sizes):
        return sizes, known == count
    rest = floor_divide(count, known)
    fits = len(given) + 1 == len(sizes) and (known != 0) & (rest * known == count)
    return tuple(rest if same(size, -1) else size for size in sizes), fits


class Reshape(Copy):
    op = "reshape"
    shape: tuple[Size | None, ...] = attribute(checks.several(checks.optional(_size_or_rest)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(same(size, -1) for size in self.shape) > 1 or len(self.shape) > MAX_RANK:
            kind = LimitError if len(self.shape) > MAX_RANK else InvalidParameterError
            raise kind(f"takes up to {MAX_RANK} sizes and one -1, not {self.shape}").within(self.op)

    def shapes(self, x: Shape) -> list[Shape]:
        kept = {axis for axis, size in enumerate(self.shape) if size is None}
        if any(axis >= len(x) for axis in kept):
            raise InvalidParameterError(f"None in {self.shape} has no size to keep from the shape {x}")
        # Kept sizes cancel, so that -1 is fixed if the rest is, and is defined for an empty batch.
        count = math.prod(size for axis, size in enumerate(x) if axis not in kept)
        sizes, fits = _resolved(tuple(1 if size is None else size for size in self.shape), count)
        if not (surely(fits) or any(same(size, -1) for size in self.shape)):
            fits |= any_of(x[axis] == 0 for axis in kept)
        if not surely(fits):
            require(fits, f"the shape {x} cannot become {self.shape}")
        return [tuple(x[axis] if axis in kept else size for axis, size in enumerate(sizes))]


class Squeeze(Copy):
    op = "squeeze"
    axis: tuple[int, ...] | None = attribute(checks.optional(checks.integers))

    def shapes(self, x: Shape) -> list[Shape]:
        if self.axis is None:
            need_fixed(*x)
        axes = _unit_axes(x) if self.axis is None else checks.distinct_axes(self.axis, x)
        for axis, size in enumerate(x):
            if axis in axes:
                require(size == 1, f"axis {axis} of the shape {x} must have the size 1 to be dropped")
            elif self.axis is None:
                require(size != 1, f"the axes must be named, because those of size 1 in {x} vary")
        return [tuple(size for axis, size in enumerate(x) if axis not in axes)]


def _unit_axes(x: Shape) -> list[int]:
    return [axis for axis, size in enumerate(x) if is_one(size)]


class ExpandDims(Copy):
    op = "expand_dims"
    axis: tuple[int, ...] = attribute(checks.integers)

    def shapes(self, x: Shape) -> list[Shape]:
        return [expanded(x, self.axis)]


def expanded(x: Shape, axes: Sequence[int]) -> Shape:
    """A shape with a size of 1 at each of these axes of the result."""
    if (rank := len(x) + len(axes)) > MAX_RANK:
        raise LimitError(f"the shape {x} cannot gain {len(axes)} axes; a tensor has at most {MAX_RANK}")
    if outside := [axis for axis in axes if not -rank <= axis < rank]:
        raise InvalidParameterError(f"axis {outside[0]} cannot be added to the shape {x}")
    if len(added := {axis % rank for axis in axes}) != len(axes):
        raise InvalidParameterError(f"axis {tuple(axes)} adds an axis to the shape {x} twice")
    sizes = iter(x)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


class FuseDims(Copy):
    op = "fuse_dims"
    axis: int = attribute(checks.integer)
    count: int = attribute(checks.at_least(1))

    def shapes(self, x: Shape) -> list[Shape]:
        first = check_axis(self.axis, x)
        if (stop := first + self.count) > len(x):
            raise InvalidParameterError(f"the shape {x} does not have {self.count} axes from axis {self.axis} on")
        return [(*x[:first], math.prod(x[first:stop]), *x[stop:])]


class Flatten(Copy):
    op = "flatten"
    start_dim: int = attribute(checks.integer)
    end_dim: int = attribute(checks.integer)

    def shapes(self, x: Shape) -> list[Shape]:
        x = x or (1,)
        first, last = check_axis(self.start_dim, x), check_axis(self.end_dim, x)
        if first > last:
            raise InvalidParameterError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim} in {x}")
        return [(*x[:first], math.prod(x[first : last + 1]), *x[last + 1 :])]


class SplitDims(Copy):
    op = "split_dims"
    axis: int = attribute(checks.integer)
    sizes: Shape = attribute(checks.several(_size_or_rest))

    def shapes(self, x: Shape) -> list[Shape]:
        axis = check_axis(self.axis, x)
        sizes, fits = _resolved(self.sizes, x[axis])
        require(fits, f"axis {axis} of the shape {x} cannot become {self.sizes}")
        return [within_rank((*x[:axis], *sizes, *x[axis + 1 :]))]


def within_rank(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise LimitError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}: {shape}")
    return shape


class BroadcastTo(Movement):
    op = "broadcast_to"
    shape: Shape = attribute(checks.several(checks.size_at_least(0)))

    def shapes(self, x: Shape) -> list[Shape]:
        return [broadcast(x, within_rank(self.shape))]

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, as_ints(self.shapes(x.shape)[0]))


class Permutation(Movement):
    """An operator that is a transposition of some view of its input."""

    def view(self, x: Shape) -> tuple[Shape, tuple[int, ...]]:
        """The shape to see the input as, and the order to put those axes in."""
        raise NotImplementedError

    def evaluate(self, x: Array) -> Array:
        shape, order = self.view(x.shape)
        return x.reshape(as_ints(shape)).transpose(order).reshape(as_ints(self.shapes(x.shape)[0]))


class Transpose(Permutation):
    op = "transpose"
    perm: tuple[int, ...] | None = attribute(checks.optional(checks.integers))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.perm is not None:
            order = tuple(axis + len(self.perm) if axis < 0 else axis for axis in self.perm)
            if sorted(order) != list(range(len(order))):
                raise InvalidParameterError(f"perm must name each axis once, not {self.perm}").within("transpose")
            vars(self)["perm"] = order

    def view(self, x: Shape) -> tuple[Shape, tuple[int, ...]]:
        return x, tuple(reversed(range(len(x)))) if self.perm is None else self.perm

    def shapes(self, x: Shape) -> list[Shape]:
        if len(order := self.view(x)[1]) != len(x):
            raise InvalidParameterError(f"perm {self.perm} must have one entry for each axis of the shape {x}")
        return [tuple(x[axis] for axis in order)]


class SpaceToDepth(Permutation):
    op = "space_to_depth"
    rank = 4
    block_size: int = attribute(checks.at_least(2))

    def view(self, x: Shape) -> tuple[Shape, tuple[int, ...]]:
        block = self.block_size
        return (x[0], x[1] // block, block, x[2] // block, block, x[3]), (0, 1, 3, 2, 4, 5)

    def shapes(self, x: Shape) -> list[Shape]:
        block = self.block_size
        divides = (x[1] % block == 0) & (x[2] % block == 0)
        require(divides, f"block_size {block} must divide the height and width of {x}")
        return [(x[0], x[1] // block, x[2] // block, x[3] * block * block)]


class DepthToSpace(Permutation):
    op = "depth_to_space"
    rank = 4
    block_size: int = attribute(checks.at_least(2))

    def view(self, x: Shape) -> tuple[Shape, tuple[int, ...]]:
        block = self.block_size
        return (*x[:3], block, block, x[3] // (block * block)), (0, 1, 3, 2, 4, 5)

    def shapes(self, x: Shape) -> list[Shape]:
        block = self.block_size
        require(x[3] % (block * block) == 0, f"block_size {block}, squared, must divide the channels of {x}")
        return [(x[0], x[1] * block, x[2] * block, x[3] // (block * block))]


class ChannelShuffle(Permutation):
    op = "channel_shuffle"
    groups: int = attribute(checks.at_least(1))

    def view(self, x: Shape) -> tuple[Shape, tuple[int, ...]]:
        return (math.prod(x[:-1]), self.groups, x[-1] // self.groups), (0, 2, 1)

    def shapes(self, x: Shape) -> list[Shape]:
        require(bool(x) and x[-1] % self.groups == 0, f"groups {self.groups} must divide the channels of {x}")
        return [x]


def copy(x: Operand, **options: Unpack[Options]) -> Result:
    """The same bits in another tensor."""
    return apply(Copy(), [x], options)


def reshape(x: Operand, shape: Size | Sequence[Size | None], **options: Unpack[Options]) -> Result:
    """The same elements in another shape. One size may be -1, for what is left; None keeps that axis's size.

    An unnamed size is None in a value's `shape` too, so a None that could mean either is refused.
    """
    return apply(Reshape.of(shape), [x], options)


def squeeze(x: Operand, axis: int | Sequence[int] | None = None, **options: Unpack[Options]) -> Result:
    """Drop axes of size 1: those named, or by default all of them."""
    if axis is None and isinstance(x, Value) and x.shape is not None:
        if not is_complete(x.shape):
            rule = f"the axes must be named, because those of size 1 in {x.shape} vary"
            raise InvalidParameterError(rule).within("squeeze")
        axis = _unit_axes(x.shape)
    return apply(Squeeze.of(axis), [x], options)


def expand_dims(x: Operand, axis: int | Sequence[int], **options: Unpack[Options]) -> Result:
    """Add axes of size 1, at these positions of the result."""
    return apply(ExpandDims.of(axis), [x], options)


def fuse_dims(x: Operand, axis: int, count: int, **options: Unpack[Options]) -> Result:
    """Make one axis of `count` neighbouring ones, of which `axis` is the first."""
    return apply(FuseDims(axis, count), [x], options)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1, **options: Unpack[Options]) -> Result:
    """Make one axis of those from `start_dim` to `end_dim`, inclusive, as in PyTorch. `flatten(x, 1)` keeps a batch."""
    return apply(Flatten(start_dim, end_dim), [x], options)


def split_dims(x: Operand, axis: int, sizes: Sequence[Size], **options: Unpack[Options]) -> Result:
    """Make axes of these sizes out of `axis`. One size may be -1, for what is left."""
    return apply(SplitDims.of(axis, sizes), [x], options)


def channel_shuffle(x: Operand, groups: int, **options: Unpack[Options]) -> Result:
    """Interleave the groups of the last axis: channel c of group g goes to `c * groups + g`."""
    return apply(ChannelShuffle(groups), [x], options)


def transpose(x: Operand, perm: Sequence[int] | None = None, **options: Unpack[Options]) -> Result:
    """Axis i of the result is axis `perm[i]` of x, as in NumPy. By default the axes are reversed."""
    return apply(Transpose.of(perm), [x], options)


def space_to_depth(x: Operand, block_size: int, **options: Unpack[Options]) -> Result:
    """Fold each square block of an NHWC image into one pixel, whose channels are its pixels in reading order."""
    return apply(SpaceToDepth(block_size), [x], options)


def depth_to_space(x: Operand, block_size: int, **options: Unpack[Options]) -> Result:
    """The inverse of `space_to_depth`."""
    return apply(DepthToSpace(block_size), [x], options)


def broadcast_to(x: Operand, shape: Size | Sequence[Size], **options: Unpack[Options]) -> Result:
    """x, broadcast with `shape`. Unlike in NumPy, a size of 1 in `shape` keeps the size that x has there."""
    return apply(BroadcastTo.of(shape), [x], options)
