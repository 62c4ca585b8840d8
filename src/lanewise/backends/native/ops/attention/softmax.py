"""From a block's scores to their powers, and the reciprocals that make weights of those."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.ops.attention.arguments import Block
from lanewise.operators.checks import LARGEST_FLOAT
from lanewise.simd import maths
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, Span, spans
from lanewise.simd.primitives import at_least, select
from lanewise.simd.shuffles import fold
from lanewise.simd.types import f32
from lanewise.simd.values import Size, Value


def softmax(k: Kernel, block: Block) -> None:
    """Replace the scores of the keys in use by their powers, or by zeros where a row does not see the key."""
    lanes = k.target.lanes(f32)
    for row in k.loop(0, block.count):
        scores, seen = block.scores(row), block.keys_seen_by(row)
        top = at_least(_apply_mask(k, block, row, seen), -LARGEST_FLOAT)  # so that a row of -inf gives zeros
        totals = k.variable(k.constant(0, f32, lanes))
        for start in k.loop(0, block.keys_in_use, lanes):
            power = maths.exp_nonpositive(scores[Span(start, lanes)] - top)
            power = select(seen > start, power, 0.0) if block.args.causal else power
            scores[Span(start, lanes)], totals.value = power, totals.value + power
        total = fold(totals.value, operator.add)
        block.reciprocals[row] = _reciprocal(k, total, scores, block.keys_in_use, block.args.zero_weights)
        if block.args.weights:
            _store_weights(k, block, row, block.row_in(block.args.weights, row))


def _apply_mask(k: Kernel, block: Block, row: Size, seen: Value) -> Value:
    """Mask a row's first `seen` scores, and fill their last vector with -inf. Gives the greatest."""
    lanes, scores = k.target.lanes(f32), block.scores(row)
    tops = k.variable(k.constant(-math.inf, f32, lanes))
    for mask in _mask_forms(k, block, row):
        for span in spans(k, seen, lanes):
            whole = Span(span.start, lanes)
            score = scores[whole]
            if mask:
                bias = mask.load(0, span)
                score = score + bias if mask.pointer.type.kind != "u" else select(bias > 0.0, score, -math.inf)
            score = score if span.used is None else select(span.mask(k), score, -math.inf)
            scores[whole], tops.value = score, at_least(tops.value, score)
    return fold(tops.value, at_least)


def _mask_forms(k: Kernel, block: Block, row: Size) -> Iterator[Operand | None]:
    """A row of the mask, in a branch for each step that it may have."""
    mask, step = block.args.mask and block.row_in(block.args.mask, row), block.args.mask_step
    if not mask or isinstance(step, int):
        yield mask and mask._replace(step=step)
        return
    for case in 0, 1:
        with k.when(step.equals(case)):
            yield mask._replace(step=case)


def _store_weights(k: Kernel, block: Block, row: Size, weights: Operand) -> None:
    lanes, used, reciprocal = k.target.lanes(f32), block.keys_in_use, block.reciprocals[row]
    for span in spans(k, used, lanes):
        weights.store(0, span, block.scores(row)[span] * reciprocal)
    for span in spans(k, block.args.key_count - used, lanes, start=used):
        weights.store(0, span, reciprocal * 0.0)


def _reciprocal(k: Kernel, total: Value, powers: Pointer, count: Value, zero_weights: str) -> Value:
    """What makes weights of a row's powers. See the operator's `zero_weights`."""
    if zero_weights == "none":
        return select(count > 0, 1.0 / total, 0.0)
    if zero_weights == "no_key":
        return select(total.equals(0.0), 0.0, 1.0 / total)
    lanes = k.target.lanes(f32)
    with k.when(total.differs(total)):
        for start in k.loop(0, count, lanes):
            powers[Span(start, lanes)] = k.constant(0, f32, lanes)
    return select(total > 0.0, 1.0 / total, 0.0)
