"""What every lowering shares."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.steps import Steps
from lanewise.graph.graph import Node, Value
from lanewise.graph.inference import Shapes
from lanewise.graph.shapes import Shape, is_fixed
from lanewise.operators.windows import Sweep
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

WINOGRAD = "winograd.WinogradConvolution"
COSTLY_FORMULAS = frozenset(
    {"exp", "log", "elu", "gelu", "gelu_tanh", "sigmoid", "tanh"}
    | {"expm1", "softplus", "erf", "sin", "cos", "power", "remainder", "fmod", "log1p", "cbrt"}
    | {"tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "arcsinh", "arccosh", "arctanh"}
)


class Lowering:
    """One node's way to steps. Construction packs the weights, once; `lower` runs for each set of shapes."""

    fuses: ClassVar[bool] = False
    """Whether the kernel ends in an `Expression`."""
    rivals: ClassVar[tuple[str, ...]] = ()
    """Special lowerings, by name, of which the first that `pays` is used instead."""
    packed: tuple[Any, ...] | None = None
    """An argument tree of all that the lowering made at construction, if `repeats` may copy its steps. They must
    follow from that, the attributes and the `operands` alone, and make no views."""

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        self.node, self.attributes, self.target = node, node.attributes, target
        self.lanes = target.lanes(f32)

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that steps read as they are, since they were not packed."""
        return self.node.inputs

    @classmethod
    def refusal(cls, node: Node) -> str:
        """Why this node has no kernel, if it has none."""
        return next(filter(None, map(number_refusal, (*node.inputs, *node.outputs))), "")

    @classmethod
    def pays(cls, node: Node, target: Target) -> bool:
        """For a rival: whether it can run this node, and more quickly."""
        raise NotImplementedError

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        """Whether to compute this elementwise node too. A long formula is quicker alone than in sparse vectors."""
        if not self.fuses:
            return False
        channels = shapes[self.node.outputs[0]][-1]
        return node.attributes.formula not in COSTLY_FORMULAS or not is_fixed(channels) or channels > self.lanes // 2

    def takes_pitches(self, steps: Steps) -> bool:
        """Whether the operands and results may be slices of wider rows."""
        return False

    def line_sweep(self, steps: Steps) -> Sweep | None:
        """For an image that can be one step with equally many tasks for each line, if `steps.by_lines` asks for that:
        the lines of the first input that each needs. See `chains`."""
        return None

    def bound(self, shapes: Shapes) -> Self:
        """This lowering, with numbers for any sizes among its attributes."""
        if not self.attributes.is_symbolic:
            return self
        bound = copy.copy(self)
        bound.attributes = shapes.bound(self.node).attributes
        return bound

    def shared(self, steps: Steps) -> list[Pointer]:
        """Add any steps that other nodes may share with this one, and give their results."""
        return []

    def lower(self, steps: Steps, group: Group) -> None:
        raise NotImplementedError


def number_refusal(value: Value) -> str:
    if value.dtype in ("float64", "bool") or value.dtype.bits < 8:
        return f"kernels do not compute in {value.dtype}"
    if value.quantization and value.quantization.axis is not None:
        return f'"{value.name}" has more than one scale'
    if value.quantization and value.dtype.bits > 16:
        return f"kernels do not compute in quantized {value.dtype}"
    return ""
