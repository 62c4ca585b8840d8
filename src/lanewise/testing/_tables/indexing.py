"""Finding indices, and following them."""

from typing import Any

import numpy as np

from lanewise.graph.dtypes import Array
from lanewise.testing._case import Case, call, sized
from lanewise.testing._samples import FLOATS, INTEGERS, Shape, bits, numbers, numpy_type, with_specials
from lanewise.testing._tables.layout import WIDTHS
from lanewise.testing._tolerances import BITS

LAYOUTS = [((150, 21), 1), ((3, 4500), -1), ((2, 600, 17), 1), ((7, 150), 0)]
"""Short rows, long rows, a few columns with more lines than a byte counts, and many columns."""


def _ties(shape: Shape, kind: str) -> Any:
    """Few values, rarer towards both extremes, so that the extreme is found late and then again."""
    steps = np.rint(numbers(shape).astype(np.float64) ** 9 * 2.0**-16)
    return (steps + (4 if kind.startswith("u") else 0)).astype(numpy_type(kind))


def _late_nans(shape: Shape, kind: str) -> Array:
    """NaNs of both signs, among infinities."""
    x = with_specials(numbers(shape, kind), 53)
    x.flat[0], x.flat[x.size // 2] = 1, -np.nan
    return x


def _gather(shape: Shape, kind: str, batch: Shape, depth: int, dtype: str = "int32") -> Case:
    sizes = np.array(shape[:depth], np.int64)
    indices = bits((*batch, depth), "uint16") % (2 * sizes) - sizes
    return sized(call("gather_nd", [bits(shape, kind), indices.astype(dtype)], BITS))


def _take(op: str, shape: Shape, kind: str, indices: Shape, axis: int | None, dtype: str = "int64") -> Case:
    size = np.prod(shape) if axis is None else shape[axis]
    chosen = np.asarray(bits(indices, "uint16").astype(np.int64) % (2 * size) - size, dtype)
    return call(op, [bits(shape, kind), chosen], BITS, axis=axis)


CASES = [
    _take("take", (9, 71), "float32", (2, 3), 0),
    _take("take", (2, 5, 3), "qint8", (700,), -1, "int32"),
    _take("take", (2, 5, 3), "float32", (), 1),
    _take("take", (2, 5), "float32", (4,), None),
    _take("take", (2, 5), "float32", (0,), 1),
    _take("take", (0, 5), "float32", (2,), 1),
    _take("take_along_axis", (2, 5, 3, 4), "float32", (2, 7, 1, 4), 1),
    _take("take_along_axis", (1, 9), "float32", (3, 600), -1),
    _take("take_along_axis", (4,), "float32", (1,), 0),
    _take("take_along_axis", (0, 3), "float32", (1, 2), 1),
    call("top_k", _ties((3, 200), "float32"), BITS, "ties", k=37),
    call("top_k", _ties((2, 500), "float32"), BITS, "ties", k=7),
    call("top_k", _late_nans((2, 60, 3), "float32"), BITS, "specials", k=60, axis=1),
    call("top_k", numbers((40, 2), "quint8"), BITS, k=1, axis=0, largest=False),
    call("top_k", numbers((2, 3)), BITS, k=0),
    *(call("argmax", numbers(shape, "quint8"), BITS, axis=axis) for shape, axis in LAYOUTS),
    *(call("argmin", _ties(shape, "float32"), BITS, "ties", axis=axis) for shape, axis in LAYOUTS),
    *(call("argmax", _late_nans(shape, "float32"), BITS, "specials", axis=axis) for shape, axis in LAYOUTS),
    call("argmax", numbers((1, 2304, 1), "qint8"), BITS, axis=1, dtype="int32"),
    call("argmax", np.array([-1, -0.0, 0.0, -2], np.float32), BITS, "zeros"),
    call("argmax", np.full((2, 70), -np.inf, np.float32), BITS, "least", axis=1, keepdims=True),
    call("argmax", numbers(()), BITS),
    call("argmax", numbers((0, 3)), BITS, axis=1),
    call("argmax", numbers((3, 0)), BITS, axis=0),
    call("argmin", _late_nans((4, 5, 6), "bfloat16"), BITS, keepdims=True),
    call("argmin", numbers((9, 256), "uint64"), BITS, axis=1, dtype="uint8"),
    *(_gather((4, 5, 71), kind, (2, 3), 2) for kind in WIDTHS),
    _gather((1, 6, 6, 17), "qint8", (17,), 4, "int64"),
    _gather((3, 4), "bool", (), 1),
    _gather((3, 4), "float32", (), 2),
    _gather((3, 4), "float32", (2,), 0),
    _gather((3, 4), "float32", (0,), 1),
    _gather((3, 0), "float32", (2,), 1),
]

SWEEP_CASES = [
    *(_take("take", (2, 5, 37), kind, (3,), 1, "int8") for kind in (*WIDTHS, "bool")),
    *(_take("take_along_axis", (2, 5, 3), kind, (2, 4, 3), 1, "int32") for kind in (*WIDTHS, "bool")),
    *(
        call("top_k", bits((2, 300), kind), BITS, k=k, largest=largest)
        for k in (5, 70, 200)
        for kind in (*FLOATS, "float64", *INTEGERS)
        for largest in (True, False)
    ),
    *(
        call(op, x, BITS, note, axis=axis)
        for op in ("argmax", "argmin")
        for kind in (*FLOATS, "float64", *INTEGERS, "bool")
        for shape, axis in LAYOUTS
        for note, x in (("bits", bits(shape, kind)), ("ties", _ties(shape, kind)))
    ),
    *(call("argmax", _ties((130, length), "int8"), BITS, axis=1) for length in (1, 2, 15, 16, 17, 64, 128, 256, 257)),
    *(call("argmax", _ties((2, 9, inner), "int8"), BITS, axis=1) for inner in (2, 3, 4, 7, 8, 31, 32, 33, 64, 65, 129)),
    call("argmax", (np.arange(140_000).reshape(-1, 2) // 6000).astype(np.int16), BITS, "beyond-16-bits", axis=0),
]
