"""StableHLO's scatter."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.builder import options

# The shapes of the input and the updates, the indices, and the window, inserted and indexed axes.
FORMS = {
    "rows": ((4, 3), (2, 3), [[2], [0]], [1], [0], [0]),
    "rows outside": ((4, 3), (3, 3), [[4], [1], [-1]], [1], [0], [0]),
    "lone indices": ((4, 3), (2, 3), [3, 1], [1], [0], [0]),
    "columns": ((4, 3), (4, 2), [[2], [0]], [0], [1], [1]),
    "elements": ((4, 3), (2,), [[2, 1], [0, 3]], [], [0, 1], [1, 0]),
    "windows past the edge": ((3, 4, 2), (2, 2, 2), [[0, 3], [2, 1]], [1, 2], [0], [0, 1]),
    "short windows": ((2, 5, 3), (1, 2, 2, 2), [[1]], [1, 2, 3], [], [1]),
}


def scatter(m, form, computation=None, *, varying=False):
    shape, updates, indices, windows, inserted, indexed = FORMS[form]
    body = m.another()
    body.subgraph.outputs = [body.input(()), body.input(())][1:]
    if computation:
        body.operator(computation, [0, 1])
    table = options(
        "StablehloScatter",
        updateWindowDims=windows,
        insertedWindowDims=inserted,
        scatterDimsToOperandDims=indexed,
        indexVectorDim=1,
        updateComputationSubgraphIndex=body.index,
    )
    x = m.input(shape, signature=[-1] * len(shape) if varying else None)
    m.operator("STABLEHLO_SCATTER", [x, m.input(np.shape(indices), "int32", feed=indices), m.input(updates)], table)


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_forms(m, backend, form, varying):
    scatter(m, form, varying=varying)
    m.check(backend, resolver="BUILTIN")


@pytest.mark.parametrize("computation", ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_computations(m, backend, computation):
    scatter(m, "rows", f"STABLEHLO_{computation}")
    m.check(backend, feeds=[m.feeds[0], np.int32([[1], [1]]), m.feeds[2]], resolver="BUILTIN")


def test_any_other_computation_is_refused(m):
    scatter(m, "rows", "SUB")
    with pytest.raises(lw.UnsupportedError, match="not compute"):
        lw.read(m.content())
