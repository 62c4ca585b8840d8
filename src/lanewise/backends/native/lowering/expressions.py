"""From a group of nodes to the `Expression` that its kernel ends in."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from lanewise.backends.native.buffers import Buffer, Tensor, lane_type
from lanewise.backends.native.fusion import Group, follows
from lanewise.backends.native.kernels.expressions import Expression, Format, Instruction, Operand, Scaling
from lanewise.backends.native.lowering.base import COSTLY_FORMULAS
from lanewise.backends.native.steps import Steps
from lanewise.backends.reference import evaluate
from lanewise.graph.dtypes import DTYPES
from lanewise.graph.graph import Node, Value
from lanewise.graph.quantization import Quantization
from lanewise.operators.elementwise import Elementwise
from lanewise.simd.types import Type, f32


def format_of(type: Type, quantization: Quantization | None) -> Format:
    if quantization is None:
        return Format(type)
    (low, high), zero = type.limits, quantization.zero_point
    return Format(type, Scaling(float(quantization.scale), float(zero), float(low - zero), float(high - zero)))


def operand_of(tensor: Tensor, pitch: int | None = None) -> Operand:
    """A tensor as rows of its last axis."""
    pitch = tensor.shape[-1] if pitch is None else pitch
    return Operand(tensor.pointer, format_of(tensor.pointer.type, tensor.quantization), pitch)


def compute_type(node: Node) -> Type:
    """Plain integers stay as they are. Everything else is computed in float32."""
    ends = node.inputs[0], node.outputs[0]
    plain = all(not value.dtype.is_float and (node.op == "cast" or not value.quantization) for value in ends)
    return lane_type(node.inputs[0].dtype) if plain else f32


def only_clamps(node: Node) -> bool:
    """Whether a node does no more than limit the range of its input, whose type and quantization it keeps."""
    return node.op in ("clamp", "relu") and node.inputs[0].quantization == node.outputs[0].quantization


def quantized_limits(value: Value, clamps: Iterable[Node]) -> tuple[int, int]:
    """The least and the greatest stored integer that is left of `value` by nodes that `only_clamps`."""
    limits = np.array(value.dtype.limits, value.dtype.numpy)
    for node in clamps:
        (limits,) = evaluate(node, [limits])
    return int(limits[0]), int(limits[1])


def operands_of(group: Group) -> list[Value]:
    """What the group's elementwise nodes read from memory."""
    inside = {node.outputs[0] for node in group.nodes}
    read = (value for node in group.nodes if isinstance(node.attributes, Elementwise) for value in node.inputs)
    return [value for value in dict.fromkeys(read) if value not in inside]


def expression_of(group: Group, place: Callable[[Value], Operand]) -> Expression:
    head, last = group.nodes[0], group.nodes[-1]
    own = [] if isinstance(head.attributes, Elementwise) else [head.outputs[0]]
    operands, compute = operands_of(group), compute_type(head)
    index = {value: position for position, value in enumerate(own + operands)}
    instructions: list[Instruction] = []
    for node in group.nodes:
        stored = _result_format(node)
        rounded_to = None if node is last or stored.type is f32 else stored
        if isinstance(node.attributes, Elementwise):
            formula = None if node.op in ("convert", "cast") else node.attributes.formula
            inputs = tuple(index[value] for value in node.inputs)
            parameters = node.attributes.parameters(DTYPES[compute.name])
            instructions.append(Instruction(formula, inputs, parameters, rounded_to))
        elif rounded_to:
            instructions.append(Instruction(None, (0,), (), rounded_to))
        else:
            continue
        index[node.outputs[0]] = len(own) + len(operands) + len(instructions) - 1
    result = place(last.outputs[0])._replace(format=_result_format(last))
    placed = list(map(place, operands))
    if head.op == "cast":
        placed[0] = placed[0]._replace(format=Format(placed[0].format.type))
    return Expression(tuple(placed), tuple(instructions), result, compute)


def epilogue(steps: Steps, group: Group) -> Expression:
    """The expression for a kernel whose rows are the pixels of the whole batch."""
    shape = steps.shapes[group.nodes[0].outputs[0]]

    def place(value: Value) -> Operand:
        tensor = steps.tensor(group.unpadded.get(value, value))
        *pixels, channels = follows(steps.shapes[value], shape)
        pitch = 0 if False in pixels else 1 if channels is False else (tensor.shape or (1,))[-1]
        columns = tensor.shape[-1] if value in group.unpadded else None
        return operand_of(tensor, pitch)._replace(step=int(channels is not False), columns=columns)

    return expression_of(group, place)


def in_place(steps: Steps, group: Group) -> list[tuple[Buffer, Buffer]]:
    """The operands that lie element for element as the result does."""
    result = steps.tensor(group.nodes[-1].outputs[0])
    tensors = [steps.tensor(value) for value in operands_of(group) if value not in group.unpadded]
    size = result.size * result.pointer.type.size
    return [
        (result.pointer.base, tensor.pointer.base)
        for tensor in tensors
        if tensor.size == result.size and tensor.pointer.type.size == result.pointer.type.size
        if tensor.pointer.base.locate()[0].size == size
    ]


def cycles_per_vector(expression: Expression) -> int:
    costly = sum(instruction.formula in COSTLY_FORMULAS for instruction in expression.instructions)
    return 3 * (1 + len(expression.operands)) + len(expression.instructions) + 12 * costly


def _result_format(node: Node) -> Format:
    (value,) = node.outputs
    stored = format_of(lane_type(value.dtype), value.quantization)
    if node.op == "cast":
        return stored._replace(rounding="bool" if value.dtype == "bool" else "cast")
    if node.op == "convert" and value.dtype.is_integer and compute_type(node) is f32:
        return stored._replace(rounding=node.attributes.rounding)
    return stored
