"""The converters, in a file per family. Importing one enters it in `table.CONVERTERS`."""

from lanewise.formats.onnx.converters import elementwise, layout, normalization, recurrent, reduction, rotary

__all__ = ["elementwise", "layout", "normalization", "recurrent", "reduction", "rotary"]
