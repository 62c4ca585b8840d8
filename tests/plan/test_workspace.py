"""The memory that runs work in."""

import sys

import numpy as np
import pytest

from lanewise.plan.workspace import aligned_bytes, retire


@pytest.mark.parametrize(
    ("size", "copied"), [(1000, 1000), (5_000_001, 5_000_001), (5_000_001, 3_000_000), (1 << 21, 0)]
)
def test_retired_memory_is_copied_and_given_back(size, copied):
    memory, copy = aligned_bytes(size), np.zeros(copied, np.uint8)
    memory[:] = contents = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    retire(memory, copy_to=copy)
    assert np.array_equal(copy, contents[:copied])
    assert not memory.any() or size == 1000 or sys.platform != "linux"
