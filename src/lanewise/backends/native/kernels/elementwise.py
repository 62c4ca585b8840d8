"""Any expression of strided, broadcast operands. With no instructions it is the kernel that copies and fills."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.backends.native.arguments import Work
from lanewise.backends.native.kernels.expressions import Expression
from lanewise.backends.native.kernels.nests import Nest, blocks
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import spans


class Mapping(NamedTuple):
    nest: Nest
    """Its tensors are the expression's operands and then its result."""
    expression: Expression
    unroll: int


def elementwise(k: Kernel, work: Work, mapping: Mapping) -> None:
    tensors = (*mapping.expression.operands, mapping.expression.result)
    lanes = k.target.vector_bytes // max(mapping.expression.compute.size, *(t.format.type.size for t in tensors))
    for block in blocks(k, work, mapping.nest, len(tensors)):
        *operands, result = (tensor.moved(offset) for tensor, offset in zip(tensors, block.offsets, strict=True))
        expression = mapping.expression._replace(operands=tuple(operands), result=result)
        for row in k.loop(block.first_row, block.first_row + block.rows):
            for span in spans(k, block.columns, lanes, start=block.first_column, unroll=mapping.unroll):
                expression.finish(row, span)
