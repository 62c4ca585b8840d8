"""The less common elementwise functions and counts of bits."""

import numpy as np

from lanewise.testing._case import Case, call, like
from lanewise.testing._samples import INTEGERS, bits, numbers, with_specials
from lanewise.testing._tolerances import IEEE, Tolerance

_ONE_ULP = Tolerance(ulps=1, zero_signs=True)


def _on_reals(kind: str) -> list[Case]:
    a, b = numbers((3, 37), kind), numbers((37,), kind)
    result = like(a)
    return [
        call("cbrt", a, _ONE_ULP, **result),
        call("arctan2", [a, b], _ONE_ULP, **result),
        call("copysign", [a, b], IEEE, **result),
    ]


def _on_bits(kind: str) -> list[Case]:
    counts = np.arange(-2, 67).astype(kind)
    x = bits((3, len(counts)), kind) >> counts % (8 * counts.itemsize)
    x[0, :3] = 0, np.iinfo(kind).min, np.iinfo(kind).max
    return [
        *(call(op, x, IEEE) for op in ("popcount", "count_leading_zeros")),
        call("logical_right_shift", [bits(x.shape, kind), counts], IEEE),
    ]


CASES = [*_on_reals("float32"), *_on_bits("int32")]

SWEEP_CASES = [
    *(case for kind in ("float16", "bfloat16", "qint8", "qint16") for case in _on_reals(kind)),
    *(case for kind in INTEGERS if kind != "int32" for case in _on_bits(kind)),
    call("arctan2", [with_specials(numbers((9, 1)), 1), with_specials(numbers((19,)), 2)], _ONE_ULP),
]
