"""Every table of cases. Run one with `check(case, backend, sizes)`, for each of `SIZES`.

`CASES` are for every back end. `SWEEP_CASES` are too, but take long to compile. `REFERENCE_CASES` have types that
only the reference back end must run.
"""

from tests.operators.case import SIZES, check
from tests.operators.tables import (
    conversion,
    elementwise,
    fusion,
    indexing,
    layers,
    layout,
    logic,
    pooling,
    products,
    quantized,
    reduction,
    regions,
    resizing,
    views,
)

__all__ = ["CASES", "REFERENCE_CASES", "SIZES", "SWEEP_CASES", "check"]

_TABLES = (
    elementwise,
    quantized,
    conversion,
    layers,
    layout,
    logic,
    regions,
    products,
    pooling,
    resizing,
    reduction,
    indexing,
    fusion,
    views,
)

CASES = [case for table in _TABLES for case in table.CASES]
SWEEP_CASES = [case for table in _TABLES for case in getattr(table, "SWEEP_CASES", ())]
REFERENCE_CASES = [case for table in _TABLES for case in getattr(table, "REFERENCE_CASES", ())]
