"""Reductions and softmax along the middle axis of a tensor seen as (outer, length, inner).

Where `inner` is 1 a task is one row, and the lanes lie along it. Otherwise the lanes lie across, and a task is a
strip of a few vectors. Rows too short to fill a vector are taken a block at a time, and shuffled so that each lane
holds one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.kernels.folds import STRIP_VECTORS, SUM, Fold
from lanewise.backends.native.kernels.integer_sums import Requantization
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Span, spans
from lanewise.simd.primitives import at_least, at_most, cast, maximum, minimum
from lanewise.simd.shuffles import deinterleave, interleave
from lanewise.simd.types import Type, f32, f64
from lanewise.simd.values import Number, Size, Value


class Lines(NamedTuple):
    """Both operands have a pitch of `inner`."""

    kind: str
    source: Operand
    result: Operand
    length: Size
    inner: Size
    factor: Number | None
    """What a reduction multiplies its result by, and softmax each distance from its leading element."""
    compute: Type = f32
    short_rows: Size | None = None
    """How many rows there are, if a task is a block of them. Their length is then an int."""
    squared: bool = False
    """Whether a reduction combines the squares of the elements."""
    least_leads: bool = False
    """Whether the factor of a softmax is negative."""
    requantization: Requantization | None = None
    """Given for the last step of a sum or mean of stored integers."""
    terms: Size = 1
    """How many of those each result holds."""


def _fold_for(kind: str, type: Type) -> Fold:
    low, high = (-math.inf, math.inf) if type is f32 else type.limits
    folds = {"max": (maximum, low), "min": (minimum, high), "any": (maximum, 0), "all": (minimum, 1)}
    combine, identity = {**folds, "prod": (operator.mul, 1)}.get(kind, (operator.add, 0))
    return Fold(combine, identity, type)


def _blocks(k: Kernel, work: Work, lines: Lines, count: Size) -> Iterator[tuple[Span, list[Span]]]:
    """The rows of each task, and the vectors that their elements lie in."""
    lanes, length = k.target.lanes(lines.compute), lines.length
    assert isinstance(length, int)
    offsets = range(0, length * lanes, lanes)
    for task in k.loop(work.first, work.stop):
        first = task * lanes
        rows = k.as_value(count - first)
        with k.when(rows >= lanes):
            yield Span(first, lanes), [Span(first * length + at, lanes) for at in offsets]
        with k.when(rows < lanes):
            used = [at_most(at_least(rows * length - at, 0), lanes) for at in offsets]
            vectors = [Span(first * length + at, lanes, some) for at, some in zip(offsets, used, strict=True)]
            yield Span(first, lanes, rows), vectors


def _strips(k: Kernel, work: Work, lines: Lines) -> Iterator[tuple[Size, list[Span]]]:
    """The outer index and the columns of each task."""
    lanes = k.target.lanes(lines.compute)
    width = lanes * STRIP_VECTORS
    per_outer = (lines.inner + (width - 1)) // width
    for task in k.loop(work.first, work.stop):
        outer, start = task // per_outer, task % per_outer * width
        whole = k.as_value(start + width) <= lines.inner
        if not isinstance(lines.inner, int) or lines.inner >= width:
            with k.when(whole):
                yield outer, [Span(start + at, lanes) for at in range(0, width, lanes)]
        with k.when(~whole):
            for span in spans(k, lines.inner % width, lanes, start=start):
                yield outer, [span]


def reduce(k: Kernel, work: Work, lines: Lines) -> None:
    folding = _fold_for(lines.kind, lines.compute)

    def term(row: Size, span: Span) -> Value:
        x = lines.source.load(row, span, lines.compute)
        return x * x if lines.squared else at_most(x, 1) if lines.kind in ("any", "all") else x

    def store(outer: Size, span: Span, total: Value) -> None:
        if lines.requantization:
            total = lines.requantization.steps(total, lines.terms, lines.terms if lines.kind == "mean" else 1)
        lines.result.store(outer, span, total if lines.factor is None else total * lines.factor)

    def reduce_row(outer: Size) -> None:
        store(outer, Span(0, 1), folding.row(k, lines.length, lambda span: term(outer * lines.length, span)))

    def reduce_strip(outer: Size, strip: list[Span]) -> None:
        def load(index: Size) -> list[Value]:
            return [term(outer * lines.length + index, span) for span in strip]

        totals = folding.strip(k, lines.length, [span.lanes for span in strip], load)
        for span, total in zip(strip, totals, strict=True):
            store(outer, span, total)

    def reduce_block(rows: Span, vectors: list[Span]) -> None:
        store(0, rows, functools.reduce(folding.combine, deinterleave([term(0, span) for span in vectors])))

    _for_each_task(k, work, lines, reduce_row, reduce_strip, reduce_block)


def softmax(k: Kernel, work: Work, lines: Lines) -> None:
    """Three passes: the maximum, the sum of the powers, the division. A float32 result keeps the powers meanwhile.

    For log_softmax, `reciprocal` is the logarithm of the reciprocal, and is added. For a quantized result the powers
    are added in float64, so that the order of the sum, which follows from the shape, does not move it by a step.
    """
    peak = Fold(at_most, math.inf) if lines.least_leads else Fold(at_least, -math.inf)
    logarithmic = lines.kind == "log_softmax"
    keeps = lines.result.format.type is f32 and not logarithmic
    load, adding = lines.source.load, SUM._replace(type=f64) if lines.result.format.scaling else SUM

    def exponent(x: Value, top: Value) -> Value:
        return x - top if lines.factor is None else (x - top) * lines.factor

    def power(row: Size, span: Span, top: Value) -> Value:
        value = maths.exp_nonpositive(exponent(load(row, span), top))
        if keeps:
            lines.result.store(row, span, value)
        return value

    def term(row: Size, span: Span, top: Value) -> Value:
        return cast(power(row, span, top), adding.type)

    def inverse(total: Value) -> Value:
        return -maths.log(cast(total, f32)) if logarithmic else 1.0 / cast(total, f32)

    def divide(row: Size, span: Span, top: Value, reciprocal: Value) -> None:
        if logarithmic:
            lines.result.store(row, span, exponent(load(row, span), top) + reciprocal)
        else:
            own = lines.result.load(row, span) if keeps else power(row, span, top)
            lines.result.store(row, span, own * reciprocal)

    def softmax_row(outer: Size) -> None:
        row = outer * lines.length
        top = peak.row(k, lines.length, lambda span: load(row, span))
        reciprocal = inverse(adding.row(k, lines.length, lambda span: term(row, span, top)))
        for span in spans(k, lines.length, k.target.lanes(f32)):
            divide(row, span, top, reciprocal)

    def softmax_strip(outer: Size, strip: list[Span]) -> None:
        first, lanes = outer * lines.length, [span.lanes for span in strip]
        tops = peak.strip(k, lines.length, lanes, lambda index: [load(first + index, span) for span in strip])
        columns = list(zip(strip, tops, strict=True))
        sums = adding.strip(k, lines.length, lanes, lambda index: [term(first + index, *each) for each in columns])
        reciprocals = list(map(inverse, sums))
        for index in k.loop(0, lines.length):
            for (span, top), reciprocal in zip(columns, reciprocals, strict=True):
                divide(first + index, span, top, reciprocal)

    def softmax_block(_: Span, vectors: list[Span]) -> None:
        columns = deinterleave([load(0, span) for span in vectors])
        top = functools.reduce(peak.combine, columns)
        powers = [maths.exp_nonpositive(exponent(column, top)) for column in columns]
        reciprocal = inverse(functools.reduce(adding.combine, (cast(x, adding.type) for x in powers)))
        results = [exponent(x, top) + reciprocal for x in columns] if logarithmic else [x * reciprocal for x in powers]
        for span, vector in zip(vectors, interleave(results), strict=True):
            lines.result.store(0, span, vector)

    _for_each_task(k, work, lines, softmax_row, softmax_strip, softmax_block)


def _for_each_task(
    k: Kernel,
    work: Work,
    lines: Lines,
    row: Callable[[Size], None],
    strip: Callable[[Size, list[Span]], None],
    block: Callable[[Span, list[Span]], None],
) -> None:
    if lines.short_rows is not None:
        for rows, vectors in _blocks(k, work, lines, lines.short_rows):
            block(rows, vectors)
    elif lines.inner == 1:
        for outer in k.loop(work.first, work.stop):
            row(outer)
    else:
        for outer, columns in _strips(k, work, lines):
            strip(outer, columns)
