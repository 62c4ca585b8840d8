"""The time loop of a recurrent layer.

A task takes some sequences of the batch through all the steps in one direction, with their states in scratch memory.
Each step multiplies the hidden states by the recurrent weights, and then works out the gates unit by unit.

Weights are packed as (direction, panel, depth, `PANEL_VECTORS` vectors), in whole blocks of `BLOCK_PANELS` panels. A
tile of few rows takes several panels at once. Odd steps walk the blocks backwards, so that weights which outgrow a
cache start with the part that is still in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.kernels.expressions import Operand
from lanewise.backends.native.kernels.nests import Cut
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_least, at_most, cast, fma, select
from lanewise.simd.types import f32, i64
from lanewise.simd.values import Number, Size, Value

PANEL_VECTORS = 2
BLOCK_PANELS = 4
TILE_ROWS = 6
_PANELS_FOR_ROWS = {1: 4, 2: 2}

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "sigmoid": maths.sigmoid,
    "tanh": maths.tanh,
    "relu": lambda x: at_least(x, 0.0),
}


class Matrix(NamedTuple):
    panels: Pointer
    blocks: int
    """In each direction."""


class Sequences(NamedTuple):
    """A tensor whose rows are the sequences of the batch, with `stride` elements from one step to the next."""

    rows: Operand
    stride: Size


class Layer(NamedTuple):
    cell: str
    projection: Sequences
    result: Sequences
    initial: tuple[Operand | None, ...]
    final: tuple[Operand, ...]
    weights: Matrix
    reset_weights: Matrix | None
    """The new gate's, if a GRU resets the state first. `weights` then has the other two gates."""
    bias: Operand | None
    peepholes: Operand | None
    lengths: Pointer | None
    steps: Size
    batch: Cut
    units: int
    gates: int
    pitch: int
    """Of every array in scratch memory, which has for each sequence the products and then two states."""
    state_offsets: tuple[int, int]
    direction: str
    activations: tuple[str, ...]
    clip: Number | None


class _Task:
    def __init__(self, k: Kernel, layer: Layer, scratch: Pointer, task: Size) -> None:
        self.k, self.layer = k, layer
        self.direction: Size = task // layer.batch.blocks if layer.direction == "bidirectional" else 0
        self.first, self.count = layer.batch.part(task % layer.batch.blocks)
        self.products, self.states = scratch, [scratch + offset for offset in layer.state_offsets]

    def run(self) -> None:
        k, layer = self.k, self.layer
        for row, span, place in self._state_elements():
            for state, initial in zip(self.states, layer.initial, strict=False):
                (state + row * layer.pitch)[span] = initial.load(place, span) if initial else 0.0
        for step in k.loop(0, layer.steps):
            backwards = k.as_value(self.direction).equals(1) if layer.direction == "bidirectional" else False
            time = select(layer.direction == "reverse" or backwards, layer.steps - 1 - step, step)
            self._multiply(layer.weights, self.states[0], self.products, step)
            if layer.reset_weights:
                for row in k.loop(0, self.count):
                    self._reset(_Step(self, row, time))
                self._multiply(layer.reset_weights, self.states[1], self.products + 2 * layer.units, step)
            for row in k.loop(0, self.count):
                self._advance(_Step(self, row, time))
        for row, span, place in self._state_elements():
            for state, final in zip(self.states, layer.final, strict=False):
                final.store(place, span, (state + row * layer.pitch)[span])

    def _units(self) -> Iterator[Span]:
        return spans(self.k, self.layer.units, self.k.target.lanes(f32))

    def _state_elements(self) -> Iterator[tuple[Size, Span, Size]]:
        """Each row of the task and span of units, with the row in a (directions, batch, units) tensor."""
        for row in self.k.loop(0, self.count):
            for span in self._units():
                yield row, span, self.direction * self.layer.batch.size + self.first + row

    def _multiply(self, matrix: Matrix, states: Pointer, products: Pointer, step: Size) -> None:
        k, layer = self.k, self.layer
        width = PANEL_VECTORS * k.target.lanes(f32)
        for turn in k.loop(0, matrix.blocks):
            block = select(k.as_value(step % 2).equals(0), turn, matrix.blocks - 1 - turn)
            weights = matrix.panels + (self.direction * matrix.blocks + block) * (BLOCK_PANELS * width * layer.units)
            for row, rows in k.tiles(0, self.count, TILE_ROWS):
                panels = _PANELS_FOR_ROWS.get(rows, 1)
                for panel in k.loop(0, BLOCK_PANELS, panels):
                    to = products + row * layer.pitch + (block * BLOCK_PANELS + panel) * width
                    self._tile(states + row * layer.pitch, rows, weights + panel * (width * layer.units), panels, to)

    def _tile(self, states: Pointer, rows: int, weights: Pointer, panels: int, products: Pointer) -> None:
        k, layer, lanes = self.k, self.layer, self.k.target.lanes(f32)
        width = PANEL_VECTORS * lanes
        starts = [panel * width * layer.units + at for panel in range(panels) for at in range(0, width, lanes)]
        sums = [[k.variable(k.constant(0, f32, lanes)) for _ in starts] for _ in range(rows)]
        for unit in k.loop(0, layer.units):
            vectors = [weights[Span(unit * width + start, lanes)] for start in starts]
            for row, totals in enumerate(sums):
                x = states[unit + row * layer.pitch]
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = fma(x, vector, total.value)
        for row, totals in enumerate(sums):
            for column, total in enumerate(totals):
                products[Span(row * layer.pitch + column * lanes, lanes)] = total.value

    def _reset(self, step: _Step) -> None:
        for span in self._units():
            step.states[1][span] = step.activate(0, step.total(0, span)) * step.states[0][span]

    def _advance(self, step: _Step) -> None:
        k, layer = self.k, self.layer
        cell = {"lstm": step.lstm, "gru": step.gru, "rnn": step.rnn}[layer.cell]
        running = cast(layer.lengths[step.sequence], i64) > step.time if layer.lengths else True
        with k.when(running):
            for span in self._units():
                step.states[0][span] = hidden = cell(span)
                step.result.store(step.sequence, span, hidden)
        if isinstance(running, Value):
            with k.when(~running):
                for span in self._units():
                    step.result.store(step.sequence, span, k.constant(0, f32, span.lanes))


class _Step:
    """One sequence at one time. Each cell's method gives the next hidden state."""

    def __init__(self, task: _Task, row: Size, time: Size) -> None:
        self.layer = layer = task.layer
        self.time, self.sequence, self.direction = time, task.first + row, task.direction
        self.products, *self.states = (array + row * layer.pitch for array in (task.products, *task.states))
        projection, result = layer.projection, layer.result
        self.projection = projection.rows.moved(time * projection.stride + self.direction * (layer.gates * layer.units))
        self.result = result.rows.moved(time * result.stride + self.direction * layer.units)

    def _of(self, gate: int, span: Span) -> Span:
        return span._replace(start=span.start + gate * self.layer.units)

    def projected(self, gate: int, span: Span) -> Value:
        return self.projection.load(self.sequence, self._of(gate, span))

    def fed_back(self, gate: int, span: Span) -> Value:
        product, bias = self.products[self._of(gate, span)], self.layer.bias
        return product + bias.load(self.direction, self._of(gate, span)) if bias else product

    def total(self, gate: int, span: Span) -> Value:
        return self.projected(gate, span) + self.fed_back(gate, span)

    def activate(self, which: int, x: Value) -> Value:
        clip = self.layer.clip
        return ACTIVATIONS[self.layer.activations[which]](x if clip is None else at_most(at_least(x, -clip), clip))

    def lstm(self, span: Span) -> Value:
        def peeping(gate: int, peephole: int, cell: Value) -> Value:
            x, peepholes = self.total(gate, span), self.layer.peepholes
            x = fma(peepholes.load(self.direction, self._of(peephole, span)), cell, x) if peepholes else x
            return self.activate(0, x)

        cell = self.states[1][span]
        admitted = peeping(0, 0, cell) * self.activate(1, self.total(2, span))
        self.states[1][span] = cell = fma(peeping(1, 1, cell), cell, admitted)
        return peeping(3, 2, cell) * ACTIVATIONS[self.layer.activations[2]](cell)

    def gru(self, span: Span) -> Value:
        recalled = self.fed_back(2, span)
        if not self.layer.reset_weights:
            recalled *= self.activate(0, self.total(0, span))
        update, new = self.activate(0, self.total(1, span)), self.activate(1, self.projected(2, span) + recalled)
        return fma(update, self.states[0][span], (1.0 - update) * new)

    def rnn(self, span: Span) -> Value:
        return self.activate(0, self.total(0, span))


def recurrence(k: Kernel, work: Work, layer: Layer) -> None:
    for task in k.loop(work.first, work.stop):
        _Task(k, layer, work.scratch.to(f32), task).run()
