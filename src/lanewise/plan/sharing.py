"""How threads share a step's tasks, in native code.

They meet on the *board*, shared state that is never freed. The caller posts one step at a time, and distributes its
tasks into one queue per thread, so that a thread tends to stay with the same part of each tensor. A thread works
through its own queue and then through the others'. A queue is the task indices from `NEXT` up to `LIMIT`; both only
ever rise, and tasks are claimed by compare-and-swap. A step ends when its *tasks* are done, whoever did them, so the
caller can always finish alone. A worker looks at the plan only while it holds a claim, and so never after the caller
has returned.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from lanewise.simd import jit, system
from lanewise.simd.kernel import Kernel
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import at_least, at_most, select
from lanewise.simd.targets import Target
from lanewise.simd.types import address, i64, u8
from lanewise.simd.values import Size, Value

SOURCES = (Path(__file__).parent,)
"""Where the code that generates this package's native functions lies, apart from `simd` itself."""
MAX_THREADS = 256
_LINE = 16
"""Words that threads write apart are this far apart: two cache lines, which are fetched as a pair."""
BOARD_BYTES = (2 + MAX_THREADS) * _LINE * 8
_IDLE_SPINS = 6000
"""How long a worker waits for another run before it sleeps: some tenths of a millisecond at most."""
_GRAIN_CYCLES = 4_000
"""A thread claims at least so much work at a time."""

_Board = IntEnum("_Board", "KERNEL BLOCK BASES SCRATCH SCRATCH_STRIDE THREADS GRAIN", start=0)
_DONE, _FAILED, _TAKEN = range(_LINE, _LINE + 3)
Queue = IntEnum("Queue", "NEXT LIMIT ORIGIN CALLS", start=0)
RUNS = len(_Board)
"""This word of the board, and `CALLS`, are for exported code."""


class Job(NamedTuple):
    kernel: Value
    block: Value
    scratch: Value
    scratch_stride: Value
    tasks: Value
    cycles: Value


@contextmanager
def taking_board(k: Kernel, board: Pointer, wanted: Value) -> Iterator[Value]:
    """One caller at a time has the board, and the others run alone. Yields the threads that this one may use.

    It is taken in native code, where Ctrl-C cannot come between that and giving it back.
    """
    threads = k.variable(1)
    with k.when(wanted > 1):
        threads.value = select(system.compare_and_swap(board + _TAKEN, k.as_value(0), k.as_value(1)), wanted, 1)
    yield (granted := threads.value)
    with k.when(granted > 1):
        system.release(board + _TAKEN, 0)


def open_board(k: Kernel, board: Pointer, bases: Value, threads: Value) -> None:
    with k.when(threads > 1):
        board.to(address)[_Board.BASES], board[_FAILED] = bases, 0
        system.release(board + _Board.THREADS, threads)


def close_board(k: Kernel, board: Pointer, threads: Value) -> None:
    with k.when(threads > 1):
        system.release(board + _Board.THREADS, 0)


def share(k: Kernel, board: Pointer, job: Job, threads: Value) -> Value:
    """Have the threads do a step. Gives whether a task failed."""
    posted, tasks = board.to(address), job.tasks
    posted[_Board.KERNEL], posted[_Board.BLOCK], posted[_Board.SCRATCH] = job.kernel, job.block, job.scratch
    board[_Board.SCRATCH_STRIDE] = job.scratch_stride
    system.release(board + _Board.GRAIN, (tasks * _GRAIN_CYCLES + job.cycles - 1) // job.cycles)
    finish = system.acquire(board + _DONE) + tasks
    for thread in k.loop(0, threads):
        queue, first, stop = queue_of(board, thread), tasks * thread // threads, tasks * (thread + 1) // threads
        limit = system.acquire(queue + Queue.LIMIT)
        queue[Queue.ORIGIN] = limit - first
        system.release(queue + Queue.LIMIT, limit + stop - first)
    _help(k, board, 0, threads)
    with k.repeat() as again:
        again.value = system.acquire(board + _DONE) < finish
        with k.when(again.value):
            system.pause(k)
    return system.acquire(board + _FAILED).differs(0)


def _help(k: Kernel, board: Pointer, me: Size, threads: Value) -> None:
    """Claim and do tasks until every queue is empty."""
    for turn in k.loop(me, me + threads):
        queue = queue_of(board, select(turn < threads, turn, turn - threads))
        with k.repeat() as again:
            index, limit = system.acquire(queue + Queue.NEXT), system.acquire(queue + Queue.LIMIT)
            # Asked after the limit, so that the answer is about the run that these tasks belong to.
            again.value = (index < limit) & (system.acquire(board + _Board.THREADS) > me)
            with k.when(again.value):
                count = at_most(at_least((limit - index + 1) // 2, system.acquire(board + _Board.GRAIN)), limit - index)
                with k.when(system.compare_and_swap(queue + Queue.NEXT, index, index + count)):
                    posted, first = board.to(address), index - queue[Queue.ORIGIN]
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
        idle.value = select(help_if_asked(k, board, me) > me, 0, idle.value + 1)
        again.value = idle.value < _IDLE_SPINS
    return k.finish("serve")


def help_if_asked(k: Kernel, board: Pointer, me: Value) -> Value:
    """One turn of a worker's wait. Gives the number of threads that the caller wants, or 0 between runs."""
    queue = queue_of(board, me)
    has_tasks = system.acquire(queue + Queue.NEXT) < system.acquire(queue + Queue.LIMIT)
    threads = system.acquire(board + _Board.THREADS)
    with k.when(has_tasks):
        _help(k, board, me, threads)
    system.pause(k)
    return threads


def queue_of(board: Pointer, thread: Size) -> Pointer:
    return board + (thread + 2) * _LINE


@functools.cache
def serve_function(target: Target) -> Callable[[int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
    return prototype(jit.address_of("serve", (), target, lambda: _serve(target), SOURCES))
