"""Complex inputs and outputs. A graph has each as float32 pairs along a last axis, which is how complex64 is stored."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise.graph.graph import Value
from lanewise.operators.calls import Result
from lanewise.operators.indexing import take
from lanewise.operators.layout import expand_dims
from lanewise.operators.regions import concat


def split_complex(pairs: Value) -> list[Value]:
    """The real and the imaginary part."""
    return [take(pairs, pairs.graph.constant(np.int64(part)), -1) for part in range(2)]


def paired(parts: Sequence[Value]) -> Result:
    return concat([expand_dims(part, -1) for part in parts], -1)
