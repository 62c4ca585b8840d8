"""Published models, beside LiteRT."""

import numpy as np
import pytest
from PIL import Image

import lanewise as lw
from tests.formats.builder import litert_outputs, open_litert


def picture(shared, name, shape):
    """Pixels from 0 to 255."""
    image = Image.open(shared / "models/inputs" / name).convert("RGB" if shape[3] == 3 else "L")
    return np.asarray(image.resize(shape[2:0:-1]), np.float32).reshape(1, *shape[1:])


def distance(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1)


@pytest.mark.parametrize("name", ["resnet8_f32", "wake_words_f32", "face_detection_f32", "selfie_segmentation_f32"])
def test_float_model(shared, backend, name):
    path = shared / f"models/tflite/{name}.tflite"
    runtime, interpreter = lw.load(path, backends=[backend]), open_litert(path.read_bytes(), "AUTO")
    assert list(runtime.inputs) == [detail["name"] for detail in interpreter.get_input_details()]
    assert list(runtime.outputs) == [detail["name"] for detail in interpreter.get_output_details()]
    x = picture(shared, "person.bmp", tuple(interpreter.get_input_details()[0]["shape"])) / 255
    for got, want in zip(runtime.run(x).values(), litert_outputs(interpreter, [x]), strict=True):
        assert distance(got, want) < 2e-4


def two_pictures(shared, shape):
    return np.concatenate([picture(shared, name, shape) for name in ("cat.bmp", "person.bmp")])


def test_a_model_exported_for_one_picture_takes_two(shared):
    """LiteRT refuses it a second picture."""
    runtime = lw.load(shared / "models/tflite/ssd_mobilenet_v3_int8.tflite")
    ((name, type),) = runtime.inputs.items()
    pair = two_pictures(shared, type.shape).astype(type.dtype.numpy)
    alone = runtime.run(pair[1:])
    runtime.reshape({name: pair.shape})
    for output, both in runtime.run(pair).items():
        np.testing.assert_array_equal(both[1:], alone[output], strict=True)


def test_two_pictures_share_a_row_where_they_do_in_litert(shared, backend):
    path, pair = shared / "models/tflite/face_detection_f32.tflite", two_pictures(shared, (1, 128, 128, 3)) / 255
    runtime = lw.load(path, backends=[backend])
    runtime.reshape({"input": pair.shape})
    expected = litert_outputs(open_litert(path.read_bytes(), "BUILTIN_WITHOUT_DEFAULT_DELEGATES"), [pair])
    for got, want in zip(runtime.run(pair).values(), expected, strict=True):
        assert distance(got, want) < 2e-4


@pytest.mark.parametrize("name", ["mobilenet_v1_025_uint8", "resnet8_int8", "wake_words_int8"])
def test_quantized_model(shared, name):
    path = shared / f"models/tflite/{name}.tflite"
    runtime = lw.load(path, backends=["reference"])
    (type,) = runtime.inputs.values()
    x = (picture(shared, "cat.bmp", type.shape) + type.dtype.limits[0]).astype(type.dtype.numpy)
    (got,), (want,) = runtime.run(x).values(), litert_outputs(open_litert(path.read_bytes()), [x])
    assert got.argmax() == want.argmax()
    np.testing.assert_allclose(got.astype(int), want, atol=12)


@pytest.mark.parametrize(("name", "label"), [("no_person.bmp", 0), ("person.bmp", 1)])
def test_a_model_whose_biases_name_the_wrong_axis(shared, name, label):
    runtime = lw.load(shared / "models/tflite/person_detect_int8.tflite", backends=["reference"])
    (scores,) = runtime.run((picture(shared, name, (1, 96, 96, 1)) - 128).astype(np.int8)).values()
    assert scores.argmax() == label


def test_no_published_model_is_called_damaged(shared):
    for path in sorted(shared.glob("models/tflite/*.tflite")):
        try:
            lw.read(path)
        except lw.UnsupportedError as error:
            assert "these TFLite operators" in str(error)
