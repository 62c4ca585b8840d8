"""Train the model that `make example` runs, in plain NumPy: `python -m examples.digits.train`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
from the UCI Machine Learning Repository. Its 8 by 8 images are drawn on 28 by 28 canvases at random sizes and slants,
so the model reads any light digit on a dark ground.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.tflite_writer import Writer

Array = NDArray[Any]

LABELS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE = 28
HELD_OUT = 297
BATCH = 50
LEARNING_RATE = 4e-3


@dataclass
class Convolution:
    """An unpadded convolution with OHWI weights. One whose window covers the image is a dense layer."""

    weights: Array
    bias: Array
    stride: int

    def patches(self, x: Array) -> Array:
        windows = sliding_window_view(x, self.weights.shape[1:3], axis=(1, 2))
        return windows[:, :: self.stride, :: self.stride].transpose(0, 1, 2, 4, 5, 3)

    def forward(self, x: Array) -> Array:
        return np.asarray(np.tensordot(self.patches(x), self.weights, ((3, 4, 5), (1, 2, 3))) + self.bias)

    def backward(self, x: Array, slope: Array) -> tuple[Array, Array, Array]:
        """From the loss's gradient at the output, its gradients at the input, the weights and the bias."""
        by_patch, by_input = np.tensordot(slope, self.weights, 1), np.zeros_like(x)
        height, width = slope.shape[1:3]
        for row, column in np.ndindex(self.weights.shape[1:3]):
            by_input[:, row :: self.stride, column :: self.stride][:, :height, :width] += by_patch[:, :, :, row, column]
        return by_input, np.tensordot(slope, self.patches(x), ((0, 1, 2), (0, 1, 2))), slope.sum((0, 1, 2))


def new_network(random: np.random.Generator) -> list[Convolution]:
    layers, inputs = [], 1
    for outputs, window, stride in ((16, 5, 2), (32, 3, 2), (32, 3, 1), (len(LABELS), 3, 1)):
        weights = random.standard_normal((outputs, window, window, inputs), np.float32)
        layers.append(Convolution(weights * math.sqrt(2 / weights[0].size), np.zeros(outputs, np.float32), stride))
        inputs = outputs
    return layers


def activations(network: list[Convolution], images: Array) -> list[Array]:
    """The input of each layer, and then the logits."""
    values = [images]
    for layer in network[:-1]:
        values.append(np.maximum(layer.forward(values[-1]), 0))
    return [*values, network[-1].forward(values[-1])]


def gradients(network: list[Convolution], images: Array, answers: Array) -> list[Array]:
    """Of the mean cross-entropy, for each layer's weights and bias in turn."""
    *inputs, logits = activations(network, images)
    slope = np.exp(logits - logits.max(-1, keepdims=True))
    slope /= slope.sum(-1, keepdims=True)
    slope[np.arange(len(answers)), 0, 0, answers] -= 1
    slope /= len(answers)
    found: list[Array] = []
    for layer, x in zip(reversed(network), reversed(inputs), strict=True):
        by_input, by_weights, by_bias = layer.backward(x, slope)
        found[:0] = by_weights, by_bias
        slope = by_input * (x > 0)
    return found


def draw(digit: Array, side: int = SIDE, random: np.random.Generator | None = None) -> Array:
    """An 8 by 8 digit on a square canvas, from 0 to 1: centred, or distorted if given random numbers."""
    zoom, slant, shift, threshold = np.full(2, 0.8), np.zeros(2), np.zeros(2), 0.3
    if random:
        zoom = random.uniform(0.65, 1.0) * np.array([random.uniform(0.75, 1.15), 1])
        slant, shift = random.uniform(-1, 1, 2) * (0.4, 0.15), random.uniform(-0.1, 0.1, 2) * side
        threshold = random.uniform(0, 0.6)
    bordered = Image.fromarray(np.pad(digit / 16, 1).astype(np.float32))
    to_digit = np.array([[1, slant[0]], [slant[1], 1]]) * 8 / (side * zoom[:, np.newaxis])
    offset = bordered.width / 2 - to_digit @ (side / 2 + shift)
    matrix = np.column_stack([to_digit, offset]).ravel().tolist()
    canvas = bordered.transform((side, side), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
    return np.atleast_3d(np.clip((np.asarray(canvas) - threshold) / 0.4, 0, 1))


def train(digits: Array, answers: Array, epochs: int) -> list[Convolution]:
    """Adam, with a learning rate that falls along half a cosine."""
    random = np.random.default_rng(0)
    network = new_network(random)
    parameters = [array for layer in network for array in (layer.weights, layer.bias)]
    moments = [np.zeros((2, *array.shape), np.float32) for array in parameters]
    batches = np.concatenate([random.permutation(len(digits)) for _ in range(epochs)]).reshape(-1, BATCH)
    for step, batch in enumerate(batches, 1):
        images = np.stack([draw(digit, random=random) for digit in digits[batch]])
        rate = LEARNING_RATE * (1 + math.cos(math.pi * step / len(batches))) / 2
        slopes = gradients(network, images, answers[batch])
        for parameter, slope, (mean, square) in zip(parameters, slopes, moments, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            parameter -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return network


def as_tflite(network: list[Convolution]) -> bytes:
    writer = Writer("image", (1, SIDE, SIDE, 1))
    x, (*convolutions, last) = writer.input, network
    for layer in convolutions:
        x = writer.conv(x, layer.weights, layer.bias, stride=layer.stride, padding="VALID", activation="RELU")
    logits = writer.dense(x, last.weights.reshape(len(LABELS), -1), last.bias)
    return writer.finish("probabilities", writer.softmax(logits))


@click.command(help=__doc__)
@click.option("--epochs", type=click.IntRange(min=1), default=80, show_default=True)
@click.option("--folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default=Path(__file__).parent)
def main(epochs: int, folder: Path) -> None:
    data = load_digits()
    network = train(data.images[:-HELD_OUT], data.target[:-HELD_OUT], epochs)
    digits, answers = data.images[-HELD_OUT:], data.target[-HELD_OUT:]
    guesses = activations(network, np.stack([draw(digit) for digit in digits]))[-1].argmax(-1).ravel()
    print(f"{np.sum(guesses == answers)} of {HELD_OUT} held-out digits are right")
    (folder / "digits.tflite").write_bytes(as_tflite(network))
    (folder / "labels.txt").write_text("".join(f"{label}\n" for label in LABELS))
    seven = draw(digits[answers == 7][0], side=4 * SIDE)[..., 0]
    Image.fromarray(np.rint(seven * 255).astype(np.uint8)).save(folder / "digit.png")


if __name__ == "__main__":
    main()
