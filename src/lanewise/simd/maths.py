"""The namespace of elementwise formulas, on float32 vectors."""

from __future__ import annotations

from lanewise.simd.primitives import absolute as abs
from lanewise.simd.primitives import at_least, at_most, ceil, divide, floor, maximum, minimum, sqrt
from lanewise.simd.primitives import round_even as round
from lanewise.simd.primitives import select as where

__all__ = ["abs", "at_least", "at_most", "ceil", "divide", "floor", "maximum", "minimum", "round", "sqrt", "where"]
