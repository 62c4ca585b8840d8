"""Pooling over windows."""

from typing import Any

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case, call
from lanewise.testing._samples import Shape, Tensor, bits, numbers, with_specials
from lanewise.testing._tables.products import CHANNELS, UNEVEN
from lanewise.testing._tolerances import SELECTED, SUMMED

_TOLERANCES = {"max_pool2d": SELECTED, "average_pool2d": SUMMED}
_FAR_OUT = ((5, 4), (6, 7))


def _both(x: Tensor, note: str = "", **arguments: Any) -> list[Case]:
    return [call(op, x, tolerance, note, **arguments) for op, tolerance in _TOLERANCES.items()]


def _unpool(shape: Shape, kind: str, window: Shape, **arguments: Any) -> Case:
    indices = bits(shape, "uint32") % np.uint32(window[0] * window[1])
    return call("unpool2d", [numbers(shape, kind), indices], SELECTED, window=window, **arguments)


CASES = [
    *(
        call(op, numbers((2, 6, 9, channels)), _TOLERANCES[op], window=3, stride=2, padding="same")
        for channels, op in zip(CHANNELS, [*_TOLERANCES] * 4, strict=True)
    ),
    *_both(numbers((1, 7, 9, 24)), window=2),
    *_both(numbers((1, 5, 6, 17), high=-1), "negative", window=3, stride=1, padding=1),
    *_both(numbers((2, 11, 13, 8)), window=(2, 4), **UNEVEN),
    *_both(numbers((1, 3, 2, 3)), window=(2, 3), stride=1, padding=_FAR_OUT),
    *_both(numbers((1, 2, 2, 8)), "taps-straddle-the-image", window=2, stride=1, dilation=4, padding=3),
    *_both(numbers((2, 13, 11, 17)), window=(13, 11)),
    *_both(with_specials(numbers((1, 7, 9, 24)), 13), "specials", window=2),
    *_both(numbers((0, 4, 4, 3)), window=2),
    *_both(numbers((1, 5, 6, 17), "float16"), window=(3, 2), padding="same"),
    *_both(numbers((1, 3, 2, 17), "qint8"), window=(2, 3), padding=_FAR_OUT),
    call("max_pool2d", np.full((1, 2, 2, 3), -np.inf, np.float32), SELECTED, "minus-infinity", window=2, padding=1),
    call("max_pool2d", numbers((1, 8, 9, 3), "bfloat16"), SELECTED, window=1, stride=(3, 2)),
    call("max_pool2d", numbers((1, 4, 4, 40), "quint8"), SELECTED, window=2, quantization=lw.Quantization(0.1, 9)),
    call("average_pool2d", numbers((1, 5, 6, 8)), SUMMED, window=(3, 2), padding=_FAR_OUT, count_padding=True),
    call("average_pool2d", numbers((1, 5, 6, 3), "qint16"), SUMMED, window=3, padding="same", count_padding=True),
    call("max_pool2d", with_specials(numbers((2, 11, 37, 1)), 5), SELECTED, "planes", window=3, stride=2, padding=1),
    call("max_pool2d", numbers((2, 5, 21, 1)), SELECTED, window=(2, 3), stride=1, dilation=2, padding=_FAR_OUT),
    call("average_pool2d", numbers((3, 6, 29, 1)), SUMMED, window=(3, 4), stride=(1, 3), padding=_FAR_OUT),
    call("average_pool2d", numbers((1, 5, 9, 1)), SUMMED, window=3, stride=1, padding=1, count_padding=True),
    call("average_pool2d", numbers((1, 0, 4, 3)), SUMMED, window=2, padding=1),
    call(
        "average_pool2d",
        lw.Quantized(np.full((1, 33, 33, 1), 255, np.uint8), lw.Quantization(1.0)),
        SUMMED,
        "wide-sum",
        window=33,
    ),
    call("argmax_pool2d", numbers((2, 7, 9, 17)), SELECTED, window=(2, 3)),
    call("argmax_pool2d", numbers((1, 7, 8, 1)), SELECTED, window=(4, 3), padding="same"),
    call("argmax_pool2d", numbers((1, 3, 2, 40)), SELECTED, window=(3, 2), padding=_FAR_OUT),
    call("argmax_pool2d", np.round(numbers((2, 7, 9, 17)) / 3), SELECTED, "ties", window=(2, 3)),
    call("argmax_pool2d", with_specials(numbers((2, 7, 9, 17)), 2), SELECTED, "specials", window=(2, 3)),
    call("argmax_pool2d", np.full((2, 7, 9, 17), -np.inf, np.float32), SELECTED, "minus-infinity", window=(2, 3)),
    call("argmax_pool2d", numbers((0, 4, 4, 3)), SELECTED, window=2),
    call("argmax_pool2d", numbers((1, 4, 4, 3), "float16"), SELECTED, window=2),
    call("argmax_pool2d", numbers((1, 4, 4, 17), "qint8"), SELECTED, window=2),
    _unpool((2, 3, 4, 17), "float32", (2, 3)),
    _unpool((1, 3, 4, 1), "float32", (2, 2), padding=((1, 0), (0, 1))),
    _unpool((1, 5, 8, 8), "float32", (3, 2), padding=_FAR_OUT),
    _unpool((0, 3, 4, 3), "float32", (2, 2)),
    _unpool((1, 3, 4, 3), "float16", (2, 2)),
    _unpool((1, 3, 4, 17), "qint8", (2, 2)),
]

REFERENCE_CASES = _both(numbers((1, 5, 6, 3), "float64"), window=3, padding="same")
