"""How large a model may be. Each limit is far above what real models need, and is checked before the work it bounds.

Memory is counted against the `Budget` that the thread is inside, so that an importer, a pass or a lowering can ask
before it allocates without being handed one. Outside any, the bound is what the process may use.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from lanewise import settings
from lanewise.errors import Error, OutOfMemoryError, UnsupportedError

MAX_RANK = 8
MAX_NODES = 1 << 17
"""The most nodes in a graph, with each node counted as its `pieces`."""
MAX_PIECES = 1 << 15
"""The most `pieces` of one node, control flow aside."""
MAX_NESTING = 32
"""The deepest nesting of control flow and functions."""
MAX_ELEMENTS = 1 << 56
"""The most elements of a tensor, with empty axes counted as 1. So no size, stride or offset in bytes comes near the end
of int64."""
MAX_SPAN = (1 << 31) - 1
"""The largest extent of a window along one axis, with its dilation, and the largest stride and padding."""
MAX_TAPS = 1 << 16
"""The most taps of a window that has more taps than its image has pixels."""
MAX_KERNELS = 1 << 10
"""The most distinct kernels in a plan."""
MAX_INSTRUCTIONS = 1 << 16
"""The most instructions in a kernel."""

_CONVERSIONS_PER_NODE, _SPARE_CONVERSIONS = 16, 5_000
_SURELY_FREE = 16 << 20
"""Python and NumPy alone take more, so a model this small need not wait for the system to be asked."""


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise UnsupportedError(f"{count:,} {what} are past the limit of {most:,}")


class Conversions:
    """An importer's work on subgraphs and functions, which can nest so that it is exponential in the file's size."""

    def __init__(self, count_nodes: Callable[[], int] = lambda: 0) -> None:
        self._count_nodes, self._allowed, self._spent, self._depth = count_nodes, _SPARE_CONVERSIONS, 0, 0

    @contextmanager
    def entering(self, nodes: int) -> Iterator[None]:
        """A context that converts this many `nodes`, one level further in."""
        check_count(self._depth + 1, MAX_NESTING, "levels of subgraphs and functions")
        self._spent += nodes
        if self._spent > self._allowed:
            self._allowed = _SPARE_CONVERSIONS + _CONVERSIONS_PER_NODE * self._count_nodes()
        if self._spent > self._allowed:
            raise UnsupportedError("the subgraphs call each other too many times")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


class Budget:
    """A context whose code may allocate `most` bytes, of which some are `held`. A `MemoryError` leaves it as one of
    ours."""

    def __init__(self, most: int | None, held: int = 0) -> None:
        self.most, self.held = most, held

    def __enter__(self) -> Self:
        self._outer = _budget.set(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        _budget.reset(self._outer)
        if isinstance(error, MemoryError) and not isinstance(error, Error):
            raise OutOfMemoryError(f"the process is out of memory: {str(error) or 'an allocation failed'}") from None


_budget: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("budget", default=None)


def temporary_budget() -> Budget:
    """What is left of the present budget, for a context whose charges end with it."""
    outer = _budget.get()
    return Budget(outer.most, outer.held) if outer else Budget(None)


def check_room(size: int, what: str) -> None:
    """Refuse unless `size` more bytes fit."""
    budget = _budget.get()
    most, total = (budget.most, budget.held + size) if budget else (None, size)
    if most is not None and total > most:
        bound = f"max_memory is {most:,}"
    elif total > _SURELY_FREE and total > (available := settings.memory_bytes()):
        bound = f"the process may use {available:,}"
    else:
        return
    others = f", and {total:,} with the rest of the model" if total != size else ""
    raise OutOfMemoryError(f"{what} would take {size:,} bytes{others}, but {bound}")


def charge(size: int, what: str) -> None:
    """`check_room`, for bytes that stay."""
    check_room(size, what)
    if budget := _budget.get():
        budget.held += size


def check_tensor(size: int, what: str) -> None:
    """Refuse a tensor that the process could not hold. `max_memory` has no say, as a plan may never store it."""
    if size > _SURELY_FREE and size > settings.memory_bytes():
        raise OutOfMemoryError(f"{what} needs {size:,} bytes, more than there is")
