"""Normalizations, recurrent layers and rotary embedding."""

from typing import Any

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case, call
from lanewise.testing._samples import Shape, Tensor, numbers, weights
from lanewise.testing._tolerances import SUMMED, TRANSFORMED, Tolerance

ROTATED = Tolerance(ulps=1, absolute=2.0**-22)
"""Two products of up to 4, of which one or both are rounded."""


_ATTENDED = [(4, 27, 9), (2, 21, 9), (2, 21, 19)]
_DECODED = [(10, 1, 21), (2, 35, 21), (2, 35, 75)]


def _norm(op: str, x: Tensor, note: str = "", **arguments: Any) -> Case:
    shape = x.shape[arguments.get("axis", -1) :]
    biased = {} if op == "rms_norm" else {"bias": numbers(shape, seed=2)}
    return call(op, x, SUMMED, note, scale=numbers(shape, seed=1), **biased, **arguments)


def _fused(op: str, shape: Shape, **arguments: Any) -> Case:
    def compute(o: Any, x: Any, residual: Any) -> Any:
        y = o.add(getattr(o, op)(o.negative(x), weights(shape[-1]), **arguments), residual)
        return o.multiply(y, o.sigmoid(y))

    return Case(f"{op}-residual-silu-{shape}", compute, (numbers(shape), numbers(shape, seed=1)), TRANSFORMED)


def _rope(shape: Shape, table: Shape, kind: str = "float32", **arguments: Any) -> Case:
    angles = numbers(table)
    return call("rope", [numbers(shape, kind), np.cos(angles), np.sin(angles)], ROTATED, **arguments)


def _recurrent(op: str, steps: int, batch: int, units: int, *optional: str, **arguments: Any) -> Case:
    """The states and the lengths are fed at run time."""
    directions = 2 if arguments.get("direction") == "bidirectional" else 1
    rows, state = directions * units * (4 if op == "lstm" else 3), (directions, batch, units)
    constants = {"bias": weights(rows), "recurrent_bias": weights(rows, seed=2)}
    constants["peepholes"] = weights(directions * 3 * units, seed=3)
    fed = {"hidden": numbers(state, low=-1, high=1), "cell": numbers(state, seed=1)}
    fed["lengths"] = np.resize(np.array([steps - 1, 0, steps, 1], np.int32), batch)
    constants, fed = ({name: table[name] for name in optional if name in table} for table in (constants, fed))

    def compute(o: Any, x: Any, *others: Any) -> Any:
        given = dict(zip(fed, others, strict=True))
        return getattr(o, op)(x, weights(rows, 5), weights(rows, units), **given, **constants, **arguments)

    x = numbers((batch, steps, 5) if arguments.get("batch_first") else (steps, batch, 5))
    name = "-".join(map(str, (op, steps, batch, units, *optional, *arguments.values())))
    return Case(name, compute, (x, *fed.values()), TRANSFORMED)


CASES = [
    call("attention", [numbers((2, heads, *rest), low=-1, high=1) for heads, *rest in _ATTENDED], SUMMED, causal=True),
    call("attention", [numbers((2, *shape), low=-1, high=1) for shape in _DECODED], SUMMED, "decoding"),
    call(
        "attention", [*(numbers((2, 2, 19, 5), seed=seed, low=-1, high=1) for seed in range(3)), numbers((19,))], SUMMED
    ),
    _norm("layer_norm", numbers((2, 3, 77))),
    _norm("rms_norm", numbers((2, 3, 19), "float16"), axis=1),
    call("layer_norm", np.full((2, 256), 1234, np.float32), Tolerance(), "constant"),
    _norm("group_norm", numbers((2, 13, 11, 42), low=1000, high=1008), "offset", groups=6),
    call("instance_norm", numbers((2, 9, 3)), SUMMED),
    _rope((2, 3, 5, 26), (2, 1, 5, 11)),
    _rope((2, 5, 3, 22), (5, 1, 11), interleaved=True),
    _recurrent("lstm", 4, 7, 19, "bias", "hidden", "cell", "lengths", "peepholes", direction="bidirectional", clip=2),
    call("lstm", numbers((3, 1, 5)), TRANSFORMED, weights=weights(32, 5), recurrent_weights=weights(32, 8)),
    call("gru", numbers((1, 3, 5)), TRANSFORMED, weights=weights(33, 5), recurrent_weights=weights(33, 11)),
]

SWEEP_CASES = [
    *(_norm(op, numbers((3, size))) for op in ("layer_norm", "rms_norm") for size in (1, 3, 8, 384, 20_001)),
    *(_norm("layer_norm", numbers((2, 3, 4, 5)), axis=axis) for axis in (0, 1, -2)),
    *(
        _norm(op, numbers((3, 5, 18), kind))
        for op in ("layer_norm", "instance_norm")
        for kind in ("float16", "bfloat16")
    ),
    *(call("layer_norm", numbers(shape), SUMMED) for shape in ((0, 4), (4, 0), (9,))),
    _norm("layer_norm", numbers((3, 384), low=1000, high=1008), "offset"),
    _norm("layer_norm", numbers((3, 40), "qint8"), quantization=lw.Quantization(0.1, 2)),
    call("layer_norm", np.full((2, 77), 1234.567, np.float32), Tolerance(absolute=1e-9), "constant"),
    call("layer_norm", numbers((3, 40)), SUMMED, bias=numbers((40,)), epsilon=0.5),
    call("instance_norm", np.full((1, 16, 16, 2), 1234, np.float32), Tolerance(), "constant"),
    *(_norm("group_norm", numbers((2, 20, 15, 70)), groups=groups) for groups in (1, 2, 35)),
    *(_norm("group_norm", numbers(shape), groups=2) for shape in ((3, 8), (0, 3, 4), (2, 0, 4), (1, 2, 3, 4, 6))),
    _norm("instance_norm", numbers((1, 40_000, 1))),
    _fused("layer_norm", (2, 3, 21)),
    _fused("group_norm", (2, 3, 50, 21), groups=3),
    *(
        _rope(shape, table, kind, interleaved=interleaved)
        for interleaved in (False, True)
        for shape, table, kind in (
            ((2, 4, 70, 64), (70, 32), "float32"),
            ((3, 2), (3, 1), "float32"),
            ((7,), (3,), "float32"),
            ((0, 8), (4,), "float32"),
            ((3, 8), (3, 0), "float32"),
            ((2, 3, 20), (1, 3, 10), "float16"),
            ((2, 3, 20), (9,), "bfloat16"),
        )
    ),
    *(_recurrent("lstm", *sizes) for sizes in ((1, 1, 1), (30, 1, 64), (2, 53, 8), (0, 2, 3), (2, 0, 3))),
    _recurrent("gru", 3, 1, 19, "bias", "recurrent_bias", "hidden", batch_first=True),
    _recurrent("lstm", 5, 3, 9, "lengths", "cell", direction="reverse", batch_first=True),
    *(
        _recurrent("gru", 5, 9, units, *optional, direction=direction, linear_before_reset=linear, clip=3)
        for linear in (False, True)
        for units, optional, direction in (
            (33, ("bias", "recurrent_bias", "hidden", "lengths"), "bidirectional"),
            (3, (), "reverse"),
        )
    ),
]

REFERENCE_CASES = [
    call("layer_norm", numbers((3, 7), "float64"), SUMMED),
    call("group_norm", numbers((2, 3, 6), "float64"), SUMMED, groups=2),
]
