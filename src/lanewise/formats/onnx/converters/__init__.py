"""The converters, in a file per family. Importing one enters it in `table.CONVERTERS`."""

from lanewise.formats.onnx.converters import layout

__all__ = ["layout"]
