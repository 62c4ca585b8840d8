"""From a group of nodes to the `Expression` that is its kernel's epilogue."""

from __future__ import annotations

from collections.abc import Callable

from lanewise.backends.native.buffers import Buffer, Tensor
from lanewise.backends.native.elementwise.expressions import Expression, Formula, Instruction, Lookup, Operand
from lanewise.backends.native.elementwise.instructions import Selection, compute_type, format_of
from lanewise.backends.native.elementwise.kernel import Vectorization
from lanewise.backends.native.fusion import Group, follows
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size, same
from lanewise.graph.graph import Value
from lanewise.graph.operation import Trait
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.formulas import FORMULAS
from lanewise.simd.targets import Target


def operand_of(tensor: Tensor, pitch: Size | None = None) -> Operand:
    """A tensor as rows of its last axis."""
    pitch = tensor.row_pitch if pitch is None else pitch
    return Operand(tensor.pointer, format_of(tensor.pointer.type, tensor.quantization), pitch)


def _operands_of(group: Group) -> list[Value]:
    """The values that the group's elementwise nodes read from memory."""
    inside = {node.outputs[0] for node in group.nodes}
    read = (value for node in group.nodes if isinstance(node.attributes, Elementwise) for value in node.inputs)
    return [value for value in dict.fromkeys(read) if value not in inside]


def expression_of(steps: Steps, group: Group, place: Callable[[Value], Operand]) -> tuple[Expression, list[Value]]:
    """The expression, and the values that its operands are."""
    selection, head = Selection(steps, group), group.nodes[0]
    instructions = selection.instructions
    result = place(group.nodes[-1].outputs[0])._replace(format=instructions[-1].result)
    if len(instructions) == 1 and not isinstance(head.attributes, Elementwise):
        instructions = ()
    operands = tuple(map(place, selection.operands))
    return Expression(operands, instructions, result, compute_type(head)), selection.operands


def epilogue(steps: Steps, group: Group) -> Expression:
    """The expression for a kernel whose rows are the pixels of the whole batch."""
    shape = steps.shapes[group.nodes[0].outputs[0]]

    def place(value: Value) -> Operand:
        tensor = steps.tensor(group.unpadded.get(value, value))
        *pixels, channels = follows(steps.shapes[value], shape)
        dense = 1 if channels is False else (tensor.shape or (1,))[-1]
        pitch = dense if tensor.pitch is None else tensor.pitch
        if False in pixels:  # broadcast over the pixels
            pitch = 0
        columns = tensor.shape[-1] if value in group.unpadded else None
        return operand_of(tensor, pitch)._replace(step=int(channels is not False), columns=columns)

    return expression_of(steps, group, place)[0]


def in_place(steps: Steps, group: Group, *own: Value) -> list[tuple[Buffer, Buffer]]:
    """The (result, operand) pairs that may share memory. `own` adds inputs that the kernel reads in step too."""
    result = steps.tensor(group.nodes[-1].outputs[0])
    tensors = [steps.tensor(value) for value in (*_operands_of(group), *own) if value not in group.unpadded]
    size = result.size * result.pointer.type.size
    return [
        (result.pointer.base, tensor.pointer.base)
        for tensor in tensors
        if same(tensor.size, result.size) and tensor.pointer.type.size == result.pointer.type.size
        if same(tensor.pointer.base.locate()[0].size, size) and tensor.pitch is result.pitch is None
    ]


def cycles_per_vector(expression: Expression) -> int:
    costly = sum(_is_costly(instruction) or isinstance(instruction, Lookup) for instruction in expression.instructions)
    return 3 * (1 + len(expression.operands)) + len(expression.instructions) + 12 * costly


def is_long(expression: Expression) -> bool:
    return len(expression.instructions) > 5 or any(map(_is_costly, expression.instructions))


def vectorization_of(expression: Expression, target: Target) -> Vectorization:
    """One vector of the widest type at a time, or one of bytes where the expression makes those."""
    results = [expression.result.format.type, *(instruction.result.type for instruction in expression.instructions)]
    computes = [instruction.compute for instruction in expression.instructions] or [expression.compute]
    loaded = [operand.format.type for operand in expression.operands]
    lanes = min(map(target.lanes, (*results, *computes, *loaded)))
    crowded = any(map(_is_costly, expression.instructions)) or lanes * 4 < target.vector_bytes
    wide = target.vector_bytes if any(type.size == 1 for type in results) and not crowded else lanes
    return Vectorization(lanes, wide, 2 if wide == lanes and cycles_per_vector(expression) < 12 else 1)


def _is_costly(instruction: Instruction) -> bool:
    name = instruction.name if isinstance(instruction, Formula) else None
    return name is not None and Trait.COSTLY in FORMULAS[name].traits
