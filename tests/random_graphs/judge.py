"""Whether results are right, given that kernels and rewrites may round otherwise than the reference does.

No tolerance on the outputs can tell: `floor` or a quantization turns the last bit into a whole step, and a division
into anything. So the reference is run again and again with an error of the allowed size put into each node that rounds.
An element must be within twice as far from the reference as some such run has moved *that element*. Whatever depends on
no rounding, such as data movement, integers and quantized products, therefore has to be exact.
"""

import math

import numpy as np

import lanewise as lw
from lanewise.backends.reference import evaluate
from lanewise.graph.operation import Movement, from_real, to_real
from lanewise.graph.patterns import live_nodes
from lanewise.operators.elementwise import Elementwise
from lanewise.operators.products import Product
from tests.random_graphs.builder import with_numbers

_TRIALS = 1000
"""An element may depend on which way each of several ties in a quantized pool falls, and few runs have them all."""
_ULP = 2.0**-23
_STORED_ULP = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLUSHED = 2.0**-120
_WIDE = lw.TensorType("float64")

_EXACT = {
    *("cast", "convert", "where", "top_k", "take", "take_along_axis", "gather_nd", "one_hot", "full", "nonzero"),
    *("argmax_pool2d", "unpool2d", "detection_postprocess", "tril", "triu", "concat", "stack"),
}
_SELECTING = {
    *("abs", "negative", "sign", "floor", "ceil", "round", "relu", "clamp", "copysign", "fmod"),
    *("minimum", "maximum", "min", "max", "max_pool2d", "max_pool3d", "global_max_pool2d"),
}
"""Exact in floats, but for the sign of a zero."""
_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "divide", "square", "sqrt"}
_ULPS = {"gelu": 8, "gelu_tanh": 128} | dict.fromkeys(_CORRECTLY_ROUNDED, 1)
"""Of a result. For any other operator it is 4, and as many for each term of a sum."""
_OF_LARGEST = {
    "resize": 5e-7,
    "grid_sample": 5e-7,
    "attention": 5e-7,
    "lstm": 1e-6,
    "gru": 1e-6,
    "log_softmax": 2e-7,
    "winograd": 4e-6,
    # Distances from the mean can all round the same way, which moves the mean by up to half a ULP of the largest.
    **dict.fromkeys(("layer_norm", "group_norm", "instance_norm"), _ULP / 2),
}
"""For operators whose error follows the largest number in sight."""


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
        for array, value in zip(arrays, node.inputs, strict=True):
            widened = value.dtype.is_float or (value.quantization and not isinstance(operation, Product))
            if widened:
                array = operation.widen(array, value.type) if value.quantization else to_real(array, value.type)
                array = array if is_formula else array * (1 + self.noise(array.shape) * 4 * _ULP)
            inputs.append(np.asarray(array))
            types.append(_WIDE.with_shape(array.shape) if widened else value.type)
        ulps = _ULPS.get(getattr(operation, "formula", node.op), 4)
        share = _OF_LARGEST.get("winograd" if _may_be_winograd(node) else node.op, 0)
        # The roundings of a running total walk at random, but those of equal terms go the same way.
        terms = _terms(node)
        kinds = math.prod(np.unique(x).size or 1 for x in arrays[:2]) if isinstance(operation, Product) else terms
        ulps = max(ulps, terms / max(min(terms, kinds), 1) ** 0.5 / 2)
        if node.op == "cumsum" and node.outputs[0].dtype != "float64":  # added in sequence, in float32
            reals = [operation.evaluate(inputs[0].astype(np.float32)).astype(np.float64)]
        else:
            reals = operation.reference(inputs, types, [_WIDE] * len(node.outputs))
        results = []
        for real, value in zip(reals, node.outputs, strict=True):
            real = np.asarray(real)
            rounds = to_real(np.asarray(from_real(real, value.type)), value.type) != real
            error = np.where(rounds | (node.op not in _CORRECTLY_ROUNDED), ulps * _ULP, 0)
            error = np.maximum(error, rounds * _STORED_ULP.get(value.dtype, 0))
            error = np.maximum(error, 2.0**-52 * (value.dtype == "float64"))  # whose rounding cannot be seen here
            largest = max(1.0, _largest(real), _largest(inputs[0])) if share else 0
            real = real * (1 + self.noise_for(real) * error) + self.noise(real.shape) * share * largest
            # Terms that cancel to below their last bit may give exactly 0, which a cast to bool can tell.
            least = max(_FLUSHED, _ULP / 4 * _largest(real) * isinstance(operation, Product))
            real = np.where((np.abs(real) < least) & (self.noise(real.shape) > 0), real * 0, real)
            stored = np.asarray(from_real(real, value.type))
            results.append(stored if value.quantization else self._any_sign(stored))
        return results

    def _any_sign(self, array):
        unsigned = (array == 0) | (array != array)
        return np.where(unsigned & (self.noise(array.shape) > 0), -array, array)

    def _one_step(self, array, value):
        return np.clip(array + np.sign(self.noise(array.shape)), *value.dtype.limits).astype(array.dtype)


def _largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)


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
    if node.op == "scatter_nd":
        return node.attributes.reduction is None
    in_integers = isinstance(node.attributes, Product) or (node.op in ("add", "subtract") and result.dtype.bits == 8)
    return isinstance(node.attributes, Movement) or bool(result.quantization and in_integers)


def _may_be_winograd(node):
    return node.op == "conv2d" and node.inputs[1].shape[1:3] == (3, 3) and node.inputs[1].shape[3] >= 16


def _may_be_fused(node):
    """Whether it quantizes what was computed from dequantized tensors, which may then be off by a step."""

    def is_dequantized(value):
        source = value.producer
        return source is not None and any(x.quantization or is_dequantized(x) for x in source.inputs)

    x = node.inputs[0] if node.op == "convert" and node.outputs[0].quantization else None
    return x is not None and x.dtype == "float32" and is_dequantized(x) and x.producer.op != "convert"


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def _distance(a, b):
    distance = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where(_same(a, b), 0, np.where(np.isnan(distance), np.inf, np.maximum(distance, _FLUSHED)))


def assert_right(graph, inputs, actual, expected):
    """Each argument but the graph is a dict of arrays by name."""
    for name, array in expected.items():
        if (actual[name].dtype, actual[name].shape) != (array.dtype, array.shape):
            raise AssertionError(
                f"{name} is {actual[name].dtype} {actual[name].shape}, not {array.dtype} {array.shape}"
            )
    with np.errstate(all="ignore"):
        errors = {name: _distance(actual[name], array) for name, array in expected.items()}
        allowed = {name: np.zeros(error.shape) for name, error in errors.items()}
        for trial in range(_TRIALS + 1):
            wrong = [name for name in errors if (errors[name] > allowed[name]).any()]
            if not wrong:
                return
            known, disturbed = {graph.inputs[name]: array for name, array in inputs.items()}, _Disturbed(trial)
            for node in live_nodes(graph, [graph.outputs[name] for name in wrong]):
                arrays = [known.get(value, value.data) for value in node.inputs]
                known.update(zip(node.outputs, disturbed.results(with_numbers(node, known), arrays), strict=True))
            for name in wrong:
                moved = _distance(known.get(graph.outputs[name], expected[name]), expected[name])
                allowed[name] = np.maximum(allowed[name], 2 * moved)
    for name in wrong:
        if places := [tuple(map(int, place)) for place in np.argwhere(errors[name] > allowed[name])]:
            examples = [
                f"{at}: {actual[name][at]} for {expected[name][at]} ± {allowed[name][at]:.2g}" for at in places[:4]
            ]
            raise AssertionError(f"{name}: {len(places)} of {errors[name].size} are wrong. {'; '.join(examples)}")
