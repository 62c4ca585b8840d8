"""Greedy suppression of overlapping boxes, for the operators that detect objects.

`corners` has a column for each box: its two low coordinates, then its two high ones.
"""

from __future__ import annotations

import numpy as np

from lanewise.graph.dtypes import Array


def ordered_corners(boxes: Array) -> Array:
    """`corners` for (..., box, 4) boxes that are given by any two opposite corners."""
    first, second = np.split(boxes.swapaxes(-1, -2), 2, -2)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -2)


def overlaps(corners: Array, box: int, others: Array | list[int]) -> Array:
    """The intersection over union of one box with each of some others. It is NaN for two empty boxes."""
    a, b = corners[:, box, None], corners[:, others]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    common = sides[0] * sides[1]
    return np.asarray(common / (_areas(a) + _areas(b) - common))


def _areas(corners: Array) -> Array:
    return np.asarray((corners[2] - corners[0]) * (corners[3] - corners[1]))


def survivors(corners: Array, scores: Array, passing: Array, overlap: float, most: int) -> list[int]:
    """The best `most` of the `passing` boxes that no better survivor overlaps by more than `overlap`.

    They are in order of falling score, with NaN last, and then of rising index.
    """
    kept: list[int] = []
    left = np.flatnonzero(passing)
    left = left[np.argsort(-scores[left], kind="stable")]
    while len(left) and len(kept) < most:
        kept.append(int(left[0]))
        left = left[1:][~(overlaps(corners, kept[-1], left[1:]) > np.float32(overlap))]
    return kept
