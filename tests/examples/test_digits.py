from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import lanewise as lw
from examples.digits import train
from lanewise.cli import main

FOLDER = Path(train.__file__).parent
MODEL = FOLDER / "digits.tflite"


def name_of(picture, backend, capsys):
    assert main(["run", str(MODEL), str(picture), f"--labels={FOLDER / 'labels.txt'}", f"--backends={backend}"]) == 0
    return capsys.readouterr().out.splitlines()[1].split()[1]


def test_reads_its_own_picture(backend, capsys):
    assert MODEL.stat().st_size < 100_000
    assert name_of(FOLDER / "digit.png", backend, capsys) == "seven"


def test_reads_a_digit_of_mnist(shared, backend, capsys):
    assert name_of(shared / "models/inputs/mnist_nine.bmp", backend, capsys) == "nine"


def test_reads_the_held_out_digits(backend):
    data, runtime = load_digits(), lw.load(MODEL, backends=[backend])
    guesses = [runtime.run(train.draw(d)[None])["probabilities"].argmax() for d in data.images[-train.HELD_OUT :]]
    assert np.mean(guesses == data.target[-train.HELD_OUT :]) > 0.97


def test_training_learns_and_writes_what_it_learnt():
    data = load_digits()
    network = train.train(data.images[:500], data.target[:500], epochs=5)
    images = np.stack([train.draw(digit) for digit in data.images[:50]])
    guesses = train.activations(network, images)[-1].argmax(-1).ravel()
    assert np.mean(guesses == data.target[:50]) > 0.5
    runtime = lw.load(train.as_tflite(network), backends=["reference"])
    assert [runtime.run(image[None])["probabilities"].argmax() for image in images] == list(guesses)
