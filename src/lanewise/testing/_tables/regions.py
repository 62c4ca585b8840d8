"""Slices, splits, joins and padding."""

import math
from collections.abc import Sequence
from typing import Any

import lanewise as lw
from lanewise.testing._case import Case, call, sized
from lanewise.testing._samples import Shape, bits
from lanewise.testing._tables.layout import WIDTHS
from lanewise.testing._tolerances import BITS

MODES = ("edge", "reflect", "wrap")


def _slice(shape: Shape, kind: str, *ranges: Sequence[int | None]) -> Case:
    start, stop, step = zip(*ranges, strict=True)
    return call("slice", bits(shape, kind), BITS, start=start, stop=stop, step=step)


def _concat(kind: str, axis: int, *shapes: Shape) -> Case:
    return call("concat", [bits(shape, kind, seed) for seed, shape in enumerate(shapes)], BITS, axis=axis)


def _with_scales(op: str, **arguments: Any) -> Case:
    """Each ratio of scales is a power of two, so converting is exact up to its one rounding."""
    scales = lw.Quantization(0.25, -3), lw.Quantization(0.5, 20), lw.Quantization(0.25, -3), lw.Quantization(0.25, 9)
    parts = [lw.Quantized(bits((3, 37), "int8", seed), scale) for seed, scale in enumerate(scales)]
    return call(op, parts, BITS, "scales", **({"quantization": scales[0]} | arguments))


CASES = [
    *(_slice((4, 6, 70), kind, (1, 3, 1), (None, None, 2), (3, -2, 1)) for kind in WIDTHS),
    *(_slice((5, 41), kind, (None, None, -2), (None, None, -1)) for kind in WIDTHS),
    _slice((6, 17), "float32", (2, 5, 1)),
    _slice((6, 40), "qint8", (-100, 100, 1), (1, None, 3)),
    _slice((6, 40), "float32", (4, 0, -1), (-3, 2, -5)),
    _slice((6, 5), "int32", (2, None, 2**61), (2**63 - 1, -(2**63), -1)),
    _slice((6, 5), "float32", (4, 2, 1)),
    _slice((6, 5), "float32", (-100, None, -1)),
    _slice((3, 2, 3, 2, 3, 2, 3, 3), "int16", *[(1, None, 1), (None, None, -1)] * 4),
    call("slice", bits((), "float32"), BITS, start=(), stop=()),
    call("split", bits((6, 17), "float32"), BITS, sections=3),
    call("split", bits((2, 3, 40), "quint8"), BITS, sections=(1, 4, 21), axis=-1),
    call("split", bits((2, 7, 3), "int64"), BITS, sections=(2, 2, -1), axis=1),
    call("split", bits((2, 8), "float16"), BITS, sections=1, axis=1),
    *(_concat(kind, -1, (2, 3, 1), (2, 3, 17), (2, 3, 8)) for kind in WIDTHS),
    _concat("float32", 0, (2, 24), (1, 24)),
    _concat("qint8", 1, (2, 3, 5), (2, 0, 5), (2, 1, 5)),
    _concat("bool", 0, (3,)),
    _concat("float32", 1, (0, 3), (0, 2)),
    _concat("bfloat16", 4, (2, 1, 2, 1, 2, 1, 2, 3), (2, 1, 2, 1, 1, 1, 2, 3)),
    _concat("float32", 1, *[(3, 2)] * 20),
    _with_scales("concat", axis=1),
    _with_scales("concat", quantization=lw.Quantization(0.125, 1)),
    _with_scales("stack", axis=-1),
    *(call("stack", [bits((2, 17), "float32", seed) for seed in range(3)], BITS, axis=axis) for axis in (0, 1, -1)),
    call("stack", [bits((), "int32", seed) for seed in range(2)], BITS),
    call("stack", [bits((0, 3), "qint8")], BITS, axis=1),
    *(sized(call("unstack", bits((2, 3, 4), "float32"), BITS, axis=axis)) for axis in (0, 1, -1)),
    sized(call("unstack", bits((2,), "qint8"), BITS)),
    sized(call("unstack", bits((0, 1), "int64"), BITS, axis=1)),
    *(call("pad", bits((2, 3, 17), kind), BITS, padding=((0, 1), (2, 0), (3, 5)), value=7) for kind in WIDTHS),
    call("pad", bits((2, 4, 5, 3), "float32"), BITS, padding=((0, 0), (1, 2), (2, 1), (0, 0))),
    call("pad", bits((1, 3, 3, 24), "float32"), BITS, padding=((0, 0), (0, 0), (0, 0), (0, 16))),
    call("pad", bits((3, 5), "qint8"), BITS, padding=((1, 1), (70, 0))),
    call("pad", bits((3, 5), "qint16"), BITS, padding=((0, 0), (1, 1)), value=-1.5),
    call("pad", bits((5,), "float32"), BITS, padding=((1, 2),), value=-math.inf),
    call("pad", bits((5,), "bfloat16"), BITS, padding=((1, 2),), value=-0.0),
    call("pad", bits((5,), "uint64"), BITS, padding=((1, 2),), value=2**64 - 1),
    call("pad", bits((0, 3), "float32"), BITS, padding=((1, 1), (0, 1)), value=2),
    call("pad", bits((2, 3), "int32"), BITS, padding=((0, 0), (0, 0))),
    call("pad", bits((), "float32"), BITS, padding=()),
    call("pad", bits((4, 5), "float32"), BITS, padding=((-1, 2), (1, -3)), value=1),
    *(call("pad", bits((3, 1, 4), "float32"), BITS, padding=((1, 9), (2, 0), (13, -1)), mode=mode) for mode in MODES),
    call("tril", bits((2, 5, 19), "qint8"), BITS, k=3),
    call("triu", bits((2, 21, 19), "float32"), BITS, k=-1),
    *(call("triu", bits((3, 4), "float32"), BITS, k=k) for k in (-(2**62), 9)),
    call("triu", bits((0, 4), "float32"), BITS),
    call("pad", bits((2, 1, 2, 1, 2, 1, 2, 1), "int8"), BITS, padding=((0, 1), (1, 0)) * 4, value=-2),
]

SWEEP_CASES = [
    *(
        call("pad", bits((2, 4, 5, 19), kind), BITS, padding=((0, 0), (3, 1), (2, 4), channels), mode=mode)
        for mode in MODES
        for kind, channels in zip(WIDTHS, ((0, 0), (20, 1), (-2, 3), (0, 0)), strict=False)
    ),
    *(call(op, bits((40, 37), kind), BITS, k=k) for op in ("tril", "triu") for kind in WIDTHS for k in (-5, 0, 7)),
]
