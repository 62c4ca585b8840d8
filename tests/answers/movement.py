"""Data movement, on the stored elements."""

import builtins
import functools

import numpy as np

import lanewise as lw
from tests.answers.numbers import convert, encode
from tests.samples import raw


def _like(source, array):
    array = np.array(array, order="C")
    return lw.Quantized(array, source.quantization) if isinstance(source, lw.Quantized) else array


def _on_elements(function):
    return functools.wraps(function)(lambda x, *args, **kwargs: _like(x, function(raw(x), *args, **kwargs)))


copy = _on_elements(np.copy)
expand_dims = _on_elements(np.expand_dims)
squeeze = _on_elements(np.squeeze)


@_on_elements
def reshape(x, shape):
    return x.reshape([x.shape[axis] if size is None else size for axis, size in enumerate(shape)])


@_on_elements
def transpose(x, perm=None):
    """Each element goes to the place whose index is its own, permuted."""
    perm = range(x.ndim)[::-1] if perm is None else perm
    result, index = np.empty([x.shape[axis] for axis in perm], x.dtype), np.indices(x.shape, sparse=True)
    result[tuple(index[axis] for axis in perm)] = x
    return result


@_on_elements
def space_to_depth(x, block_size):
    batch, height, width, channels = x.shape
    result = np.empty((batch, height // block_size, width // block_size, channels * block_size**2), x.dtype)
    for y, column, by, bx in np.ndindex(*result.shape[1:3], block_size, block_size):
        first = (by * block_size + bx) * channels
        result[:, y, column, first : first + channels] = x[:, y * block_size + by, column * block_size + bx]
    return result


@_on_elements
def depth_to_space(x, block_size):
    batch, height, width, channels = *x.shape[:3], x.shape[3] // block_size**2
    result = np.empty((batch, height * block_size, width * block_size, channels), x.dtype)
    for y, column, by, bx in np.ndindex(height, width, block_size, block_size):
        first = (by * block_size + bx) * channels
        result[:, y * block_size + by, column * block_size + bx] = x[:, y, column, first : first + channels]
    return result


@_on_elements
def slice(x, start, stop, step=None):
    return x[(*map(builtins.slice, start, stop, step or [1] * len(start)), ...)]


def split(x, sections, axis=0):
    return tuple(_like(x, part) for part in np.split(raw(x), sections, axis))


def unstack(x, axis=0):
    return tuple(_like(x, part) for part in np.moveaxis(raw(x), axis, 0))


def _joining(function):
    def join(tensors, axis=0, quantization=None):
        if wanted := quantization or getattr(tensors[0], "quantization", None):
            tensors = [x if x.quantization == wanted else convert(x, x.dtype, quantization=wanted) for x in tensors]
        return _like(tensors[0], function([raw(tensor) for tensor in tensors], axis))

    return join


concat, stack = _joining(np.concatenate), _joining(np.stack)


@_on_elements
def gather_nd(x, indices):
    result = np.empty(indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)
    for position in np.ndindex(*indices.shape[:-1]):
        result[(*position, ...)] = x[(*indices[position], ...)]
    return result


@_on_elements
def take(x, indices, axis=None):
    lines = x.reshape(-1) if axis is None else x
    return lines[(*[builtins.slice(None)] * ((axis or 0) % lines.ndim), indices, ...)]


@_on_elements
def take_along_axis(x, indices, axis=-1):
    return np.take_along_axis(x, indices, axis)


def top_k(x, k, axis=-1, largest=True):
    rows = np.moveaxis(raw(x), axis, -1)
    order = np.empty((*rows.shape[:-1], k), np.int64)
    for index in np.ndindex(*rows.shape[:-1]):
        keys = [(1, 0) if value != value else (0, value) for value in rows[index].tolist()]
        order[index] = sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)[:k]
    order = np.moveaxis(order, -1, axis)
    return take_along_axis(x, order, axis), order


def _keeping(keeps):
    def triangle(x, k=0):
        result = raw(x).copy()
        for row, column in np.ndindex(*x.shape[-2:]):
            if not keeps(column - row, k):
                result[..., row, column] = raw(encode(0, x.dtype, getattr(x, "quantization", None)))
        return _like(x, result)

    return triangle


tril, triu = _keeping(lambda diagonal, k: diagonal <= k), _keeping(lambda diagonal, k: diagonal >= k)


def pad(x, padding, value=0, mode="constant"):
    crops = [builtins.slice(-min(before, 0), min(after, 0) or None) for before, after in padding]
    result, padding = raw(x)[(*crops, ...)], [(max(before, 0), max(after, 0)) for before, after in padding]
    if mode != "constant":
        return _like(x, np.pad(result, padding, mode))
    filler = raw(encode(value, x.dtype, getattr(x, "quantization", None)))
    for axis, margins in enumerate(padding):
        before, after = (np.full((*result.shape[:axis], n, *result.shape[axis + 1 :]), filler) for n in margins)
        result = np.concatenate([before, result, after], axis)
    return _like(x, result)


@_on_elements
def broadcast_to(x, shape):
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))
