"""NonMaxSuppression of many classes, and in the ending of a detector, against ONNX Runtime."""

import numpy as np
import pytest

import lanewise as lw
from tests.formats.onnx.models import assert_agrees, parse


@pytest.mark.parametrize("least", [-1, 0.9, 0.995])
@pytest.mark.parametrize(("most", "overlap"), [(0, 0.5), (5, 0.5), (30, 0.05), (2**63 - 1, 0.3)])
def test_many_classes(most, overlap, least, rng, backend):
    text = "(float[2, 600, 4] b, float[2, 9, 600] s) => (int64[?, 3] y) { y = NonMaxSuppression (b, s, m, o, t) }"
    model = parse(text, m=np.int64([most]), o=np.float32([overlap]), t=np.float32([least]))
    tied = np.round(rng.random((2, 9, 600), np.float32), 2)
    assert_agrees(model, [rng.random((2, 600, 4), np.float32), tied], backend=backend)


def test_the_ending_of_a_detector_with_no_limit(rng, backend):
    """Confident boxes are picked out, suppressed, cut to the best few, and padded to that many rows."""
    text = """(float[N, 4] boxes, float[N] scores) => (float[?, 4] y) {
        confident = Greater (scores, least)
        b = Compress <axis = 0> (boxes, confident)
        found = NonZero (confident)
        s = Gather (scores, found)
        batched_b = Unsqueeze (b, zero)
        batched_s = Unsqueeze (s, zero)
        rows = NonMaxSuppression (batched_b, batched_s, most, overlap)
        kept = Gather <axis = 1> (rows, column)
        best = Slice (kept, zero, few)
        chosen = Gather (b, best)
        count = Shape (best)
        missing = Sub (few, count)
        pads = Concat <axis = 0> (zero, zero, missing, zero)
        y = Pad (chosen, pads)
    }"""
    integers = {"zero": np.int64([0]), "few": np.int64([8]), "most": np.int64([2**63 - 1]), "column": np.int64(2)}
    model = parse(text, least=np.float32(0.5), overlap=np.float32([0.3]), **integers)
    runs = [[rng.random((count, 4), np.float32), rng.random(count, np.float32)] for count in (300, 7, 1, 40)]
    assert_agrees(model, *runs, [runs[0][0], np.zeros(300, np.float32)], backend=backend)


def test_scores_must_be_floats():
    text = "(float[1, 2, 4] b, bool[1, 1, 2] s) => (int64[?, 3] y) { y = NonMaxSuppression (b, s, m) }"
    model = parse(text, m=np.int64([1])).SerializeToString()
    with pytest.raises(lw.Error, match="must be floats"):
        lw.load(model, backends=["reference"]).run(np.ones((1, 2, 4), np.float32), np.ones((1, 1, 2), bool))
