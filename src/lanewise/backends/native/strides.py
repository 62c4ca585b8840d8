"""Tensors that are read where they lie, through the strides of a transposition, a slice or a reshape of another.

A lowering that `takes_strides` reads such an operand by `Tensor.strides`, whose last one is 1. So attention needs no
copy of a KV cache, or of the parts of a packed projection.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_gather, define_as
from lanewise.backends.native.elementwise.nests import merged_axes
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size, is_one, same
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.simd.memory import Pointer

if TYPE_CHECKING:
    from lanewise.backends.native.lowering import Lowering


def plan_strides(
    steps: Steps, groups: Sequence[Group], lowerings: Mapping[Node, Lowering], is_needed_later: Callable[[Value], bool]
) -> None:
    """Find the values that every reader takes with any strides."""
    needs_dense = set[Value]()
    for group in reversed(groups):
        lowering, results = lowerings[group.nodes[0]], group.nodes[-1].outputs
        free = [v for v in results if not (v in needs_dense or is_needed_later(v) or steps.has_tensor(v))]
        if lowering.passes_strides:
            steps.may_be_strided.update(free)
        if not lowering.passes_strides or len(free) < len(results):
            needs_dense.update(value for value in group.inputs if not lowering.takes_strides(value))


def define_strided(steps: Steps, result: Value, source: Pointer, shape: Shape, strides: Shape) -> None:
    """`define_as`, which takes no copy for readers that take strides."""
    own = _reshaped_strides(shape, strides, steps.shapes[result]) if result in steps.may_be_strided else None
    is_dense = own is not None and same(own, dense_strides(steps.shapes[result]))
    if is_dense or not (own and is_one(own[-1]) and steps.view_strided(result, source, own)):
        define_as(steps, result, source, shape, strides)


def dense(steps: Steps, tensor: Tensor) -> Tensor:
    """A C-contiguous copy, for a lowering that cannot take these very strides."""
    copy = steps.temporary(tensor.shape, tensor.pointer.type)
    add_gather(steps, tensor.raw, copy.raw, tensor.shape, tensor.strides)
    return copy._replace(quantization=tensor.quantization)


def _reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """The strides with which another shape visits the same elements in the same order, if it surely has any."""
    axes, result = merged_axes(shape, [strides]), list[Size]()
    covered: Size = 1
    """The part of the last of the `axes` that the sizes so far account for."""
    for size in reversed(wanted):
        if is_one(size):
            result.append(1)
            continue
        if not axes:
            return None
        result.append(axes[-1].strides[0] * covered)
        if same(covered := covered * size, axes[-1].size):
            axes.pop()
            covered = 1
    return None if axes else tuple(reversed(result))
