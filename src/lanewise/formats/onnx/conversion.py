"""From ONNX nodes to ours. Each is converted, is replaced by its body, or waits for a run."""

from __future__ import annotations

import functools
import heapq
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lanewise.errors import Error, ModelFormatError
from lanewise.formats.importing.deferred import NeedsRun
from lanewise.formats.importing.errors import call_converter
from lanewise.formats.importing.registry import Converter
from lanewise.formats.onnx import custom, functions, schema
from lanewise.formats.onnx.call import Call
from lanewise.formats.onnx.deferred import DetachedNode, defer
from lanewise.formats.onnx.marking import marked, on_carriers
from lanewise.formats.onnx.precision import in_float32, moved_to_outputs
from lanewise.formats.onnx.registry import REGISTRY
from lanewise.formats.onnx.scope import Entry, Scope
from lanewise.graph.graph import Graph, Value, node_count, nodes_from

E = TypeVar("E", bound=Entry)


def convert_graph(scope: Scope, graph: schema.Graph) -> list[Entry]:
    """Add a graph's nodes to a scope that has its inputs, and give its outputs."""
    scope.declared = functools.cache(graph.declared)
    scope.moved_to_outputs = functools.cache(functools.partial(moved_to_outputs, graph))
    for name, tensor in graph.initializers.items():
        scope.names.setdefault(name, tensor)
        scope.mark(name, tensor.code)
    with np.errstate(all="ignore"):  # the constants may hold anything
        _convert_nodes(scope, graph.nodes)
    results = [scope.entry(output.name) for output in graph.outputs]
    # From here on the names only label tensors, for `extra_outputs`, and the rounded ones are mostly unused.
    for name in scope.names.keys() - {output.name for output in graph.outputs} if scope.unrounded else ():
        if isinstance(entry := scope.names[name], Value):
            scope.names[name] = scope.unrounded.get(entry, entry)
    return results


def _convert_nodes(scope: Scope, nodes: Sequence[schema.Node]) -> None:
    graph, scope.pending = scope.graph, deque(in_order(nodes))
    while scope.pending:
        node, first = scope.pending.popleft(), node_count(graph)
        try:
            for name, entry in zip(node.outputs, convert_node(Call(scope, marked(scope, node))), strict=True):
                if name and entry is not None:
                    scope.define(name, entry)
        except Error as error:
            raise error.within(str(node)) from None
        if (added := nodes_from(graph, first)) and (label := node.label):
            unnamed = [(at, new) for at, new in enumerate(added) if new.name == f"{new.op}_{first + at}"]
            for at, new in unnamed:
                new.name = label if new is unnamed[-1][1] else f"{label}/{new.op}_{at}"


def in_order(nodes: Sequence[schema.Node]) -> Sequence[schema.Node]:
    """An order in which each node follows those that it reads from, as near to the file's as can be."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    if all(writers.get(name, -1) < index for index, node in enumerate(nodes) for name in node.reads):
        return nodes
    awaited = [{writers[name] for name in node.reads if name in writers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(awaited) if not sources], []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            awaited[reader].remove(index)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        index, seen = next(index for index, sources in enumerate(awaited) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(awaited[index])
        raise ModelFormatError(f"the graph has a cycle: {nodes[index]} depends on its own result")
    return order


def convert_node(call: Call) -> Sequence[Entry | None]:
    node = call.node
    if function := call.scope.library.functions.get((node.domain, node.op_type, node.overload)):
        return _inline(call, function)
    if node.op_type == "Identity" and not node.domain and not isinstance(entry := call.entry(0), Value):
        return _one_per_output(call, [entry])
    if call.opset < 7 and node.attributes.keys() >= {"axis", "broadcast"}:
        call.refuse("broadcasting along an axis, as before opset 7,")
    inputs = [call.scope.names.get(name) for name in node.inputs]
    if any(isinstance(entry, Value) and call.folder.symbolic(entry) is not None for entry in inputs):
        operator = node.domain, node.op_type, call.opset, repr(node.attributes), *map(bool, node.outputs)
        if all(type(value) in (int, float, str, tuple) for value in node.attributes.values()):
            return call.folder.shared(operator, _stored_inputs(call, inputs), lambda: list(_convert_or_defer(call)))
    return _convert_or_defer(call)


def _stored_inputs(call: Call, entries: Sequence[object]) -> list[object]:
    """The entries, with each initializer replaced by its value."""
    return [call.input(index) if isinstance(entry, schema.Tensor) else entry for index, entry in enumerate(entries)]


def converter_of(node: schema.Node) -> Converter:
    built_in = REGISTRY.find(node.op_type, node.domain)
    if built_in and (node.domain, node.op_type) not in REGISTRY.replaceable:
        return built_in
    return custom.converter_of(node) or built_in or _BY_STANDARD_BODY


def _convert_or_defer(call: Call) -> Sequence[Value | None]:
    converter = converter_of(call.node)
    call = on_carriers(converter, call)
    try:
        return results_of(converter, call)
    except NeedsRun as reason:
        return _deferred(converter, call, reason)


def _deferred(converter: Converter, call: Call, reason: NeedsRun) -> list[Value | None]:
    return call_converter(
        in_float32, converter, call, lambda wide: defer(OnnxDeferredNode(wide, reason), wide, converter)
    )


class OnnxDeferredNode(DetachedNode):
    def convert(self, graph: Graph, tensors: Mapping[Any, Value]) -> list[Value]:
        results = results_of(converter_of(self.node), self.call(graph, tensors))
        return [entry for entry in results if entry is not None]


def results_of(converter: Converter, call: Call) -> list[Value | None]:
    return call_converter(in_float32, converter, call, functools.partial(_listed_results, converter))


def _listed_results(converter: Converter, call: Call) -> list[Value | None]:
    def convert() -> Sequence[Any]:
        results = converter.convert(call)
        return results if type(results) in (list, tuple) else [results]

    listed = call.folder.folded(convert)
    return _one_per_output(call, [call.literal(r) if isinstance(r, (np.ndarray, np.generic)) else r for r in listed])


def _one_per_output(call: Call, results: Sequence[E | None]) -> list[E | None]:
    if len(results) == call.output_count == 1 and results[0] is not None and call.node.outputs[0]:
        return list(results)
    padded = [*results, *[None] * call.output_count]
    if absent := [index for index, name in enumerate(call.node.outputs) if name and padded[index] is None]:
        call.refuse(f"output {absent[0]}")
    return [entry if name else None for name, entry in zip(call.node.outputs, padded, strict=False)]


def _inline(call: Call, function: schema.Function) -> list[Entry | None]:
    if call.input_count > len(function.inputs) or any(call.node.outputs[len(function.outputs) :]):
        raise ModelFormatError(f"the function has {len(function.inputs)} inputs and {len(function.outputs)} outputs")
    scope = call.scope.inner(function.opsets)
    for name, given in zip(function.inputs, call.node.inputs, strict=False):
        if given:
            scope.define(name, call.scope.entry(given))
            scope.mark(name, call.scope.small.get(given))
    with scope.conversions.entering(0):  # `inlined_count` has bounded these
        _convert_nodes(scope, functions.instantiate(function, call.node))
    pairs = list(zip(function.outputs, call.node.outputs, strict=False))
    for name, wanted in pairs:
        call.scope.mark(wanted, scope.small.get(name))
    return _one_per_output(call, [scope.entry(name) if wanted else None for name, wanted in pairs])


_BY_STANDARD_BODY = Converter(lambda call: _inline(call, functions.standard_function(call)), floats="stated")
