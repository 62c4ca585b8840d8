"""The steps of a plan, as lowering collects them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lanewise import limits
from lanewise.backends.host import Segment
from lanewise.backends.native import arguments
from lanewise.backends.native.buffers import CONSTANTS, FIRST_ARRAY, Buffer, Constants, Tensor, lane_type
from lanewise.graph.graph import Node, Value
from lanewise.graph.inference import Shapes
from lanewise.graph.shapes import Shape, Varying, element_count
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import Type, f32, i64

_BORROWED_BYTES = 256 << 10
"""A constant so large is used where it lies. Smaller ones are copied, for their alignment."""


class Step(NamedTuple):
    node: Node
    kernel: str
    code: arguments.Code | int
    block: list[int | Pointer]
    tasks: int
    """0 for a member of a chain, which the step after the members calls."""
    cycles: float
    """A rough cost, which decides whether threads are worth it."""
    scratch_bytes: int
    in_place: Sequence[tuple[Buffer, Buffer]]
    """(result, operand) pairs that may be the same memory, because each element is read just before it is written."""
    failure: str
    """What it means if the kernel returns a status."""


class Steps:
    """A plan under construction: where each value lies, and the steps so far."""

    def __init__(self, segment: Segment, shapes: Shapes, constants: Constants, target: Target, threads: int) -> None:
        self.shapes, self.constants, self.target, self.threads = shapes, constants, target, threads
        self.steps: list[Step] = []
        self.node = segment.nodes[0]
        """The node that is being lowered."""
        self.arrays = len(segment.inputs) + len(segment.outputs)
        self.by_lines = False
        """Whether it is a member of a chain."""
        self.prepared: dict[Hashable, Any] = {}
        """What one node's steps have worked out from a value, for other readers of that value to use."""
        self._tensors: dict[Value, Tensor] = {}
        self.pitched: set[Value] = set()
        self.sliceable: set[Value] = set()
        """Those that all their readers would take as slices of wider rows."""
        for base, value in enumerate((*segment.inputs, *segment.outputs), FIRST_ARRAY):
            self.tensor(value).pointer.base.base = base
            if pitch := shapes.pitches.get(value):
                self.place(value, self.tensor(value).pointer, Varying(pitch))

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            shape, type = self.shapes[value], lane_type(value.dtype)
            if value.constant is None:
                pointer = self.temporary(shape, type).pointer
            elif value.constant.nbytes >= _BORROWED_BYTES and value.data.flags.c_contiguous:
                pointer = Pointer(type, Buffer.holding(value.data))
            else:
                pointer = self.constants.shared(value, value.data, type)
            self._tensors[value] = Tensor(pointer, shape, value.quantization)
        return self._tensors[value]

    def place(self, value: Value, start: Pointer, pitch: int) -> None:
        """Let the rows of `value` lie `pitch` elements apart."""
        self._tensors[value] = Tensor(start.to(lane_type(value.dtype)), self.shapes[value], value.quantization, pitch)
        self.pitched.add(value)

    def evict(self, value: Value) -> Tensor:
        """Undo `place`, and give where the value was."""
        self.pitched.remove(value)
        return self._tensors.pop(value)

    def temporary(self, shape: Shape, type: Type = f32) -> Tensor:
        return Tensor(Pointer(type, Buffer(element_count(shape) * type.size)), shape)

    def view(self, value: Value, place: Pointer) -> bool:
        """Let `value` be the memory at `place`, if that takes no copy."""
        view = Tensor(place.to(lane_type(value.dtype)), self.shapes[value], value.quantization)
        if value in self._tensors:  # one of the caller's arrays
            return view.move_to(self._tensors[value].pointer)
        self._tensors[value] = view
        return True

    def table(self, entries: ArrayLike, type: Type = i64) -> Pointer:
        """An array for kernels to read, which lives as long as the plan."""
        data = np.ascontiguousarray(entries, type.name)
        limits.charge(data.nbytes, "a table")
        return Pointer(type, Buffer.holding(data) if data.size else Buffer(0, CONSTANTS))

    def add(
        self,
        kernel: arguments.Generator,
        tree: Any,
        *,
        tasks: int,
        cycles: float,
        scratch_bytes: int = 0,
        in_place: Sequence[tuple[Buffer, Buffer]] = (),
        failure: str = "",
    ) -> None:
        if tasks:
            block: list[int | Pointer] = []
            code = arguments.Code(kernel, tree, arguments.split(tree, block))
            sizes = int(tasks), float(cycles), int(scratch_bytes)
            self.steps.append(Step(self.node, kernel.__name__, code, block, *sizes, in_place, failure))
