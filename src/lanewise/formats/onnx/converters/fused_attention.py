"""ONNX Runtime's attention operators, which its optimizer and its builder of language models write."""

from __future__ import annotations

import math
from functools import reduce

from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.converters.attention import appended, attend, by_head, by_position, spell_out, with_caches
from lanewise.formats.onnx.converters.indexing import not_negative, table_rows
from lanewise.formats.onnx.converters.quantized_products import scaled_product
from lanewise.formats.onnx.converters.windows import permuted
from lanewise.formats.onnx.precision import as_type
from lanewise.formats.onnx.table import MICROSOFT, converter
from lanewise.graph.dims import Size, larger, same
from lanewise.graph.graph import Value
from lanewise.operators import elementwise, indexing, layout, logic, products, regions
from lanewise.operators.assertions import require_size
from lanewise.operators.calls import Result, apply
from lanewise.operators.conversion import cast
from lanewise.operators.elementwise import add, subtract
from lanewise.operators.rotary import rope

_COMMON = "num_heads", "scale", "unidirectional", "mask_filter_value"


def _ask_sizes(call: Call, *indices: int) -> None:
    """They become attributes, by way of other values."""
    for index in filter(call.has, indices):
        call.sizes(index)


def _padding(call: Call, index: int, k: Value, dtype: str) -> Result:
    """A bias of the scores, from a range of keys for each row of the batch, or else a flag for each key."""
    mask, rank = call.input(index), call.rank(index)
    if rank == 1:
        kept = _within_range(call, index, call.arange(0, k.sizes[2]))
    elif rank in (2, 3):
        if call.op_type == "MultiHeadAttention":
            mask = call.shaped(index, *call.sizes(0)[: rank - 1], k.sizes[2])
        kept = logic.greater(layout.expand_dims(mask, (1, 2) if rank == 2 else 1), 0)
    else:
        call.refuse(f"a mask of {rank} dimensions")
    zero, hidden = (call.literal(number, dtype) for number in (0, call.attribute("mask_filter_value", -1e4)))
    return logic.where(kept, zero, hidden)


def _within_range(call: Call, index: int, key: Value) -> Result:
    """A vector has each row's end. In Attention, twice as many entries add each row's start.

    With 3 * batch + 2 entries, those after the ends are of use only to a GPU.
    """
    batch, count, ends = call.size(0, 0), call.size(index, 0), cast(call.input(index), "int64")
    is_self_attention, starts = call.op_type != "MultiHeadAttention", None
    if not same(count, batch):
        forms = [batch, 3 * batch + 2, *[2 * batch] * is_self_attention]
        fits = [logic.equal(call.number(count), call.number(size)) for size in forms]
        ends = call.scope.require(ends, reduce(logic.logical_or, fits), "the mask's length does not fit the batch")
        ends, after = regions.split(regions.pad(ends, [(0, 2 * batch - count)]), (batch,))
        starts = layout.reshape(logic.where(fits[2], after, 0), (batch, 1, 1, 1)) if is_self_attention else None
    ends = not_negative(call, ends, "a length in the mask") if is_self_attention else ends
    kept = logic.less(key, layout.reshape(ends, (batch, 1, 1, 1)))
    return kept if starts is None else logic.logical_and(kept, logic.less_equal(starts, key))


def _attend(call: Call, q: Value, k: Value, v: Value, past: Size, mask: int, bias: int) -> Result:
    """The first `past` keys come before the queries. `mask` and `bias` are the places of those inputs."""
    terms = [*([_padding(call, mask, k, q.dtype)] if call.has(mask) else []), *filter(None, [call.optional(bias)])]
    total, causal = reduce(add, terms) if terms else None, bool(call.attribute("unidirectional", 0))
    queries, keys = q.sizes[2], k.sizes[2]
    if causal and not (same(past, 0) and same(queries, keys)):
        # ONNX Runtime hides nothing from the last query, however many keys there are.
        query = layout.expand_dims(call.arange(past, past + queries), 1)
        is_last = logic.equal(query, call.number(past + queries - 1))
        seen = logic.logical_or(logic.less_equal(call.arange(0, keys), query), is_last)
        total, causal = _hiding(call, seen, total, q.dtype), False
    return by_position(attend([q, k, v], total, None, call.attribute("scale", 0.0) or None, causal=causal))


def _hiding(call: Call, seen: Value, bias: Value | None, dtype: str) -> Result:
    return logic.where(seen, bias or call.literal(0, dtype), call.literal(-math.inf, dtype))


@converter("Attention", domain=MICROSOFT, keeps=(1,))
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
    widths = call.attribute("qkv_hidden_sizes", ()) or (call.fixed_size(1, 1) // 3,) * 3
    parts = regions.split(packed, (widths[0], widths[0] + widths[1]), 2)
    q, k, v = (by_head(part, call.attribute("num_heads", kind=int)) for part in parts)
    if call.has(past):
        k, v = (regions.concat(pair, 2) for pair in zip(regions.unstack(call.input(past)), (k, v), strict=True))
    y = _attend(call, q, k, v, call.size(past, 3) if call.has(past) else 0, mask, bias)
    return [y, regions.stack([k, v])] if call.wants(1) else [y]


@converter("MultiHeadAttention", domain=MICROSOFT, dtypes=with_caches(6, 7), keeps=(6, 7))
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
        return by_head(x, call.attribute("num_heads", kind=int))

    q, k, v = map(operand, range(3))
    if call.has(6):
        k, v = appended(call.input(6), k), appended(call.input(7), v)
    return [_attend(call, q, k, v, call.size(6, 2) if call.has(6) else 0, mask=4, bias=5), k, v]


def _grouped_operands(call: Call) -> list[Value]:
    heads, key_heads = call.attribute("num_heads", kind=int), call.attribute("kv_num_heads", kind=int)
    width = call.fixed_size(0, 2)
    if call.has(1):
        parts = [call.input(index) for index in range(3)]
    else:
        channels = width // (heads + 2 * key_heads)
        parts = regions.split(call.input(0), (heads * channels, (heads + key_heads) * channels), 2)
    return list(map(by_head, parts, (heads, key_heads, key_heads)))


def _given_positions(call: Call, queries: Size, total: Size) -> Result:
    """A first prompt counts on from the very first of them."""
    given = layout.expand_dims(call.input(9), 1)
    counted = add(regions.slice(given, (0, 0, 0), (1, 1, 1)), call.arange(0, queries))
    return logic.where(logic.equal(call.number(total - queries), 0), counted, given)


def _rows_in_use(call: Call, queries: Size, new: Size, past: Size, total: Size) -> tuple[Value, Value]:
    """For each item of the batch: the position of its first query, and the rows of its KV cache in use."""
    count, added, room, stated = map(call.number, (queries, new, past, total))
    lengths = add(layout.reshape(cast(call.input(5), "int64"), (call.size(0, 0),)), 1)
    if not same(new, queries):
        each_or_none = logic.logical_or(logic.equal(added, count), logic.equal(added, 0))
        lengths = call.scope.require(lengths, each_or_none, "needs a new key for each query, or no new keys")
    grows_or_fits = logic.logical_or(logic.equal(stated, add(room, added)), logic.less_equal(stated, room))
    lengths = call.scope.require(
        lengths,
        logic.logical_and(grows_or_fits, logic.greater_equal(stated, elementwise.maximum(count, 1))),
        "total_sequence_length must cover the queries, and be the past and the new length together or fit in the past",
    )
    # A first prompt is padded after its end, so its rows start at 0 whatever their lengths.
    is_prompt = logic.equal(stated, count)
    least, most = logic.where(is_prompt, 1, count), elementwise.maximum(stated, room)
    fits = logic.logical_and(logic.greater_equal(lengths, least), logic.less_equal(lengths, most))
    lengths = call.scope.require(lengths, fits, "seqlens_k + 1 must cover the queries and fit in the KV cache")
    return logic.where(is_prompt, 0, subtract(lengths, count)), lengths


def _updated(call: Call, k: Value, v: Value, kept: Value, length: Size) -> list[Value]:
    """Both KV caches with `length` rows: so many `kept` of each item's own, then the new ones, then zeros."""
    (batch, heads, new, _), past = k.sizes, call.size(3, 2)
    row = layout.expand_dims(call.arange(0, length), 1)
    later = elementwise.minimum(add(subtract(row, kept), call.number(past)), call.number(past + new))
    rows = layout.broadcast_to(logic.where(logic.less(row, kept), row, later), (batch, heads, 1, 1))

    def gathered(cache: Value, added: Value) -> Result:
        zeros = layout.broadcast_to(call.literal(0, cache.dtype), (batch, heads, 1, added.sizes[3]))
        every = regions.concat([cache, as_type(added, cache.dtype), zeros], 2)
        return apply(indexing.GatherND(batch_dims=2), [every, rows], {})

    rule = "there must be a value for each key"
    values = require_size(call.input(4), 2, past, past, rule), require_size(v, 2, new, new, rule)
    return [gathered(call.input(3), k), gathered(*values)]


@converter("GroupQueryAttention", domain=MICROSOFT, dtypes=with_caches(3, 4), keeps=(3, 4, 7, 8))
def _group_query_attention(call: Call) -> list[Value]:
    """The cache grows to the total length if it is shorter, and each row's new keys end where its own length says.

    The rows after those are not read, and are zeros in the result. A layer that shares another's cache has no new keys.
    """
    call.allow(
        11,
        *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "smooth_softmax"),
        *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    )
    if call.attribute("smooth_softmax", 0) == 1 or not call.attribute("causal", 1):
        call.refuse("a smooth softmax, or attention that is not causal,")
    _ask_sizes(call, *range(11))
    (q, k, v), queries, total = _grouped_operands(call), call.size(0, 1), call.integer(6)
    new, past = k.sizes[2], call.size(3, 2) if call.has(3) else 0
    before, lengths = _rows_in_use(call, queries, new, past, total)
    first = layout.reshape(before, (-1, 1, 1, 1))
    places = add(first, layout.expand_dims(call.arange(0, queries), 1))
    if call.attribute("do_rotary", 0):
        positions = _given_positions(call, queries, total) if call.has(9) else layout.squeeze(places, 3)
        cos, sin = (table_rows(call, index, positions) for index in (7, 8))
        interleaved = bool(call.attribute("rotary_interleaved", 0))
        q = rope(q, cos, sin, interleaved=interleaved)
        if not same(new, queries):
            cos, sin = (regions.slice(table, [None] * 3, [None, None, new]) for table in (cos, sin))
        k = rope(k, cos, sin, interleaved=interleaved)
    keys = larger(total, past) if call.has(3) else new
    if call.has(3):
        k, v = _updated(call, k, v, add(first, call.number(queries - new)), keys)
    seen = logic.less_equal(call.arange(0, keys), places)
    if (window := call.attribute("local_window_size", -1)) >= 0:
        seen = logic.logical_and(seen, logic.greater(call.arange(0, keys), subtract(places, window)))
    bias = regions.pad(call.input(10), [0, 0, 0, (0, keys - call.size(10, 3))]) if call.has(10) else None
    mask, scale = _hiding(call, seen, bias, q.dtype), call.attribute("scale", 0.0) or q.shape[3] ** -0.5
    if call.attribute("softcap", 0.0):
        y = spell_out(call, q, k, v, mask, lengths, scale)[0]
    else:
        y = attend([q, k, v], mask, lengths, scale)
    return [by_position(y), k, v]
