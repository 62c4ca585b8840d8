"""The LSTM's optional parts, and its quantized forms."""

from typing import Any

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case
from lanewise.testing._samples import numbers, weights
from lanewise.testing._tolerances import TRANSFORMED

_STEPS, _INPUTS = 3, 5


def _quantized(real: Any, dtype: str, scale: Any, zero_point: int = 0) -> lw.Quantized:
    stored = (np.rint(real / np.reshape(scale, (-1, 1))) + zero_point).astype(dtype)
    return lw.Quantized(stored, lw.Quantization(scale, zero_point, axis=0 if np.ndim(scale) else None))


def _lstm(kind: str, batch: int, units: int, *parts: str, width: int = 0, **arguments: Any) -> Case:
    """`kind` is x's type, or "hybrid" for float32 beside int8 weights. With a `width` there is a projection."""
    directions = 2 if arguments.get("direction") == "bidirectional" else 1
    gates, outputs = 3 if arguments.get("coupled_gates") else 4, width or units
    rows = directions * gates * units
    matrices = {"weights": weights(rows, _INPUTS), "recurrent_weights": weights(rows, outputs, seed=2)}
    if width:
        matrices["projection_weights"] = weights(directions * width, units, seed=3)
    if "float" not in kind:
        matrices = {name: _quantized(real, "int8", abs(real).max(1) / 127) for name, real in matrices.items()}
    sizes = {"peepholes": rows - directions * units, "projection_bias": directions * outputs}
    shape = (batch, _STEPS, _INPUTS) if arguments.get("batch_first") else (_STEPS, batch, _INPUTS)
    x = numbers(shape, "float32" if kind == "hybrid" else kind)
    hidden, cell = numbers((directions, batch, outputs), low=-1, high=1), numbers((directions, batch, units), seed=1)
    if isinstance(x, lw.Quantized):
        hidden = _quantized(hidden, str(x.dtype), 0.01, 120 if kind == "quint8" else -7)
        cell = _quantized(cell, "int16", 2.0**-11)
        if width or "hidden" not in parts:
            arguments.setdefault("quantization", (hidden if "hidden" in parts else x).quantization)
    states = {"hidden": hidden, "cell": cell, "lengths": np.resize(np.array([_STEPS, 1, 0], np.int32), batch)}
    fed = {name: states[name] for name in parts if name in states}
    vectors = {name: weights(sizes.get(name, rows), seed=len(name)) for name in parts if name not in states}

    def compute(o: Any, x: Any, *others: Any) -> Any:
        return o.lstm(x, **matrices, **vectors, **dict(zip(fed, others, strict=True)), **arguments)

    name = "-".join(map(str, ("lstm", kind, batch, units, width, *parts, *arguments)))
    return Case(name, compute, (x, *fed.values()), TRANSFORMED)


_ALL = ("bias", "hidden", "cell", "lengths", "peepholes", "norm_scale", "norm_bias", "projection_bias")

CASES = [
    _lstm("float32", 3, 11, *_ALL, width=6, direction="bidirectional", cell_clip=1.5, projection_clip=0.3),
    _lstm("qint8", 1, 9, "bias", "hidden", "cell", coupled_gates=True),
]

SWEEP_CASES = [
    *(_lstm(kind, 8, 19, *_ALL, width=21, coupled_gates=True) for kind in ("float32", "hybrid", "qint8")),
    *(_lstm(kind, 2, 8, "hidden", "cell", "peepholes", batch_first=True) for kind in ("quint8", "qint16")),
    _lstm("qint8", 2, 5, "bias", direction="reverse"),
    _lstm("qint8", 2, 5, "cell", quantization=lw.Quantization(0.008, 1)),
    _lstm("hybrid", 2, 131, "bias", direction="bidirectional"),
    _lstm("float32", 1, 1, "norm_scale", "norm_bias"),
    _lstm("float32", 2, 3, "hidden", width=90),
    _lstm("float32", 0, 3, "norm_scale", width=2),
]
