"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.table import converter, same_rank
from lanewise.operators import indexing, layout, rotary


@converter("RotaryEmbedding", rank=same_rank)
def _rotary_embedding(call: Call) -> Any:
    x, flat, channels = call.input(0), call.rank(0) == 3, call.size(0, -1, fixed=True)
    if flat:
        heads = call.attribute("num_heads", 0)
        if heads < 1 or channels % heads:
            raise ModelFormatError(f"num_heads {heads} must divide the {channels} channels")
        x = layout.reshape(x, (None, None, heads, channels // heads))
    rotated = call.attribute("rotary_embedding_dim", 0) or x.sizes[-1]
    if call.size(1, -1, fixed=True) != rotated // 2:
        raise ModelFormatError(f"{rotated} rotated channels need {rotated // 2} angles, not {call.size(1, -1)}")
    tables = [call.input(1), call.input(2)]
    if call.has(3):
        tables = [indexing.take(table, call.input(3), axis=0) for table in tables]
    cos, sin = (layout.expand_dims(table, -2 if flat else -3) for table in tables)
    y = rotary.rope(x, cos, sin, interleaved=bool(call.attribute("interleaved", 0)))
    return layout.reshape(y, (None, None, channels)) if flat else y
