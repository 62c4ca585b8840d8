"""The terms of a polynomial in atoms, with integer coefficients: their order, their sums and their bounds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, cast

from lanewise.graph.atoms import Atom, Bound, Bounds

_MAX_BOUND = 1 << 256

Monomial: TypeAlias = tuple[Atom, ...]
"""A product of atoms, in the order of their numbers."""
Terms: TypeAlias = frozenset[tuple[Monomial, int]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_memoized: list[Any] = []


def memoized(function: _Function) -> _Function:
    """Memoize `function`, since the layers of a model repeat the same arithmetic."""
    _memoized.append(cached := functools.lru_cache(1 << 12, typed=True)(function))
    return cast(_Function, cached)


def forget_arithmetic() -> None:
    """Empty the memo tables. Each model has symbols of its own, so they would fill with tens of megabytes of dead
    formulas."""
    for cached in _memoized:
        cached.cache_clear()


def monomial_order(monomial: Monomial) -> tuple[int, list[int]]:
    """A sort key for monomials. Multiplying both by a third keeps their order."""
    return len(monomial), [atom.number for atom in reversed(monomial)]


def collect_terms(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    totals: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        totals[atoms] = totals.get(atoms, 0) + coefficient
    return frozenset([term for term in totals.items() if term[1]])


def add_terms(a: Terms, b: Terms, factor: int) -> Terms:
    """`a + b * factor`."""
    totals = dict(a)
    for atoms, coefficient in b:
        if total := totals.pop(atoms, 0) + coefficient * factor:
            totals[atoms] = total
    return frozenset(totals.items())


@memoized
def term_bounds(atoms: Monomial, coefficient: int) -> Bounds:
    bounds: Bounds = coefficient, coefficient
    for atom in atoms:
        bounds = _product_bounds(bounds, (atom.low, atom.high))
    return bounds


@memoized
def _product_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return _capped(min(corners), max(corners))


def _capped(low: Bound, high: Bound) -> Bounds:
    """Looser bounds that stay short, however deep the formula."""
    return -math.inf if low < -_MAX_BOUND else min(low, _MAX_BOUND), math.inf if high > _MAX_BOUND else max(
        high, -_MAX_BOUND
    )
