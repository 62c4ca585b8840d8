"""`write_rows`, beside plain assignments."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph.graph import add_node
from lanewise.operators.caches import WriteRows, write_rows
from lanewise.simd import host
from tests.guards import guarded

BACKENDS = [
    pytest.param(lambda: guarded(host.current()), id="native"),
    pytest.param(lambda: "reference", id="reference"),
]


def numbered(shape, first=1, dtype="float32"):
    return (np.arange(np.prod(shape)) % 100 + first).reshape(shape).astype(dtype)


def updating(rank, axis, backend, *, dtype="float32", grows=False, clears=False):
    graph = lw.Graph()
    cache, rows = (graph.input(name, (None,) * rank, dtype) for name in ("cache", "rows"))
    length = cache.sizes[axis] + rows.sizes[axis] if grows else None
    starts = graph.input("starts", (None,), "int64")
    graph.output("result", write_rows(cache, rows, starts, axis=axis, length=length, clears=clears))
    return lw.Runtime(graph, backends=[backend()], threads=1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (1, "int8"), (2, "float16"), (-1, "int64")])
def test_rows_go_to_their_start(backend, axis, dtype):
    runtime, cache = updating(4, axis, backend, dtype=dtype), numbered((5, 6, 7, 9), dtype=dtype)
    for start, count in (0, 1), (2, 3), (cache.shape[axis] - 1, 1), (3, 0):
        expected = cache.copy()
        place = np.moveaxis(np.moveaxis(expected, axis, 0)[start : start + count], 0, axis)
        place[...] = rows = -numbered(place.shape, dtype=dtype)
        np.testing.assert_array_equal(runtime.run(cache, rows, [start])["result"], expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("past", [0, 4, 700])
def test_a_cache_grows_with_a_start_for_each_item(backend, clears, past):
    cache, rows, starts = numbered((2, 3, past, 40)), -numbered((2, 3, 2, 40)), [past, past // 4]
    expected = np.pad(cache, [(0, 0), (0, 0), (0, 2), (0, 0)])
    for item, start in enumerate(starts):
        expected[item, :, start : start + 2] = rows[item]
        expected[item, :, start + 2 :] *= not clears
    result = updating(4, 2, backend, grows=True, clears=clears).run(cache, rows, starts)["result"]
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_starts_and_shapes_are_refused(backend):
    runtime, cache, rows = updating(3, 1, backend), numbered((2, 4, 3)), numbered((2, 2, 3))
    for starts in [-1], [3], [0, 3], [2**63 - 1, 0], [-(2**63)]:
        with pytest.raises(lw.InvalidParameterError, match="past the room"):
            runtime.run(cache, rows, starts)
    with pytest.raises(lw.InvalidParameterError, match="starts must have the shape"):
        runtime.run(cache, rows, [0, 0, 0])
    with pytest.raises(lw.InvalidParameterError, match="may differ only along axis 1"):
        runtime.run(cache, numbered((2, 2, 4)), [0])
    with pytest.raises(lw.InvalidParameterError, match="do not fit"):
        runtime.run(cache, numbered((2, 5, 3)), [0])


@pytest.mark.parametrize("perm", [(0, 2, 1, 3), (2, 1, 0, 3), (0, 1, 3, 2)])
def test_rows_are_read_through_a_split_and_a_transposition(perm):
    graph, packed = lw.Graph(), numbered((3, 3, 18))
    cache, x = graph.input("cache", (3, 3, None, 3)), graph.input("x", (3, None, 18))
    rows = ops.transpose(ops.reshape(ops.split(x, 2, 2)[1], (3, None, 3, 3)), perm)
    graph.output("result", write_rows(cache, rows, None, axis=2))
    result = lw.Runtime(graph, backends=[guarded(host.current())]).run(np.zeros((3, 3, 4, 3), "float32"), packed)
    np.testing.assert_array_equal(result["result"][:, :, :3], packed[..., 9:].reshape(3, 3, 3, 3).transpose(perm))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_log_of_an_update_that_is_not_in_place_is_zeros(backend):
    graph = lw.Graph()
    cache, rows = (graph.input(name, (2, 3, None, 4)) for name in ("cache", "rows"))
    for number, value in enumerate(add_node(graph, WriteRows(2, 1, logs=True), [cache, rows]).outputs):
        graph.output(str(number), value)
    _, *log = lw.Runtime(graph, backends=[backend()]).run(numbered((2, 3, 5, 4)), numbered((2, 3, 2, 4))).values()
    assert [(array.shape, array.any()) for array in log] == [((3,), False), ((2, 3, 5, 4), False)]
