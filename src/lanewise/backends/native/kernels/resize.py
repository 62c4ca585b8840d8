"""Resizing, from tables of sample positions. A task is one line of the result.

`resize` goes pixel by pixel. `resize_by_lines` is bilinear with the same bits: it stretches old lines to the new width
in the thread's scratch, which holds an even and an odd one for as long as new lines lie between them. Blending those
two takes full vectors however few the channels, and decodes nothing.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Expression, Operand
from lanewise.backends.native.elementwise.kernel import Pace, load_ahead
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, spans, stack_array
from lanewise.simd.primitives import fma
from lanewise.simd.types import f32, i64
from lanewise.simd.values import Size, Value


class Samples(NamedTuple):
    """For each of `new` positions: the two of the `old` ones around it, and the weight of the second."""

    old: Size
    new: Size
    first: Pointer
    second: Pointer
    weight: Pointer


class Resizing(NamedTuple):
    source: Operand
    channels: Size
    down: Samples
    across: Samples
    bilinear: bool
    expression: Expression
    pace: Pace
    scratch_pitch: Size
    """The floats between the two stretched lines, with room for a vector past the end of each."""

    def between(self, a: Value, b: Value, weight: Value) -> Value:
        """Quantized pixels do without the fused multiply-add, so that a CPU that lacks it gives the same."""
        return (b - a) * weight + a if self.source.format.scaling else fma(b - a, weight, a)


def resize(k: Kernel, work: Work, r: Resizing) -> None:
    load_ahead(r)
    for line in k.loop(work.first, work.stop):
        image, y = line // r.down.new, line % r.down.new
        above, below = ((side[y] + image * r.down.old) * r.across.old for side in (r.down.first, r.down.second))
        downward = r.down.weight[y]
        for x in k.loop(0, r.across.new):
            left, right, rightward = r.across.first[x], r.across.second[x], r.across.weight[x]
            along = r.expression.along(line * r.across.new + x)
            for span in r.pace.spans(k, r.channels):
                if r.bilinear:
                    upper, lower = (
                        r.between(r.source.load(start + left, span), r.source.load(start + right, span), rightward)
                        for start in (above, below)
                    )
                    along.finish(0, span, r.between(upper, lower, downward))
                else:
                    along.finish(0, span, r.source.load(above + left, span, along.compute))


def resize_by_lines(k: Kernel, work: Work, r: Resizing) -> None:
    def stretched(old_line: Value) -> Pointer:
        return work.scratch.to(f32) + (old_line & 1) * r.scratch_pitch

    load_ahead(r)
    held = stack_array(k, i64, 2)
    held[0] = held[1] = -1
    # Without operands nothing tells the pixels of a line apart, so it is one long row.
    pixels, columns = (r.across.new, r.channels) if r.expression.operands else (1, r.across.new * r.channels)
    for line in k.loop(work.first, work.stop):
        image, y = line // r.down.new, line % r.down.new
        above, below = (side[y] + image * r.down.old for side in (r.down.first, r.down.second))
        for old_line in k.loop(above, below + 1):
            assert isinstance(old_line, Value)
            with k.when(held[old_line & 1].differs(old_line)):
                held[old_line & 1] = old_line
                _stretch(k, r, old_line * r.across.old, stretched(old_line))
        weight = r.down.weight[y]
        for x in k.loop(0, pixels):
            upper, lower = (stretched(old_line) + x * r.channels for old_line in (above, below))
            along = r.expression.along(line * r.across.new + x)
            for span in r.pace.spans(k, columns):
                along.finish(0, span, r.between(upper[span], lower[span], weight))


class Filtering(NamedTuple):
    """One axis of a resize with any number of taps. A task is one row of the result; rows are as long as the pitch."""

    source: Operand
    result: Operand
    positions: Pointer
    weights: Pointer
    old: Size
    new: Size
    taps: Size


def filter_axis(k: Kernel, work: Work, f: Filtering) -> None:
    for row in k.loop(work.first, work.stop):
        top, first = row // f.new * f.old, row % f.new * f.taps
        for span in spans(k, f.source.pitch, k.target.lanes(f32)):
            total = k.variable(k.constant(0, f32, span.lanes))
            for tap in k.loop(first, first + f.taps):
                total.value = fma(f.source.load(top + f.positions[tap], span), f.weights[tap], total.value)
            f.result.store(row, span, total.value)


def _stretch(k: Kernel, r: Resizing, start: Value, line: Pointer) -> None:
    for x in k.loop(0, r.across.new):
        left, right, weight = start + r.across.first[x], start + r.across.second[x], r.across.weight[x]
        for span in spans(k, r.channels, k.target.lanes(f32)):
            value = r.between(r.source.load(left, span), r.source.load(right, span), weight)
            (line + x * r.channels)[span._replace(used=None)] = value
