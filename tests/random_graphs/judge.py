"""Whether results are right, given that kernels and rewrites may round otherwise than the reference does.

No tolerance on the outputs can tell: `floor` or a quantization turns the last bit into a whole step, and a division
into anything. So the reference is run again and again with an error of the allowed size put into each node that rounds.
An element must be within twice as far from the reference as some such run has moved *that element*. Whatever depends on
no rounding, such as data movement, integers and quantized products, therefore has to be exact.

A run that gives NaN or an infinity allows that value and no other. Errors are relative to the numbers that an element
is computed from, so neither a tiny tensor nor a large number elsewhere in a tensor hides a wrong one.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lanewise as lw
from lanewise.graph.evaluation import evaluate
from lanewise.graph.operation import Movement, from_real, to_real
from lanewise.graph.patterns import live_nodes
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.normalization import GroupNorm
from lanewise.operators.products import Product
from tests.random_graphs.builder import with_numbers

_TRIALS = 1000
"""An element may depend on which way each of several ties in a quantized pool falls, and few runs have them all."""
_ULP = 2.0**-23
_STORED_ULP = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_DENORMAL_ULP, _LEAST_NORMAL, _FLUSHED = 2.0**-149, 2.0**-126, 2.0**-120
_WIDE = lw.TensorType("float64")

_EXACT = {
    *("cast", "convert", "where", "top_k", "take", "take_along_axis", "gather_nd", "one_hot", "full", "nonzero"),
    *("unique", "read_numbers", "non_max_suppression"),
    *("argmax_pool2d", "unpool2d", "detection_postprocess", "tril", "triu", "concat", "stack"),
}
_SELECTING = {
    *("abs", "negative", "sign", "floor", "ceil", "round", "relu", "clamp", "copysign", "fmod"),
    *("minimum", "maximum", "min", "max", "max_pool2d", "max_pool3d", "global_max_pool2d"),
}
"""Exact in floats, but for the sign of a zero."""
_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "divide", "square", "sqrt"}
_ULPS = {"mish": 5, "gelu": 8, "gelu_tanh": 128} | dict.fromkeys(_CORRECTLY_ROUNDED, 1)
"""Of a result. For any other operator it is 4, and as many for each term of a sum."""
_FLUSHING = {
    *("lstm", "gru", "attention", "softmax", "log_softmax"),
    *("sigmoid", "softplus", "gelu", "gelu_tanh", "silu", "mish"),
}
"""With the products, those that may take a denormal for zero, or whose tails end in zero."""


class _Disturbed:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._strength, self._consistent = (1.0, 1.0, 0.25)[seed % 3], seed % 2

    def noise(self, shape):
        return self._rng.choice([-1, -0.5, 0, 0.5, 1], shape) * self._strength

    def noise_for(self, array):
        """In every other run, equal numbers round alike, as they do in a kernel."""
        noise = self.noise(array.shape)
        if not self._consistent:
            return noise
        return np.ravel(noise)[np.unique(array, return_inverse=True)[1]].reshape(array.shape)

    def results(self, node, arrays):
        result = node.outputs[0]
        if _may_be_fused(node):
            real = arrays[0] + self.noise_for(arrays[0]) * result.quantization.scale * 0.51
            return evaluate(node, [np.asarray(real, np.float32)])
        if _is_exact(node):
            return evaluate(node, arrays)
        if result.dtype.is_float and node.op in _SELECTING:
            return [self._any_sign(array) for array in evaluate(node, arrays)]
        if result.quantization and node.op in ("lstm", "resize"):
            return [self._one_step(*pair) for pair in zip(evaluate(node, arrays), node.outputs, strict=True)]
        return self._rounded(node, arrays)

    def _rounded(self, node, arrays):
        operation, inputs, types = node.attributes, [], []
        is_formula = isinstance(operation, Elementwise) and node.op not in ("batch_norm", "floor_divide")
        is_product = isinstance(operation, Product)
        for array, value in zip(arrays, node.inputs, strict=True):
            widened = value.dtype.is_float or (value.quantization and not is_product)
            if widened:
                array = operation.widen(array, value.type) if value.quantization else to_real(array, value.type)
                array = array if is_formula else array * (1 + self.noise(array.shape) * 4 * _ULP)
                array = self._zeroed(array, _LEAST_NORMAL) if is_product else array
            inputs.append(np.asarray(array))
            types.append(_WIDE.with_shape(array.shape) if widened else value.type)
        if (spread := _input_error(node, inputs[0])) is not None:
            inputs[0] = inputs[0] + self.noise(inputs[0].shape) * spread
        ulps = _ULPS.get(getattr(operation, "formula", node.op), 4)
        # The roundings of a running total walk at random, but those of equal terms go the same way.
        terms = _terms(node)
        kinds = math.prod(np.unique(x).size or 1 for x in arrays[:2]) if is_product else terms
        ulps = max(ulps, terms / max(min(terms, kinds), 1) ** 0.5 / 2)
        if node.op == "cumsum" and node.outputs[0].dtype != "float64":  # added in sequence, in float32
            reals = [operation.evaluate(inputs[0].astype(np.float32)).astype(np.float64)]
        else:
            reals = operation.reference(inputs, types, [_WIDE] * len(node.outputs))
        spread, least = _output_error(node, inputs, types, reals), _least_result(node, inputs, types)
        results = []
        for real, value in zip(reals, node.outputs, strict=True):
            real = np.asarray(real)
            rounds = to_real(np.asarray(from_real(real, value.type)), value.type) != real
            error = np.where(rounds | (node.op not in _CORRECTLY_ROUNDED), ulps * _ULP, 0)
            error = np.maximum(error, rounds * _STORED_ULP.get(value.dtype, 0))
            error = np.maximum(error, 2.0**-52 * (value.dtype == "float64"))  # whose rounding cannot be seen here
            absolute = spread + rounds * ulps * _DENORMAL_ULP
            real = real * (1 + self.noise_for(real) * error) + self.noise(real.shape) * absolute
            stored = np.asarray(from_real(self._zeroed(real, least), value.type))
            results.append(stored if value.quantization else self._any_sign(stored))
        return results

    def _zeroed(self, array, least):
        return np.where((np.abs(array) < least) & (self.noise(array.shape) > 0), array * 0, array)

    def _any_sign(self, array):
        unsigned = (array == 0) | (array != array)
        return np.where(unsigned & (self.noise(array.shape) > 0), -array, array)

    def _one_step(self, array, value):
        return np.clip(array + np.sign(self.noise(array.shape)), *value.dtype.limits).astype(array.dtype)


def _sizes(array):
    """Magnitudes, with 0 for what is not finite."""
    return np.where(np.isfinite(array), np.abs(array), 0)


def _largest(array, axes=None):
    return _sizes(array).max(axes, keepdims=axes is not None, initial=0)


def _largest_nearby(image):
    """Within two pixels, in each channel."""
    nearby = _sizes(image)
    for axis in range(1, image.ndim - 1):
        margins = [(2 * (other == axis),) * 2 for other in range(image.ndim)]
        nearby = sliding_window_view(np.pad(nearby, margins), 5, axis).max(-1)
    return nearby


def _input_error(node, x):
    """For a norm, the error at each input, which follows the largest of those that share its mean."""
    operation = node.attributes
    if not x.size:
        return None
    # Distances from the mean can all round the same way, which moves the mean by up to half a ULP of the largest.
    if node.op == "layer_norm":
        return _ULP / 2 * _largest(x, tuple(range(operation.axis % x.ndim, x.ndim)))
    if isinstance(operation, GroupNorm):
        grouped = x.reshape(len(x), math.prod(x.shape[1:-1]), operation.groups or x.shape[-1], -1)
        return _ULP / 2 * np.broadcast_to(_largest(grouped, (1, 3)), grouped.shape).reshape(x.shape)
    return None


def _output_error(node, inputs, types, results):
    """The error that is not relative to a result itself, as that of terms that cancel."""
    operation = node.attributes
    if _may_be_winograd(node):
        # Its transforms mix all the taps of a filter, and patches of much the same size as the window.
        x, weights = (_sizes(to_real(array, type)) for array, type in zip(inputs[:2], types, strict=False))
        taps = np.broadcast_to(_largest(weights, (1, 2)), weights.shape)
        return 4e-6 * np.sqrt(operation.evaluate(x**2, taps**2))
    if node.op in ("resize", "grid_sample") and operation.mode != "nearest" and inputs[0].size:
        # The weight of a pixel has an absolute error, even where it is nearly 0 and the other pixels are padding.
        unpadded = replace(operation, padding="border") if getattr(operation, "padding", "") == "zeros" else operation
        return 5e-7 * _sizes(unpadded.evaluate(_largest_nearby(inputs[0]), *inputs[1:]))
    if node.op == "fft":
        return 3e-7 * np.sqrt(sum((_sizes(part) ** 2).sum(-1, keepdims=True) for part in inputs))
    if node.op in ("roi_align", "deformed_windows") and inputs[0].size:
        return np.full((), 2e-6 * _sizes(inputs[0]).max())  # a weight has the absolute error of its position
    if node.op == "col2im":
        return _ULP * operation.evaluate(_sizes(inputs[0]))
    if node.op == "attention":
        values = _sizes(inputs[2])
        flushed = _LEAST_NORMAL * values.sum(1 if operation.heads_last else -2).max(initial=0)  # denormal weights
        return 5e-7 * _sizes(operation.evaluate(*inputs[:2], values, *inputs[3:])[0]) + flushed
    if node.op in ("lstm", "gru"):
        return 1e-6 * max(map(_largest, results))
    return 2e-7 if node.op == "log_softmax" else 0  # the logarithm of a sum of at least 1


def _least_result(node, inputs, types):
    """Below this, a result may be exactly 0, which a cast to bool can tell."""
    if not isinstance(node.attributes, Product):
        return _FLUSHED * (getattr(node.attributes, "formula", node.op) in _FLUSHING)
    terms = (_sizes(to_real(array, type)) for array, type in zip(inputs, types, strict=True))
    return np.maximum(_FLUSHED, _ULP / 4 * node.attributes.evaluate(*terms))  # they cancel to below their last bit


def _terms(node):
    """Of the sum that it is, or that it may become the bias of, which starts the running total."""
    if isinstance(node.attributes, Product):
        weights = [size or 1 for size in node.inputs[1].shape]
        return math.prod(weights) // weights[node.attributes.channel_axis]
    folds = node.op in ("add", "subtract", "multiply", "divide", "batch_norm")
    return max((_terms(x.producer) for x in node.inputs if folds and x.producer), default=0)


def _is_exact(node):
    result = node.outputs[0]
    if not (result.dtype.is_float or result.quantization) or node.op in _EXACT:
        return True
    if node.op == "resize" and node.attributes.mode == "nearest":
        return result.quantization == node.inputs[0].quantization
    if node.op == "scatter_nd":
        return node.attributes.reduction is None
    in_integers = isinstance(node.attributes, Product) or (node.op in ("add", "subtract") and result.dtype.bits == 8)
    return isinstance(node.attributes, Movement) or bool(result.quantization and in_integers)


def _may_be_winograd(node):
    given = node.attributes
    if node.op != "conv2d" or (given.stride, given.dilation) != ((1, 1), (1, 1)):
        return False
    x, weights = node.inputs[:2]
    is_float32 = x.dtype == weights.dtype == "float32"
    return is_float32 and weights.shape[1:3] == (3, 3) and weights.shape[3] >= 16


def _may_be_fused(node):
    """Whether it quantizes what was computed from dequantized tensors, which may then be off by a step."""

    def is_dequantized(value):
        source = value.producer
        return source is not None and any(x.quantization or is_dequantized(x) for x in source.inputs)

    x = node.inputs[0] if node.op == "convert" and node.outputs[0].quantization else None
    return x is not None and x.dtype == "float32" and is_dequantized(x) and x.producer.op != "convert"


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


class _Allowance:
    """What each element of one output may be, given the disturbed runs so far."""

    def __init__(self, actual, expected):
        self._actual, self._expected = actual, expected
        self._matched = _same(actual, expected)
        self._low, self._high, self._least = (np.full(expected.shape, np.nan) for _ in range(3))
        """Of the finite outcomes, the bounds and the least magnitude."""
        self.add(expected)

    def add(self, outcome):
        self._matched = self._matched | _same(self._actual, outcome)
        real = outcome.astype(np.float64)
        real = np.where(np.isfinite(real), real, np.nan)
        self._low, self._high = np.fmin(self._low, real), np.fmax(self._high, real)
        self._least = np.fmin(self._least, np.abs(real))

    def bounds(self):
        """They are NaN where no run was finite."""
        expected, low, high = self._expected.astype(np.float64), self._low, self._high
        reach = 2 * np.maximum(expected - low, high - expected)
        is_finite = np.isfinite(expected)
        return np.where(is_finite, expected - reach, 2 * low - high), np.where(
            is_finite, expected + reach, 2 * high - low
        )

    def wrong(self):
        actual, (low, high) = self._actual.astype(np.float64), self.bounds()
        # Integers that differ may be equal as floats, so bounds that are one point allow nothing.
        is_within = np.isfinite(actual) & (low < high) & (low <= actual) & (actual <= high)
        # Beside a pole the outcomes are huge and of either sign, and what lies between them is not among them.
        is_small = np.isinf(self._expected.astype(np.float64)) & (np.abs(actual) < self._least / 2)
        return ~(self._matched | (is_within & ~is_small))


def assert_right(graph, inputs, actual, expected):
    """Each argument but the graph is a dict of arrays by name."""
    for name, array in expected.items():
        if (actual[name].dtype, actual[name].shape) != (array.dtype, array.shape):
            raise AssertionError(
                f"{name} is {actual[name].dtype} {actual[name].shape}, not {array.dtype} {array.shape}"
            )
    with np.errstate(all="ignore"):
        allowances = {name: _Allowance(actual[name], array) for name, array in expected.items()}
        for trial in range(_TRIALS + 1):
            wrong = [name for name, allowance in allowances.items() if allowance.wrong().any()]
            if not wrong:
                return
            if trial == _TRIALS:
                raise AssertionError(_complaint(wrong[0], allowances[wrong[0]], actual[wrong[0]], expected[wrong[0]]))
            known, disturbed = {graph.inputs[name]: array for name, array in inputs.items()}, _Disturbed(trial)
            for node in live_nodes(graph, [graph.outputs[name] for name in wrong]):
                arrays = [known.get(value, value.data) for value in node.inputs]
                known.update(zip(node.outputs, disturbed.results(with_numbers(node, known), arrays), strict=True))
            for name in wrong:
                allowances[name].add(known.get(graph.outputs[name], expected[name]))


def _complaint(name, allowance, actual, expected):
    places, (low, high) = [tuple(map(int, place)) for place in np.argwhere(allowance.wrong())], allowance.bounds()
    examples = [f"{at}: {actual[at]} for {expected[at]} ({low[at]:.9g} to {high[at]:.9g})" for at in places[:4]]
    return f"{name}: {len(places)} of {expected.size} are wrong. {'; '.join(examples)}"
