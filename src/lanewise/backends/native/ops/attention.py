"""Attention: a transposition of the keys, and the kernel."""

from __future__ import annotations

import math

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_gather
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.nests import stretching_strides
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.attention import Attending, Heads, attention
from lanewise.backends.native.lowering import Lowering, lowers, number_refusal
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_one, round_up
from lanewise.graph.graph import Node
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.operators import attention as attention_operators

_TILES_PER_BLOCK = 4


@lowers(attention_operators.Attention)
class Attention(Lowering):
    """The channels of a head are baked into the kernel; every other size is an argument."""

    packed = ()

    @classmethod
    def refusal(cls, node: Node) -> str:
        return number_refusal(node.inputs[0])

    def lower(self, steps: Steps, group: Group) -> None:
        q, k, v, *rest, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        mask, lengths = self.attributes.mask_and_lengths(rest)
        batch, heads, queries, _ = map(int, self.attributes.ordered(result.shape))
        key_batch, key_heads, keys, value_channels = map(int, self.attributes.ordered(v.shape))
        channels = int(q.shape[3])
        if not result.size:
            return
        shape = tuple(map(passed, (key_batch, key_heads, channels, keys)))
        strides = stretching_strides if self.attributes.mask_widens else dense_strides
        turned = steps.temporary((math.prod(map(int, shape)) + self.lanes,), k.pointer.type)
        item, head, position, _ = map(passed, self.attributes.ordered(strides(k.shape)))
        add_gather(steps, k.raw, turned.raw, shape, (item, head, 1, position))

        rows, vectors = (6, 4) if self.target.registers >= 32 else (6 if self.target.fma else 4, 2)
        block = rows * _TILES_PER_BLOCK
        own_q, own_v, own_result = (_heads(t, self.attributes.ordered(strides(t.shape))) for t in (q, v, result))
        tree = Attending(
            queries=own_q,
            transposed_keys=_heads(turned, strides(shape)),
            values=own_v,
            mask=_mask(mask, keys) if mask else None,
            lengths=lengths.pointer if lengths else None,
            result=own_result,
            heads=passed(heads),
            heads_per_key=passed(heads // key_heads),
            query_count=passed(queries),
            key_count=passed(keys),
            channels=channels,
            value_channels=value_channels,
            scale=self.attributes.scale_for(channels),
            causal=self.attributes.causal,
            zero_weights=self.attributes.zero_weights,
            block=block,
            tile_rows=rows,
            tile_vectors=vectors,
        )
        steps.add(
            attention,
            tree,
            tasks=batch * heads * ceil_divide(queries, block),
            cycles=batch * heads * queries * (keys * (channels + value_channels + 30) / 2 / self.lanes + 50),
            scratch_bytes=block * (round_up(keys, self.lanes) + channels + 1) * 4,
        )


def _heads(tensor: Tensor, strides: Shape) -> Heads:
    item, head, position = map(passed, strides[:3])
    return Heads(operand_of(tensor, position), item, head)


def _mask(mask: Tensor, keys: int) -> Heads:
    shape = (1,) * (4 - len(mask.shape)) + mask.shape
    heads = _heads(mask, stretching_strides(shape))
    return heads._replace(rows=heads.rows._replace(step=int(shape[3] == keys and not is_one(shape[3]))))
