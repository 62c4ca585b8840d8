import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes import optimize


@pytest.mark.parametrize(
    ("widths", "axis", "groups", "perm", "stacks"),
    [
        ((6, 6), 1, (4, 2, 6), (0, 2, 1), True),
        ((5, 5, 5), -1, (4, 3, 5), (0, 2, 1), True),
        ((4, 8), 1, (4, 2, 6), (0, 2, 1), False),
        ((6, 6), 0, (4, 2, 6), (0, 2, 1), False),
        ((6, 6), 1, (4, 3, 4), (0, 2, 1), False),
        ((6, 6), 1, (4, 2, 6), (2, 1, 0), False),
    ],
)
def test_only_a_shuffle_of_equal_parts_becomes_a_stack(widths, axis, groups, perm, stacks):
    graph, random = lw.Graph(), np.random.default_rng(0)
    feeds = {f"x{index}": random.integers(0, 256, (4, width), np.uint8) for index, width in enumerate(widths)}
    joined = ops.concat([graph.input(name, x.shape, x.dtype) for name, x in feeds.items()], axis)
    graph.output("y", ops.transpose(ops.reshape(joined, groups), perm))
    assert ("stack" in [node.op for node in optimize(graph).nodes]) == stacks
    wanted = np.concatenate(list(feeds.values()), axis).reshape(groups).transpose(perm)
    np.testing.assert_array_equal(lw.Runtime(graph, threads=1).run(feeds)["y"], wanted)
