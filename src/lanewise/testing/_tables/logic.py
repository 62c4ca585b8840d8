"""Comparisons, logic, bits and `where`."""

from typing import Any

import numpy as np

import lanewise as lw
from lanewise.testing._case import Case, call
from lanewise.testing._samples import FLOATS, INTEGERS, QUANTIZED, Shape, bits, numbers
from lanewise.testing._tables.elementwise import RESCALED, binary_inputs, thinned
from lanewise.testing._tolerances import BITS, IEEE

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift", "right_shift")


def _truths(shape: Shape, seed: int = 0) -> Any:
    return bits(shape, "bool", seed)


def _bitwise(op: str, kind: str) -> Case:
    a, b = binary_inputs(kind)
    if "shift" in op:
        counts = np.arange(-2, 67).astype(kind)
        a, b = np.concatenate([a, numbers(counts.shape, kind)]), np.concatenate([b, counts])
    return call(op, a if op == "bitwise_not" else [a, b], BITS)


def _where(kind: str) -> Case:
    return call("where", [_truths((131,)), bits((131,), kind, 1), bits((131,), kind, 2)], BITS)


def _masked(ops: Any, mask: Any, scores: Any, bias: Any) -> Any:
    return ops.add(ops.where(ops.equal(mask, np.array(0)), np.array(-np.inf, np.float32), scores), bias)


def _positions(ops: Any, ids: Any) -> Any:
    inside = ops.logical_and(
        ops.greater(ids, np.array(-(2**61))), ops.not_equal(ops.fmod(ids, np.array(3)), np.array(0))
    )
    return ops.cast(ops.where(inside, ops.negative(ids), ids), "int32")


def _clamped_choice(ops: Any, condition: Any, a: Any, b: Any) -> Any:
    return ops.clamp(ops.where(condition, a, b, quantization=a.quantization), -1, 2)


_TYPED = [
    thinned(
        [[call(op, binary_inputs(kind), BITS) for op in COMPARISONS] for kind in (*FLOATS, *INTEGERS, *QUANTIZED)], 6
    ),
    thinned([[_bitwise(op, kind) for op in BITWISE] for kind in INTEGERS], 6),
    thinned([[_where(kind) for kind in ("float32", "bfloat16", "int8", "bool", "int64", "float64", "uint16")]], 3),
]
_QUANTIZED_CHOICE = (_truths((131,)), numbers((131,), "qint8"), lw.Quantized(bits((131,), "int8"), RESCALED["qint8"]))

CASES = [
    *(case for usual, _ in _TYPED for case in usual),
    *(call(op, binary_inputs("float32")[0], BITS) for op in ("isnan", "isinf")),
    *(call(f"logical_{op}", [_truths((5, 70)), _truths((70,), 1)], BITS) for op in ("and", "or", "xor")),
    call("logical_not", _truths((131,)), BITS),
    call("where", [_truths((5, 1)), numbers((3, 1, 17)), numbers(())], BITS),
    Case("mask-where-add", _masked, (_truths((5, 19)).astype("int64"), numbers((5, 19)), numbers((19,))), IEEE),
    Case("where-clamp-qint8", _clamped_choice, _QUANTIZED_CHOICE, IEEE),
]

SWEEP_CASES = [
    *(case for _, rest in _TYPED for case in rest),
    *(call(op, [_truths((70,)), _truths((70,), 1)], BITS) for op in COMPARISONS),
    *(call(op, binary_inputs(kind)[0], BITS) for op in ("isnan", "isinf") for kind in FLOATS[1:]),
    call("where", list(_QUANTIZED_CHOICE), IEEE, quantization=lw.Quantization(0.1, 3)),
    call("where", [_truths(()), numbers((9, 3)), numbers((3,))], BITS),
    call("where", [_truths((0, 3)), numbers((3,)), numbers(())], BITS),
    Case("integer-logic-chain", _positions, (numbers((3, 37), "int64"),), IEEE),
]

REFERENCE_CASES = [call(op, binary_inputs("float64"), BITS) for op in COMPARISONS]
