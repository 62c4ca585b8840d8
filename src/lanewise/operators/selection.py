"""Operators that select as many elements as the data decide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.atoms import OPAQUE
from lanewise.graph.declared import check_axis
from lanewise.graph.dims import Dim, Size, is_one
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.guards import require
from lanewise.graph.operation import Movement, Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape, shapes_equal
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, ShapedOperand, apply, check_options
from lanewise.operators.conversion import Convert
from lanewise.operators.layout import ExpandDims, Squeeze
from lanewise.operators.regions import Slice, unstack
from lanewise.operators.suppression import ordered_corners, survivors

_INDICES = TensorType("int64")
_NO_LIMIT = 2**63 - 1


class Selection(Operation):
    """An operator whose result is a matrix of indices."""

    is_dynamic = True

    def new_symbols(self) -> tuple[Dim]:
        return (Dim.new(),)

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if quantization is not None:
            raise InvalidParameterError("indices are plain integers, and take no quantization")
        return [_INDICES]


class NonZero(Selection):
    """One row for each axis, and one column for each element that is not zero."""

    op = "nonzero"

    def shapes(self, x: Shape | None, *, symbols: Sequence[Size]) -> list[Shape]:
        return [(Dim.new(OPAQUE) if x is None else len(x), symbols[0])]

    def widen(self, array: Array, type: TensorType) -> Array:
        return super().widen(array, type) if type.quantization else array

    def evaluate(self, x: Array) -> Array:
        found = np.flatnonzero(x if x.dtype == bool else x != 0)
        return np.array(np.unravel_index(found, x.shape)) if x.ndim else np.empty((0, len(found)))


class NonMaxSuppression(Selection):
    """A (batch, class, box) row for each box that no better one of its class overlaps by more than a threshold.

    The inputs are the boxes (batch, box, 4), the scores (batch, class, box), the most boxes for each class, the
    threshold of intersection over union, and optionally a score to exceed. Overlaps are worked out in float32.
    """

    op = "non_max_suppression"
    centred: bool = attribute(checks.flag)
    """Whether a box is its centre and its size, rather than two opposite corners."""

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if len(inputs) not in (4, 5):
            raise InvalidParameterError(f"takes boxes, scores and two or three limits, not {len(inputs)} inputs")
        boxes, scores, most = inputs[:3]
        if not all(type.dtype.is_float or type.quantization for type in (boxes, scores)):
            raise InvalidParameterError(f"boxes and scores must be floats, not {boxes.dtype} and {scores.dtype}")
        if most.dtype.is_float or most.quantization:
            raise InvalidParameterError(f"the most boxes must be an integer, not {most}")
        return super().types(inputs, quantization)

    def shapes(
        self, boxes: Shape | None, scores: Shape | None, *limits: Shape | None, symbols: Sequence[Size]
    ) -> list[Shape]:
        if boxes is not None and scores is not None:
            fit = len(scores) == 3 and shapes_equal(boxes, (scores[0], scores[2], 4))
            require(fit, _mismatch(boxes, scores))
        for limit in limits:
            if limit is not None:
                require(math.prod(limit) == 1, f"each limit is one number, not the shapes {list(limits)}")
        return [(symbols[0], 3)]

    def widen(self, array: Array, type: TensorType) -> Array:
        return array if array.dtype == np.float32 else super().widen(array, type)

    def evaluate(self, boxes: Array, scores: Array, *limits: Array) -> Array:
        most, overlap, *least = (limit.item() for limit in limits)
        boxes = boxes.astype(np.float32)
        if self.centred:
            centres, sizes = np.split(boxes.swapaxes(1, 2), 2, 1)
            corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)
        else:
            corners = ordered_corners(boxes)
        passing = scores > least[0] if least else np.ones(scores.shape, bool)
        rows = [
            (image, kind, box)
            for image, kind in np.argwhere(passing.any(2))
            for box in survivors(corners[image], scores[image, kind], passing[image, kind], overlap, most)
        ]
        return np.array(rows, np.int64).reshape(-1, 3)


class Unique(Movement):
    """The distinct slices along an axis, where each first occurs, which of them each slice is, and their counts.

    NaN sorts last. The NaNs of a vector count as one, but a slice of a larger tensor that holds one equals no other.
    """

    op = "unique"
    is_dynamic = True
    axis: int = attribute(checks.integer)
    sorted: bool = attribute(checks.flag)
    """Whether the slices are sorted. If not, they are in order of first occurrence."""

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        return [*super().types(inputs, quantization), *[_INDICES] * 3]

    def new_symbols(self) -> tuple[Dim]:
        return (Dim.new(),)

    def shapes(self, x: Shape | None, *, symbols: Sequence[Size]) -> list[Any]:
        (count,) = symbols
        if x is None:
            return [None, (count,), (Dim.new(OPAQUE),), (count,)]
        axis = check_axis(self.axis, x)
        return [(*x[:axis], count, *x[axis + 1 :]), (count,), (x[axis],), (count,)]

    def evaluate(self, x: Array) -> list[Array]:
        axis, keys = check_axis(self.axis, x.shape), x if x.dtype.kind in "iub" else x.astype(np.float64)
        _, first, inverse, counts = np.unique(keys, True, True, True, axis=axis if x.ndim > 1 else None)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        indices = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
        return [x.take(first[order], axis), *(array.astype(np.int64) for array in indices)]


def nonzero(x: ShapedOperand, **options: Unpack[Options]) -> Result:
    """A tuple with an int64 vector for each axis: the indices of the elements that are not zero, in reading order.

    Only a run can tell how many there are, so an eager call takes no `out`.
    """
    if isinstance(x, Value) and not x.shape:
        raise InvalidParameterError(f"needs a known rank of at least 1, not the shape {x.shape}").within("nonzero")
    return unstack(apply(NonZero(), [x], options))


def non_max_suppression(
    boxes: Operand,
    scores: Operand,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output_size: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """The int64 indices of the boxes to keep, best first, as from torchvision's `nms`.

    `boxes` is (N, 4), with two opposite corners such as (x1, y1, x2, y2), and `scores` is (N,). A box is dropped if its
    intersection over union with a better one that is kept exceeds `iou_threshold`, or unless its score exceeds
    `score_threshold`. Only a run can tell how many are kept, so an eager call takes no `out`.
    """
    check_options("non_max_suppression", options)
    try:
        most = _NO_LIMIT if max_output_size is None else checks.at_least(0)("max_output_size", max_output_size)
        thresholds = [checks.not_negative("iou_threshold", iou_threshold)]
        if score_threshold is not None:
            thresholds.append(checks.finite("score_threshold", score_threshold))
        graph = next((given.graph for given in (boxes, scores) if isinstance(given, Value)), None)
        if graph is None:
            raise InvalidParameterError("needs at least one tensor")
        corners, ranks = (x if isinstance(x, Value) else graph.constant(x) for x in (boxes, scores))
        if (corners.shape is not None and len(corners.shape) != 2) or (
            ranks.shape is not None and len(ranks.shape) != 1
        ):
            raise InvalidParameterError(
                f"needs boxes of (N, 4) and scores of (N,), not {corners.shape} and {ranks.shape}"
            )
    except Error as error:
        raise error.within("non_max_suppression") from None
    limits = [graph.constant(np.int64(most)), *(graph.constant(np.float32(limit)) for limit in thresholds)]
    batch = [_as_batch(corners, (0,)), _as_batch(ranks, (0, 1))]
    rows = apply(NonMaxSuppression(centred=False), [*batch, *limits], options)
    return apply(Squeeze((1,)), [apply(Slice.of((None, 2), (None, 3), None), [rows], {})], {})


def _mismatch(boxes: Shape, scores: Shape) -> str:
    """Leaves out the axes of one image and one class, which a caller of `non_max_suppression` never gave."""
    if len(boxes) == len(scores) == 3 and all(map(is_one, (boxes[0], *scores[:2]))):
        boxes, scores = boxes[1:], scores[2:]
    return f"boxes of the shape {boxes} do not go with scores of {scores}"


def _as_batch(x: Value, new_axes: tuple[int, ...]) -> Value:
    """Boxes or scores in floats, with the axes that `NonMaxSuppression` has for images and classes."""
    real = apply(Convert.of("float32"), [x], {}) if x.quantization else x
    batch: Value = apply(ExpandDims(new_axes), [real], {})
    return batch
