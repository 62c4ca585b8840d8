from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image


@pytest.mark.parametrize("answer", ["person", "no_person"])
def test_wake_words_sees_a_person_as_litert_does(command, shared, backend, answer):
    model, picture = shared / "models/tflite/wake_words_f32.tflite", shared / f"models/inputs/{answer}.bmp"
    Path("labels.txt").write_text("no_person\nperson\n")
    out = command.succeeds("run", picture, "--labels=labels.txt", "-o", "out.npz", "--backends", backend, model=model)
    assert out.splitlines()[1].split()[1] == answer

    peer = Interpreter(str(model))
    peer.allocate_tensors()
    (source,), (result,) = peer.get_input_details(), peer.get_output_details()
    with Image.open(picture) as image:
        peer.set_tensor(source["index"], np.asarray(image.convert("RGB"), np.float32)[None] / 255)
    peer.invoke()
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved[result["name"]], peer.get_tensor(result["index"]), atol=1e-4)


@pytest.mark.parametrize(
    ("photo", "word"),
    [("cat.bmp", "cat"), ("dragonfly.bmp", "dragonfly"), ("hot_dog.jpg", "hotdog"), ("parrot.jpg", "macaw")],
)
def test_an_int8_mobilenet_names_a_photo(command, shared, photo, word):
    model, inputs = shared / "models/tflite/mobilenet_v2_int8.tflite", shared / "models/inputs"
    status, out, _ = command("run", model, inputs / photo, "--labels", inputs / "imagenet_labels.txt")
    assert status == 0
    assert word in out.splitlines()[1]


@pytest.mark.parametrize("answer", ["person", "no_person"])
def test_person_detect_tells_its_pictures_apart(command, shared, backend, answer):
    model, picture = shared / "models/tflite/person_detect_int8.tflite", shared / f"models/inputs/{answer}.bmp"
    Path("labels.txt").write_text("no_person\nperson\n")
    out = command.succeeds("run", picture, "--labels=labels.txt", "--backends", backend, model=model)
    assert out.splitlines()[1].split()[1] == answer
