"""The kernels that turn a piece of a stored matrix into panels, as a model loads.

They run on this CPU, whatever target the panels are for: the layout is among their arguments. Every size and stride is
passed, so one small kernel serves all the matrices of a type, in either order.

A kernel returns `MISFIT` if an element does not survive its encoding. It can also compare in place of writing, to tell
whether some panels hold the matrix already.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise.backends.native.arguments import Word, Work
from lanewise.simd.dots import byte_layout
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span
from lanewise.simd.numbers import convert
from lanewise.simd.primitives import absolute, any_lane, at_most, bitcast, cast, select
from lanewise.simd.shuffles import shuffle, vector_of
from lanewise.simd.targets import ByteDot
from lanewise.simd.types import RAW, Type, f32, i8, i32, i64
from lanewise.simd.values import Size, Value

MISFIT = 1


class Strided(NamedTuple):
    """A matrix that has a row for each output channel."""

    start: Pointer
    row_stride: Word
    stride: Word

    def column(self, rows: list[Size], index: Size) -> Value:
        return vector_of([(self.start + index * self.stride)[row * self.row_stride] for row in rows])


class Placement(NamedTuple):
    """Where a piece goes. It starts a panel, and ends one or else the matrix."""

    panels: Pointer
    """The first of the piece's."""
    outputs: Word
    padded_outputs: Word
    panel: Word
    words: Word
    """Of each output channel, in the whole matrix."""
    first_word: Word
    compares: Word
    lanes: int
    """The output channels that the kernel takes at a time."""


class Fields(NamedTuple):
    """How integers lie in a word."""

    bits: int
    shifts: tuple[int, ...]
    """The lowest bit of each."""
    dot: ByteDot | None = None
    is_unsigned: bool = False
    """Whether each has half its range added, in place of a sign."""


class ElementPiece(NamedTuple):
    source: Strided
    depth: Word
    placement: Placement


class IntegerPiece(NamedTuple):
    source: Strided
    has_nibbles: bool
    """Whether an element of the source holds the unsigned 4-bit weights of a whole word, the first in its low bits."""
    runs: Word
    length: Word
    zero_points: Strided
    signs: Strided
    """Both by run. A word holds `(weight - zero point) * sign`."""
    fields: Fields
    sums: Pointer | None
    """Takes the sum of each channel's fields, and after all those the sum of their absolute values."""
    placement: Placement


class _Group(NamedTuple):
    """A vector of output channels."""

    first: Size
    rows: list[Size]
    """Those that pad the last panel repeat the last channel."""
    is_used: Value
    words: Pointer
    pitch: Size


def _groups(k: Kernel, work: Work, p: Placement) -> Iterator[_Group]:
    """A task is one panel."""
    for panel in k.loop(work.first, work.stop):
        start = panel * p.panel
        pitch = at_most(p.padded_outputs - start, p.panel)
        for within in k.loop(0, pitch, p.lanes):
            first = start + within
            rows = [at_most(first + lane, p.outputs - 1) for lane in range(p.lanes)]
            is_used = Span(0, p.lanes, at_most(p.outputs - first, p.lanes)).mask(k)
            yield _Group(first, rows, is_used, p.panels + (start * p.words + p.first_word * pitch + within), pitch)


def _put(k: Kernel, p: Placement, group: _Group, index: Size, words: Value) -> None:
    raw, span = RAW[words.type.size], Span(index * group.pitch, p.lanes)
    with k.when(p.compares.equals(0)):
        group.words.to(raw)[span] = bitcast(words, raw)
    with k.when(p.compares.differs(0)):
        k.fail(any_lane(group.words.to(raw)[span].differs(bitcast(words, raw))), MISFIT)


def pack_elements(k: Kernel, work: Work, piece: ElementPiece) -> None:
    """The panels have the source's type, or a narrower one."""
    for group in _groups(k, work, piece.placement):
        for index in k.loop(0, piece.depth):
            given = piece.source.column(group.rows, index)
            given = select(group.is_used, given, 0)
            stored = convert(given, group.words.type)
            if stored.type is not given.type:
                k.fail(any_lane(bitcast(convert(stored, f32), i32).differs(bitcast(given, i32))), MISFIT)
            _put(k, piece.placement, group, index, stored)


def pack_integers(k: Kernel, work: Work, piece: IntegerPiece) -> None:
    """Every run starts a new word, and is padded with zeros."""
    p, fields = piece.placement, piece.fields
    per_run = (piece.length + (len(fields.shifts) - 1)) // len(fields.shifts)
    for group in _groups(k, work, p):
        totals = [k.variable(k.constant(0, i64, p.lanes)) for _ in range(2 if piece.sums else 0)]
        for run in k.loop(0, piece.runs):
            flips = cast(piece.signs.column(group.rows, run), i32) >> 1  # (a ^ -1) - (b ^ -1) is b - a
            zeros = cast(piece.zero_points.column(group.rows, run), i32) ^ flips
            for word in k.loop(0, per_run):
                weights = _centred(piece, group, run, word, flips, zeros)
                _put(k, p, group, run * per_run + word, _encoded(k, fields, weights, p.panels.type, group.is_used))
                for total, terms in zip(totals, (weights, map(absolute, weights)), strict=False):
                    total.value += cast(sum(terms, k.constant(0, i32, p.lanes)), i64)
        if piece.sums:
            for number, total in enumerate(totals):
                piece.sums[Span(number * p.padded_outputs + group.first, p.lanes)] = total.value


def _centred(piece: IntegerPiece, group: _Group, run: Size, word: Size, flips: Value, zeros: Value) -> list[Value]:
    """The weights of one word of a run."""
    count = len(piece.fields.shifts)
    if piece.has_nibbles:
        nibbles = cast(piece.source.column(group.rows, run * (piece.length // count) + word), i32)
        return [((nibbles >> 4 * field & 15) ^ flips) - zeros for field in range(count)]
    weights = []
    for at in (word * count + field for field in range(count)):
        stored = piece.source.column(group.rows, run * piece.length + at_most(at, piece.length - 1))
        weights.append(select(at < piece.length, (cast(stored, i32) ^ flips) - zeros, 0))
    return weights


def _encoded(k: Kernel, fields: Fields, weights: list[Value], type: Type, is_used: Value) -> Value:
    half, lanes = 1 << fields.bits - 1, is_used.lanes
    words, all_bits = k.constant(0, type, lanes), k.constant(0, i32, lanes)
    for weight, shift in zip(weights, fields.shifts, strict=True):
        words |= cast(weight + half, type) << shift
        all_bits |= weight + half
    k.fail(any_lane((all_bits >> fields.bits).differs(0)), MISFIT)
    signs = 0 if fields.is_unsigned else sum(half << shift for shift in fields.shifts)
    words = select(is_used, words ^ signs, 0)
    if fields.dot is None:
        return words
    octets = bitcast(words, i8)
    return bitcast(shuffle(octets, octets, byte_layout(np.arange(octets.lanes), fields.dot)), type)
