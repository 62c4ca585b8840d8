"""Finding indices and following them. Both work on bits, and so take every type."""

from __future__ import annotations

import math

from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels.argmax import SHORT_ROW_VECTORS, STRIP_VECTORS, Order, Search, argmax
from lanewise.backends.native.kernels.gather import Slices, gather
from lanewise.backends.native.lowering.base import Lowering
from lanewise.backends.native.steps import Steps
from lanewise.graph.graph import Node
from lanewise.graph.shapes import Varying, as_declared, ceil_divide, derived
from lanewise.simd.types import BY_NAME

_INFINITIES = {"float16": 0x1F << 10, "bfloat16": 0xFF << 7, "float32": 0xFF << 23, "float64": 0x7FF << 52}


class Indexing(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        return ""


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
        order = Order(self.node.op == "argmin", dtype.kind == "u", _INFINITIES.get(dtype))
        tasks = ceil_divide(outer, rows) if inner == 1 else outer * ceil_divide(inner, lanes * STRIP_VECTORS)
        search = Search(order, source, result.pointer, Varying(outer), length, inner, rows)
        steps.add(argmax, search, tasks=tasks, cycles=x.size * 3 / lanes + result.size + tasks * 30)


class GatherND(Indexing):
    def lower(self, steps: Steps, group: Group) -> None:
        x, indices, result = map(steps.tensor, (*self.node.inputs, *self.node.outputs))
        count, depth = math.prod(indices.shape[:-1]), indices.shape[-1]
        elements = derived(math.prod(x.shape[depth:]), depth, *x.shape[depth:])
        steps.add(
            gather,
            Slices(x.raw, indices.pointer, result.raw, steps.table(x.shape[:depth]), depth, elements),
            tasks=count,
            cycles=count * (4 * depth + 4 + elements * x.raw.type.size / 16),
            failure=f"an index is out of range for the shape {as_declared(x.shape)}",
        )
