"""Arithmetic beyond Python's operators. Where a CPU lacks an instruction, LLVM would call a library; these do not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import overload

from lanewise.simd.shuffles import joined, part, vector_of, widened
from lanewise.simd.types import Type, f32, i16, i32, i64, u16
from lanewise.simd.values import Condition, Number, Size, Value, unify


def intrinsic(name: str, *operands: Number) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = unify(*operands)
    x = values[0]
    function = f"llvm.{name}.{x.type.mangled(x.lanes)}"
    return x.like(x.k.pure(x.k.call(x.llvm, function, *(value.argument for value in values))))


def instruction(name: str, type: Type, lanes: int, *operands: Value) -> Value:
    """An intrinsic of one instruction set, whose result has this type. Ask `Target.has` first."""
    k = operands[0].k
    return k.value(type, lanes, k.pure(k.call(type.llvm(lanes), f"llvm.{name}", *(x.argument for x in operands))))


def by_vectors(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a function that takes only whole vectors, lane by lane, to operands of any one width."""
    count, lanes = operands[0].lanes, operands[0].k.target.lanes(operands[0].type)
    starts = range(0, count, lanes)
    pieces = ([widened(part(x, start, min(lanes, count - start)), lanes) for x in operands] for start in starts)
    return part(joined([function(*piece) for piece in pieces]), 0, count)


def pinned(x: Value) -> Value:
    """The same vector, made at this very point. LLVM would regroup or delay its work, and run out of registers.

    A value that is not exactly one vector register is left alone, as LLVM would abort the process.
    """
    target, size = x.k.target, x.lanes * x.type.size
    if target.has("simd128") and size == target.vector_bytes:
        return _in_register(x, "r")
    if target.has("neon") and x.lanes > 1 and size in (8, 16):
        return _in_register(x, "w")
    if target.has("sse2") and size in (16, 32, 64) and size <= target.vector_bytes:
        return _in_register(x, "v" if target.has("avx512f") else "x")
    if target.has("d") and not target.has("v"):  # with vectors, RISC-V would set their length again after each
        register = "f" if x.type.kind == "f" else "r"
        scalars = [_in_register(part(x, lane, 1), register) for lane in range(x.lanes)]
        return vector_of(scalars) if x.lanes > 1 else scalars[0]
    return x


def _in_register(x: Value, register: str) -> Value:
    return x.like(x.k.emit(f'call {x.llvm} asm sideeffect "", "={register},0"({x.llvm} {x.ref})'))


@overload
def select(test: Condition, a: Value, b: Number) -> Value: ...
@overload
def select(test: Condition, a: Number, b: Value) -> Value: ...
@overload
def select(test: Condition, a: Size, b: Size) -> Size: ...
def select(test: Condition, a: Number, b: Number) -> Number:
    """a where `test` holds, otherwise b."""
    if isinstance(test, bool):
        if isinstance(a, Value) or isinstance(b, Value):
            a, b = unify(a, b)
        return a if test else b
    x, y = unify(a, b) if isinstance(a, Value) or isinstance(b, Value) else unify(test.k.as_value(a), b)
    if test.lanes > 1:
        x, y = x.broadcast(test.lanes), y.broadcast(test.lanes)
    if x.type.kind == "f" and x.lanes > 1 and x.k.target.has("relaxed-simd"):
        # LLVM 22 turns a choice between the two sides of a comparison into a relaxed extreme, which may lose a NaN.
        x = by_vectors(pinned, x)
    return x.like(x.k.pure(f"select {test.llvm} {test.ref}, {x.llvm} {x.ref}, {y.llvm} {y.ref}"))


@overload
def at_least(x: Value, bound: Number) -> Value: ...
@overload
def at_least(x: Size, bound: Size) -> Size: ...
def at_least(x: Number, bound: Number) -> Number:
    """The larger of the two, in one instruction. NaN passes through from `x`; from `bound` it may not."""
    if not isinstance(x, Value) and not isinstance(bound, Value):
        return max(x, bound)
    x, bound = unify(x, bound)
    if x.type.kind == "f" and x.k.target.has("simd128"):
        return by_vectors(partial(intrinsic, "wasm.pmax"), x, bound)
    return intrinsic("maximum", x, bound) if _has_extremes(x) else select(x < bound, bound, x)


@overload
def at_most(x: Value, bound: Number) -> Value: ...
@overload
def at_most(x: Size, bound: Size) -> Size: ...
def at_most(x: Number, bound: Number) -> Number:
    """The smaller of the two, in one instruction. NaN passes through from `x`; from `bound` it may not."""
    if not isinstance(x, Value) and not isinstance(bound, Value):
        return min(x, bound)
    x, bound = unify(x, bound)
    if x.type.kind == "f" and x.k.target.has("simd128"):
        return by_vectors(partial(intrinsic, "wasm.pmin"), x, bound)
    return intrinsic("minimum", x, bound) if _has_extremes(x) else select(x > bound, bound, x)


def _has_extremes(x: Value) -> bool:
    """Whether one instruction gives IEEE's maximum, in which NaN passes through from either side."""
    if x.k.target.family == "armv7" and (x.type.bits > 32 or x.lanes == 1):  # LLVM aborts on a vector of float64
        return False
    return x.type.kind == "f" and x.k.target.has("neon")


def maximum(a: Value, b: Value) -> Value:
    """The larger of the two, or NaN if either is NaN."""
    return select(b.differs(b), b, at_least(a, b)) if a.type.kind == "f" and not _has_extremes(a) else at_least(a, b)


def minimum(a: Value, b: Value) -> Value:
    """The smaller of the two, or NaN if either is NaN."""
    return select(b.differs(b), b, at_most(a, b)) if a.type.kind == "f" and not _has_extremes(a) else at_most(a, b)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c: rounded once where the target has the instruction, and twice where it does not."""
    a, b, c = unify(a, b, c)
    lanes = a.k.target.lanes(a.type)
    if a.k.is_interleaving and a.lanes > lanes and a.lanes % lanes == 0:
        return joined([pinned(fma(*(part(x, at, lanes) for x in (a, b, c)))) for at in range(0, a.lanes, lanes)])
    if not (a.k.target.fma and a.type.kind == "f"):
        return pinned(a * b + c) if a.k.target.family == "wasm" else a * b + c
    if a.k.target.family == "wasm":  # which rounds twice if the CPU under it must
        return by_vectors(lambda *vectors: pinned(intrinsic("wasm.relaxed.madd", *vectors)), a, b, c)
    return intrinsic("fma", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule, with coefficients from the lowest power up."""
    total = x.k.constant(coefficients[-1], x.type, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def fused_square(x: Value, addend: Value) -> Value:
    """x * x + addend on any target, without the error that rounding the square leaves where the two cancel."""
    if x.k.target.fma and x.k.target.family != "wasm":
        return fma(x, x, addend)
    head = bitcast(bitcast(x, i32) & -(1 << 12), x.type)  # 12 significant bits, so its square is exact
    return (head * head + addend) + (x - head) * (x + head)


def divide(a: Value, b: Value) -> Value:
    """a / b. Integers round towards zero and never trap: a zero divisor gives 0, and overflow wraps."""
    if a.type.kind == "f":
        return a / b
    a, b = unify(a, b)
    signed = a.type.kind == "i"
    safe = select(b.equals(0) | b.equals(-1) if signed else b.equals(0), 1, b)
    quotient = a.like(a.k.pure(f"{'sdiv' if signed else 'udiv'} {a.llvm} {a.ref}, {safe.ref}"))
    return select(b.equals(0), 0, select(b.equals(-1), -a, quotient) if signed else quotient)


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x) if x.type.kind == "f" else select(x < 0, -x, x)


def copysign(magnitude: Number, sign: Value) -> Value:
    return intrinsic("copysign", magnitude, sign)


def popcount(x: Value) -> Value:
    """How many bits of an integer are set."""
    return intrinsic("ctpop", x)


def count_leading_zeros(x: Value) -> Value:
    """The number of leading zero bits. For 0 it is the width of the type."""
    function = f"llvm.ctlz.{x.type.mangled(x.lanes)}"
    return x.like(x.k.pure(x.k.call(x.llvm, function, x.argument, ("i1", "false"))))


def count_trailing_zeros(x: Value) -> Value:
    """The number of trailing zero bits. For 0 it is the width of the type."""
    function = f"llvm.cttz.{x.type.mangled(x.lanes)}"
    return x.like(x.k.pure(x.k.call(x.llvm, function, x.argument, ("i1", "false"))))


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def round_even(x: Value) -> Value:
    if x.k.target.rounding:
        return intrinsic("nearbyint" if x.k.target.family == "wasm" else "roundeven", x)
    size, whole = absolute(x), 2.0 ** (52 if x.type.bits == 64 else 23)  # adding this leaves no bits for a fraction
    return copysign(select(size < whole, (size + whole) - whole, size), x)


def round_away(x: Value) -> Value:
    """Round to the nearest whole number, and halves away from zero."""
    even = round_even(x)
    return select(absolute(x - even).equals(0.5), x + copysign(0.5, x), even)


def floor(x: Value) -> Value:
    if x.k.target.rounding:
        return intrinsic("floor", x)
    nearest = round_even(x)
    return select(nearest > x, nearest - 1.0, nearest)


def ceil(x: Value) -> Value:
    return intrinsic("ceil", x) if x.k.target.rounding else -floor(-x)


def bitcast(x: Value, type: Type) -> Value:
    """The same bits as another type, in as many lanes as they fill."""
    lanes = x.lanes * x.type.bits // type.bits
    same = type.llvm(lanes) == x.llvm
    return x.k.value(type, lanes, x.ref if same else x.k.pure(f"bitcast {x.llvm} {x.ref} to {type.llvm(lanes)}"))


def cast(x: Value, type: Type) -> Value:
    """As in C: integers widen or wrap, and a float, which must fit, is truncated."""
    signed, target = x.type.kind == "i", x.k.target
    if x.type is f32 and type is i32 and target.has("relaxed-simd"):  # the plain conversion has to saturate
        return by_vectors(lambda vector: instruction("wasm.relaxed.trunc.signed", i32, 4, vector), x)
    if x.type.kind == "u" and type.bits < x.type.bits and x.lanes > 1 and target.has("simd128"):
        x = by_vectors(pinned, x)  # LLVM 22 would join a clamp before this into a pack, which reads its lanes as signed
    if x.type.bits == 8 and type.bits >= 32 and x.lanes % 8 == 0 and target.has("simd128"):
        # In one step LLVM would use general shuffles, whose patterns V8 builds anew at each use.
        x = joined([pinned(cast(part(x, start, 8), i16)) for start in range(0, x.lanes, 8)])
        return cast(x if signed else bitcast(x, u16), type)
    if x.type.kind == "f" != type.kind and x.lanes > 1 and target.has("v"):  # qemu 7.2 can abort on `vfcvt.rtz`
        return vector_of([cast(part(x, lane, 1), type) for lane in range(x.lanes)])
    if type.kind == x.type.kind == "f":
        opcode = "" if x.type is type else "fpext" if type.bits > x.type.bits else "fptrunc"
    elif type.kind == "f":
        opcode = "sitofp" if signed else "uitofp"
    elif x.type.kind == "f":
        opcode = "fptosi" if type.kind == "i" else "fptoui"
    else:
        wider = "sext" if signed else "zext"
        opcode = "" if type.bits == x.type.bits else "trunc" if type.bits < x.type.bits else wider
    ref = x.k.pure(f"{opcode} {x.llvm} {x.ref} to {type.llvm(x.lanes)}") if opcode else x.ref
    return x.k.value(type, x.lanes, ref)


def any_lane(test: Value) -> Value:
    """Whether a condition holds in any lane."""
    return bitcast(test, Type("mask", "u", test.lanes)).differs(0)


def lane_bits(test: Value) -> Value:
    """An int64 with a bit for each lane of a condition, from the lowest up. There are at most 64 lanes."""
    return cast(bitcast(test, Type("mask", "u", test.lanes)), i64)
