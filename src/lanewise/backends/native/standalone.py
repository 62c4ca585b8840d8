"""A plan as one module with its kernels, weights and table, and entry points for C in place of Python's.

A *team* is a board (see `walker`) that the caller has zeroed once. Its threads each call once for every run, and
count their calls. A helper leaves when as many runs have finished, so one that comes late finds nothing to do and
touches nothing but the team.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lanewise.backends.native import arguments, walker
from lanewise.backends.native.buffers import ARENA, CONSTANTS, FIRST_ARRAY, Buffer
from lanewise.backends.native.steps import Step
from lanewise.backends.native.table import Layout
from lanewise.errors import UnsupportedError
from lanewise.simd import system
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import CACHE_LINE, Pointer
from lanewise.simd.modules import Module, constant_named, is_aligned
from lanewise.simd.primitives import cast
from lanewise.simd.targets import Target
from lanewise.simd.types import address, i32, i64, u8
from lanewise.simd.values import Size, Value

BAD_ARGUMENT = -1
_MOST_WEIGHT_BYTES = 3 << 29
"""Code reaches its constants by 32-bit offsets, and the program around it needs room too."""


class Standalone(NamedTuple):
    module: Module
    layout: Layout
    weight_bytes: int
    failures: dict[int, str]
    """What each positive status means."""


def standalone(name: str, steps: Sequence[Step], inputs: int, outputs: int, target: Target) -> Standalone:
    """The module defines `{name}_run` and `{name}_run_team`."""
    module, layout = Module(), Layout(steps, inputs + outputs)
    kernels: dict[Hashable, str] = {}
    names = []
    for step in steps:
        assert isinstance(step.code, arguments.Code)
        generator, tree, key = step.code
        if (generator, key) not in kernels:
            kernels[generator, key] = own = f"{name}_{generator.__name__}_{len(kernels)}"
            module.add_function(own, arguments.generate(generator, tree, target))
        names.append(kernels[generator, key])

    weights, offsets = bytearray(), dict[tuple[int, int], int]()

    def offset_of(constant: Buffer) -> int:
        if (place := (constant.offset, constant.size)) not in offsets:
            offsets[place] = len(weights)
            weights.extend(b"" if constant.data is None else constant.data.tobytes())
            weights.extend(bytes(-len(weights) % CACHE_LINE))
        return offsets[place]

    module.add_words(f"{name}_table", layout.words(steps, names, offset_of, walker.MAX_THREADS))
    if len(weights) > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(f"an object holds {_MOST_WEIGHT_BYTES:,} bytes of weights at most, not {len(weights):,}")
    module.add_bytes(f"{name}_weights", weights)
    module.add_function(f"{name}_run", _alone(name, inputs, outputs, target), public=True)
    module.add_function(f"{name}_run_team", _in_team(name, inputs, outputs, target), public=True)
    failures = {number: f"{step.node}: {step.failure}" for number, step in enumerate(steps, 1) if step.failure}
    return Standalone(module, layout, len(weights), failures)


def _alone(name: str, inputs: int, outputs: int, target: Target) -> str:
    """`run(workspace, inputs, outputs)`."""
    k = Kernel(target, [address] * 3)
    status = _lead(k, name, inputs, outputs, Pointer(i64, k.constant(0, address)), 1)
    return k.finish("run", status)


def _in_team(name: str, inputs: int, outputs: int, target: Target) -> str:
    """`run(workspace, inputs, outputs, team, thread, threads)`."""
    k = Kernel(target, [*[address] * 4, i32, i32])
    board, me, threads = Pointer(i64, k.parameters[3]), *(cast(number, i64) for number in k.parameters[4:])
    k.fail(board.value.equals(0) | (me < 0) | (me >= threads) | (threads > walker.MAX_THREADS), BAD_ARGUMENT)
    status = k.variable(k.constant(0, i32))
    with k.when(me.equals(0)):
        status.value = _lead(k, name, inputs, outputs, board, threads)
        system.atomic_add(board + walker.RUNS, k.constant(1))
    with k.when(me > 0):
        calls = walker.hand_of(board, me) + walker.Hand.CALLS
        calls[0] = awaited = calls[0] + 1
        with system.ieee_mode(k), k.repeat() as again:
            walker.help_if_dealt(k, board, me)
            again.value = system.acquire(board + walker.RUNS) < awaited
    return k.finish("run", status.value)


def _lead(k: Kernel, name: str, inputs: int, outputs: int, board: Pointer, threads: Size) -> Value:
    """Check the first three parameters, and walk the plan."""
    workspace, *lists = k.parameters[:3]
    bases, status = Pointer(address, workspace), k.variable(k.constant(BAD_ARGUMENT, i32))
    usable = workspace.differs(0) & is_aligned(workspace, CACHE_LINE) & lists[1].differs(0)
    with k.when(usable & lists[0].differs(0) if inputs else usable):
        bases[CONSTANTS], bases[ARENA] = constant_named(k, f"{name}_weights", u8).value, workspace
        given = k.variable(workspace.differs(0))
        for first, count, arrays in zip((0, inputs), (inputs, outputs), lists, strict=True):
            for index in k.loop(0, count):
                bases[FIRST_ARRAY + first + index] = array = Pointer(address, arrays)[index]
                given.value &= array.differs(0)
        with k.when(given.value):
            table = constant_named(k, f"{name}_table", i64)
            status.value = walker.walk(k, table, workspace, board, k.as_value(threads))
    return status.value
