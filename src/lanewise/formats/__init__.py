"""Model files. Nothing outside this package knows a file format."""

from __future__ import annotations

import os
import stat

from lanewise.errors import Error, InvalidParameterError, ModelFormatError, OutOfMemoryError
from lanewise.formats.detection import describe, is_onnx, is_tflite
from lanewise.graph.graph import Graph

__all__ = ["read_model"]


def read_model(model: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Graph:
    """The graph of a model, given its path or its bytes.

    Constants are views of one immutable copy of the content, so no later change to the file or buffer reaches them.
    """
    if isinstance(model, (bytes, bytearray, memoryview)):
        return _parse(bytes(model), None)
    if not isinstance(model, (str, os.PathLike)):
        raise InvalidParameterError(f"a model is given as a path or as bytes, not as a {type(model).__name__}")
    try:
        return _parse(_read_file(model), os.path.dirname(os.path.abspath(os.fsdecode(model))))
    except Error as error:
        raise error.within(os.fsdecode(model) or '""') from None


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode) or stat.S_ISFIFO(mode):
            with open(path, "rb") as file:
                return file.read()
    except (OSError, ValueError) as error:
        raise InvalidParameterError(f"cannot read the file: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise OutOfMemoryError("the file does not fit in memory") from None
    raise _not_a_model("a directory" if stat.S_ISDIR(mode) else "a device or socket")


def _parse(content: bytes, folder: str | None) -> Graph:
    if is_tflite(content):
        from lanewise.formats.tflite import read_tflite

        return read_tflite(content)
    if is_onnx(content):
        from lanewise.formats.onnx import read_onnx

        return read_onnx(content, folder)
    raise _not_a_model(describe(content))


def _not_a_model(description: str) -> ModelFormatError:
    return ModelFormatError(f"not a TFLite or ONNX model, but {description}")
