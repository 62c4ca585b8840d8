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
    """`step(direction, projection, recurrent weights, *states)` gives one sequence's next states."""
    dtype, directions, units = x.dtype, 1 + (direction == "bidirectional"), recurrent.shape[1]
    projection = decode(encode(decode(x) @ decode(weights).T + (0 if bias is None else decode(bias)), dtype))
    projection = projection if batch_first else projection.swapaxes(0, 1)
    batch, steps, _ = projection.shape
    states = np.array([np.zeros((directions, batch, units)) if each is None else decode(each) for each in initial])
    y, matrices = np.zeros((batch, steps, directions * units)), decode(recurrent).reshape(directions, -1, units, units)
    for side, row in np.ndindex(directions, batch):
        times = range(steps if lengths is None else min(lengths[row], steps))
        for time in reversed(times) if side or direction == "reverse" else times:
            projected = projection[row, time].reshape(directions, -1, units)[side]
            states[:, side, row] = step(side, projected, matrices[side], *states[:, side, row])
            y[row, time, side * units : (side + 1) * units] = states[0, side, row]
    return tuple(encode(each, dtype) for each in (y if batch_first else y.swapaxes(0, 1), *states))


def _thirds(given, side, units):
    return np.zeros((3, units)) if given is None else decode(given).reshape(-1, 3, units)[side]


def lstm(x, weights, recurrent_weights, bias=None, hidden=None, cell=None, peepholes=None, clip=np.inf, **options):
    def step(side, projected, matrices, h, c):
        (i, f, g, o), (pi, pf, po) = projected + matrices @ h, _thirds(peepholes, side, len(h))
        i, f, g = np.clip([i + pi * c, f + pf * c, g], -clip, clip)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        return _sigmoid(np.clip(o + po * c, -clip, clip)) * np.tanh(c), c

    return _unrolled(step, x, weights, recurrent_weights, bias, [hidden, cell], **options)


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
        biases = _thirds(recurrent_bias, side, len(h))
        r, z = _sigmoid(np.clip((projected + matrices @ h + biases)[:2], -clip, clip))
        recalled = r * (matrices[2] @ h + biases[2]) if linear_before_reset else matrices[2] @ (r * h) + biases[2]
        return [(1 - z) * np.tanh(np.clip(projected[2] + recalled, -clip, clip)) + z * h]

    return _unrolled(step, x, weights, recurrent_weights, bias, [hidden], **options)


def attend(q, k, v, mask=None, causal=False):
    """One query at a time, in float64."""
    result = np.zeros((*q.shape[:3], v.shape[3]))
    bias = np.zeros(1) if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    for item, head, query in np.ndindex(q.shape[:3]):
        shared, seen = head // (q.shape[1] // k.shape[1]), slice(query + 1 if causal else None)
        scores = k[item, shared, seen].astype("d") @ q[item, head, query] / np.sqrt(q.shape[3])
        scores = scores + bias[item, head, query, seen]
        if scores.size and scores.max() > -np.inf:
            weights = np.exp(scores - scores.max())
            result[item, head, query] = weights @ v[item, shared, seen] / weights.sum()
    return result


def attention(q, k, v, mask=None, causal=False):
    return attend(q, k, v, mask, causal).astype(q.dtype)
