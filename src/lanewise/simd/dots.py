"""Exact integer dot products, and the unpacking of narrow weights."""

from __future__ import annotations

from lanewise.simd.primitives import cast
from lanewise.simd.shuffles import shuffle
from lanewise.simd.types import i32
from lanewise.simd.values import Value

_X86_PAIRS = {8: "llvm.x86.sse2.pmadd.wd", 16: "llvm.x86.avx2.pmadd.wd", 32: "llvm.x86.avx512.pmaddw.d.512"}


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """To each int32 lane i of `total`, add `a[2i] * b[2i] + a[2i + 1] * b[2i + 1]` of two int16 vectors."""
    k = total.k
    if k.target.family == "x86" and a.lanes in _X86_PAIRS and a.lanes * 2 <= k.target.vector_bytes:
        return total + total.like(k.pure(k.call(total.llvm, _X86_PAIRS[a.lanes], a.argument, b.argument)))
    products = cast(a, i32) * cast(b, i32)
    even, odd = (shuffle(products, products, range(first, a.lanes, 2)) for first in (0, 1))
    return total + (even + odd)


def signed_field(x: Value, index: int, bits: int) -> Value:
    """Field number `index` of each signed lane, counted from the low end, with its sign extended."""
    above = x.type.bits - (index + 1) * bits
    x = x << above if above else x
    return x >> x.type.bits - bits if bits < x.type.bits else x
