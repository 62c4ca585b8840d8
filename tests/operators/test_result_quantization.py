"""Without `quantization=`, a quantized result is right to half a step, or the operator asks for one."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.testing._case import several
from tests.operators.cases import CASES

REFERENCE = {"backends": ["reference"]}
NARROW = lw.Quantized(np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 8, 4), lw.Quantization(0.002))
WIDE = lw.Quantized(NARROW.data, lw.Quantization(0.1, 3))
WEIGHTS = lw.Quantized.from_float(np.ones((4, 4), "f"), "int8")


def is_right(result, expected):
    return np.abs(result.dequantize() - expected).max(initial=0) <= 0.51 * result.quantization.scale


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("largest", [0.3, 40])
@pytest.mark.parametrize("op", ["sigmoid", "softmax", "tanh", "erf", "sin", "cos", "sign", "l2_normalize"])
def test_an_operator_with_a_fixed_range_takes_it(op, largest, dtype, backend):
    x = lw.Quantized.from_float(np.linspace(-largest, largest, 63).reshape(3, 21).T, dtype)
    result = getattr(ops, op)(x, backends=[backend])
    assert is_right(result, getattr(ops, op)(x.dequantize(), **REFERENCE))
    assert result.dtype == dtype and (op == "sign" or result.quantization.scale <= 1 / 127)


KEPT = {
    "relu": ops.relu,
    "relu6": lambda x, **on: ops.clamp(x, 0, 6, **on),
    "leaky_relu": ops.leaky_relu,
    "hardswish": ops.hardswish,
    "mean": ops.mean,
    "max": ops.max,
    "maximum": lambda x, **on: ops.maximum(x, x, **on),
    "max_pool2d": lambda x, **on: ops.max_pool2d(x, 2, **on),
    "average_pool2d": lambda x, **on: ops.average_pool2d(x, 2, **on),
    "resize": lambda x, **on: ops.resize(x, (5, 11), antialias=True, **on),
    "pad": lambda x, **on: ops.pad(x, [0, 1, 1, 0], value=0.25, **on),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_result_that_is_sure_to_fit_keeps_the_quantization(name):
    result = KEPT[name](NARROW, **REFERENCE)
    assert result.quantization == NARROW.quantization
    assert is_right(result, KEPT[name](NARROW.dequantize(), **REFERENCE))


ASKING = {
    "add": lambda: ops.add(NARROW, NARROW),
    "exp": lambda: ops.exp(NARROW),
    "negative": lambda: ops.negative(NARROW),
    "sum": lambda: ops.sum(NARROW),
    "log_softmax": lambda: ops.log_softmax(NARROW),
    "layer_norm": lambda: ops.layer_norm(NARROW),
    "fully_connected": lambda: ops.fully_connected(NARROW, WEIGHTS),
    "clamp": lambda: ops.clamp(NARROW, 1, 2),
    "leaky_relu": lambda: ops.leaky_relu(NARROW, 3),
    "resize": lambda: ops.resize(NARROW, (5, 11), mode="bicubic"),
    "maximum": lambda: ops.maximum(NARROW, WIDE),
    "where": lambda: ops.where(np.array(False), NARROW, WIDE),
    "concat": lambda: ops.concat([NARROW, WIDE]),
    "stack": lambda: ops.stack([NARROW, WIDE]),
    "pad": lambda: ops.pad(NARROW, [0, 1, 1, 0], value=5),
}


@pytest.mark.parametrize("op", ASKING)
def test_any_other_result_asks_for_a_quantization(op):
    with pytest.raises(lw.InvalidParameterError, match=f"{op}: .*quantization="):
        ASKING[op]()


def test_a_join_takes_the_first_quantization_if_that_is_the_widest():
    assert is_right(ops.concat([WIDE, NARROW]), np.concatenate([WIDE.dequantize(), NARROW.dequantize()]))


def test_an_lstm_holds_its_hidden_state():
    x, weights = lw.Quantized(NARROW.data[0, :, :1], NARROW.quantization), np.ones((16, 4), "f")
    layer = {"weights": weights, "recurrent_weights": weights, "bias": np.full(16, 3, "f"), **REFERENCE}
    np.testing.assert_allclose(ops.lstm(x, **layer)[0].dequantize(), ops.lstm(x.dequantize(), **layer)[0], atol=0.01)
    for more in {"projection_weights": weights[:4]}, {"hidden": lw.Quantized(x.data[:1], x.quantization)}:
        with pytest.raises(lw.InvalidParameterError, match="quantization="):
            ops.lstm(x, **layer, **more)


def test_no_operator_saturates_by_default():
    """The first float case of every operator, on quantized inputs that fill their range."""
    cases = {c.operator: c for c in reversed(CASES) if c.operator and all(x.dtype == "float32" for x in c.inputs)}
    rng, answered = np.random.default_rng(0), set()
    for op, case in cases.items():
        inputs = [lw.Quantized(rng.integers(-128, 128, x.shape, np.int8), WIDE.quantization) for x in case.inputs]
        try:
            result = several(case.compute(ops, *inputs, **REFERENCE))[0]
        except lw.InvalidParameterError:
            continue
        if isinstance(result, lw.Quantized) and op not in ("convert", "lstm"):
            assert is_right(result, several(case.compute(ops, *(x.dequantize() for x in inputs), **REFERENCE))[0]), op
            answered.add(op)
    assert {"relu", "sigmoid", "transpose", "max_pool2d"} <= answered
