"""Random formulas, each with the plain number that it must come to."""

import operator

from lanewise.graph import dims, reals


def _scaled(size, by):
    return reals.truncate(reals.to_float32(reals.real(size) * reals.divide(by, 7)))


def _rounded(size, by):
    return reals.truncate(reals.round_even(reals.sqrt(abs(size))) - reals.ceil(reals.divide(by, 4)))


OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    dims.smaller,
    dims.larger,
    dims.ceil_divide,
    lambda a, b: dims.select(a < b, a, b + 1),
    lambda a, b: dims.select((a == b) | (a >= 3), 2, b),
    lambda a, b: dims.select((a != b) & (reals.real(a) <= reals.real(b) / 2), a, -b),
    _scaled,
    _rounded,
]


def random_pairs(rng, leaves, count):
    """`leaves` are pairs of a size and its number, and so are the results. Divisors are never 0."""
    pairs = [*leaves, (2, 2), (3, 3), (-4, -4)]
    while len(pairs) < count:
        (x, m), (y, n) = (pairs[index] for index in rng.integers(len(pairs), size=2))
        operation = OPERATIONS[rng.integers(len(OPERATIONS))]
        if n and abs(number := operation(m, n)) < 10_000:
            pairs.append((operation(x, y), number))
    return pairs
