"""Layers that repeat are lowered once for each set of shapes, and the others copy those steps with their own pointers.

Planning is Python, and a new shape waits for it, so this is what keeps a deep transformer quick on new lengths.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from lanewise.backends.native.arguments import split
from lanewise.backends.native.buffers import ARENA, Buffer
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering.base import Lowering
from lanewise.backends.native.lowering.expressions import in_place
from lanewise.backends.native.pitches import handling_pitches, is_pitched
from lanewise.backends.native.steps import Step, Steps
from lanewise.graph.graph import Node, Value
from lanewise.simd.memory import Pointer


class _Form(NamedTuple):
    """Groups of one `kind` differ only in where their `values` and their packed `weights` lie."""

    kind: object
    values: list[Value]
    weights: list[Pointer]


class _Original(NamedTuple):
    pointers: list[Pointer]
    steps: list[Step]


Originals = dict[Hashable, _Original]


class Repeats:
    def __init__(self, lowerings: Mapping[Node, Lowering]) -> None:
        self._lowerings = lowerings
        self._kinds: dict[Hashable, object] = {}
        self._forms: dict[tuple[Node, ...], _Form | None] = {}

    def lower(self, steps: Steps, group: Group, originals: Originals) -> None:
        """`originals` starts empty for each set of shapes."""
        steps.node, lowering = group.nodes[0], self._lowerings[group.nodes[0]]
        if is_pitched(steps, group):
            with handling_pitches(steps, group, lowering):
                lowering.bound(steps.shapes).lower(steps, group)
            return
        if form := None if group.unpadded else self._form(group):
            key = form.kind, *map(steps.shapes.__getitem__, form.values)
            pointers = [steps.tensor(value).pointer for value in form.values] + form.weights + lowering.shared(steps)
            if original := originals.get(key):
                _copy(steps, group, original, pointers)
                return
        start = len(steps.steps)
        lowering.bound(steps.shapes).lower(steps, group)
        if form and len({pointer.base for pointer in pointers}) == len(pointers):
            originals[key] = _Original(pointers, steps.steps[start:])

    def _form(self, group: Group) -> _Form | None:
        if (nodes := tuple(group.nodes)) not in self._forms:
            self._forms[nodes] = self._describe(nodes)
        return self._forms[nodes]

    def _describe(self, nodes: tuple[Node, ...]) -> _Form | None:
        head = self._lowerings[nodes[0]]
        if head.packed is None or any(node.attributes.is_symbolic for node in nodes):
            return None
        words: list[int | Pointer] = []
        baked = split(head.packed, words)
        reads = [head.operands, *(node.inputs for node in nodes[1:])]
        between = [node.outputs[0] for node in nodes[:-1]]
        values = [value for value in dict.fromkeys(sum(reads, ()) + nodes[-1].outputs) if value not in between]
        every = between + values
        description = (
            baked,
            tuple(word for word in words if not isinstance(word, Pointer)),
            tuple((repr(node.attributes), *map(every.index, read)) for node, read in zip(nodes, reads, strict=True)),
            tuple((value.dtype, value.quantization, _lone_number(value)) for value in every),
        )
        weights = [word for word in words if isinstance(word, Pointer)]
        return _Form(self._kinds.setdefault(description, object()), values, weights)


def _lone_number(value: Value) -> bytes | None:
    """A constant of one element may become part of a table."""
    return value.data.tobytes() if value.constant is not None and value.constant.size == 1 else None


def _copy(steps: Steps, group: Group, original: _Original, pointers: list[Pointer]) -> None:
    moves = {
        old.base: (new.base, new.offset - old.offset) for old, new in zip(original.pointers, pointers, strict=True)
    }

    def moved(pointer: Pointer) -> Pointer:
        if pointer.base not in moves:
            if pointer.base.base != ARENA:
                return pointer
            moves[pointer.base] = Buffer(pointer.base.size), 0  # a temporary
        base, shift = moves[pointer.base]
        return Pointer(pointer.type, base, pointer.offset + shift)

    for step in original.steps:
        block = [moved(word) if type(word) is Pointer else word for word in step.block]
        pairs = in_place(steps, group) if step.in_place else ()
        steps.steps.append(step._replace(node=steps.node, block=block, in_place=pairs))
