"""Reductions and softmax."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from lanewise.backends.native.arguments import Generator, passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.instructions import compute_type
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.folds import STRIP_VECTORS
from lanewise.backends.native.kernels.reduction import Lines, reduce, softmax
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.ops.integer_sums import requantization, sum_type, taking_steps
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed, is_one
from lanewise.graph.graph import Node
from lanewise.graph.shapes import check_axis
from lanewise.operators import reduction as reduction_operators
from lanewise.operators.reduction import ReduceSquares, ReduceTruths
from lanewise.simd.types import Type, f32

_LONGEST_SHORT_ROW = 8


def add_reduction(
    steps: Steps,
    kind: str,
    x: Tensor,
    axes: Collection[int],
    result: Tensor,
    compute: Type,
    *,
    squared: bool = False,
    rounding: str = "even",
    empty_mean: float = math.nan,
) -> None:
    """One step for each run of neighbouring axes, from the innermost."""
    sizes = [(axis in axes, size) for axis, size in enumerate(x.shape) if not is_one(size)]
    runs = [(key, math.prod(size for _, size in run)) for key, run in itertools.groupby(sizes, lambda pair: pair[0])]
    count, scaling = math.prod(size for reduced, size in runs if reduced), None
    if kind in ("sum", "mean") and not squared and x.quantization and result.quantization:
        scaling = requantization(x.quantization, result.quantization, rounding)
        x, compute = x._replace(quantization=None), sum_type(x.pointer.type, count)
    runs = runs if any(reduced for reduced, _ in runs) else [(True, 1), *runs]
    positions = [position for position, (reduced, _) in enumerate(runs) if reduced]
    for position in reversed(positions):
        outer = math.prod(size for _, size in runs[:position])
        inner = math.prod(size for reduced, size in runs[position + 1 :] if not reduced)
        last = position == positions[0]
        to = result if last else steps.temporary((outer, inner), compute)
        lines = Lines(kind, operand_of(x, inner), operand_of(to, inner), runs[position][1], inner, None, compute)
        if last and scaling:
            lines = lines._replace(result=taking_steps(lines.result), requantization=scaling, terms=passed(count))
        elif last and kind == "mean":
            lines = lines._replace(factor=1 / int(count) if int(count) else empty_mean)
        _add(steps, reduce, lines._replace(squared=squared), outer, runs[position][1], inner, 3)
        x, squared = to, False


def _add(steps: Steps, kernel: Generator, lines: Lines, outer: int, length: int, inner: int, cost: int) -> None:
    lanes = steps.target.lanes(lines.compute)
    is_short = is_one(inner) and is_fixed(length) and 1 < length <= _LONGEST_SHORT_ROW and not is_one(outer)
    # Short rows are combined in another order, which must not make a quantized result depend on the batch.
    if is_short and not (lines.source.format.scaling and (lines.squared or lines.kind == "prod")):
        blocks = ceil_divide(outer, lanes)
        steps.add(
            kernel, lines._replace(short_rows=passed(outer)), tasks=blocks, cycles=blocks * length * (cost + length)
        )
        return
    tasks = outer * ceil_divide(inner, lanes * STRIP_VECTORS)
    steps.add(kernel, lines, tasks=tasks, cycles=outer * (length * inner * cost / lanes + 20))


@lowers(reduction_operators.Reduce)
class Reduce(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        return "" if isinstance(node.attributes, ReduceTruths) else super().refusal(node)

    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0])
        axes, squared = self.attributes.axes(x.shape), isinstance(self.attributes, ReduceSquares)
        kind, rounding, compute = self.attributes.kind, self.attributes.rounding, compute_type(self.node)
        empty_mean = 0.0 if self.attributes.empty_is_zero else math.nan
        add_reduction(steps, kind, x, axes, result, compute, squared=squared, rounding=rounding, empty_mean=empty_mean)


@lowers(reduction_operators.Softmax)
class Softmax(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0])
        axis, beta = check_axis(self.attributes.axis, x.shape), self.attributes.beta
        outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
        factor = None if beta == 1 else beta
        lines = Lines(self.node.op, operand_of(x, inner), operand_of(result, inner), length, inner, factor, f32)
        _add(steps, softmax, lines._replace(least_leads=beta < 0), outer, length, inner, 20)
