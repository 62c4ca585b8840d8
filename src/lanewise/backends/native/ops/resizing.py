"""Resizing, from tables of old positions and weights. A task is one row of the result.

The tables of an axis are constants if its sizes are fixed. Otherwise a step fills them, by the same formulas.

`resize` goes pixel by pixel. `resize_by_rows` is bilinear with the same bits: it stretches old rows to the new width
in the thread's scratch, which holds an even and an odd one for as long as new rows lie between them. Blending those
two takes full vectors however few the channels, and decodes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lanewise.backends.native.arguments import Word, Work, passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.expressions import Expression, Format, Operand
from lanewise.backends.native.elementwise.groups import (
    cycles_per_vector,
    epilogue,
    in_place,
    operand_of,
    vectorization_of,
)
from lanewise.backends.native.elementwise.instructions import only_clamps
from lanewise.backends.native.elementwise.kernel import Vectorization, load_ahead
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.ops.integer_sums import taking_steps
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed, round_up, smaller
from lanewise.graph.graph import Node
from lanewise.graph.inference import Shapes
from lanewise.operators import resizing
from lanewise.operators.resized_axes import Maths, ResizedAxis, share
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans, stack_array
from lanewise.simd.primitives import bitcast, cast, floor, fma, round_even, select
from lanewise.simd.shuffles import part
from lanewise.simd.types import f32, f64, i64
from lanewise.simd.values import Value

VALUES = Maths(lambda x: cast(x, f32), lambda x: cast(x, f64), floor, round_even, select)


class Samples(NamedTuple):
    """For each of `new` positions: the two of the `old` ones around it, and the weight of the second."""

    old: Word
    new: Word
    first: Pointer
    second: Pointer
    weight: Pointer


class FillSamplesArgs(NamedTuple):
    axis: ResizedAxis
    samples: Samples


def _new_positions(k: Kernel, work: Work) -> Iterator[tuple[Span, Value]]:
    """The tasks of a kernel that fills tables are the new positions. This gives a vector of them at a time."""
    for span in spans(k, work.stop - work.first, k.target.lanes(f32), start=work.first):
        yield span, k.vector(range(span.lanes), f64) + cast(k.as_value(span.start), f64)


def _as_index(position: Value) -> Value:
    """`cast` for a whole float64 from 0 to 2**52, which few CPUs do for a vector at once."""
    return bitcast(position + 2.0**52, i64) & (1 << 52) - 1


def fill_samples(k: Kernel, work: Work, f: FillSamplesArgs) -> None:
    """Fill the tables in two loops. One would be a dependency chain too long for the CPU to overlap with the next."""
    positions = f.samples.first.to(f64)
    for span, index in _new_positions(k, work):
        positions[span] = f.axis.position(VALUES, index)
    for span, _ in _new_positions(k, work):
        first, second, weight = f.axis.sample(VALUES, positions[span])
        f.samples.first[span] = _as_index(first)
        if f.axis.mode != "nearest":  # which reads no other table
            f.samples.second[span], f.samples.weight[span] = _as_index(second), cast(weight, f32)


def samples_of(steps: Steps, axis: ResizedAxis) -> Samples:
    old, new = passed(axis.old), passed(axis.new)
    if is_fixed(*axis):
        first, second, weight = resizing.samples(axis)
        return Samples(old, new, steps.table(first), steps.table(second), steps.table(weight, f32))
    samples = Samples(old, new, *(steps.temporary((axis.new,), type).pointer for type in (i64, i64, f32)))
    steps.add(fill_samples, FillSamplesArgs(axis._replace(old=old, new=new), samples), tasks=axis.new, cycles=new * 3)
    return samples


class ResizeArgs(NamedTuple):
    source: Operand
    channels: Word
    down: Samples
    across: Samples
    bilinear: bool
    expression: Expression
    vectorization: Vectorization
    scratch_pitch: Word
    """The floats between the two stretched rows, with room for a vector past the end of each."""

    def between(self, a: Value, b: Value, weight: Value) -> Value:
        """Interpolate. Quantized pixels avoid the fused multiply-add, so that every CPU gives the same result."""
        return (b - a) * weight + a if self.source.format.scaling else fma(b - a, weight, a)


def resize(k: Kernel, work: Work, r: ResizeArgs) -> None:
    load_ahead(r)
    for row in k.loop(work.first, work.stop):
        image, y = row // r.down.new, row % r.down.new
        above, below = ((side[y] + image * r.down.old) * r.across.old for side in (r.down.first, r.down.second))
        downward = r.down.weight[y]
        for x in k.loop(0, r.across.new):
            left = r.across.first[x]
            right = r.across.second[x]
            rightward = r.across.weight[x]
            along = r.expression.along(row * r.across.new + x)
            for span in r.vectorization.spans(k, r.channels):
                if r.bilinear:
                    upper, lower = (
                        r.between(r.source.load(start + left, span), r.source.load(start + right, span), rightward)
                        for start in (above, below)
                    )
                    along.finish(0, span, r.between(upper, lower, downward))
                else:
                    along.finish(0, span, r.source.load(above + left, span, along.compute))


def resize_by_rows(k: Kernel, work: Work, r: ResizeArgs) -> None:
    def stretched(old_row: Value) -> Pointer:
        offset: Value = (old_row & 1) * r.scratch_pitch
        return work.scratch.to(f32) + offset

    load_ahead(r)
    held = stack_array(k, i64, 2)
    held[0] = held[1] = -1
    # Without operands nothing tells the pixels of a row apart, so it is one long row.
    pixels, columns = (r.across.new, r.channels) if r.expression.operands else (1, r.across.new * r.channels)
    for row in k.loop(work.first, work.stop):
        image, y = row // r.down.new, row % r.down.new
        above, below = (side[y] + image * r.down.old for side in (r.down.first, r.down.second))
        for old_row in k.loop(above, below + 1):
            assert isinstance(old_row, Value)
            with k.when(held[old_row & 1].differs(old_row)):
                held[old_row & 1] = old_row
                _stretch(k, r, old_row * r.across.old, stretched(old_row))
        weight = r.down.weight[y]
        for x in k.loop(0, pixels):
            upper, lower = (stretched(old_row) + x * r.channels for old_row in (above, below))
            along = r.expression.along(row * r.across.new + x)
            for span in r.vectorization.spans(k, columns):
                along.finish(0, span, r.between(upper[span], lower[span], weight))


def _stretch(k: Kernel, r: ResizeArgs, start: Value, row: Pointer) -> None:
    for x in k.loop(0, r.across.new):
        left = start + r.across.first[x]
        right = start + r.across.second[x]
        weight = r.across.weight[x]
        for span in spans(k, r.channels, k.target.lanes(f32)):
            value = r.between(r.source.load(left, span), r.source.load(right, span), weight)
            (row + x * r.channels)[span._replace(used=None)] = value


class Taps(NamedTuple):
    """For each of `new` positions: a row of `width` of the `old` ones, and a row of their weights."""

    old: Word
    new: Word
    width: Word
    positions: Pointer
    weights: Pointer


class FillTapsArgs(NamedTuple):
    axis: ResizedAxis
    taps: Taps


def fill_taps(k: Kernel, work: Work, f: FillTapsArgs) -> None:
    width = f.taps.width

    def tap(position: Value, number: Word) -> tuple[Value, Value]:
        return f.axis.tap(VALUES, position, cast(number + 1 - width // 2, f64))

    for span, index in _new_positions(k, work):
        position = f.axis.position(VALUES, index)
        total = k.variable(k.constant(0, f64, span.lanes))
        for number in k.loop(0, width):
            total.value += tap(position, number)[1]
        for number in k.loop(0, width):
            old, weight = tap(position, number)
            olds, weights = _as_index(old), cast(share(VALUES, weight, total.value), f32)
            for lane in range(span.lanes):
                with k.when(span.used is None or span.used > lane):
                    entry = (span.start + lane) * width + number
                    f.taps.positions[entry], f.taps.weights[entry] = part(olds, lane, 1), part(weights, lane, 1)


def taps_of(steps: Steps, axis: ResizedAxis) -> Taps:
    old, new, width = map(passed, (axis.old, axis.new, 2 * resizing.reach_of(axis)))
    if is_fixed(*axis):
        positions, weights = resizing.taps(axis)
        return Taps(old, new, width, steps.table(positions), steps.table(weights, f32))
    taps = Taps(old, new, width, *(steps.temporary((new, width), type).pointer for type in (i64, f32)))
    steps.add(fill_taps, FillTapsArgs(axis._replace(old=old, new=new), taps), tasks=axis.new, cycles=new * width * 8)
    return taps


class FilterAxisArgs(NamedTuple):
    """One axis of a resize with any number of taps. A task is one row of the result; rows are as long as the pitch."""

    source: Operand
    result: Operand
    taps: Taps


def filter_axis(k: Kernel, work: Work, f: FilterAxisArgs) -> None:
    old, new, width, positions, weights = f.taps
    for row in k.loop(work.first, work.stop):
        top, first = row // new * old, row % new * width
        for span in spans(k, f.source.pitch, k.target.lanes(f32)):
            total = k.variable(k.constant(0, f32, span.lanes))
            for tap in k.loop(first, first + width):
                total.value = fma(f.source.load(top + positions[tap], span), weights[tap], total.value)
            f.result.store(row, span, total.value)


@lowers(resizing.Resize)
class Resize(Lowering):
    fuses = True

    def can_fuse(self, node: Node, shapes: Shapes) -> bool:
        if self.attributes.is_filter:
            return False
        return only_clamps(node) if self.node.outputs[0].quantization else super().can_fuse(node, shapes)

    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(group.nodes[-1].outputs[0])
        for is_copy in steps.choose(self.attributes.is_copy(x.shape)):
            operation = replace(self.attributes, mode="nearest", antialias=False) if is_copy else self.attributes
            if not operation.is_filter:
                self._add_samples(steps, group, operation, x)
                continue
            for has_elements in steps.choose(result.size > 0, usual=True):
                if has_elements:
                    self._add_filter(steps, operation, x, result)

    def _add_samples(self, steps: Steps, group: Group, operation: resizing.Resize, x: Tensor) -> None:
        (source_value,), (result_value,) = self.node.inputs, self.node.outputs
        source = operand_of(x)
        expression = epilogue(steps, group)
        bilinear = operation.mode == "bilinear"
        if not bilinear and len(group.nodes) == 1 and source_value.quantization == result_value.quantization:
            bits = Format(source.format.type)
            source = source._replace(format=bits)
            expression = Expression((), (), expression.result._replace(format=bits), bits.type)
        elif source_value.quantization:
            source, expression = self._in_result_steps(source, expression)

        batch, height, width, channels = steps.shapes[result_value]
        whole_floats = source.format.type is f32 and is_fixed(channels) and channels % self.lanes == 0
        by_rows = bilinear and not whole_floats
        vectorization = vectorization_of(expression, self.target)
        pitch = round_up(width * channels, self.lanes) + self.lanes
        down, across = (samples_of(steps, operation.along(x.shape, axis)) for axis in (1, 2))
        vectors = batch * height * width * ceil_divide(channels, self.lanes)
        steps.add(
            resize_by_rows if by_rows else resize,
            ResizeArgs(source, channels, down, across, bilinear, expression, vectorization, passed(pitch)),
            tasks=batch * height * smaller(channels, 1),
            cycles=vectors * (2 + cycles_per_vector(expression)),
            scratch_bytes=2 * pitch * f32.size if by_rows else 0,
            in_place=in_place(steps, group),
        )

    def _in_result_steps(self, source: Operand, expression: Expression) -> tuple[Operand, Expression]:
        """Have a quantized source decoded straight to steps of the result, which then needs no scaling of its own."""
        assert source.format.scaling
        offset, factor = self.attributes.decoding(self.node.inputs[0].type, self.node.outputs[0].type)
        scaling = source.format.scaling._replace(scale=factor, zero_point=offset)
        result = taking_steps(expression.result)
        result = result._replace(format=result.format._replace(half_away=self.attributes.arithmetic == "16-bit"))
        return source._replace(format=source.format._replace(scaling=scaling)), expression._replace(result=result)

    def _add_filter(self, steps: Steps, operation: resizing.Resize, x: Tensor, result: Tensor) -> None:
        """Filter across and then down, so that the second pass has whole rows for its vectors."""
        widened = steps.temporary((*x.shape[:2], *result.shape[2:]))
        for axis, source, destination in (2, x, widened), (1, widened, result):
            taps = taps_of(steps, operation.along(x.shape, axis))
            columns = x.shape[3] if axis == 2 else passed(result.shape[2] * x.shape[3])
            tasks = math.prod(destination.shape[: axis + 1])
            cycles = tasks * ceil_divide(columns, self.lanes) * (2 * taps.width + 8)
            args = FilterAxisArgs(operand_of(source, columns), operand_of(destination, columns), taps)
            steps.add(filter_axis, args, tasks=tasks, cycles=cycles)
