"""What every lowering shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.steps import Steps
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node, Value
from lanewise.graph.operation import to_real
from lanewise.graph.shapes import Shape, is_fixed
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

COSTLY_FORMULAS = frozenset({"exp", "log", "elu", "gelu", "gelu_tanh", "sigmoid", "tanh"})


class Lowering:
    """One node's way to steps. Construction packs the weights, once; `lower` runs for each set of shapes."""

    fuses: ClassVar[bool] = False
    """Whether the kernel ends in an `Expression`."""

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        self.node, self.attributes, self.target = node, node.attributes, target
        self.lanes = target.lanes(f32)

    @classmethod
    def refusal(cls, node: Node) -> str:
        """Why this node has no kernel, if it has none."""
        return next(filter(None, map(_number_refusal, (*node.inputs, *node.outputs))), "")

    def takes(self, node: Node, shapes: Mapping[Value, Shape]) -> bool:
        """Whether to compute this elementwise node too. A long formula is quicker alone than in sparse vectors."""
        if not self.fuses:
            return False
        channels = shapes[self.node.outputs[0]][-1]
        return node.attributes.formula not in COSTLY_FORMULAS or not is_fixed(channels) or channels > self.lanes // 2

    def lower(self, steps: Steps, group: Group) -> None:
        raise NotImplementedError


class Weighted(Lowering):
    """The lowering of a `Product`."""

    fuses = True

    @classmethod
    def refusal(cls, node: Node) -> str:
        if any(value.data is None for value in node.inputs[1:]):
            return "the weights and the bias must be constants"
        if quantized := [value for value in (*node.inputs, *node.outputs) if value.quantization]:
            return f"there is no kernel for quantized {quantized[0].dtype} products"
        return _number_refusal(node.inputs[0])

    def weights_and_bias(self, channel_axis: int) -> tuple[Array, Array]:
        """Both in float32; the bias is zeros if there is none."""
        weights, *bias = (_as_float32(value) for value in self.node.inputs[1:])
        return weights, bias[0] if bias else np.zeros(weights.shape[channel_axis], np.float32)


def _as_float32(value: Value) -> Array:
    assert value.data is not None
    with np.errstate(over="ignore"):
        return value.data if value.dtype == "float32" else to_real(value.data, value.type).astype(np.float32)


def _number_refusal(value: Value) -> str:
    if value.dtype in ("float64", "bool") or value.dtype.bits < 8:
        return f"kernels do not compute in {value.dtype}"
    if value.quantization and value.quantization.axis is not None:
        return f'"{value.name}" has more than one scale'
    if value.quantization and value.dtype.bits > 16:
        return f"kernels do not compute in quantized {value.dtype}"
    return ""
