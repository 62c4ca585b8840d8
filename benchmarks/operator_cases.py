"""The hot operators as ONNX models of one node, at sizes that networks give them, and at any multiple of that work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Noise(NamedTuple):
    """A random tensor: normal floats times `scale`, or integers from 0 up to it."""

    shape: tuple[int, ...]
    is_fed: bool
    dtype: str = "float32"
    scale: float = 1.0
    open_axis: int | None = None
    """The axis whose size the model leaves open."""

    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        if self.dtype == "float32":
            return random.standard_normal(self.shape, np.float32) * np.float32(self.scale)
        return random.integers(0, int(self.scale), self.shape).astype(self.dtype)


def fed(*shape: int, **options: Any) -> Noise:
    return Noise(shape, True, **options)


def stored(*shape: int, **options: Any) -> Noise:
    return Noise(shape, False, **{"scale": 0.05, **options})


class Case(NamedTuple):
    node: str
    """The operator and its attributes, in ONNX's text form."""
    inputs: Callable[[int], Sequence[Any]]
    """For so many times the usual work. Each is `Noise`, a constant, or None if it is left out."""
    outputs: int = 1


def _bytes(*shape: int) -> list[Any]:
    return [fed(*shape, dtype="uint8", scale=256), np.float32(0.02), np.uint8(128)]


def _byte_weights(*shape: int) -> list[Any]:
    """With their quantization and the result's. They have 7 bits, with which ONNX Runtime's sums do not saturate."""
    weights = np.random.default_rng(0).integers(-64, 64, shape, np.int8)
    return [weights, np.float32(0.002), np.int8(0), np.float32(0.1), np.uint8(128)]


def _affine(channels: int) -> list[Noise]:
    return [stored(channels, scale=1.0), stored(channels)]


def _distinct_rows(count: int, among: int) -> NDArray[Any]:
    return np.random.default_rng(0).permutation(among)[:count, None]


def _image(n: int) -> list[Noise]:
    return [fed(1, 64, 56 * n, 56)]


def _tokens(n: int) -> list[Noise]:
    return [fed(128 * n, 768)]


_PADDED = "pads = [1, 1, 1, 1]"
_POOL = f"kernel_shape = [3, 3], strides = [2, 2], {_PADDED}"
_DOUBLED = np.array([1, 1, 2, 2], np.float32)
_HANN = np.hanning(4096).astype(np.float32)

CASES = {
    "matmul": Case("MatMul", lambda n: [*_tokens(n), stored(768, 768)]),
    "matmul-one-row": Case("MatMul", lambda n: [fed(1, 1024), stored(1024, 1024 * n)]),
    "matmul-deep": Case("MatMul", lambda n: [fed(256, 2048 * n), stored(2048 * n, 512)]),
    "matmul-fed": Case("MatMul", lambda n: [fed(64, 768), fed(768, 1024 * n)]),
    "matmul-fed-deep": Case("MatMul", lambda n: [fed(64, 1024 * n), fed(1024 * n, 1024)]),
    "matmul-fed-transposed": Case("Gemm<transB = 1>", lambda n: [fed(64, 384), fed(2000 * n, 384)]),
    "matmul-batched": Case("MatMul", lambda n: [fed(12 * n, 128, 64), fed(12 * n, 64, 128)]),
    "matmul-int8": Case("QLinearMatMul", lambda n: [*_bytes(128 * n, 768), *_byte_weights(768, 768)]),
    "conv-1x1": Case("Conv", lambda n: [fed(1, 256, 28 * n, 28), stored(128, 256, 1, 1)]),
    "conv-3x3": Case(f"Conv<{_PADDED}>", lambda n: [*_image(n), stored(64, 64, 3, 3)]),
    "conv-stem": Case("Conv<strides = [2, 2]>", lambda n: [fed(1, 3, 224 * n, 224), stored(32, 3, 3, 3)]),
    "conv-int8": Case(f"QLinearConv<{_PADDED}>", lambda n: [*_bytes(1, 64, 28 * n, 28), *_byte_weights(64, 64, 3, 3)]),
    "conv-grouped": Case(f"Conv<group = 32, {_PADDED}>", lambda n: [fed(1, 256, 28 * n, 28), stored(256, 8, 3, 3)]),
    "conv-depthwise": Case(f"Conv<group = 64, {_PADDED}>", lambda n: [*_image(n), stored(64, 1, 3, 3)]),
    "conv-1d": Case("Conv<pads = [3, 3]>", lambda n: [fed(1, 64, 2000 * n), stored(64, 64, 7)]),
    "conv-fed": Case(f"Conv<{_PADDED}>", lambda n: [fed(1, 128, 32 * n, 32), fed(128, 128, 3, 3)]),
    "conv-transposed": Case(
        f"ConvTranspose<strides = [2, 2], {_PADDED}>", lambda n: [fed(1, 64, 28 * n, 28), stored(64, 64, 4, 4)]
    ),
    "conv-transposed-1d": Case("ConvTranspose<strides = [8]>", lambda n: [fed(1, 128, 400 * n), stored(128, 64, 16)]),
    "conv-transposed-long": Case(
        "ConvTranspose<strides = [256]>", lambda n: [fed(1, 514, 100 * n), stored(514, 1, 1024)]
    ),
    "conv-transposed-rgb": Case(
        f"ConvTranspose<strides = [2, 2], {_PADDED}>", lambda n: [*_image(n), stored(64, 3, 4, 4)]
    ),
    "conv-transposed-depthwise": Case(
        "ConvTranspose<strides = [2], group = 64>", lambda n: [fed(1, 64, 2000 * n), stored(64, 1, 12)]
    ),
    "max-pool": Case(f"MaxPool<{_POOL}>", _image),
    "max-pool-indices": Case(f"MaxPool<{_POOL}>", _image, outputs=2),
    "average-pool": Case(f"AveragePool<{_POOL}>", _image),
    "global-pool": Case("GlobalAveragePool", _image),
    "layer-norm": Case("LayerNormalization", lambda n: [*_tokens(n), *_affine(768)]),
    "rms-norm": Case("RMSNormalization", lambda n: [*_tokens(n), stored(768)]),
    "group-norm": Case("GroupNormalization<num_groups = 8>", lambda n: [*_image(n), *_affine(64)]),
    "instance-norm": Case("InstanceNormalization", lambda n: [*_image(n), *_affine(64)]),
    "batch-norm": Case("BatchNormalization", lambda n: [*_image(n), *_affine(64), stored(64), np.ones(64, "float32")]),
    "softmax": Case("Softmax", lambda n: [fed(12 * n, 128, 128)]),
    "softmax-long": Case("Softmax", lambda n: [fed(4, 32000 * n)]),
    "attention": Case("Attention", lambda n: [fed(1, 6, 197, 64), *[fed(1, 6, 197 * n, 64)] * 2]),
    "lstm": Case(
        "LSTM<hidden_size = 256>", lambda n: [fed(50 * n, 1, 128), stored(1, 1024, 128), stored(1, 1024, 256)]
    ),
    "gru": Case("GRU<hidden_size = 256>", lambda n: [fed(50 * n, 1, 128), stored(1, 768, 128), stored(1, 768, 256)]),
    "relu": Case("Relu", _image),
    "sigmoid": Case("Sigmoid", _image),
    "tanh": Case("Tanh", _image),
    "gelu": Case("Gelu", _image),
    "add": Case("Add", lambda n: _image(n) * 2),
    "broadcast-channels": Case("Mul", lambda n: [*_image(n), fed(1, 64, 1, 1)]),
    "broadcast-rows": Case("Add", lambda n: [*_tokens(n), fed(768)]),
    "reduce-rows": Case("ReduceMean", lambda n: [*_tokens(n), [1]]),
    "reduce-columns": Case("ReduceSum", lambda n: [*_tokens(n), [0]]),
    "reduce-max": Case("ReduceMax", lambda n: [*_image(n), [1]]),
    "argmax": Case("ArgMax<axis = 1>", lambda n: [fed(4, 32000 * n)]),
    "transpose": Case("Transpose", lambda n: [fed(512 * n, 768)]),
    "transpose-image": Case("Transpose<perm = [0, 2, 3, 1]>", _image),
    "transpose-heads": Case("Transpose<perm = [1, 0, 2]>", lambda n: [fed(128 * n, 12, 64)]),
    "concat": Case("Concat<axis = 1>", lambda n: _image(n) * 2),
    "gather": Case("Gather", lambda n: [stored(8000, 384), fed(256 * n, dtype="int64", scale=8000)]),
    "gather-elements": Case(
        "GatherElements<axis = 1>", lambda n: [*_tokens(n), fed(128 * n, 256, dtype="int64", scale=768)]
    ),
    "scatter": Case("ScatterND", lambda n: [*_tokens(n), _distinct_rows(32 * n, 128 * n), fed(32 * n, 768)]),
    "scatter-elements": Case(
        'ScatterElements<axis = 1, reduction = "add">',
        lambda n: [*_tokens(n), fed(128 * n, 256, dtype="int64", scale=768), fed(128 * n, 256)],
    ),
    "resize-nearest": Case("Resize", lambda n: [fed(1, 64, 28 * n, 28), None, _DOUBLED]),
    "resize-linear": Case('Resize<mode = "linear">', lambda n: [fed(1, 64, 28 * n, 28), None, _DOUBLED]),
    "resize-1d": Case('Resize<mode = "linear">', lambda n: [fed(1, 1, 16000 * n), None, _DOUBLED[:3]]),
    "resize-1d-open": Case(
        'Resize<mode = "linear">', lambda n: [fed(1, 1, 16000 * n, open_axis=2), None, _DOUBLED[:3]]
    ),
    "pad": Case("Pad", lambda n: [*_image(n), [0, 0, 1, 1] * 2]),
    "pad-reflect": Case('Pad<mode = "reflect">', lambda n: [*_image(n), [0, 0, 3, 3] * 2]),
    "top-k": Case("TopK", lambda n: [fed(1, 32000 * n), [50]], outputs=2),
    "sort": Case("TopK", lambda n: [fed(1, 20000 * n), [20000 * n]], outputs=2),
    "sort-rows": Case("TopK", lambda n: [fed(100 * n, 200), [200]], outputs=2),
    "col2im": Case(f"Col2Im<{_PADDED}>", lambda n: [fed(1, 32 * 9, 56 * n * 56), [56 * n, 56], [3, 3]]),
    "col2im-1d": Case("Col2Im<strides = [1, 256]>", lambda n: [fed(1, 1024, 100 * n), [1, 25600 * n + 768], [1, 1024]]),
    "dft": Case("DFT", lambda n: [fed(8 * n, 4096, 2)]),
    "dft-prime": Case("DFT", lambda n: [fed(8 * n, 1009, 2)]),
    "stft": Case("STFT", lambda n: [fed(1, 3072 + 16384 * n, 1), 1024, _HANN]),
    "stft-400": Case("STFT", lambda n: [fed(1, 240 + 16000 * n, 1), 160, None, 400]),
}
