"""The converters, in a file per family. Importing one enters it in `table.CONVERTERS`."""

from lanewise.formats.onnx.converters import (
    attention,
    constants,
    control_flow,
    einsum,
    elementwise,
    indexing,
    layout,
    normalization,
    products,
    recurrent,
    reduction,
    resampling,
    rotary,
    windows,
)

__all__ = [
    "attention",
    "constants",
    "control_flow",
    "einsum",
    "elementwise",
    "indexing",
    "layout",
    "normalization",
    "products",
    "recurrent",
    "reduction",
    "resampling",
    "rotary",
    "windows",
]
