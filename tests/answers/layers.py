"""Normalizations, recurrent layers and rotary embedding."""

import numpy as np

from tests.answers.numbers import decode, encode, on_numbers

__all__ = ["attention", "group_norm", "gru", "instance_norm", "layer_norm", "lstm", "rms_norm", "rope"]


def _standard(x, epsilon):
    return (x - x.mean()) / np.sqrt(x.var() + epsilon) if x.size else x


@on_numbers
def layer_norm(x, scale=1, bias=0, axis=-1, epsilon=1e-5):
    y = np.empty_like(x)
    for index in np.ndindex(*x.shape[:axis]):
        y[index] = _standard(x[index], epsilon) * scale + bias
    return y


@on_numbers
def rms_norm(x, scale=1, axis=-1, epsilon=1e-5):
    y = np.empty_like(x)
    for index in np.ndindex(*x.shape[:axis]):
        y[index] = x[index] / np.sqrt(np.mean(x[index] ** 2) + epsilon) * scale
    return y


@on_numbers
def group_norm(x, scale=1, bias=0, groups=None, epsilon=1e-5):
    y, width = np.empty_like(x), x.shape[-1] // (groups or x.shape[-1])
    for image in range(len(x)):
        for first in range(0, x.shape[-1], width):
            y[image, ..., first : first + width] = _standard(x[image, ..., first : first + width], epsilon)
    return y * scale + bias


instance_norm = group_norm


@on_numbers
def rope(x, cos, sin, interleaved=False):
    y, pairs = x.copy(), cos.shape[-1]
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pairs + pair)
        turned = (x[..., a] + 1j * x[..., b]) * (cos[..., pair] + 1j * sin[..., pair])
        y[..., a], y[..., b] = turned.real, turned.imag
    return y


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _unrolled(step, x, weights, recurrent, bias, initial, lengths=None, direction="forward", batch_first=False):
    """`step(direction, projection, recurrent weights, *states)` gives one sequence's next states, as numbers."""
    directions, units = 1 + (direction == "bidirectional"), initial[-1].shape[2]
    projection = decode(x) @ decode(weights).T + (0 if bias is None else decode(bias))
    projection = decode(encode(projection, "float32" if hasattr(x, "quantization") else x.dtype))
    projection = projection if batch_first else projection.swapaxes(0, 1)
    (batch, steps, _), width, states = projection.shape, recurrent.shape[1], [each.copy() for each in initial]
    y, matrices = np.zeros((batch, steps, directions * width)), decode(recurrent).reshape(directions, -1, units, width)
    for side, row in np.ndindex(directions, batch):
        times = range(steps if lengths is None else lengths[row])
        for time in reversed(times) if side or direction == "reverse" else times:
            projected = projection[row, time].reshape(directions, -1, units)[side]
            new = step(side, projected, matrices[side], *(state[side, row] for state in states))
            for state, value in zip(states, new, strict=True):
                state[side, row] = value
            y[row, time, side * width : (side + 1) * width] = new[0]
    return y if batch_first else y.swapaxes(0, 1), *states


def _initial(given, x, width, options):
    shape = 1 + (options.get("direction") == "bidirectional"), x.shape[0 if options.get("batch_first") else 1], width
    return np.zeros(shape) if given is None else decode(given)


def _rows(given, side, count, units):
    return np.zeros((count, units)) if given is None else decode(given).reshape(-1, count, units)[side]


def lstm(
    x,
    weights,
    recurrent_weights,
    bias=None,
    hidden=None,
    cell=None,
    *,
    peepholes=None,
    norm_scale=None,
    norm_bias=None,
    projection_weights=None,
    projection_bias=None,
    coupled_gates=False,
    clip=np.inf,
    cell_clip=np.inf,
    projection_clip=np.inf,
    quantization=None,
    **options,
):
    names, width = "fgo" if coupled_gates else "ifgo", recurrent_weights.shape[1]
    units = width if projection_weights is None else projection_weights.shape[1]
    hidden_type = cell_type = (x.dtype, None)
    if hasattr(x, "quantization"):
        hidden_type = x.dtype, quantization or getattr(hidden, "quantization", x.quantization)
        cell_type = ("float32", None) if cell is None else (cell.dtype, cell.quantization)

    def rounded(real, dtype, quantization):
        return decode(encode(real, dtype, quantization)) if quantization else real

    def step(side, projected, matrices, h, c):
        sums = projected + matrices @ h
        peeps = dict(zip(names.replace("g", ""), _rows(peepholes, side, len(names) - 1, units), strict=True))
        scales, offsets = (_rows(given, side, len(names), units) for given in (norm_scale, norm_bias))

        def gate(name, c):
            total = sums[at := names.index(name)] + peeps.get(name, 0) * c
            total = total if norm_scale is None else _standard(total, 1e-8) * scales[at] + offsets[at]
            return (np.tanh if name == "g" else _sigmoid)(np.clip(total, -clip, clip))

        c = gate("f", c) * c + (1 - gate("f", c) if coupled_gates else gate("i", c)) * gate("g", c)
        c = rounded(np.clip(c, -cell_clip, cell_clip), *cell_type)
        h = gate("o", c) * np.tanh(c)
        if projection_weights is not None:
            h = _rows(projection_weights, side, width, units) @ h + _rows(projection_bias, side, 1, width)[0]
        return rounded(np.clip(h, -projection_clip, projection_clip), *hidden_type), c

    initial = _initial(hidden, x, width, options), _initial(cell, x, units, options)
    y, hidden, cell = _unrolled(step, x, weights, recurrent_weights, bias, initial, **options)
    return encode(y, *hidden_type), encode(hidden, *hidden_type), encode(cell, *cell_type)


def gru(
    x,
    weights,
    recurrent_weights,
    bias=None,
    recurrent_bias=None,
    hidden=None,
    clip=np.inf,
    linear_before_reset=True,
    **options,
):
    def step(side, projected, matrices, h):
        biases = _rows(recurrent_bias, side, 3, len(h))
        r, z = _sigmoid(np.clip((projected + matrices @ h + biases)[:2], -clip, clip))
        recalled = r * (matrices[2] @ h + biases[2]) if linear_before_reset else matrices[2] @ (r * h) + biases[2]
        return [(1 - z) * np.tanh(np.clip(projected[2] + recalled, -clip, clip)) + z * h]

    initial = [_initial(hidden, x, recurrent_weights.shape[1], options)]
    return tuple(
        encode(each, x.dtype) for each in _unrolled(step, x, weights, recurrent_weights, bias, initial, **options)
    )


def attend(q, k, v, mask=None, causal=False, offset=0, window=(None, None), soft_cap=None):
    """One query at a time, in float64."""
    result = np.zeros((*q.shape[:3], v.shape[3]))
    bias = np.zeros(1) if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    for item, head, query in np.ndindex(q.shape[:3]):
        left, right = window[0], 0 if causal else window[1]
        first = 0 if left is None else max(query + offset - left, 0)
        stop = None if right is None else max(query + offset + right + 1, 0)
        shared, seen = head // (q.shape[1] // k.shape[1]), slice(first, stop)
        scores = k[item, shared, seen].astype("d") @ q[item, head, query] / np.sqrt(q.shape[3])
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        scores = scores + bias[item, head, query, seen]
        if scores.size and scores.max() > -np.inf:
            weights = np.exp(scores - scores.max())
            result[item, head, query] = weights @ v[item, shared, seen] / weights.sum()
    return result


def attention(q, k, v, mask=None, causal=False):
    return attend(q, k, v, mask, causal).astype(q.dtype)
