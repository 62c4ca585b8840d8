"""What pools, reductions and resizing need to work on a quantized tensor's integers."""

from __future__ import annotations

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.elementwise.expressions import Operand
from lanewise.backends.native.kernels.integer_sums import Requantization
from lanewise.graph.dims import is_fixed
from lanewise.graph.quantization import Quantization
from lanewise.simd.types import Type, i32, i64


def requantization(x: Quantization, result: Quantization, rounding: str) -> Requantization:
    return Requantization(float(x.scale), passed(x.zero_point), float(result.scale), float(result.zero_point), rounding)


def sum_type(stored: Type, terms: int) -> Type:
    """A type that holds the sum of so many stored integers, with or without their zero points."""
    return i32 if is_fixed(terms) and terms << stored.bits < 1 << 31 else i64


def taking_steps(result: Operand) -> Operand:
    """A quantized result that is given numbers in its own steps, and so only rounds and limits them."""
    assert result.format.scaling
    return result._replace(format=result.format._replace(scaling=result.format.scaling._replace(scale=None)))
