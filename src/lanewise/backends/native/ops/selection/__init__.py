"""Operators whose results' sizes depend on the data. Each first finds and counts its results, and then writes them."""

from lanewise.backends.native.ops.selection import non_max_suppression, nonzero, unique

__all__ = ["non_max_suppression", "nonzero", "unique"]
