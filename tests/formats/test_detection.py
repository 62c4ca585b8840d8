"""What is not a model gets a message that says what it is."""

import gzip
import io
import os
import pickle
import zipfile

import pytest

import lanewise as lw


def archive(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr(member, "content")
    return file.getvalue()


FILES = {
    "an empty file": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\n\n<!DOCTYPE html>\n<html></html>",
    "zip archive": archive("model.tflite"),
    "MediaPipe task": b"\0\0" + archive("model.tflite"),
    "ONNX Runtime's own": b"\x14\0\0\0ORTM",
    "PyTorch checkpoint": archive("archive/data.pkl"),
    "gzip archive": gzip.compress(b"content"),
    "pickle": pickle.dumps({}),
    "picture": b"\x89PNG\r\n\x1a\n",
    "text file": b"404: Not Found\n",
    "unknown kind": bytes(100),
}


@pytest.mark.parametrize("kind", FILES)
def test_other_files(kind, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(FILES[kind])
    with pytest.raises(lw.ModelFormatError, match=rf"model\.tflite: not a TFLite or ONNX model, but .*{kind}"):
        lw.read(path)


def test_onnx_is_recognized():
    with pytest.raises(lw.ModelFormatError, match="the ONNX file has no graph"):
        lw.read(b"\x08\x07\x12\x07pytorch")


def test_directory(tmp_path):
    with pytest.raises(lw.ModelFormatError, match="a directory"):
        lw.read(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs a device file")
def test_device():
    with pytest.raises(lw.ModelFormatError, match="a device"):
        lw.read(os.devnull)


@pytest.mark.parametrize("name", ["missing.tflite", "nul\0.tflite"])
def test_unreadable_path(tmp_path, name):
    with pytest.raises(lw.InvalidParameterError, match=r"\.tflite: cannot read the file"):
        lw.read(tmp_path / name)


@pytest.mark.parametrize("model", [None, 0, io.BytesIO()])
def test_neither_path_nor_bytes(model):
    with pytest.raises(lw.InvalidParameterError, match="a path or as bytes"):
        lw.read(model)
