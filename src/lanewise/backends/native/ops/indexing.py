"""Finding indices and following them. Both work on bits, and so take every type."""

from __future__ import annotations

import math
from collections.abc import Callable

from lanewise.backends.native.arguments import passed
from lanewise.backends.native.buffers import Tensor
from lanewise.backends.native.elementwise.copies import add_copy
from lanewise.backends.native.elementwise.nests import Axis, cut, merged_axes, nest_of, stretching_strides
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.argmax import SHORT_ROW_VECTORS, STRIP_VECTORS, Order, Search, argmax
from lanewise.backends.native.kernels.gather import (
    Elements,
    Lookups,
    Slices,
    Transfer,
    move_elements,
    move_slices,
    take,
)
from lanewise.backends.native.kernels.top_k import ENTRY_BYTES, Ranking, top_k
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide
from lanewise.graph.dtypes import DType
from lanewise.graph.graph import Node
from lanewise.graph.shapes import as_declared, dense_strides
from lanewise.graph.unported import derived
from lanewise.operators import indexing
from lanewise.operators import indexing as indexing_operators
from lanewise.simd.types import BY_NAME

_INFINITIES = {"float16": 0x1F << 10, "bfloat16": 0xFF << 7, "float32": 0xFF << 23, "float64": 0x7FF << 52}
_TASK_CYCLES = 2048
_IN_ORDER = 0
"""The cost of a step that must not be shared among threads, because its updates may meet."""


class Indexing(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        narrow = [indices.dtype for indices in node.inputs[1:2] if indices.dtype.bits < 8]
        return f"kernels do not follow {narrow[0]} indices" if narrow else ""


def _order(dtype: DType, *, least_wins: bool) -> Order:
    return Order(least_wins, dtype.kind == "u", _INFINITIES.get(dtype))


@lowers(indexing_operators.ArgExtreme)
class ArgExtreme(Indexing):
    def lower(self, steps: Steps, group: Group) -> None:
        x, result = steps.tensor(self.node.inputs[0]), steps.tensor(self.node.outputs[0])
        axes, dtype = self.attributes.axes(x.shape), self.node.inputs[0].dtype
        outer, length, inner = map(
            math.prod, (x.shape[: axes.start], x.shape[axes.start : axes.stop], x.shape[axes.stop :])
        )
        source = x.pointer.to(BY_NAME[f"int{dtype.itemsize * 8}"])
        lanes = steps.target.lanes(source.type)
        rows = derived(lanes if length <= lanes * SHORT_ROW_VECTORS else 1, length)
        order = _order(dtype, least_wins=self.node.op == "argmin")
        tasks = ceil_divide(outer, rows) if inner == 1 else outer * ceil_divide(inner, lanes * STRIP_VECTORS)
        search = Search(order, source, result.pointer, passed(outer), length, inner, rows)
        steps.add(argmax, search, tasks=tasks, cycles=x.size * 3 / lanes + result.size + tasks * 30)


@lowers(indexing_operators.TopK)
class TopK(Indexing):
    def lower(self, steps: Steps, group: Group) -> None:
        x, values, indices = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        axis, dtype, count = self.attributes.axis % len(x.shape), self.node.inputs[0].dtype, self.attributes.k
        length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        order = _order(dtype, least_wins=not self.attributes.largest)
        tree = Ranking(order, x.raw, values.raw, indices.pointer, passed(length), passed(inner), passed(count))
        lines = values.size // count if count else 0
        cycles = x.size * 3 + values.size * 30 * int(length).bit_length()
        steps.add(top_k, tree, tasks=lines, cycles=cycles, scratch_bytes=count * ENTRY_BYTES)


def _out_of_range(x: Tensor) -> str:
    return f"an index is out of range for the shape {as_declared(x.shape)}"


@lowers(indexing_operators.Take)
class Take(Indexing):
    def lower(self, steps: Steps, group: Group) -> None:
        x, indices, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        before, length, after = self.attributes.around(x.shape)
        outer, elements = math.prod(before), math.prod(after)
        each = 3 + int(elements) * x.raw.type.size // 16
        blocks = cut(indices.size, ceil_divide(_TASK_CYCLES, each))
        tree = Lookups(x.raw, indices.pointer, result.raw, passed(length), blocks, elements)
        tasks = outer * ceil_divide(indices.size, ceil_divide(_TASK_CYCLES, each))
        steps.add(take, tree, tasks=tasks, cycles=outer * indices.size * each, failure=_out_of_range(x))


@lowers(indexing_operators.TakeAlongAxis, indexing_operators.GatherND)
class Gather(Indexing):
    def lower(self, steps: Steps, group: Group) -> None:
        x, indices, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        _WALKS[type(self.attributes)](steps, self.attributes, x, indices, result, None)


@lowers(indexing_operators.Scatter)
class Scatter(Indexing):
    @classmethod
    def refusal(cls, node: Node) -> str:
        reduction, dtype = node.attributes.reduction, node.inputs[0].dtype
        if reduction is None or dtype == "float32" or (dtype.is_integer and dtype.bits >= 8):
            return super().refusal(node)
        return f"there is no kernel for the reduction {reduction} in {dtype}"

    def lower(self, steps: Steps, group: Group) -> None:
        x, indices, updates, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        add_copy(steps, x.raw, result.raw, [Axis(x.size, (1, 1))])
        gather = self.attributes.gather
        _WALKS[type(gather)](steps, gather, result, indices, updates, self.attributes.reduction or "replace")


def _transfer(indexed: Tensor, dense: Tensor, update: str | None) -> Transfer:
    if update in (None, "replace"):
        return Transfer(indexed.raw, dense.raw, update)
    return Transfer(indexed.pointer, dense.pointer, update)


def _add_slices(
    steps: Steps, gather: indexing.GatherND, x: Tensor, indices: Tensor, dense: Tensor, update: str | None
) -> None:
    shared, depth = gather.batch_dims, indices.shape[-1]
    count, sizes, inner = math.prod(indices.shape[:-1]), x.shape[shared:][:depth], x.shape[shared + depth :]
    elements = derived(math.prod(inner), depth, *inner)
    per_batch = passed(math.prod(indices.shape[shared:-1])) if shared else None
    tree = Slices(_transfer(x, dense, update), indices.pointer, steps.table(sizes), depth, elements, per_batch)
    cycles = _IN_ORDER if update else count * (4 * depth + 4 + elements * x.raw.type.size / 16)
    steps.add(move_slices, tree, tasks=count, cycles=cycles, failure=_out_of_range(x))


def _add_elements(
    steps: Steps, gather: indexing.TakeAlongAxis, x: Tensor, indices: Tensor, dense: Tensor, update: str | None
) -> None:
    if not dense.size:
        return
    axis = gather.axis % len(x.shape)
    within = list(stretching_strides(x.shape))
    stride, within[axis] = within[axis], 0
    axes = merged_axes(dense.shape, [tuple(within), stretching_strides(indices.shape), dense_strides(dense.shape)])
    *outer, rows, columns = [Axis(1, (0, 0, 0))] * (2 - len(axes)) + axes
    block = _TASK_CYCLES // 4
    nest, tasks = nest_of(steps, cut(rows.size, max(block // int(columns.size), 1)), cut(columns.size, block), outer)
    pitches, strides = (tuple(map(passed, along.strides)) for along in (rows, columns))
    transfer, length = _transfer(x, dense, update), passed(x.shape[axis])
    tree = Elements(transfer, indices.pointer, nest, pitches, strides, length, passed(stride))
    steps.add(
        move_elements, tree, tasks=tasks, cycles=_IN_ORDER if update else dense.size * 4, failure=_out_of_range(x)
    )


_WALKS: dict[type, Callable[..., None]] = {indexing.GatherND: _add_slices, indexing.TakeAlongAxis: _add_elements}
