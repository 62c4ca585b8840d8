"""ONNX models, read with neither the `onnx` package nor protobuf."""
