"""The files that an ONNX model keeps its weights in, for whoever must fetch them before it can be read."""

from __future__ import annotations

from lanewise.formats.importing.errors import blaming_the_file
from lanewise.formats.onnx import schema


def external_files(content: bytes) -> list[str]:
    """The external data files' paths relative to the model's folder, as the model gives them and so unchecked."""
    with blaming_the_file("onnx"):
        arrays = [
            array for tensor in schema.every_tensor(schema.parse_model(memoryview(content))) for array in tensor.arrays
        ]
        names = [schema.string_pairs(array, 13).get("location") for array in arrays if schema.is_external(array)]
    return list(dict.fromkeys(filter(None, names)))
