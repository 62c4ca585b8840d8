"""Pooling, and the step that it shares with depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.expressions import Expression
from lanewise.backends.native.elementwise.groups import cycles_per_vector, epilogue, in_place, operand_of
from lanewise.backends.native.elementwise.instructions import only_clamps
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.argmax_pool import Cells, argmax_pool, unpool
from lanewise.backends.native.kernels.window import Taps, Window, window
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.ops.integer_sums import Requantization, requantization, sum_type, taking_steps
from lanewise.backends.native.ops.reduction import add_reduction
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape
from lanewise.operators import pooling as pooling_operators
from lanewise.operators.windows import WindowAxis
from lanewise.simd.types import Type, f32


def _line_tasks(steps: Steps, shape: Shape, vector_cycles: float) -> tuple[int, float]:
    """The tasks and the cost of a kernel that computes an image line by line."""
    *lines, width, channels = map(int, shape)
    vectors = math.prod(lines) * width * ceil_divide(channels, steps.target.lanes(f32))
    return math.prod(lines) if vectors else 0, vectors * vector_cycles


def add_window(
    steps: Steps,
    group: Group,
    kind: str,
    x: Tensor,
    travel: Sequence[WindowAxis],
    expression: Expression,
    taps: Taps | None = None,
    *,
    type: Type = f32,
    requantization: Requantization | None = None,
    stored_zero: int | None = None,
) -> None:
    deep, down, across = travel[0] if len(travel) == 3 else None, travel[-2], travel[-1]
    centres = taps is not None and taps.zero_point is not None
    spare = 3 + centres if steps.target.fma else 4 + 3 * centres
    most = min(steps.target.registers - min(across.taps, 7) - spare, 12) if taps and taps.weights.type is f32 else 4
    tile = ceil_divide(across.outputs, ceil_divide(across.outputs, most) or 1) if is_fixed(*across) else min(most, 8)
    shape = steps.shapes[group.nodes[0].outputs[0]]
    source, type = operand_of(x), taps.weights.type if taps else type
    tree = Window(
        kind, source, shape[-1], down, across, taps, tile, expression, type, requantization, stored_zero, deep
    )
    tasks, cycles = _line_tasks(steps, shape, tree.size * 0.7 + cycles_per_vector(expression))
    steps.add(window, tree, tasks=tasks, cycles=cycles, in_place=in_place(steps, group))


@lowers(pooling_operators.Pool)
class Pool(Lowering):
    fuses = True

    def _is_global(self, x: Shape) -> bool:
        travel = self.attributes.window_axes(x)
        if self.attributes.kind == "l2":
            return False
        return all(is_fixed(*s) and (s.taps, s.dilation, s.before, s.outputs) == (s.size, 1, 0, 1) for s in travel)

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        if self.node.outputs[0].quantization and not only_clamps(node):
            return False
        return super().takes(node, shapes) and not self._is_global(shapes[self.node.inputs[0]])

    def takes_pitches(self, steps: Steps) -> bool:
        return not self._is_global(steps.shapes[self.node.inputs[0]])

    def row_window(self, steps: Steps) -> WindowAxis | None:
        x, bound = steps.shapes[self.node.inputs[0]], self.bound(steps.shapes)
        return None if bound._is_global(x) else bound.attributes.window_axes(x)[0]

    def _stored_zero(self, steps: Steps, group: Group) -> int | None:
        """The zero point, if the result holds the input's own integers."""
        x, result = self.node.inputs[0], self.node.outputs[0]
        is_kept = len(group.nodes) == 1 and x.quantization == result.quantization and is_fixed(steps.shapes[x][-1])
        return x.quantization.zero_point if x.quantization and is_kept else None

    def lower(self, steps: Steps, group: Group) -> None:
        x, is_max = steps.tensor(self.node.inputs[0]), self.attributes.kind == "max"
        travel = self.attributes.window_axes(x.shape)
        if self._is_global(x.shape):
            axes = tuple(range(1, 1 + len(travel)))
            result, rounding = steps.tensor(self.node.outputs[0]), "even" if is_max else self.attributes.rounding
            add_reduction(steps, "max" if is_max else "mean", x, axes, result, f32, rounding=rounding)
        elif is_max and (zero := self._stored_zero(steps, group)) is not None:
            x, result = (tensor._replace(quantization=None) for tensor in (x, steps.tensor(self.node.outputs[0])))
            copy = Expression((), (), operand_of(result), x.pointer.type)
            add_window(steps, group, "max", x, travel, copy, type=x.pointer.type, stored_zero=passed(zero))
        else:
            self._add_pool(steps, group, x, travel)

    def _add_pool(self, steps: Steps, group: Group, x: Tensor, travel: Sequence[WindowAxis]) -> None:
        pool, wanted, expression = self.attributes, self.node.outputs[0].quantization, epilogue(steps, group)
        kind = pool.kind + ("_with_padding" if pool.kind != "max" and pool.count_padding else "")
        if pool.kind != "average" or not (x.quantization and wanted):
            add_window(steps, group, kind, x, travel, expression)
            return
        add_window(
            steps,
            group,
            kind,
            x._replace(quantization=None),
            travel,
            expression._replace(result=taking_steps(expression.result)),
            type=sum_type(x.pointer.type, math.prod(along.taps for along in travel)),
            requantization=requantization(x.quantization, wanted, pool.rounding),
        )


@lowers(pooling_operators.ArgmaxPool2D)
class ArgmaxPool(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        x, pooled, indices = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        down, across = self.attributes.window_axes(x.shape)
        tasks, cycles = _line_tasks(steps, pooled.shape, down.taps * across.taps * 4)
        cells = Cells(operand_of(x), operand_of(pooled), operand_of(indices), x.shape[3], down, across)
        steps.add(argmax_pool, cells, tasks=tasks, cycles=cycles)


@lowers(pooling_operators.Unpool2D)
class Unpool(Lowering):
    def lower(self, steps: Steps, group: Group) -> None:
        pooled, indices, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        down, across = (
            WindowAxis(result.shape[axis], taps, taps, 1, before, pooled.shape[axis])
            for axis, taps, (before, _) in zip((1, 2), self.attributes.window, self.attributes.padding, strict=True)
        )
        tasks, cycles = _line_tasks(steps, result.shape, 10)
        cells = Cells(operand_of(result), operand_of(pooled), operand_of(indices), result.shape[3], down, across)
        steps.add(unpool, cells, tasks=tasks, cycles=cycles, failure=self.attributes.index_rule)
