"""Sequences that a model makes and takes apart again, as PyTorch's `split`, `chunk` and `unbind` do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from lanewise import limits
from lanewise.errors import ModelFormatError
from lanewise.formats.deferred import NeedsRun
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.scope import Items
from lanewise.formats.onnx.table import converter
from lanewise.graph.graph import Value
from lanewise.graph.shapes import ceil_divide, is_fixed
from lanewise.operators import layout, regions


def _listed(values: Sequence[Value]) -> Items:
    limits.check_count(len(values), limits.MAX_PIECES, "tensors in a sequence")
    return Items(len(values), values.__getitem__)


def _given(call: Call) -> Items:
    return call.scope.items(call.node.inputs[0])


def _every(call: Call) -> list[Value]:
    if not is_fixed((items := _given(call)).count):
        call.refuse("a sequence whose length varies")
    limits.check_count(items.count, limits.MAX_PIECES, "tensors in a sequence")
    return list(map(items.at, range(items.count)))


def _position(call: Call, index: int, *, past_the_end: bool = False) -> int:
    position, count = call.scalar(index), _given(call).count
    if position < -count or position >= count + past_the_end:
        raise ModelFormatError(f"a sequence of {count} has no position {position}")
    return int(position) + count if position < 0 else int(position)


def _split(call: Call) -> Items:
    x, axis = call.input(0), call.axis(call.attribute("axis", 0), call.rank(0))
    if call.has(1) and call.rank(1):
        *cuts, total = itertools.accumulate(call.integers(1))
        if total != x.sizes[axis]:
            raise ModelFormatError(f"{call.integers(1)} does not split a size of {x.sizes[axis]}")
        return _listed(regions.split(x, cuts, axis) if cuts else [x])
    (length,), whole = call.integers(1, (1,)), [None] * axis
    if length < 1:
        raise ModelFormatError(f"cannot split into parts of {length}")
    keeps = call.has(1) or call.attribute("keepdims", 1)

    def part(index: int) -> Any:
        cut = regions.slice(x, [*whole, index * length], [*whole, (index + 1) * length])
        return cut if keeps else layout.squeeze(cut, axis)

    return Items(ceil_divide(call.size(0, axis), length), part)


def _insert(call: Call) -> Items:
    values = _every(call)
    values.insert(_position(call, 2, past_the_end=True) if call.has(2) else len(values), call.input(1))
    return _listed(values)


def _join(call: Call) -> Any:
    return (regions.stack if call.attribute("new_axis", 0) else regions.concat)(_every(call), call.attribute("axis"))


_RULES: dict[str, Callable[[Call], Any]] = {
    "ConcatFromSequence": _join,
    "SequenceAt": lambda call: _given(call).at(_position(call, 1)),
    "SequenceConstruct": lambda call: _listed(call.inputs),
    "SequenceEmpty": lambda _: _listed([]),
    "SequenceInsert": _insert,
    "SequenceLength": lambda call: call.scope.sizes(_given(call).count),
    "SplitToSequence": _split,
}


@converter(*_RULES)
def _sequence(call: Call) -> Any:
    try:
        return _RULES[call.op_type](call)
    except NeedsRun:
        call.refuse("a sequence whose parts or positions only a run can tell")
