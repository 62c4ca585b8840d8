"""Python's way into the walker: a built-in function, `run(words, team, arena, *arrays)`, of NumPy arrays.

It reads their addresses and shapes out of the objects and lets go of the GIL by itself. A call through ctypes, with
addresses asked for in Python, would take as long as a tiny model does.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from lanewise.errors import UnsupportedError
from lanewise.plan import sharing, walker
from lanewise.plan.format import ARENA, CONSTANTS, FIRST_ARRAY, FRAME, Header
from lanewise.simd import jit, system
from lanewise.simd.kernel import Kernel
from lanewise.simd.loader import keep_forever
from lanewise.simd.memory import Pointer
from lanewise.simd.primitives import cast
from lanewise.simd.targets import Target
from lanewise.simd.types import address, i32, i64
from lanewise.simd.values import Value

_ARRAY_DATA, _ARRAY_RANK, _ARRAY_SIZES = (object.__basicsize__ + 8 * field for field in range(3))
_METH_FASTCALL = 0x80
_HELPERS = "PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromSsize_t"
"""The function's `self` is an array of their addresses, since code in the cache can hold none."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = ("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)


@functools.cache
def run_function(target: Target) -> Callable[..., int]:
    """It gives the walker's status. Of its arguments it checks only the shapes."""
    helpers = np.array([ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _HELPERS], np.uintp)
    if ctypes.c_void_p.from_address(id(helpers) + _ARRAY_DATA).value != helpers.ctypes.data:
        raise UnsupportedError("the native back end needs CPython's layout of objects and NumPy's of arrays")
    code = jit.address_of("run", _ARRAY_DATA, target, lambda: _run(target), sharing.SOURCES)
    definition = keep_forever(_MethodDefinition(b"run", code, _METH_FASTCALL, None))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    run: Callable[..., int] = prototype(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.byref(definition), helpers, None
    )
    return run


def _run(target: Target) -> str:
    k = Kernel(target, [address, address, i64])
    helpers, given = Pointer(address, _data(k.parameters[0])), Pointer(address, k.parameters[1])
    release, reacquire, make_integer = (helpers[index] for index in range(len(_HELPERS)))
    frame, team, arena = (_data(given[index]) for index in range(3))
    bases, words, arrays = Pointer(address, arena), Pointer(i64, frame), given + 3
    bases.to(i64)[CONSTANTS], bases[ARENA], bases[FRAME] = 0, arena, frame
    for index in k.loop(0, k.parameters[2] - 3):
        bases[FIRST_ARRAY + index] = _data(arrays[index])
    host = walker.Host(_shape(given[2])[1][0], lambda number: _shape(arrays[number]))
    thread = system.call(release, result=address)
    with sharing.taking_team(k, Pointer(i64, team), words[Header.THREADS]) as threads:
        status = walker.walk(k, words, arena, Pointer(i64, team), threads, host)
    system.call(reacquire, thread)
    return k.finish("run", system.call(make_integer, status, result=address))


def _data(array: Value) -> Value:
    return Pointer(address, array, _ARRAY_DATA)[0]


def _shape(array: Value) -> tuple[Value, Pointer]:
    """The rank and the sizes."""
    return cast(Pointer(i32, array, _ARRAY_RANK)[0], i64), Pointer(i64, Pointer(address, array, _ARRAY_SIZES)[0])
