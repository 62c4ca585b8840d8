"""Attention: the one operator where it will do, and spelled out where the scores are capped or wanted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from lanewise.errors import ModelFormatError
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.converters.indexing import within
from lanewise.formats.onnx.converters.layout import clamped
from lanewise.formats.onnx.precision import as_type
from lanewise.formats.onnx.table import converter
from lanewise.graph.dims import Size, is_fixed, same
from lanewise.graph.dtypes import DType
from lanewise.graph.graph import Value
from lanewise.graph.shapes import as_int
from lanewise.operators import attention, conversion, elementwise, layout, logic, products, reduction, regions
from lanewise.operators.calls import Result, apply, supplied

_SWAP_HEADS = (0, 2, 1, 3)


def with_caches(keys: int, values: int) -> Callable[[Call], list[DType]]:
    """The `dtypes` rule of attention whose second and third results extend the KV cache at these inputs."""
    return lambda call: [call.dtype(index if call.has(index) else 0) for index in (0, keys, values, 0)]


def appended(cache: Value, new: Value) -> Result:
    """A KV cache with more positions. It keeps its type, which may be a 16-bit float."""
    return regions.concat([cache, as_type(new, cache.dtype)], 2)


@converter("Attention", dtypes=with_caches(4, 5), keeps=(4, 5))
def _attention(call: Call) -> list[Value | None]:
    flat = call.rank(0) == 3
    q, k, v = (_heads(call, index) for index in range(3))
    queries, keys = (call.size(index, -2) for index in (0, 1))
    offset: Size | Value = 0
    if call.has(4):
        offset, keys = call.size(4, 2), call.size(4, 2) + keys
        k, v = appended(call.input(4), k), appended(call.input(5), v)
    lengths = None
    if call.has(6):
        rule = "nonpad_kv_seqlen must be from 0 to the number of keys"
        lengths = within(call, call.shaped(6, call.size(0, 0)), keys + 1, rule)
        offset = elementwise.subtract(layout.reshape(lengths, (-1, 1, 1, 1)), call.number(queries))
    windows = [as_int(clamped(call.attribute(f"{side}_window_size", -1))) for side in ("left", "right")]
    spelled_out = call.wants(3) or call.attribute("softcap", 0.0) != 0
    causal = bool(call.attribute("is_causal", 0))
    built_in = causal and not spelled_out and not isinstance(offset, Value) and same(offset, 0)

    key = call.arange(0, keys)
    query = layout.expand_dims(call.arange(0, queries), 1)
    query = elementwise.add(query, offset if isinstance(offset, Value) else call.number(offset))
    tests = []
    if (right := 0 if causal and not built_in else windows[1]) >= 0:
        tests.append(logic.less_equal(key, elementwise.add(query, right)))
    if windows[0] >= 0:
        tests.append(logic.less_equal(elementwise.subtract(query, windows[0]), key))
    mask = _mask(call, keys, reduce(logic.logical_and, tests) if tests else None)

    scale, scores = call.attribute("scale", None, kind=float), None
    if spelled_out:
        for index, axis in [(0, 2)] if flat else [(0, 1), (1, 1), (0, 3)]:
            call.fixed_size(index, axis)
        channels = call.fixed_size(0, 2) // q.sizes[1] if flat else q.sizes[3]
        result, scores = spell_out(call, q, k, v, mask, lengths, max(channels, 1) ** -0.5 if scale is None else scale)
    elif flat and not call.has(4):
        tensors = [layout.transpose(x, _SWAP_HEADS) for x in (q, k, v)]
        own = attend(tensors, mask, lengths, scale, causal=built_in, heads_last=True)
        result = layout.transpose(own, _SWAP_HEADS)
    else:
        result = attend([q, k, v], mask, lengths, scale, causal=built_in)
    if flat:
        result = by_position(result)
    return [result, k, v, scores][: call.output_count]


def attend(
    tensors: Sequence[Value],
    mask: Value | None,
    lengths: Value | None,
    scale: float | None,
    *,
    causal: bool = False,
    heads_last: bool = False,
) -> Result:
    """`ops.attention` that reads only the first `lengths` keys and values of each item of the batch."""
    operation = attention.Attention(scale, causal, heads_last, has_lengths=lengths is not None)
    return apply(operation, [*tensors, *supplied(mask, lengths)], {})


def _heads(call: Call, index: int) -> Result:
    """An input as (batch, heads, positions, channels)."""
    if call.rank(index) != 3:
        return call.input(index)
    return by_head(call.input(index), call.attribute("kv_num_heads" if index else "q_num_heads", kind=int))


def by_head(x: Value, heads: int) -> Result:
    """From (batch, positions, channels) to (batch, heads, positions, channels)."""
    channels = x.sizes[2] // heads if is_fixed(x.sizes[2]) else -1  # an empty tensor leaves -1 undecided
    return layout.transpose(layout.reshape(x, (None, None, heads, channels)), _SWAP_HEADS)


def by_position(x: Value) -> Result:
    """Undo `by_head`."""
    channels = x.sizes[1] * x.sizes[3] if x.sizes and is_fixed(x.sizes[1], x.sizes[3]) else -1
    return layout.reshape(layout.transpose(x, _SWAP_HEADS), (None, None, channels))


def _mask(call: Call, keys: Size, allowed: Value | None) -> Value | None:
    """The model's mask, whose last keys may be left out, and the rules on positions, as one bias of the scores."""
    zero, never = (call.literal(number, call.dtype(0)) for number in (0, -math.inf))
    mask = call.optional(3)
    if mask is not None:
        mask = logic.where(mask, zero, never) if mask.dtype == "bool" else conversion.convert(mask, call.dtype(0))
        if not same(call.size(3, -1), keys):
            mask = regions.pad(mask, [0] * (call.rank(3) - 1) + [(0, keys - call.size(3, -1))], value=-math.inf)
    return mask if allowed is None else logic.where(allowed, zero if mask is None else mask, never)


def spell_out(
    call: Call, q: Value, k: Value, v: Value, mask: Value | None, lengths: Value | None, scale: float
) -> tuple[Value, Value]:
    """The result, and the scores at the stage that the model asks for. The counts of heads must be fixed."""
    heads, key_heads = q.sizes[1], k.sizes[1]
    if not key_heads or heads % key_heads:
        raise ModelFormatError(f"{heads} query heads cannot share {key_heads} key heads")

    def repeated(x: Value) -> Result:
        wide = layout.broadcast_to(layout.expand_dims(x, 2), (heads // key_heads, 1, 1))
        return layout.transpose(
            layout.reshape(layout.transpose(wide, (0, 3, 4, 1, 2)), (None, None, None, heads)), (0, 3, 1, 2)
        )

    if lengths is not None:
        used = logic.less(call.arange(0, k.sizes[2]), layout.reshape(lengths, (-1, 1, 1, 1)))
        v = logic.where(layout.transpose(used, (0, 1, 3, 2)), v, call.literal(0, v.dtype))
    k, v = (x if heads == key_heads else repeated(x) for x in (k, v))
    stages = [elementwise.multiply(products.matmul(q, k, transpose_b=True), scale)]
    cap = call.attribute("softcap", 0.0)
    stages.append(elementwise.multiply(elementwise.tanh(elementwise.divide(stages[0], cap)), cap) if cap else stages[0])
    stages.append(stages[1] if mask is None else elementwise.add(stages[1], mask))
    if lengths is not None:
        stages[2] = logic.where(used, stages[2], call.literal(-math.inf, q.dtype))
    unseen = logic.equal(reduction.max(stages[2], -1, keepdims=True), -math.inf)
    stages.append(logic.where(unseen, call.literal(0, call.dtype(0)), reduction.softmax(stages[2])))
    if (mode := call.attribute("qk_matmul_output_mode", 0)) not in range(4):
        call.refuse(f"qk_matmul_output_mode {mode}")
    return products.matmul(stages[3], v), stages[mode]
