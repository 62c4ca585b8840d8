"""ONNX models, read with neither the `onnx` package nor protobuf."""

from lanewise.formats.onnx.reader import read_onnx

__all__ = ["read_onnx"]
