"""Reductions and softmax."""

import numpy as np

from tests.answers.numbers import on_numbers

sum = on_numbers(lambda x, axis=None, keepdims=False: np.sum(x, axis, keepdims=keepdims))
min = on_numbers(lambda x, axis=None, keepdims=False: np.min(x, axis, keepdims=keepdims))
max = on_numbers(lambda x, axis=None, keepdims=False: np.max(x, axis, keepdims=keepdims))
global_average_pool2d = on_numbers(lambda x, keepdims=True: np.mean(x, (1, 2), keepdims=keepdims))
global_max_pool2d = on_numbers(lambda x, keepdims=True: np.max(x, (1, 2), keepdims=keepdims))


@on_numbers
def mean(x, axis=None, keepdims=False):
    return np.sum(x, axis, keepdims=keepdims) / np.sum(np.ones_like(x), axis, keepdims=keepdims)


@on_numbers
def softmax(x, axis=-1, beta=1.0):
    result = np.empty_like(x)
    rows, results = np.moveaxis(x, axis, -1), np.moveaxis(result, axis, -1)
    for index in np.ndindex(*rows.shape[:-1]):
        if (row := beta * rows[index]).size:
            powers = np.exp(row - row.max())
            results[index] = powers / powers.sum()
    return result
