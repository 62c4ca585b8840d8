"""Small PyTorch networks of the common kinds, with random weights, and the input shapes to try them on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, *, norm_first: bool) -> None:
        super().__init__()
        self.norm_first, self.attention = norm_first, Attention(width, heads)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.norm_first:
            x = x + self.attention(self.first(x), mask)
            return x + self.mlp(self.second(x))
        x = self.first(x + self.attention(x, mask))
        return self.second(x + self.mlp(x))


class ViT(nn.Module):
    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, width)), nn.Parameter(torch.randn(1, 197, width))
        self.blocks = nn.Sequential(*(Block(width, 3, norm_first=True) for _ in range(4)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 100)

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.blocks(x)[:, 0])


class Bert(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.words, self.positions, self.norm = nn.Embedding(2000, width), nn.Embedding(512, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, 4, norm_first=False) for _ in range(4))
        self.pooler = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(self.words(tokens) + self.positions(torch.arange(tokens.shape[1])))
        mask = (tokens != 0)[:, None, None, :]
        for block in self.blocks:
            x = block(x, mask)
        return x, torch.tanh(self.pooler(x[:, 0]))


def _stage(inputs: int, outputs: int) -> nn.Module:
    layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs)]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_stage(3, 16), _stage(16, 32), _stage(32, 64)])
        self.grow, self.up = nn.ConvTranspose2d(64, 32, 2, stride=2), nn.ModuleList([_stage(64, 32), _stage(48, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.down[0](image)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        x = self.up[0](torch.cat([self.grow(self.down[2](functional.max_pool2d(middle, 2))), middle], 1))
        x = self.up[1](torch.cat([functional.interpolate(x, scale_factor=2.0, mode="bilinear"), fine], 1))
        return self.head(x).softmax(1)


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.enter, self.leave, half = _conv(inputs, width), _conv(width // 2 * 3, width), width // 2
        self.inner = nn.Sequential(_conv(half, half, 3), _conv(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([a, b, b + self.inner(b)], 1))


class Detector(nn.Module):
    """After YOLO: two scales, and boxes decoded from distributions over 16 distances."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_conv(3, 16, 3, 2), _conv(16, 32, 3, 2), _conv(32, 64, 3, 2), SplitBlock(64, 64))
        self.coarse, self.pooled, self.merge = _conv(64, 64, 3, 2), _conv(192, 128), SplitBlock(192, 64)
        self.heads = nn.ModuleList(nn.Sequential(_conv(n, 64, 3), nn.Conv2d(64, 64 + 20, 1)) for n in (64, 128))

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine(image)
        pyramid = [self.coarse(fine)]
        for _ in range(2):
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pyramid, 1))
        fine = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        return torch.cat([self.decode(self.heads[0](fine), 8), self.decode(self.heads[1](coarse), 16)], 2)

    def decode(self, x: Tensor, stride: int) -> Tensor:
        batch, _, height, width = x.shape
        rows, columns = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        anchors = torch.stack([columns, rows]).reshape(1, 2, -1)
        boxes, classes = x.flatten(2).split([64, 20], 1)
        before, after = (boxes.reshape(batch, 4, 16, -1).softmax(2) * torch.arange(16.0)[:, None]).sum(2).chunk(2, 1)
        return torch.cat([(anchors - before) * stride, (anchors + after) * stride, classes.sigmoid()], 1)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 128, 2, batch_first=True, bidirectional=True), nn.Linear(256, 32)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.lstm(features)[0]).log_softmax(-1)


class AudioFrontEnd(nn.Module):
    """After wav2vec 2.0."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        strided = [layer for size in (3, 3, 3, 2) for layer in (nn.Conv1d(width, width, size, 2), nn.GELU())]
        self.features = nn.Sequential(nn.Conv1d(1, width, 10, 5), nn.GroupNorm(width, width), nn.GELU(), *strided)
        self.norm, self.positions = nn.LayerNorm(width), nn.Conv1d(width, width, 31, padding=15, groups=8)

    def forward(self, samples: Tensor) -> Tensor:
        x = self.norm(self.features(samples[:, None]).transpose(1, 2))
        return x + functional.gelu(self.positions(x.transpose(1, 2))).transpose(1, 2)


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]
    """The first is the exporter's example. An axis varies if they differ in it."""
    takes_tokens: bool = False


MODELS = {
    "vit": Model(ViT, ((2, 3, 224, 224), (1, 3, 224, 224))),
    "bert": Model(Bert, ((2, 37), (1, 128), (1, 9)), takes_tokens=True),
    "unet": Model(UNet, ((2, 3, 64, 48), (1, 3, 128, 128), (1, 3, 20, 36))),
    "yolo": Model(Detector, ((2, 3, 96, 160), (1, 3, 320, 320))),
    "bilstm": Model(Tagger, ((2, 20, 80), (1, 1000, 80), (16, 200, 80))),
    "audio": Model(AudioFrontEnd, ((2, 4001), (1, 48000))),
}
