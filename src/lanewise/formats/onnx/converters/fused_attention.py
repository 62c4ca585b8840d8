"""ONNX Runtime's attention operators, which its optimizer and its builder of language models write."""

from __future__ import annotations

import math
from functools import reduce

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.converters.attention import by_head, by_position, spell_out
from lanewise.formats.onnx.converters.quantized_products import scaled_product
from lanewise.formats.onnx.converters.windows import permuted
from lanewise.formats.onnx.table import MICROSOFT, converter
from lanewise.graph.graph import Value
from lanewise.graph.shapes import larger
from lanewise.graph.symbols import same
from lanewise.operators import elementwise, indexing, layout, logic, products, regions
from lanewise.operators.attention import attention
from lanewise.operators.calls import Result, apply
from lanewise.operators.conversion import cast
from lanewise.operators.elementwise import add, subtract
from lanewise.operators.rotary import rope

_COMMON = "num_heads", "scale", "unidirectional", "mask_filter_value"


def _ask_sizes(call: Call, *indices: int) -> None:
    """They become attributes, by way of other values."""
    for index in filter(call.has, indices):
        call.sizes(index)


def _padding(call: Call, index: int, k: Value) -> Result:
    """A bias of the scores, from a count of keys for each row of the batch, or else a flag for each key."""
    mask, rank = call.input(index), call.rank(index)
    if rank == 1:
        counts = layout.reshape(cast(mask, "int64"), (call.size(0, 0), 1, 1, 1))
        kept = logic.less(call.arange(0, k.sizes[2]), counts)
    elif rank in (2, 3):
        kept = logic.greater(layout.expand_dims(mask, (1, 2) if rank == 2 else 1), 0)
    else:
        call.refuse(f"a mask of {rank} dimensions")
    zero, hidden = (call.literal(number, k.dtype) for number in (0, call.attribute("mask_filter_value", -1e4)))
    return logic.where(kept, zero, hidden)


def _attend(call: Call, q: Value, k: Value, v: Value, past: int, mask: int, bias: int) -> Result:
    """The first `past` keys come before the queries. `mask` and `bias` are the places of those inputs."""
    terms = [*([_padding(call, mask, k)] if call.has(mask) else []), *filter(None, [call.optional(bias)])]
    total, causal = reduce(add, terms) if terms else None, bool(call.attribute("unidirectional", 0))
    if causal and not same(past, 0):
        seen = logic.less_equal(call.arange(0, k.sizes[2]), layout.expand_dims(call.arange(past, past + q.sizes[2]), 1))
        total, causal = _hiding(call, seen, total, q.dtype), False
    return by_position(attention(q, k, v, total, scale=call.attribute("scale", 0.0) or None, causal=causal))


def _hiding(call: Call, seen: Value, bias: Value | None, dtype: str) -> Result:
    return logic.where(seen, bias or call.literal(0, dtype), call.literal(-math.inf, dtype))


@converter("Attention", domain=MICROSOFT)
def _projecting_attention(call: Call) -> list[Value]:
    call.allow(6, *_COMMON, "qkv_hidden_sizes")
    _ask_sizes(call, 0, 4)
    bias = call.weights(2) if call.has(2) else None
    packed = products.fully_connected(call.input(0), permuted(call.weights(1), (1, 0)), bias)
    return _self_attention(call, packed, mask=3, past=4, bias=5)


@converter("QAttention", domain=MICROSOFT, dtypes=lambda call: [call.dtype(3)] * 2)
def _quantized_attention(call: Call) -> list[Value]:
    call.allow(9, *_COMMON)
    _ask_sizes(call, 0, 8)
    packed = scaled_product(call, zero_points=(6, 7), scales=(3, 4), bias=2)
    return _self_attention(call, packed, mask=5, past=8, bias=9)


def _self_attention(call: Call, packed: Value, *, mask: int, past: int, bias: int) -> list[Value]:
    """`packed` has the queries, keys and values side by side. The others are places of inputs."""
    widths = call.attribute("qkv_hidden_sizes", ()) or (call.size(1, 1, fixed=True) // 3,) * 3
    parts = regions.split(packed, (widths[0], widths[0] + widths[1]), 2)
    q, k, v = (by_head(part, call.attribute("num_heads")) for part in parts)
    if call.has(past):
        k, v = (regions.concat(pair, 2) for pair in zip(regions.unstack(call.input(past)), (k, v), strict=True))
    y = _attend(call, q, k, v, call.size(past, 3) if call.has(past) else 0, mask, bias)
    return [y, regions.stack([k, v])] if call.wants(1) else [y]


@converter("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: Call) -> list[Value]:
    call.allow(8, *_COMMON)
    _ask_sizes(call, 0, 1, 2, 6)
    if call.rank(0) != 3 or not call.has(2):
        call.refuse("packing queries, keys and values together")
    width = call.size(0, 2)
    biases = regions.split(call.input(3), (width, 2 * width)) if call.has(3) else ()

    def operand(index: int) -> Result:
        """Keys and values that have their heads already have their bias too."""
        if call.rank(index) == 4:
            return call.input(index)
        x = add(call.input(index), biases[index]) if biases else call.input(index)
        return by_head(x, call.attribute("num_heads"))

    q, k, v = map(operand, range(3))
    if call.has(6):
        k, v = regions.concat([call.input(6), k], 2), regions.concat([call.input(7), v], 2)
    return [_attend(call, q, k, v, call.size(6, 2) if call.has(6) else 0, mask=4, bias=5), k, v]


def _grouped_operands(call: Call) -> list[Value]:
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    width = call.size(0, 2, fixed=True)
    if call.has(1):
        parts = [call.input(index) for index in range(3)]
    else:
        channels = width // (heads + 2 * key_heads)
        parts = regions.split(call.input(0), (heads * channels, (heads + key_heads) * channels), 2)
    return list(map(by_head, parts, (heads, key_heads, key_heads)))


def _given_positions(call: Call, queries: int, total: int) -> Result:
    """A first prompt counts on from the very first of them."""
    given = layout.expand_dims(call.input(9), 1)
    counted = add(regions.slice(given, (0, 0, 0), (1, 1, 1)), call.arange(0, queries))
    return logic.where(logic.equal(call.number(total - queries), 0), counted, given)


@converter("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(call: Call) -> list[Value]:
    """The cache grows to the total length if it is shorter, and each row's new keys end where its own length says."""
    call.allow(
        11,
        *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "smooth_softmax"),
        *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    )
    if call.attribute("smooth_softmax", 0) == 1 or not call.attribute("causal", 1):
        call.refuse("a smooth softmax, or attention that is not causal,")
    _ask_sizes(call, 0, 1, 2, 3, 4, 10)
    (q, k, v), (batch, queries, _), (total,) = _grouped_operands(call), call.sizes(0), call.integers(6)
    if k.sizes[2] != queries:
        raise ModelFormatError(f"needs a new key for each of {queries} queries, not {k.sizes[2]}")
    last = layout.reshape(cast(call.input(5), "int64"), (batch, 1, 1, 1))
    # A first prompt is padded after its end, so its rows start at 0 whatever their lengths.
    first = elementwise.maximum(subtract(last, call.number(queries - 1)), 0)
    steps = layout.expand_dims(call.arange(0, queries), 1)
    places = add(first, steps)
    if call.attribute("do_rotary", 0):
        positions = _given_positions(call, queries, total) if call.has(9) else layout.squeeze(places, 3)
        cos, sin = (indexing.take(call.input(index), positions, 0) for index in (7, 8))
        q, k = (rope(x, cos, sin, interleaved=bool(call.attribute("rotary_interleaved", 0))) for x in (q, k))
    keys = larger(total, call.size(3, 2)) if call.has(3) else queries

    def cached(index: int, new: Value) -> Result:
        room = regions.pad(call.input(index), [0, 0, (0, keys - call.size(index, 2)), 0])
        return apply(indexing.Scatter(indexing.TakeAlongAxis(2)), [room, places, new], {})

    k, v = (cached(3, k), cached(4, v)) if call.has(3) else (k, v)
    seen = logic.less_equal(call.arange(0, keys), elementwise.minimum(places, last))
    if (window := call.attribute("local_window_size", -1)) >= 0:
        seen = logic.logical_and(seen, logic.greater(call.arange(0, keys), subtract(places, window)))
    bias = regions.pad(call.input(10), [0, 0, 0, (0, keys - call.size(10, 3))]) if call.has(10) else None
    mask, scale = _hiding(call, seen, bias, q.dtype), call.attribute("scale", 0.0) or q.sizes[3] ** -0.5
    y = (
        spell_out(call, q, k, v, mask, scale)[0]
        if call.attribute("softcap", 0.0)
        else attention(q, k, v, mask, scale=scale)
    )
    return [by_position(y), k, v]
