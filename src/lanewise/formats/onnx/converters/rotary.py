"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.table import MICROSOFT, converter, same_rank
from lanewise.graph.graph import Value
from lanewise.operators import elementwise, indexing, layout, rotary


@converter("RotaryEmbedding", rank=same_rank)
def _rotary_embedding(call: Call) -> Any:
    tables = [call.input(1), call.input(2)]
    if call.has(3):
        tables = [indexing.take(table, call.input(3), axis=0) for table in tables]
    return _rotated(call, tables, call.size(1, -1, fixed=True), call.attribute("num_heads", 0))


@converter("RotaryEmbedding", domain=MICROSOFT, rank=same_rank)
def _with_positions_first(call: Call) -> Any:
    """A lone position is that of the first token. By default, a head has as many channels as the tables rotate."""
    call.allow(4, "num_heads", "rotary_embedding_dim", "interleaved", "scale")
    positions, angles = call.input(1), call.size(2, -1, fixed=True)
    if call.rank(1) < 2:
        positions = elementwise.add(layout.reshape(positions, (1, 1)), call.arange(0, call.size(0, -2)))
    tables = [indexing.take(call.input(index), positions, axis=0) for index in (2, 3)]
    heads = call.attribute("num_heads", 0) or call.size(0, -1, fixed=True) // (2 * angles)
    return _rotated(call, tables, angles, heads)


def _rotated(call: Call, tables: list[Value], angles: int, heads: int) -> Any:
    x, flat, channels = call.input(0), call.rank(0) == 3, call.size(0, -1, fixed=True)
    if flat:
        if heads < 1 or channels % heads:
            raise ModelFormatError(f"num_heads {heads} must divide the {channels} channels")
        x = layout.reshape(x, (None, None, heads, channels // heads))
    rotated = call.attribute("rotary_embedding_dim", 0) or x.sizes[-1]
    if angles != rotated // 2:
        raise ModelFormatError(f"{rotated} rotated channels need {rotated // 2} angles, not {angles}")
    cos, sin = (layout.expand_dims(table, -2 if flat else -3) for table in tables)
    y = rotary.rope(x, cos, sin, interleaved=bool(call.attribute("interleaved", 0)))
    return layout.reshape(y, (None, None, channels)) if flat else y
