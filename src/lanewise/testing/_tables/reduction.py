"""Reductions and softmax."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case, call
from lanewise.testing._samples import numbers, with_specials
from lanewise.testing._tolerances import SELECTED, Tolerance

REDUCED = Tolerance(ulps=1, of_largest=4e-6, absolute=2e-6)
"""As for any sum; but a lone result may cancel to far less than its terms, which are up to 4."""
SOFTMAX = Tolerance(ulps=32)
"""An exponent of up to 20 is off by up to 2^-20, which is 16 units of the power; exp and the sum add the rest."""
LOGARITHMS = Tolerance(ulps=2, absolute=5e-7)
"""The logarithm of a sum near 1 keeps that sum's absolute error."""
PRODUCT = Tolerance(ulps=20)
"""Each of up to 20 factors adds a rounding."""

OPS = ("sum", "max", "mean", "min")
AXIS_SETS = [axes for count in range(5) for axes in itertools.combinations(range(4), count)]


def _reduce(op: str, x: Any, note: str = "", **arguments: Any) -> Case:
    return call(op, x, SELECTED if "max" in op or op == "min" else REDUCED, note, **arguments)


def _over(op: str, axes: Sequence[int]) -> Case:
    return _reduce(op, numbers((3, 4, 5, 17), low=-3), axis=axes, keepdims=len(axes) % 2 == 0)


def _masked() -> Any:
    x = numbers((5, 17))
    x[0, 3:], x[1], x[2, 16], x[3, 0] = -np.inf, -np.inf, np.nan, np.inf
    return x


CASES = [
    *map(_over, itertools.cycle(OPS), AXIS_SETS),
    *(_reduce(op, with_specials(numbers((12, 19)), 23), "specials", axis=axis) for op in OPS[:2] for axis in (0, 1)),
    _reduce("min", with_specials(numbers((12, 19)), 23), "specials", axis=1),
    _reduce("max", numbers((4, 3), high=-1), "negative", axis=-1),
    _reduce("min", numbers((4, 70), low=1), "positive", axis=-1),
    _reduce("sum", numbers((4001,), low=0)),
    _reduce("cumsum", numbers((3, 21)), axis=-1),
    _reduce("cumsum", numbers((2, 5, 75), "int64"), axis=1, exclusive=True, reverse=True),
    _reduce("cumsum", numbers((2, 5), "float16")),
    _reduce("cumsum", numbers((2, 0)), axis=1),
    _reduce("mean", numbers((1501, 3), low=0), axis=0),
    _reduce("sum", numbers(())),
    _reduce("sum", numbers((5, 1, 8)), axis=1),
    _reduce("sum", numbers((3, 0)), axis=1),
    _reduce("mean", numbers((0, 3)), axis=0),
    _reduce("max", numbers((0, 3)), axis=1),
    _reduce("sum", numbers((2, 3, 2, 3, 2, 3, 2, 3)), axis=(-1, 1, 5, 3)),
    _reduce("max", numbers((2, 3, 2, 3, 2, 3, 2, 3)), axis=(0, 2, 4, 6), keepdims=True),
    _reduce("sum", np.ones((3000,), np.float16), "beyond-half-precision"),
    _reduce("mean", numbers((300, 17), "bfloat16", low=0), axis=0),
    _reduce("mean", numbers((1, 3, 3, 3), "qint8"), axis=3, keepdims=True),
    _reduce("sum", numbers((5, 40), "quint8"), axis=0, quantization=lw.Quantization(0.2, 100)),
    _reduce("max", numbers((5, 40), "qint16"), axis=1),
    _reduce("sum", numbers((5, 70), "int8"), axis=1),
    _reduce("sum", numbers((5, 17), "int64"), axis=0),
    _reduce("max", numbers((5, 17), "uint32"), axis=1),
    _reduce("min", numbers((5, 17), "int64")),
    *(_reduce("global_average_pool2d", numbers((2, 7, 5, channels))) for channels in (1, 24, 130)),
    _reduce("global_average_pool2d", numbers((1, 7, 7, 40), "quint8"), keepdims=False),
    _reduce("global_max_pool2d", numbers((2, 3, 5, 70)), keepdims=False),
    *(call("softmax", numbers((3, 4, 5, 17)), SOFTMAX, axis=axis) for axis in range(4)),
    *(call("softmax", numbers((5, size)), SOFTMAX) for size in (1, 3, 8, 1001)),
    call("softmax", numbers((5, 17)), SOFTMAX, beta=2.5),
    call("softmax", numbers((5, 17), low=-60, high=-52), SOFTMAX, beta=-2.0),
    call("softmax", numbers((5, 17), low=1000, high=1008), SOFTMAX, "large"),
    call("softmax", numbers((5, 17), low=-1008, high=-1000), SOFTMAX, "small"),
    call("softmax", _masked(), SOFTMAX, "specials"),
    call("softmax", numbers((1, 421, 2)), SOFTMAX),
    call("softmax", with_specials(numbers((37, 5)), 11), SOFTMAX, "specials"),
    _reduce("max", numbers((37, 3), "int8"), axis=-1),
    *(call("log_softmax", numbers((19, size), high=150), LOGARITHMS) for size in (3, 70)),
    call("log_softmax", numbers((5, 17)), LOGARITHMS, axis=0),
    call("prod", numbers((20, 19)), PRODUCT, axis=1),
    call("prod", numbers((5, 17), "int64"), PRODUCT, axis=0),
    call("softmax", numbers((0, 5)), SOFTMAX),
    call("softmax", numbers((5, 0)), SOFTMAX),
    call("softmax", numbers((3, 70), "float16"), SOFTMAX),
    call("softmax", numbers((7, 3), "bfloat16"), SOFTMAX, axis=0),
    call("softmax", numbers((3, 10), "qint8"), SOFTMAX, quantization=lw.Quantization(1 / 256, -128)),
    call("softmax", numbers((19, 77), "qint8"), SOFTMAX, beta=-3.0, quantization=lw.Quantization(1 / 999, -128)),
    call("softmax", numbers((3, 10), "qint16"), SOFTMAX, quantization=lw.Quantization(1 / 32768)),
]

SWEEP_CASES = [
    *(_over(op, axes) for op in OPS for axes in AXIS_SETS),
    *(call("softmax", numbers((67, size)), SOFTMAX) for size in range(2, 10)),
    *(
        call("softmax", numbers((67, size), "qint8"), SOFTMAX, quantization=lw.Quantization(1 / 255, -128))
        for size in range(2, 10)
    ),
    *(_reduce(op, numbers((67, size)), axis=1) for op in OPS for size in (2, 7)),
    _reduce("sum", numbers((67, 4), "int64"), axis=1),
    call("log_softmax", numbers((3, 70), "float16"), LOGARITHMS),
    call("prod", numbers((3, 0)), PRODUCT, axis=1),
]

REFERENCE_CASES = [
    *(_reduce(op, numbers((3, 4, 5), "float64"), axis=(0, 2)) for op in OPS),
    call("softmax", numbers((3, 4), "float64"), SOFTMAX),
]
