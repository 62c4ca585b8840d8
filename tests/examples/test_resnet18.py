import pytest

import lanewise as lw
from examples import resnet18

ANSWERS = {
    "cat.bmp": ("tabby", "tiger cat", "Egyptian cat"),
    "dragonfly.bmp": ("dragonfly",),
    "hot_dog.jpg": ("hotdog",),
    "parrot.jpg": ("macaw",),
}


@pytest.fixture(scope="module")
def downloaded(shared):
    try:
        return resnet18.download()
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        pytest.skip(f"needs the Hugging Face hub: {type(error).__name__}")


def test_names_the_photos(shared, downloaded, backend):
    weights, names = downloaded
    runtime = lw.Runtime(resnet18.resnet18(weights), backends=[backend])
    for photo, answers in ANSWERS.items():
        scores = runtime.run(resnet18.read_photo(shared / "models/inputs" / photo))["probabilities"]
        assert names[scores.argmax()].startswith(answers)
