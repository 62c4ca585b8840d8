"""Reductions of squares and of truth values, and L2, local response and batch normalization."""

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case, call, like
from lanewise.testing._samples import numbers
from lanewise.testing._tolerances import SELECTED, SUMMED

_RARELY = numbers((5, 9, 70)) > 3.8
_UNIT = {"qint8": lw.Quantization(1 / 128)}


def _on_reals(kind: str) -> list[Case]:
    x, unit = numbers((2, 4, 5, 19), kind), _UNIT.get(kind)
    return [
        call("sum_of_squares", x, SUMMED, axis=(1, 3), quantization=unit and lw.Quantization(8)),
        call("mean_of_squares", x, SUMMED, axis=2, keepdims=True, quantization=unit and lw.Quantization(0.25)),
        call("l2_normalize", x, SUMMED, quantization=unit),
        call("local_response_norm", x, SUMMED, size=4, alpha=0.1, beta=0.75, bias=2.0, **like(x)),
        call("local_response_norm", x, SUMMED, size=3, beta=0.3, within_channel=True, **like(x)),
        # The factors and the shifts are exact in float32.
        call(
            "batch_norm",
            x,
            SUMMED,
            mean=np.arange(19.0) / 8,
            variance=4.0 ** (np.arange(19) % 3) - 0.5,
            scale=np.arange(19.0) / 4 - 2,
            bias=0.25,
            epsilon=0.5,
            **like(x),
        ),
    ]


CASES = [*_on_reals("float32"), call("any", _RARELY, SELECTED, axis=-1), call("all", ~_RARELY, SELECTED, axis=1)]

SWEEP_CASES = [
    *(case for kind in ("float16", "qint8") for case in _on_reals(kind)),
    *(
        call(op, x, SELECTED, axis=axis)
        for op, truths in [("any", _RARELY), ("all", ~_RARELY)]
        for x, axis in [(truths, None), (truths, (0, 2)), (truths[..., :3].copy(), 2), (truths[:0], 0), (truths, ())]
    ),
    call("sum_of_squares", numbers((3, 40), "int32"), SELECTED, axis=1),
    *(call("sum_of_squares", numbers((20, 3)), SUMMED, axis=axis) for axis in (None, 1, ())),
    call("log_softmax", numbers((3, 19)), SUMMED, beta=-2.5),
    *(call("l2_normalize", numbers(x), SUMMED, axis=axis) for x, axis in [((3, 4, 9), 1), ((40, 3), 1), ((0, 3), 0)]),
    call("l2_normalize", numbers((5, 4)), SUMMED, epsilon=20.0),
    *(
        call("local_response_norm", numbers(x), SUMMED, size=size, beta=beta, within_channel=within)
        for within in (False, True)
        for x, size, beta in [((1, 2, 3, 3), 1 << 40, 0.5), ((2, 3, 4, 33), 2, 1.0), ((1, 2, 2, 0), 1, -2.0)]
    ),
]
