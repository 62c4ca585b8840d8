import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lanewise as lw
from lanewise import settings
from lanewise.cli import pictures as pictures_module

PIXELS = np.linspace(0, 255, 5 * 6 * 3).astype(np.uint8).reshape(5, 6, 3)
GREY = np.asarray(Image.fromarray(PIXELS).convert("L"))


@pytest.fixture(autouse=True)
def pictures(command):
    Image.fromarray(PIXELS).save("colour.png")
    Image.fromarray(GREY).save("grey.bmp")


@pytest.mark.parametrize(
    ("file", "shape", "expected"),
    [
        ("colour.png", (1, 5, 6, 3), PIXELS[None]),
        ("colour.png", (1, 3, 5, 6), PIXELS.transpose(2, 0, 1)[None]),
        ("colour.png", (5, 6, 3), PIXELS),
        ("colour.png", (3, 5, 6), PIXELS.transpose(2, 0, 1)),
        ("colour.png", (None, None, None, 3), PIXELS[None]),
        ("colour.png", ("batch", 3, "height", "width"), PIXELS.transpose(2, 0, 1)[None]),
        ("colour.png", (1, 5, 6, 4), np.dstack([PIXELS, np.full((5, 6), 255)])[None]),
        ("colour.png", (1, 5, 6, 1), GREY[None, :, :, None]),
        ("colour.png", (1, 1, 5, 6), GREY[None, None]),
        ("colour.png", (None, 5, 6), GREY[None]),
        ("colour.png", (5, 6), GREY),
        ("grey.bmp", (1, 5, 6, 3), np.dstack([GREY] * 3)[None]),
    ],
)
def test_layout_and_colour_follow_the_shape(command, file, shape, expected):
    command.use_copy(shape, "uint8")
    np.testing.assert_array_equal(command.outputs(file)["x_out"], expected.astype(np.uint8), strict=True)


@pytest.mark.parametrize(("shape", "options"), [((1, 4, 9, 3), []), ((1, 5, 6, 3), ["--shape", "1,4,9,3"])])
def test_resizes(command, shape, options):
    command.use_copy(shape, "uint8")
    expected = Image.fromarray(PIXELS).resize((9, 4), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(command.outputs("colour.png", *options)["x_out"][0], expected)


@pytest.mark.parametrize(
    ("dtype", "quantization", "options", "expected"),
    [
        ("float32", None, [], PIXELS / 255),
        ("float32", None, ["--mean", "127.5", "--std", "127.5"], PIXELS / 127.5 - 1),
        ("float32", None, ["--mean", "1,2,3", "--std", "4,5,6"], (PIXELS - np.array([1, 2, 3])) / [4, 5, 6]),
        ("float32", None, ["--std", "1"], PIXELS),
        ("uint8", lw.Quantization(0.3, 7), [], PIXELS),
        ("int8", lw.Quantization(0.3, 7), [], PIXELS - 128.0),
        ("int8", lw.Quantization(0.5, 7), ["--mean", "100", "--std", "2"], np.minimum(PIXELS - 93.0, 127)),
        ("int16", lw.Quantization(1 / 510), [], PIXELS * 2.0),
        ("int32", None, [], PIXELS),
    ],
)
def test_numbers_follow_the_type(command, dtype, quantization, options, expected):
    command.use_copy((5, 6, 3), dtype, quantization)
    actual = command.outputs("colour.png", *options)["x_out"]
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_sixteen_bits_are_scaled(command):
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    command.use_copy((5, 6), "uint8")
    np.testing.assert_array_equal(command.outputs("deep.png")["x_out"], GREY)


def test_exif_rotation_is_applied(command):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save("turned.png", exif=exif)
    command.use_copy((5, 6), "uint8")
    np.testing.assert_array_equal(command.outputs("turned.png")["x_out"], GREY)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 640), [], "not the shape of one picture"),
        ((2, 5, 6, 3), [], "not the shape of one picture"),
        ((1, 5, 6, 7), [], "not the shape of one picture"),
        (None, [], "not the shape of one picture"),
        ((1, 5, 6, 3), ["--shape", "1,9999999,9999999,3"], "more memory"),
        ((1, 5, 6, 1), ["--mean", "1,2,3"], "3 values for 1 channel"),
        ((1, 5, 6, 3), ["--mean", "nan"], "expected a number"),
        ((1, 5, 6, 3), ["--mean", "red"], "expected a number"),
        ((1, 5, 6, 3), ["--std", "0"], "must be positive"),
        ((1, 5, 6, 3), ["--mean", "0.5", "--std", "0.5"], "use --mean 127.5 --std 127.5"),
    ],
)
def test_refusals(command, shape, options, message):
    command.use_copy(shape)
    assert message in command.fails("run", "colour.png", *options)


def test_unreadable_pictures(command):
    command.use_copy((1, 5, 6, 3))
    Path("cut.bmp").write_bytes(Path("grey.bmp").read_bytes()[:-20])
    Path("text.png").write_text("hello")
    assert "cannot be read" in command.fails("run", "cut.bmp")
    assert "not a picture" in command.fails("run", "text.png")
    assert "absent.png" in command.fails("run", "absent.png")
    Image.fromarray(np.full((5, 6), 0.5, np.float32)).save("floats.tif")
    assert "pixels are floats" in command.fails("run", "floats.tif")
    Image.fromarray(np.full((5, 6), 70_000, np.int32)).save("deep.tif")
    assert "beyond 16 bits" in command.fails("run", "deep.tif")


def png(depth, colour_type, row, *chunks):
    """Write a picture of two pixels in a row. Pillow cannot write every depth."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + zlib.compress(b"\0" + bytes.fromhex(row)), b"IEND"]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    Path("x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    "form",
    [
        (8, 6, "00000000 000000ff"),
        (16, 6, "0000000000000000 000000000000ffff"),
        (8, 4, "0000 00ff"),
        (16, 4, "00000000 0000ffff"),
        (8, 3, "00 01", b"PLTE" + bytes(6), b"tRNS\0"),
        (8, 2, "010203 000000", b"tRNS\0\1\0\2\0\3"),
        (16, 2, "123456789abc 000000000000", b"tRNS" + bytes.fromhex("123456789abc")),
        (16, 2, "000000000000 000000000001", b"tRNS" + bytes(6)),
        (1, 0, "80", b"tRNS\0\1"),
        (2, 0, "40", b"tRNS\0\1"),
        (4, 0, "30", b"tRNS\0\3"),
        (8, 0, "07 00", b"tRNS\0\7"),
        (16, 0, "1234 0000", b"tRNS\x12\x34"),
        (16, 0, "0000 0001", b"tRNS\0\0"),
    ],
)
def test_transparency_is_laid_over_white_unless_the_model_takes_alpha(command, form):
    png(*form)
    for channels in (1, 3):
        command.use_copy((1, None, None, channels), "uint8")
        assert command.outputs("x.png")["x_out"][0, 0].tolist() == [[255] * channels, [0] * channels]
    command.use_copy((1, None, None, 4), "uint8")
    assert command.outputs("x.png")["x_out"][0, 0, :, 3].tolist() == [0, 255]


@pytest.mark.parametrize(("mode", "file"), [("RGBA", "x.png"), ("P", "x.png"), ("RGBA", "x.tif")])
def test_partial_transparency_is_blended(command, mode, file):
    command.use_copy((1, 2, 2, 3), "uint8")
    picture = Image.new("RGBA", (2, 2), (5, 105, 230, 102))
    (picture if mode == "RGBA" else picture.quantize()).save(file)
    assert command.outputs(file)["x_out"][0, 0, 0].tolist() == [155, 195, 245]


def test_a_vast_jpeg_is_decoded_smaller_and_what_cannot_fit_is_refused(command, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(pictures_module, "_MOST_DECODED_IN_FULL", 1000)
    monkeypatch.setattr(settings, "memory_bytes", lambda: 4 << 20)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.fromarray(GREY).resize((1200, 1000), Image.Resampling.BILINEAR)
    for file in ("x.jpg", "x.png"):
        upright.rotate(90, expand=True).save(file, exif=exif)
    command.use_copy((5, 6), "uint8")
    np.testing.assert_allclose(command.outputs("x.jpg")["x_out"], upright.resize((6, 5), Image.BILINEAR), atol=1)
    assert "1000 by 1200 pixels needs more memory" in command.fails("run", "x.png")
    assert Image.MAX_IMAGE_PIXELS == 1000
