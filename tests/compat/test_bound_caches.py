"""KV caches that files update in place, beside their formats' own runtimes."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.compat import onnxruntime as ours
from tests.formats.builder import ModelBuilder, litert_outputs, open_litert
from tests.formats.onnx.models import parse

theirs = pytest.importorskip("onnxruntime")

GROUPED = """
(float[1, n, 32] q, float[1, n, 16] k, float[1, n, 16] v, float[1, 1, p, 16] past_k, float[1, 1, p, 16] past_v,
 int32[1] last, int32 total) => (float[1, n, 32] y, float[1, 1, t, 16] present_k, float[1, 1, t, 16] present_v) {
    y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
        q, k, v, past_k, past_v, last, total)
}"""
ROOM = 6


class Decoding:
    def __init__(self, ort):
        self.session = ort.InferenceSession(parse(GROUPED).SerializeToString())
        self.binding, self.caches = self.session.io_binding(), np.ones((2, 1, 1, ROOM, 16), np.float32)
        for name, cache in zip("kv", self.caches, strict=True):
            self.binding.bind_ortvalue_input(f"past_{name}", value := ort.OrtValue.ortvalue_from_numpy(cache))
            self.binding.bind_ortvalue_output(f"present_{name}", value)

    def step(self, count, total, last=None):
        rng = np.random.default_rng(abs(total))
        feed = {name: rng.random((1, count, width), "f") for name, width in zip("qkv", (32, 16, 16), strict=True)}
        feed |= {"last": np.int32([total - 1 if last is None else last]), "total": np.array(total, np.int32)}
        for name, array in feed.items():
            self.binding.bind_cpu_input(name, array)
        self.binding.bind_output("y")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[-1].numpy()


def test_a_bound_cache_is_updated_as_in_onnx_runtime_and_never_past_its_room():
    own, original = Decoding(ours), Decoding(theirs)
    for count, total in (3, 3), (1, 4), (1, 5), (1, ROOM):
        np.testing.assert_allclose(own.step(count, total), original.step(count, total), atol=1e-6)
        np.testing.assert_array_equal(own.caches, original.caches)
    for total, last in (ROOM + 1, None), (ROOM + 9, None), (ROOM, ROOM), (4, -2), (-1, 2):
        with pytest.raises(lw.Error) as raised:
            own.step(1, total, last)
        assert isinstance(raised.value, RuntimeError)
        np.testing.assert_array_equal(own.caches, original.caches)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_dynamic_update_slice_is_state_in_place(axis, rng):
    m, shape = ModelBuilder(), [1 if each == axis else 5 for each in range(4)]
    m.operator("DYNAMIC_UPDATE_SLICE", [m.input((5,) * 4), m.input(shape), m.input((4,), "int32")])
    graph, original, cache = lw.read(m.content()), open_litert(m.content()), np.zeros((5,) * 4, np.float32)
    (past, *_), (present,) = graph.inputs, graph.outputs
    runtime = lw.Runtime(graph, state={past: present}, backends=["native"])
    assert "write_rows" in [placement.node.op for placement in runtime.placements]
    for position in 0, 3, 9, -2:
        feed = [rng.random(shape, "f"), np.full(4, position, np.int32)]
        (cache,) = litert_outputs(original, [cache, *feed])
        assert runtime.run(*feed) == {}
        np.testing.assert_array_equal(runtime.state[past], cache)
