"""Attention. Many queries use the `tiled` kernel, after a transposition of the keys, and a few the `streaming` one."""

from __future__ import annotations

import math

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_gather
from lanewise.backends.native.elementwise.groups import operand_of
from lanewise.backends.native.elementwise.nests import stretching_strides
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import Lowering, lowers, number_refusal
from lanewise.backends.native.ops.attention.arguments import BLOCK_ROWS, AttentionArgs, Heads
from lanewise.backends.native.ops.attention.streaming import KEY_CHUNK, streaming_attention
from lanewise.backends.native.ops.attention.tiled import tiled_attention
from lanewise.backends.native.scratch import Scratch
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import Size, ceil_divide, floor_divide, is_one, round_up, same, select
from lanewise.graph.graph import Node
from lanewise.graph.shapes import Shape, dense_strides
from lanewise.operators import attention as attention_operators

_MOST_STREAMED_ROWS = 12
"""With more rows in a group, the tiles' quicker arithmetic pays for transposing the keys."""


@lowers(attention_operators.Attention)
class Attention(Lowering):
    """The channels of a head and the heads of a group are baked into the kernel if they are fixed."""

    @classmethod
    def refusal(cls, node: Node) -> str:
        given = node.attributes
        if given.soft_cap or given.has_offsets or given.window != (None, None) or not same(given.offset, 0):
            return "has no kernel for an offset, a window or a soft cap"
        return number_refusal(node.inputs[0])

    def lower(self, steps: Steps, group: Group) -> None:
        q, k, v, *rest = map(steps.tensor, self.node.inputs)
        result, *weights = map(steps.tensor, self.node.outputs)
        mask, lengths, _ = self.attributes.optional_inputs(rest)
        batch, heads, queries, value_channels = self.attributes.ordered(result.shape)
        _, groups, keys, _ = self.attributes.ordered(v.shape)
        channels, group_size = q.shape[3], floor_divide(heads, groups)
        rows, score_pitch, scratch = queries * group_size, round_up(keys, max(self.lanes, KEY_CHUNK)), Scratch()
        args = AttentionArgs(
            queries=self._heads(q),
            keys=self._heads(k),
            values=self._heads(v),
            mask=_mask(mask) if mask else None,
            mask_step=_mask_step(mask, keys) if mask else 0,
            lengths=lengths.pointer if lengths else None,
            result=self._heads(result),
            weights=_heads(weights[0], dense_strides(weights[0].shape)) if weights else None,
            groups=passed(groups),
            group_size=group_size,
            query_count=passed(queries),
            key_count=passed(keys),
            channels=channels,
            value_channels=value_channels,
            scale=self.attributes.scale_for(channels),
            causal=self.attributes.causal,
            zero_weights=self.attributes.zero_weights,
            reciprocals=scratch.reserve(BLOCK_ROWS),
            scaled_queries=scratch.reserve(BLOCK_ROWS * channels),
            sums=scratch.reserve(BLOCK_ROWS * value_channels),
            scores=scratch.reserve(BLOCK_ROWS * score_pitch),
            score_pitch=passed(score_pitch),
        )
        tasks = select(bool(weights) or value_channels > 0, batch * groups * ceil_divide(rows, BLOCK_ROWS), 0)
        cycles = batch * heads * queries * (keys * (channels + value_channels + 30) // (2 * self.lanes) + 50)
        for streams in steps.choose(rows <= _MOST_STREAMED_ROWS):
            if streams:
                reading = (k.nbytes + v.nbytes) // 8
                steps.add(streaming_attention, args, tasks=tasks, cycles=cycles + reading, scratch_bytes=scratch.nbytes)
            else:
                transposed = args._replace(keys=self._transposed(steps, k, keys))
                steps.add(tiled_attention, transposed, tasks=tasks, cycles=cycles, scratch_bytes=scratch.nbytes)

    def _strides(self, shape: Shape) -> Shape:
        return stretching_strides(shape) if self.attributes.mask_widens else dense_strides(shape)

    def _heads(self, tensor: Tensor) -> Heads:
        return _heads(tensor, self.attributes.ordered(self._strides(tensor.shape)))

    def _transposed(self, steps: Steps, k: Tensor, keys: Size) -> Heads:
        """The keys as (batch, heads, channels, positions), by a step of their own."""
        batch, groups, _, channels = self.attributes.ordered(k.shape)
        item, head, position, _ = self.attributes.ordered(self._strides(k.shape))
        shape = batch, groups, channels, keys
        transposed = steps.temporary((math.prod(shape) + self.lanes,), k.pointer.type)
        add_gather(steps, k.raw, transposed.raw, shape, (item, head, 1, position))
        return _heads(transposed, (*self._strides(shape)[:2], keys))


def _heads(tensor: Tensor, strides: Shape) -> Heads:
    item, head, position = map(passed, strides[:3])
    return Heads(operand_of(tensor, position), item, head)


def _mask(mask: Tensor) -> Heads:
    return _heads(mask, stretching_strides((1,) * (4 - len(mask.shape)) + mask.shape))


def _mask_step(mask: Tensor, keys: Size) -> Size:
    return 0 if not mask.shape or is_one(mask.shape[-1]) else select(mask.shape[-1] == keys, 1, 0)
