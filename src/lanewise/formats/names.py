"""Names for a graph's inputs and outputs, which files may leave empty or repeat."""

from __future__ import annotations

import itertools
from collections.abc import Sequence


def unique_names(inputs: Sequence[str], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The first use of each name stays. A repeat becomes "name_1", and an empty one "input_0" or "output_0"."""
    taken = {*inputs, *outputs}
    unused = taken - {""}
    counters: dict[str, itertools.count[int]] = {}

    def unique(name: str, role: str) -> str:
        if name in unused:
            unused.remove(name)
            return name
        stem = name or role
        candidates = (f"{stem}_{number}" for number in counters.setdefault(stem, itertools.count(1 if name else 0)))
        taken.add(fresh := next(candidate for candidate in candidates if candidate not in taken))
        return fresh

    return [unique(name, "input") for name in inputs], [unique(name, "output") for name in outputs]
