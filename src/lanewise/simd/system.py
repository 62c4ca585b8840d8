"""What a scheduler needs: atomics, calls through a pointer, and the floating-point mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer, stack_array
from lanewise.simd.types import Type, condition, i32, i64
from lanewise.simd.values import Size, Value

_X86_IEEE = 0x1FBF
"""MXCSR for rounding to nearest, with every exception masked. Their flags are set, so no instruction changes it."""
_X86_FLUSHING = _X86_IEEE | 0x8040
"""`_X86_IEEE` with flush-to-zero and denormals-are-zero."""
_MODE_REGISTERS = {
    "aarch64": ("llvm.aarch64.{}.fpcr", "i64", "0"),
    "armv7": ("llvm.arm.{}.fpscr", "i32", "0"),
    "riscv64": ("llvm.{}.rounding", "i32", "1"),
}
"""The intrinsics that get and set the mode, its type, and the value for IEEE's default."""


def acquire(place: Pointer) -> Value:
    """Load an int64, and see everything that was written before it was released."""
    at = place.value
    return at.k.value(i64, 1, at.k.emit(f"load atomic i64, ptr {at.ref} acquire, align 8"))


def release(place: Pointer, number: Size) -> None:
    at = place.value
    at.k.do(f"store atomic i64 {at.k.as_value(number).ref}, ptr {at.ref} release, align 8")


def atomic_add(place: Pointer, amount: Value) -> None:
    amount.k.emit(f"atomicrmw add ptr {place.value.ref}, i64 {amount.ref} acq_rel, align 8")


def compare_and_swap(place: Pointer, old: Value, new: Value) -> Value:
    """Whether the int64 was `old`, in which case it is now `new`."""
    k = old.k
    outcome = k.emit(f"cmpxchg ptr {place.value.ref}, i64 {old.ref}, i64 {new.ref} acq_rel acquire, align 8")
    return Value(k, condition, 1, k.emit(f"extractvalue {{i64, i1}} {outcome}, 1"))


def checked_add(a: Value, b: Value) -> tuple[Value, Value]:
    """The sum of two int64s, and whether it overflowed."""
    return _with_overflow("sadd", a, b)


def checked_multiply(a: Value, b: Value) -> tuple[Value, Value]:
    if a.k.target.pointer_bits == 64:
        return _with_overflow("smul", a, b)
    # LLVM would call a library for the upper half of the product, so it is made from 32-bit halves.
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    inner = a_high * b_low + (a_low * b_low >> 32 & 0xFFFFFFFF)
    outer = a_low * b_high + (inner & 0xFFFFFFFF)
    return a * b, (a_high * b_high + (inner >> 32) + (outer >> 32)).differs(a * b >> 63)


def _with_overflow(name: str, a: Value, b: Value) -> tuple[Value, Value]:
    k = a.k
    both = k.emit(k.call("{i64, i1}", f"llvm.{name}.with.overflow.i64", a.argument, b.argument))
    result, overflowed = (k.emit(f"extractvalue {{i64, i1}} {both}, {index}") for index in range(2))
    return k.value(i64, 1, result), Value(k, condition, 1, overflowed)


def pause(k: Kernel) -> None:
    """Tell the core that it is spinning."""
    if k.target.family == "x86":
        k.do(k.call("void", "llvm.x86.sse2.pause"))
    elif k.target.family == "aarch64":
        k.do(k.call("void", "llvm.aarch64.isb", ("i32", "15")))
    elif k.target.family == "armv7":
        k.do(k.call("void", "llvm.arm.hint", ("i32", "1")))  # yield


def call(function: Value, *arguments: Size, result: Type = i32) -> Value:
    """Call a function by its address. A kernel gives its status."""
    k = function.k
    listed = ", ".join(" ".join(k.as_value(argument).argument) for argument in arguments)
    return k.value(result, 1, k.emit(f"call {result.llvm()} {function.ref}({listed})"))


@contextmanager
def ieee_mode(k: Kernel) -> Iterator[None]:
    """A body in which denormals count, nothing traps and rounding is to nearest. The thread's mode is then restored.

    ARMv7's vectors have no mode: they always round to nearest, and take denormals for zero.
    """
    if k.target.family == "x86":
        saved_mode = stack_array(k, i32, 1).value.argument
        k.do(k.call("void", "llvm.x86.sse.stmxcsr", saved_mode))
        _set_mxcsr(k, _X86_IEEE)
        yield
        k.do(k.call("void", "llvm.x86.sse.ldmxcsr", saved_mode))
    elif k.target.family in _MODE_REGISTERS:
        intrinsic, type, ieee = _MODE_REGISTERS[k.target.family]
        saved = k.emit(k.call(type, intrinsic.format("get")))
        k.do(k.call("void", intrinsic.format("set"), (type, ieee)))
        yield
        k.do(k.call("void", intrinsic.format("set"), (type, saved)))
    else:
        yield


@contextmanager
def flushing_denormals(k: Kernel, wanted: bool = True) -> Iterator[None]:
    """A part of an `ieee_mode` body in which denormals are zero on x86, where multiplying one can take 100 cycles.

    AArch64 multiplies them in hardware, and is left alone. This does not nest, and the body must not call `k.fail`.
    """
    if wanted and k.target.family == "x86":
        _set_mxcsr(k, _X86_FLUSHING)
        yield
        _set_mxcsr(k, _X86_IEEE)
    else:
        yield


def _set_mxcsr(k: Kernel, mode: int) -> None:
    place = stack_array(k, i32, 1)
    place[0] = mode
    k.do(k.call("void", "llvm.x86.sse.ldmxcsr", place.value.argument))
