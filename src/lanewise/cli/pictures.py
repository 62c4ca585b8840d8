"""A picture as a model's input.

The input's shape decides the layout, the colours and the size; its type decides the numbers. Pixels count from 0 to
255 here, whatever the depth of the file.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import lanewise as lw
from lanewise import settings
from lanewise.cli.layouts import readings, rearranged
from lanewise.cli.terminal import shape_text
from lanewise.graph.dtypes import Array
from lanewise.graph.quantization import quantize
from lanewise.graph.shapes import DeclaredShape

_LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW")
"""The first that fits wins."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Normalization:
    """A pixel stands for the real number `(pixel - mean) / std`. Each has one value, or one per channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (255.0,)

    def apply(self, pixels: Array) -> Array:
        channels = pixels.shape[-1]
        for option, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channels):
                raise lw.InvalidParameterError(f"{option} has {len(values)} values for {channels} channel(s)")
        return np.asarray((pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32))


def read_picture(path: Path, type: lw.TensorType, normalization: Normalization | None) -> Array:
    """The picture in the layout and type of an input. Where the height or width varies, the picture's own is kept."""
    layout, sizes = _layout(type.shape)
    pixels = _pixels(path, _MODES[sizes.get("C", 1)], sizes.get("H"), sizes.get("W"))
    return np.ascontiguousarray(rearranged(_encode(pixels, type, normalization)[np.newaxis], "NHWC", layout))


def _layout(shape: DeclaredShape | None) -> tuple[str, dict[str, int]]:
    for layout, sizes in readings(_LAYOUTS, shape):
        has_area = sizes.get("H", 2) > 1 and sizes.get("W", 2) > 1
        if has_area and ("C" not in layout or sizes.get("C") in _MODES):
            return layout, sizes
    raise lw.InvalidParameterError(
        f"{shape_text(shape)} is not the shape of one picture (NHWC or NCHW, with 1, 3 or 4 channels); "
        "give a .npy, or set --shape"
    )


def _pixels(path: Path, mode: str, height: int | None, width: int | None) -> Array:
    """(height, width, channels) bytes."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file:
        try:
            image: Any = ImageOps.exif_transpose(Image.open(file))
            if image.mode == "F":
                raise ValueError("its pixels are floats, whose range it does not state; give a .npy")
            if image.mode in ("I", "I;16", "I;16L", "I;16B"):  # Pillow's own conversion clips these at 255
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
        except UnidentifiedImageError:
            raise lw.InvalidParameterError(
                "the file is not a picture, nor named .npy, .npz, .wav, .csv, .tsv or .txt"
            ) from None
        except Exception as error:  # Pillow's decoders raise nearly anything for a damaged file
            raise lw.InvalidParameterError(f"the picture cannot be read: {error}") from None
    height, width = height or image.height, width or image.width
    if 4 * height * width * len(mode) > settings.memory_bytes() or max(height, width) >= 1 << 31:
        raise lw.OutOfMemoryError(f"a picture of {height} by {width} pixels needs more memory than there is")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(height, width, -1)


def _encode(pixels: Array, type: lw.TensorType, normalization: Normalization | None) -> Array:
    dtype = type.dtype
    if not (dtype.is_float or dtype.is_integer):
        raise lw.InvalidParameterError(f"a picture cannot be given as {dtype}")
    if dtype.is_integer and normalization is None:
        if dtype.bits == 8:
            return (pixels.astype(np.int16) + dtype.limits[0]).astype(dtype.numpy)
        if type.quantization is None:
            return pixels.astype(dtype.numpy)
    real = (normalization or Normalization()).apply(pixels)
    if dtype.is_float:
        return real.astype(dtype.numpy)
    if type.quantization and type.quantization.axis is not None:
        raise lw.UnsupportedError("a picture cannot be quantized per channel; give a .npy")
    return quantize(real, type.quantization or lw.Quantization(1.0), dtype)
