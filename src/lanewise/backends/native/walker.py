"""The native loop that walks a plan's table, and the loop in which workers help it.

The table is int64 words: a `Header`, a `Record` for each step, and the steps' argument blocks.

Threads meet on the *board*, which is never freed. The caller posts one step at a time, and deals its tasks into one
hand per thread, so that a thread tends to stay with the same part of each tensor. A thread works through its own
hand and then through the others'. A hand is the tickets from `NEXT` up to `LIMIT`; both only ever rise, and tickets
are claimed by compare-and-swap. A step ends when its *tasks* are done, whoever did them, so the caller can always
finish alone. A worker looks at the plan only while it holds a claim, and so never after the caller has returned.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum

from lanewise.backends.native.arguments import SOURCES
from lanewise.simd import jit, system
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import at_least, at_most, cast, select
from lanewise.simd.targets import Target
from lanewise.simd.types import address, i32, i64, u8
from lanewise.simd.values import Size, Value

MAX_THREADS = 256
_LINE = 16
"""Words that threads write apart are this far apart: two cache lines, which are fetched as a pair."""
BOARD_BYTES = (2 + MAX_THREADS) * _LINE * 8
_IDLE_SPINS = 6000
"""How long a worker waits for another run before it sleeps: some tenths of a millisecond at most."""

Header = IntEnum("Header", "STEPS ARRAYS THREADS SCRATCH SCRATCH_STRIDE", start=0)
Record = IntEnum("Record", "KERNEL BLOCK TASKS GRAIN", start=0)
"""`BLOCK` is an index into the table. `GRAIN` is the least number of tasks to claim, or 0 to stay on one thread."""
_Board = IntEnum("_Board", "KERNEL BLOCK BASES SCRATCH SCRATCH_STRIDE THREADS GRAIN", start=0)
_DONE, _FAILED, _TAKEN = range(_LINE, _LINE + 3)
Hand = IntEnum("Hand", "NEXT LIMIT ORIGIN CALLS", start=0)
RUNS = len(_Board)
"""This word of the board, and `CALLS`, are for `standalone`."""


def walk_in_turn(k: Kernel, table: Pointer, arena: Value, board: Pointer) -> Value:
    """One caller at a time takes the board, and the others run alone. It is taken here, where Ctrl-C cannot come
    between that and giving it back."""
    threads = k.variable(1)
    with k.when(table[Header.THREADS] > 1):
        taken = system.compare_and_swap(board + _TAKEN, k.as_value(0), k.as_value(1))
        threads.value = select(taken, table[Header.THREADS], 1)
    failed = walk(k, table, arena, board, threads.value)
    with k.when(threads.value > 1):
        system.release(board + _TAKEN, 0)
    return failed


def walk(k: Kernel, table: Pointer, arena: Value, board: Pointer, threads: Value) -> Value:
    """Run the steps, in an arena that starts with the bases. The board is not touched if there is one thread."""
    scratch = (Pointer(u8, arena) + table[Header.SCRATCH]).value
    with k.when(threads > 1):
        board.to(address)[_Board.BASES], board.to(address)[_Board.SCRATCH] = arena, scratch
        board[_Board.SCRATCH_STRIDE], board[_FAILED] = table[Header.SCRATCH_STRIDE], 0
        system.release(board + _Board.THREADS, threads)
    failed = k.variable(0)
    with system.ieee_mode(k):
        for step in k.loop(0, table[Header.STEPS]):
            record = table + len(Header) + step * len(Record)
            kernel, block = record.to(address)[Record.KERNEL], (table + record[Record.BLOCK]).value
            tasks, grain, wanted = record[Record.TASKS], record[Record.GRAIN], failed.value.equals(0)
            wanted &= tasks > 0
            number = k.as_value(step + 1)
            shared = (threads > 1) & (grain > 0)
            with k.when(wanted & ~shared):
                failed.value = select(system.call(kernel, block, arena, scratch, 0, tasks).equals(0), 0, number)
            with k.when(wanted & shared):
                board.to(address)[_Board.KERNEL], board.to(address)[_Board.BLOCK] = kernel, block
                system.release(board + _Board.GRAIN, grain)
                _share(k, board, tasks, threads)
                failed.value = select(system.acquire(board + _FAILED).equals(0), 0, number)
    with k.when(threads > 1):
        system.release(board + _Board.THREADS, 0)
    return cast(failed.value, i32)


def _share(k: Kernel, board: Pointer, tasks: Value, threads: Value) -> None:
    finish = system.acquire(board + _DONE) + tasks
    for thread in k.loop(0, threads):
        hand, first, stop = hand_of(board, thread), tasks * thread // threads, tasks * (thread + 1) // threads
        limit = system.acquire(hand + Hand.LIMIT)
        hand[Hand.ORIGIN] = limit - first
        system.release(hand + Hand.LIMIT, limit + stop - first)
    _help(k, board, 0, threads)
    with k.repeat() as again:
        again.value = system.acquire(board + _DONE) < finish
        with k.when(again.value):
            system.pause(k)


def _help(k: Kernel, board: Pointer, me: Size, threads: Value) -> None:
    """Claim and do tasks until every hand is empty."""
    for turn in k.loop(me, me + threads):
        hand = hand_of(board, select(turn < threads, turn, turn - threads))
        with k.repeat() as again:
            ticket, limit = system.acquire(hand + Hand.NEXT), system.acquire(hand + Hand.LIMIT)
            # Asked after the limit, so that the answer is about the run that these tickets belong to.
            again.value = (ticket < limit) & (system.acquire(board + _Board.THREADS) > me)
            with k.when(again.value):
                count = at_most(
                    at_least((limit - ticket + 1) // 2, system.acquire(board + _Board.GRAIN)), limit - ticket
                )
                with k.when(system.compare_and_swap(hand + Hand.NEXT, ticket, ticket + count)):
                    posted, first = board.to(address), ticket - hand[Hand.ORIGIN]
                    scratch = Pointer(u8, posted[_Board.SCRATCH]) + board[_Board.SCRATCH_STRIDE] * me
                    arguments = posted[_Board.BLOCK], posted[_Board.BASES], scratch.value, first, first + count
                    with k.when(system.call(posted[_Board.KERNEL], *arguments).differs(0)):
                        system.release(board + _FAILED, 1)
                    system.atomic_add(board + _DONE, count)


def _serve(target: Target) -> str:
    """`serve(board, thread)` helps with runs, and returns when there has been none for a while."""
    k = Kernel(target, [address, i64])
    board, me = Pointer(i64, k.parameters[0]), k.parameters[1]
    idle = k.variable(0)
    with system.ieee_mode(k), k.repeat() as again:
        idle.value = select(help_if_dealt(k, board, me) > me, 0, idle.value + 1)
        again.value = idle.value < _IDLE_SPINS
    return k.finish("serve")


def help_if_dealt(k: Kernel, board: Pointer, me: Value) -> Value:
    """One turn of a worker's wait. Gives the number of threads that the caller wants, or 0 between runs."""
    hand = hand_of(board, me)
    dealt = system.acquire(hand + Hand.NEXT) < system.acquire(hand + Hand.LIMIT)
    threads = system.acquire(board + _Board.THREADS)
    with k.when(dealt):
        _help(k, board, me, threads)
    system.pause(k)
    return threads


def hand_of(board: Pointer, thread: Size) -> Pointer:
    return board + (thread + 2) * _LINE


@functools.cache
def serve_function(target: Target) -> Callable[[int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
    return prototype(jit.address_of("serve", (), target, lambda: _serve(target), SOURCES))
