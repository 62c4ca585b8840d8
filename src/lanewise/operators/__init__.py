"""Each operator's function, attributes, shape rule and NumPy meaning, in a file per family."""

from lanewise.operators import (
    attention,
    conversion,
    elementwise,
    indexing,
    layout,
    logic,
    normalization,
    pooling,
    products,
    recurrent,
    reduction,
    regions,
    resizing,
    rotary,
    scans,
    selection,
)

__all__ = [
    "attention",
    "conversion",
    "elementwise",
    "indexing",
    "layout",
    "logic",
    "normalization",
    "pooling",
    "products",
    "recurrent",
    "reduction",
    "regions",
    "resizing",
    "rotary",
    "scans",
    "selection",
]
