"""Standard image classifiers at 224 by 224, with seeded weights and batch normalization taken as folded.

Weights are scaled so that activations neither vanish nor blow up, and the networks end in logits. So no engine is
slowed by denormals, and a wrong layer shows in the output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from benchmarks.tflite_writer import Activation, Tensor, Writer

Nonlinearity = Activation | Literal["HARDSWISH"]

_CLASSES = 1000
_GAINS = {"NONE": 1, "RELU": 2, "RELU6": 2, "HARDSWISH": 4}


class Layers:
    """A writer that makes up its own weights. `sparsity` is the share of each 1x1 convolution's that are zero."""

    def __init__(self, sparsity: float = 0) -> None:
        self._sparsity = sparsity
        self.writer = Writer("image", (1, 224, 224, 3))
        self._random = np.random.default_rng(0)

    def conv(self, x: Tensor, channels: int, window: int = 1, stride: int = 1, then: Nonlinearity = "NONE") -> Tensor:
        weights = self._weights((channels, window, window, x.channels), window * window * x.channels, then)
        if window == 1 and self._sparsity:
            weights *= (self._random.random(weights.shape) >= self._sparsity) / math.sqrt(1 - self._sparsity)
        y = self.writer.conv(x, weights, self._bias(channels), stride=stride, activation=_fusable(then))
        return self.writer.hardswish(y) if then == "HARDSWISH" else y

    def depthwise(self, x: Tensor, window: int, stride: int, then: Nonlinearity) -> Tensor:
        weights = self._weights((1, window, window, x.channels), window * window, then)
        y = self.writer.depthwise(x, weights, self._bias(x.channels), stride=stride, activation=_fusable(then))
        return self.writer.hardswish(y) if then == "HARDSWISH" else y

    def squeeze_and_excite(self, x: Tensor) -> Tensor:
        writer, squeezed = self.writer, math.ceil(x.channels / 32) * 8
        gate = self.conv(self.conv(writer.global_mean(x), squeezed, then="RELU"), x.channels)
        gate = writer.add(gate, writer.constant(np.array([3.0])), activation="RELU6")
        return writer.multiply(x, writer.multiply(gate, writer.constant(np.array([1 / 6]))))

    def inverted_residual(
        self, x: Tensor, wide: int, channels: int, window: int, stride: int, then: Nonlinearity, excite: bool = False
    ) -> Tensor:
        y = x if wide == x.channels else self.conv(x, wide, then=then)
        y = self.depthwise(y, window, stride, then)
        y = self.conv(self.squeeze_and_excite(y) if excite else y, channels)
        return self.writer.add(x, y) if y.shape == x.shape else y

    def classifier(self, features: Tensor) -> bytes:
        weights = self._weights((_CLASSES, features.channels), features.channels, "NONE")
        return self.writer.finish("logits", self.writer.dense(features, weights, self._bias(_CLASSES)))

    def _weights(self, shape: tuple[int, ...], fan_in: int, then: Nonlinearity) -> NDArray[Any]:
        return self._random.standard_normal(shape, np.float32) * math.sqrt(_GAINS[then] / fan_in)

    def _bias(self, channels: int) -> NDArray[Any]:
        return self._random.uniform(-0.05, 0.05, channels)


def _fusable(then: Nonlinearity) -> Activation:
    return "NONE" if then == "HARDSWISH" else then


def mobilenet_v1(sparsity: float = 0) -> bytes:
    net = Layers(sparsity)
    x = net.conv(net.writer.input, 32, 3, 2, "RELU6")
    for channels, repeats, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)):
        for block in range(repeats):
            x = net.conv(net.depthwise(x, 3, 1 if block else stride, "RELU6"), channels, then="RELU6")
    return net.classifier(net.writer.global_mean(x))


def mobilenet_v1_sparse() -> bytes:
    return mobilenet_v1(sparsity=0.9)


def mobilenet_v2() -> bytes:
    net = Layers()
    x = net.conv(net.writer.input, 32, 3, 2, "RELU6")
    x = net.inverted_residual(x, 32, 16, 3, 1, "RELU6")
    for channels, repeats, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(repeats):
            x = net.inverted_residual(x, 6 * x.channels, channels, 3, 1 if block else stride, "RELU6")
    return net.classifier(net.writer.global_mean(net.conv(x, 1280, then="RELU6")))


def mobilenet_v3_small() -> bytes:
    net = Layers()
    x = net.conv(net.writer.input, 16, 3, 2, "HARDSWISH")
    x = net.inverted_residual(x, 16, 16, 3, 2, "RELU", excite=True)
    x = net.inverted_residual(x, 72, 24, 3, 2, "RELU")
    x = net.inverted_residual(x, 88, 24, 3, 1, "RELU")
    blocks = (96, 40, 2), (240, 40, 1), (240, 40, 1), (120, 48, 1), (144, 48, 1), (288, 96, 2), *[(576, 96, 1)] * 2
    for wide, channels, stride in blocks:
        x = net.inverted_residual(x, wide, channels, 5, stride, "HARDSWISH", excite=True)
    x = net.writer.global_mean(net.conv(x, 576, then="HARDSWISH"))
    return net.classifier(net.conv(x, 1024, then="HARDSWISH"))


def resnet18() -> bytes:
    net = Layers()
    x = net.writer.max_pool(net.conv(net.writer.input, 64, 7, 2, "RELU"), 3, stride=2)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.channels
        y = net.conv(net.conv(x, channels, 3, stride, "RELU"), channels, 3)
        x = net.writer.add(x if stride == 1 else net.conv(x, channels, 1, stride), y, activation="RELU")
    return net.classifier(net.writer.global_mean(x))


NETWORKS: dict[str, Callable[[], bytes]] = {
    network.__name__: network
    for network in (mobilenet_v1, mobilenet_v1_sparse, mobilenet_v2, mobilenet_v3_small, resnet18)
}


def write_networks(names: Sequence[str], folder: str) -> list[Path]:
    """The files of these networks: all for no names, and none for "none"."""
    paths = [Path(folder, f"{name}.tflite") for name in names or NETWORKS if name != "none"]
    for path in paths:
        path.write_bytes(NETWORKS[path.stem]())
    return paths
