"""Denormals and outliers in real AArch64 code."""

import numpy as np

import lanewise as lw
from lanewise import ops
from tests.backends.native.networks import convolved, graph_of
from tests.emulation.tools import needs_qemu
from tests.samples import numbers, weights

pytestmark = needs_qemu


def check(emulator, compute, x):
    graph = graph_of(compute, x.shape)
    actual = lw.Runtime(graph, threads=1, backends=[emulator("aarch64")]).run(x)["y0"]
    np.testing.assert_allclose(actual, lw.Runtime(graph, backends=["reference"]).run(x)["y0"], rtol=1e-5, atol=1e-4)


def test_denormals_count_after_a_product(emulator):
    def compute(x):
        return ops.log(ops.add(ops.fully_connected(x, weights(5, 600)), np.float32(1e-40)))

    check(emulator, compute, np.zeros((3, 600), np.float32))


def test_winograd_spreads_no_outlier(emulator):
    x = numbers((1, 16, 16, 32)).copy()
    x[0, 5, 6, 3], x[0, 11, 0, 7], x[0, 12, 12, 0] = 1e9, np.nan, -np.inf
    check(emulator, lambda x: convolved(x, 32, 3), x)
