"""Detection post-processing and suppression."""

import contextlib

import numpy as np
import pytest
from flatbuffers import flexbuffers

import lanewise as lw
from tests.formats.builder import ModelBuilder, litert_outputs, open_litert

OPTIONS = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 4, "y_scale": 10.0, "x_scale": 8.0}
OPTIONS |= {"h_scale": 5.0, "w_scale": 6.0, "nms_iou_threshold": 0.2, "nms_score_threshold": 0.5}


def detector(count=700, columns=5, dtype="float32", stored=None, **changes):
    m, quantization = ModelBuilder(), (1 / 32, 128) if dtype == "uint8" else None
    anchors = m.rng.uniform(0.2, 1, (count, 4))
    inputs = [m.input((1, count, 4), dtype, quantization), m.input((1, count, columns), dtype, quantization)]
    inputs.append(m.constant(anchors * 255, dtype, (1 / 255, 0)) if quantization else m.constant(anchors, dtype))
    stored = bytes(flexbuffers.Dumps(OPTIONS | changes)) if stored is None else stored
    m.operator("TFLite_Detection_PostProcess", inputs, stored, count=4)
    return m


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"columns": 4, "max_classes_per_detection": 3},
        {"count": 9, "max_classes_per_detection": 6},
        {"max_detections": 300},
        {"nms_score_threshold": 9.0},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2, "max_classes_per_detection": 2},
        {"use_regular_nms": True, "max_detections": 300, "columns": 40, "num_classes": 39},
    ],
    ids=str,
)
def test_postprocessing(changes, dtype):
    m = detector(dtype=dtype, **changes)
    got, expected = m.run(), litert_outputs(open_litert(m.content()), m.feeds)
    assert got[3].tolist() == expected[3].tolist()
    step = 1 if "use_regular_nms" in changes else changes.get("max_classes_per_detection", 1)
    rows = np.arange(got[1].size)
    used = (rows // step < got[3]) & (rows % step < 4)  # LiteRT leaves the others as it found them
    for own, wanted in zip(got[:3], expected, strict=False):
        assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(own[:, used], wanted[:, used], atol=1e-6)
        assert not own[:, ~used].any()


@pytest.mark.parametrize(
    "changes", [{"num_classes": 2}, {"max_detections": 1 << 30}, {"x_scale": "8"}, {"y_scale": 0.0}, {"stored": b""}]
)
def test_bad_options(changes):
    with pytest.raises(lw.ModelFormatError):
        lw.read(detector(9, **changes).content())


def test_damaged_options_are_read_or_refused():
    stored = bytes(flexbuffers.Dumps(OPTIONS))
    content, read = detector(9).content(), 0
    for at in range(content.index(stored), content.index(stored) + len(stored)):
        with contextlib.suppress(lw.Error):
            read += bool(lw.read(content[:at] + bytes([content[at] ^ 0xF3]) + content[at + 1 :]).nodes)
    assert 0 < read < len(stored)


@pytest.mark.parametrize("most", [0, 5, 80])
@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
def test_suppression(sigma, most):
    m = ModelBuilder()
    inputs = [m.input((60, 4)), m.input((60,)), m.constant(most), m.input((), feed=0.3), m.constant(0.5, "float32")]
    if sigma is None:
        m.operator("NON_MAX_SUPPRESSION_V4", inputs, dtype="int32", count=2)
    else:
        first = m.operator("NON_MAX_SUPPRESSION_V5", [*inputs, m.constant(sigma, "float32")], dtype="int32", count=3)
        m.tensors[first + 1].type = m.tensors[0].type
    m.check()


@pytest.mark.parametrize("sigma", [0.0, 0.4])
def test_suppression_of_negative_scores_with_a_fed_limit(sigma, backend):
    m = ModelBuilder()
    inputs = [m.input((60, 4)), m.input((60,)), m.input((), "int32", feed=45)]
    limits = [m.constant(number, "float32") for number in (0.6, -9, sigma)]
    first = m.operator("NON_MAX_SUPPRESSION_V5", [*inputs, *limits], dtype="int32", count=3)
    m.tensors[first + 1].type = m.tensors[0].type
    got = list(lw.load(m.content(), backends=[backend]).run(*m.feeds).values())
    assert got[1].min() < 0
    for own, wanted in zip(got, litert_outputs(open_litert(m.content()), m.feeds), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-5, strict=True)
