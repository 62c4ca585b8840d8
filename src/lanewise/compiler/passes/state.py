"""Updating variables in place, so that a KV cache costs a run only its new rows.

The variables are a graph's last inputs and its last outputs (see `interface`). One that is appended to, or written by
`write_rows`, gets a *buffer*: a further input, with room after the rows in use, which an output gives back updated.
The runtime passes the same memory for both, unless the buffer has to grow. The variable's own input then only tells the
plan how many rows are in use, and one last output tells the runtime.

A merged decoder decides in a branch whether a cache is appended to, kept or replaced. There the variable's own output
holds a replacement, or else nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.compiler.passes.interface import unused_name
from lanewise.compiler.passes.rewriting import Counterparts, prune, replay
from lanewise.graph.dims import Dim, Size, is_computable, is_fixed, same, select, surely
from lanewise.graph.graph import Graph, Node, Value, add_node, adopt_constant, sizes_of
from lanewise.graph.operation import Operation
from lanewise.graph.patterns import Readers
from lanewise.graph.tensors import TensorType
from lanewise.operators.caches import WriteRows
from lanewise.operators.control_flow import If
from lanewise.operators.layout import Copy
from lanewise.operators.regions import Concat, Slice
from lanewise.operators.sources import Sizes

REPLACED = -1
"""In place of a length: the variable's own output holds its next value."""
_LEAST_SPARE_ROWS = 32


class Update(NamedTuple):
    """How one variable changes. Outputs are numbered from that of the first variable."""

    variable: int
    axis: int | None
    """That of the rows. With None it has no buffer, and is only kept or replaced."""
    buffer: int | None
    log: int | None
    """The first of the two outputs for `caches.undo`, if rows in use may be overwritten."""


class _Write(NamedTuple):
    """A node that gives a cache with new rows, as an operation on the cache."""

    node: Node
    operation: WriteRows


class _Results(NamedTuple):
    """What the new graph gives for a variable."""

    own: Value
    length: Value
    buffer: Value | None = None
    log: Sequence[Value] = ()


def update_in_place(source: Graph, count: int) -> tuple[Graph, tuple[Update, ...]]:
    """The graph for its last `count` inputs and outputs as variables, and those of them that are not simply replaced.

    The buffers follow the inputs. The further results follow the outputs, and last come the updates' lengths.
    """
    if not count:
        return source, ()
    pasts, presents = (list(ends.values())[len(ends) - count :] for ends in (source.inputs, source.outputs))
    readers, writes, forks = Readers(source), dict[Value, _Write](), dict[Value, Value]()
    axes: dict[Value, int | None] = {}
    for past, present in zip(pasts, map(_original, presents), strict=True):
        if write := _write(past, present, readers):
            writes[past], axes[past] = write, write.operation.axis
        elif len(found := _axes_in_branches(past, present)) == 1:
            forks[past], axes[past] = present, found.pop()
    if not axes:
        return source, ()
    wanted = [
        *list(source.outputs.values())[:-count],
        *(y for x, y in zip(pasts, presents, strict=True) if x not in axes),
    ]
    rewriter = _Rewriter(source, {past: axis for past, axis in axes.items() if axis is not None})
    rewriter.add_nodes(writes, forks, wanted)
    return _with_outputs(rewriter, pasts, presents, axes)


def _with_outputs(
    rewriter: _Rewriter, pasts: Sequence[Value], presents: Sequence[Value], axes: Mapping[Value, int | None]
) -> tuple[Graph, tuple[Update, ...]]:
    new, results, updates = rewriter.new, rewriter.results, []
    outputs = [results[x].own if x in axes else new[y] for x, y in zip(pasts, presents, strict=True)]
    for variable, past in enumerate(pasts):
        if past in axes:
            own, _, buffer, log = results[past]
            if buffer and buffer is not own:
                outputs.append(buffer)
            place = None if buffer is None else variable if buffer is own else len(outputs) - 1
            updates.append(Update(variable, axes[past], place, len(outputs) if log else None))
            outputs += log
    outputs.append(_added(new.graph, Concat(0), *(results[past].length for past in axes)))
    users = list(new.source.outputs.items())[: -len(pasts)]
    for name, value in users:
        new.graph.output(name, new[value])
    for value in outputs:
        new.graph.output(unused_name(new.graph, f"state {len(new.graph.outputs)}"), value)
    new.graph._relies_on_sizes = True
    return prune(new.graph), tuple(updates)


class _Rewriter:
    """Builds a graph, or a branch of one, in which some inputs are the first rows of buffers."""

    def __init__(self, source: Graph, axes: Mapping[Value, int]) -> None:
        self.new, self._axes = Counterparts(source), axes
        self.results: dict[Value, _Results] = {}
        self._lengths_only = {past: self.new[past] for past in axes}
        self.buffers = {past: self._buffer(past, axis) for past, axis in axes.items()}
        for past, buffer in self.buffers.items():
            self.new[past] = _first_rows(buffer, axes[past], past.sizes[axes[past]])

    def _buffer(self, past: Value, axis: int) -> Value:
        graph, shape = self.new.graph, list(past.shape)
        shape[axis] = shape[axis] if is_fixed(past.sizes[axis]) else None
        return graph.input(unused_name(graph, f"buffer of {past.name}"), shape, past.dtype, past.quantization)

    def add_nodes(
        self, writes: Mapping[Value, _Write], forks: Mapping[Value, Value], wanted: Collection[Value]
    ) -> None:
        """`forks` has the results of branches that are variables' next values, and `wanted` the other outputs."""
        new, readers = self.new, Readers(self.new.source)
        written = {write.node: past for past, write in writes.items()}
        for node in readers.nodes:
            if node in written:
                self._add_write(written[node], writes[written[node]])
            elif own := {past: result for past, result in forks.items() if result.producer is node}:
                unused = {result for result in own.values() if not _is_used(result, readers, wanted)}
                self._add_branches(node, own, unused)
            elif all(
                value in new or value.constant is not None for value in node.inputs
            ):  # not a copy of an unused one
                new.update(zip(node.outputs, replay(new.graph, node, [new[x] for x in node.inputs]), strict=True))

    def _add_write(self, past: Value, write: _Write) -> None:
        (node, operation), buffer, graph = write, self.buffers[past], self.new.graph
        length, room = operation.length_for(past.sizes), buffer.sizes[operation.axis]
        spare = select(length <= room, room - length, length // 4 + _LEAST_SPARE_ROWS)
        inputs = [buffer, *(self.new[value] for value in node.inputs[1:])]
        buffer, *log = add_node(graph, replace(operation, length=length, spare=spare), inputs, name=node.name).outputs
        self.new[node.outputs[0]] = _first_rows(buffer, operation.axis, length)
        self.results[past] = _Results(buffer, _number(graph, length), buffer, log)

    def _add_branches(self, node: Node, forks: Mapping[Value, Value], unused: Collection[Value]) -> None:
        """Each variable gets further results: a replacement, a length and, if it has one, its buffer."""
        kept = [number for number, result in enumerate(node.outputs) if result not in unused]
        buffers = [self.buffers[past] for past in forks if past in self.buffers]
        then_branch, else_branch = (self._branch(node, graph, forks, kept) for graph in node.attributes.graphs)
        types = [node.attributes.results[number] for number in kept]
        for past in forks:
            types += past.type.with_shape((None,) * len(past.shape)), TensorType("int64", shape=(1,))
            if past in self.buffers:
                types.append(
                    past.type.with_shape([size if is_fixed(size) else None for size in self.buffers[past].sizes])
                )
        operation, old = If(tuple(types), then_branch, else_branch), _symbols_by_result(node)
        symbols = [symbol for number in kept for symbol in old[number]]
        symbols += operation.new_symbols()[len(symbols) :]
        inputs = [
            *(self._lengths_only[x] if x in forks and x in self.buffers else self.new[x] for x in node.inputs),
            *buffers,
        ]
        results = iter(add_node(self.new.graph, operation, inputs, name=node.name, symbols=tuple(symbols)).outputs)
        self.new.update((node.outputs[number], next(results)) for number in kept)
        for past in forks:
            self.results[past] = _Results(next(results), next(results), next(results) if past in self.buffers else None)

    def _branch(self, node: Node, source: Graph, forks: Mapping[Value, Value], kept: Sequence[int]) -> Graph:
        ends = {past: _ends_in_branch(node, source, past, result) for past, result in forks.items()}
        inner = _Rewriter(source, {ends[past][0]: self._axes[past] for past in forks if past in self._axes})
        appends = {past: _append(past, present) for past, present in ends.values()}
        inner.add_nodes({past: write for past, write in appends.items() if write}, {}, ())
        outputs = [inner.new[list(source.outputs.values())[number]] for number in kept]
        for past, present in ends.values():
            outputs += inner._outcome(past, present)
        for number, value in enumerate(outputs):
            inner.new.graph.output(f"output {number}", value)
        return prune(inner.new.graph)

    def _outcome(self, past: Value, present: Value) -> list[Value]:
        """A branch's further results for a variable."""
        graph, buffer, axis = self.new.graph, self.buffers.get(past), self._axes.get(past, 0)
        empty = np.empty((0,) * len(past.shape), past.dtype.numpy)
        nothing = adopt_constant(graph, empty, past.type.with_shape(empty.shape), "nothing")
        if appended := self.results.get(past):
            return [nothing, appended.length, appended.own]
        unchanged = [] if buffer is None else [_added(graph, WriteRows(axis), buffer, _first_rows(buffer, axis, 0))]
        if _keeps(past, present):
            return [nothing, _number(graph, past.sizes[axis] if buffer else 0), *unchanged]
        return [self.new[present], _number(graph, REPLACED), *unchanged]


def may_overwrite(node: Node, readers: Readers) -> bool:
    """Whether a node writes rows of a cache that nothing else reads."""
    return node.op == "write_rows" and readers.only(node.inputs[0]) is node and node.inputs[0] not in node.inputs[1:]


def _write(past: Value, present: Value, readers: Readers) -> _Write | None:
    node = present.producer
    if not (node and may_overwrite(node, readers)):
        return _append(past, present)
    if node.inputs[0] is not past or not same(node.attributes.spare, 0) or node.attributes.logs:
        return None
    axis = node.attributes.axis % len(past.shape)
    length = node.attributes.length_for(sizes_of(past))
    fits = same(length, past.sizes[axis]) if is_fixed(past.sizes[axis]) else surely(length >= past.sizes[axis])
    return _Write(node, replace(node.attributes, axis=axis, logs=True)) if fits else None


def _append(past: Value, present: Value) -> _Write | None:
    node = present.producer
    if not (node and node.op == "concat" and len(node.inputs) == 2 and node.inputs[0] is past and present.sizes):
        return None
    axis = node.attributes.axis % len(past.shape)
    if is_fixed(past.sizes[axis]) or not is_computable(present.sizes[axis]):
        return None
    return _Write(node, WriteRows(axis, past.sizes[axis], present.sizes[axis]))


def _keeps(past: Value, present: Value) -> bool:
    """Optimum's merged decoders give a constant with a batch of 0 for a cache that they read and leave as it is."""
    is_placeholder = present.constant is not None and present.shape[:1] == (0,) and all(present.shape[1:])
    return present is past or (is_placeholder and len(past.shape) == 4 and bool(Readers(past.graph)[past]))


def _axes_in_branches(past: Value, present: Value) -> set[int | None]:
    """Those along which the branches that give `present` append to `past`, or None if they only keep it."""
    node = present.producer
    if not (node and node.op == "if" and len(node.attributes.graphs) == 2 and present.shape):
        return set()
    if node.inputs.count(past) != 1 or node.inputs[0] is past:
        return set()
    ends = [_ends_in_branch(node, graph, past, present) for graph in node.attributes.graphs]
    if any(inner.shape is None for inner, _ in ends):
        return set()
    axes: set[int | None] = {write.operation.axis for pair in ends if (write := _append(*pair))}
    return axes or ({None} if any(_keeps(*pair) for pair in ends) else set())


def _ends_in_branch(node: Node, branch: Graph, past: Value, present: Value) -> tuple[Value, Value]:
    given = list(branch.inputs.values())[node.inputs.index(past) - 1]
    return given, _original(list(branch.outputs.values())[node.outputs.index(present)])


def _symbols_by_result(node: Node) -> list[list[Dim]]:
    shapes = node.attributes.shapes(symbols=node.symbols)
    return [[size for size in shape or () if isinstance(size, Dim)] for shape in shapes]


def _is_used(result: Value, readers: Readers, wanted: Collection[Value]) -> bool:
    """Whether a result of a branch, or one of its sizes, has any use but as a variable's next value."""
    atoms = {size.atom for size in result.sizes if isinstance(size, Dim)}
    sizes_are_used = any(not atoms.isdisjoint(node.attributes.symbols_used) for node in readers.nodes)
    return sizes_are_used or result in wanted or bool(readers[result])


def _original(value: Value) -> Value:
    while value.producer and value.producer.op == "copy":
        value = value.producer.inputs[0]
    return value


def _first_rows(buffer: Value, axis: int, count: Size) -> Value:
    if same(count, buffer.sizes[axis]):
        return _added(buffer.graph, Copy(), buffer)
    return _added(buffer.graph, Slice((None,) * (axis + 1), (*[None] * axis, count), None, True), buffer)


def _number(graph: Graph, size: Size) -> Value:
    return _added(graph, Sizes.of("int64", (size,), (1,)))


def _added(graph: Graph, operation: Operation, *inputs: Value) -> Value:
    return add_node(graph, operation, inputs).outputs[0]
