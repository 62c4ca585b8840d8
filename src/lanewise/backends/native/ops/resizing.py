"""Resizing an image."""

from __future__ import annotations

from collections.abc import Mapping

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.elementwise.expressions import Expression, Format, Operand
from lanewise.backends.native.elementwise.groups import cycles_per_vector, epilogue, in_place, operand_of, pace_of
from lanewise.backends.native.elementwise.instructions import only_clamps
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.resize import Filtering, Resizing, Samples, filter_axis, resize, resize_by_lines
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.ops.integer_sums import taking_steps
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed, round_up
from lanewise.graph.graph import Node, Value
from lanewise.graph.shapes import Shape
from lanewise.operators import resizing as resizing_operators
from lanewise.simd.types import f32


@lowers(resizing_operators.Resize)
class Resize(Lowering):
    fuses = True

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        return only_clamps(node) if self.node.outputs[0].quantization else super().takes(node, shapes)

    def _in_result_steps(self, source: Operand, expression: Expression) -> tuple[Operand, Expression]:
        """Have a quantized source decoded straight to steps of the result, which then needs no scaling of its own."""
        assert source.format.scaling
        offset, factor = self.attributes.decoding(self.node.inputs[0].type, self.node.outputs[0].type)
        scaling = source.format.scaling._replace(scale=factor, zero_point=offset)
        result = taking_steps(expression.result)
        result = result._replace(format=result.format._replace(half_away=self.attributes.arithmetic == "16-bit"))
        return source._replace(format=source.format._replace(scaling=scaling)), expression._replace(result=result)

    def lower(self, steps: Steps, group: Group) -> None:
        (source_value,), (result_value,) = self.node.inputs, self.node.outputs
        x, shape = steps.tensor(source_value), steps.shapes[result_value]

        def samples(axis: int) -> Samples:
            first, second, weight = self.attributes.samples(x.shape, axis)
            old, new = x.shape[axis], shape[axis]
            return Samples(passed(old), passed(new), steps.table(first), steps.table(second), steps.table(weight, f32))

        source, expression, bilinear = operand_of(x), epilogue(steps, group), self.attributes.mode == "bilinear"
        if not bilinear and len(group.nodes) == 1 and source_value.quantization == result_value.quantization:
            bits = Format(source.format.type)
            source = source._replace(format=bits)
            expression = Expression((), (), expression.result._replace(format=bits), bits.type)
        elif source_value.quantization:
            source, expression = self._in_result_steps(source, expression)

        batch, height, width, channels = map(int, shape)
        whole_floats = source.format.type is f32 and is_fixed(shape[3]) and channels % self.lanes == 0
        by_lines, pace = bilinear and not whole_floats, pace_of(expression, self.target)
        pitch = round_up(width * channels, self.lanes) + self.lanes
        down, across = samples(1), samples(2)
        vectors = batch * height * width * ceil_divide(channels, self.lanes)
        steps.add(
            resize_by_lines if by_lines else resize,
            Resizing(source, shape[3], down, across, bilinear, expression, pace, passed(pitch)),
            tasks=batch * height if vectors else 0,
            cycles=vectors * (2 + cycles_per_vector(expression)),
            scratch_bytes=2 * pitch * f32.size if by_lines else 0,
            in_place=in_place(steps, group),
        )


@lowers(resizing_operators.Resize, when=lambda node: node.attributes.is_filter)
class Filter(Lowering):
    """Across and then down, so that the second pass has whole lines for its vectors."""

    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0])
        if not result.size:
            return
        widened = steps.temporary((*x.shape[:2], *result.shape[2:]))
        for axis, source, destination in (2, x, widened), (1, widened, result):
            old, weights = self.attributes.taps(x.shape, axis)
            columns = x.shape[3] if axis == 2 else passed(result.shape[2] * x.shape[3])
            length, new, taps = map(passed, (x.shape[axis], *old.shape))
            tables = steps.table(old), steps.table(weights, f32)
            ends = operand_of(source, columns), operand_of(destination, columns)
            tasks = destination.size // columns
            cycles = tasks * ceil_divide(columns, self.lanes) * (2 * taps + 8)
            steps.add(filter_axis, Filtering(*ends, *tables, length, new, taps), tasks=tasks, cycles=cycles)
