"""The graph that is quantized: optimized, and with its variables as its last inputs and outputs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lanewise.compiler import passes
from lanewise.compiler.passes.interface import exposed
from lanewise.compiler.passes.rewriting import Counterparts, prune, replay
from lanewise.errors import InvalidParameterError
from lanewise.graph.declared import DeclaredShape
from lanewise.graph.dtypes import Array, as_dtype
from lanewise.graph.graph import Graph, Value, every_node
from lanewise.graph.patterns import live_nodes
from lanewise.operators.bits import BitCast
from lanewise.operators.conversion import convert
from lanewise.operators.custom import Custom
from lanewise.operators.products import Product
from lanewise.operators.recurrent import Recurrence
from lanewise.quantizer.layers import find_layers
from lanewise.runtime.runtime import Runtime

_FOR_FLOATS_ONLY = (
    *("pool_planes", "normalize_planes", "split_wide_groups", "finish_parts", "nest_joins", "widen_upsampling"),
)
"""Passes that arrange a graph for the float kernels. A load of the result runs those that still apply."""


def prepared(source: Graph, *, wide_io: bool = False) -> Graph:
    """The optimized graph to quantize. Its 16-bit floats become float32. `wide_io` says that of the user's inputs and
    outputs too."""
    if not isinstance(source, Graph):
        raise InvalidParameterError(f"expected an lw.Graph, not a {type(source).__name__}; lw.read gives a file's")
    if not source.outputs:
        raise InvalidParameterError("the graph has no outputs; name one with graph.output(name, value)")
    _check_is_float(source)
    graph = passes.optimize(exposed(source, [], {}), _FOR_FLOATS_ONLY)
    if any(value.dtype.is_half for node in every_node(graph.nodes) for value in node.inputs if value.constant is None):
        io_names = [*source.inputs, *source.outputs] if wide_io else []
        graph = passes.optimize(_widened(graph, io_names), _FOR_FLOATS_ONLY)
    if not any(layer.has_weights for layer in find_layers(graph)):
        raise InvalidParameterError(
            "there is nothing to quantize: the model has no convolution, matrix product or recurrent layer "
            "with finite, constant weights and an input of float32, float16 or bfloat16"
        )
    return graph


def _widened(source: Graph, io_names: Collection[str] = ()) -> Graph:
    """A graph that computes in float32. The inputs and outputs keep their types, but for those named in `io_names`."""
    new = Counterparts(Graph())
    for name, old in source.inputs.items():
        dtype = "float32" if name in io_names and old.dtype.is_half else old.dtype
        new[old] = new.graph.input(name, old.shape, dtype, old.quantization)

    @functools.cache
    def typed(old: Value, wide: bool) -> Value:
        dtype = "float32" if wide and old.dtype.is_half else old.dtype
        if new[old].dtype == dtype:
            return new[old]
        if old.constant is not None:
            return new.graph.constant(old.data.astype("float32"), name=old.name)
        converted: Value = convert(new[old], dtype)
        return converted

    for node in live_nodes(source):
        operation = node.attributes.with_graphs(_widened) if node.attributes.graphs else node.attributes
        keeps_types = operation.graphs or isinstance(operation, (BitCast, Custom))
        inputs = [typed(value, not keeps_types) for value in node.inputs]
        if node.op in ("convert", "cast") and node.outputs[0].dtype.is_half:
            operation = replace(operation, dtype=as_dtype("float32"))
        is_idle = node.op in ("convert", "cast") and inputs[0].dtype == operation.dtype == "float32"
        new.update(zip(node.outputs, inputs if is_idle else replay(new.graph, node, inputs, operation), strict=True))
    for name, old in source.outputs.items():
        new.graph.output(name, typed(old, name in io_names))
    new.graph.provenance.relies_on_sizes = source.provenance.relies_on_sizes
    return new.graph


def _check_is_float(source: Graph) -> None:
    """Refuse a model whose weights are quantized already. A quantized input, such as an image, is allowed."""
    for node in every_node(source.nodes):
        has_weights = isinstance(node.attributes, (Product, Recurrence))
        operands = node.inputs[1:] if has_weights else ()
        if any(_is_quantized(value) for value in operands):
            raise InvalidParameterError(f"the model is quantized already, as {node} shows; give the float model")


def _is_quantized(value: Value) -> bool:
    while not value.quantization and value.producer and value.producer.op in ("convert", "transpose", "reshape"):
        value = value.producer.inputs[0]
    return value.quantization is not None


def with_interface_of(source: Graph, graph: Graph) -> Graph:
    """Undo what `prepared` did to the variables, and carry over the metadata."""
    new = Counterparts(Graph())
    result = new.graph
    inputs, outputs = list(graph.inputs.items()), list(graph.outputs.items())
    for name, value in inputs[: len(source.inputs)]:
        new[value] = result.input(name, value.shape, value.dtype, value.quantization)
    for (name, variable), (_, value) in zip(source.variables.items(), inputs[len(source.inputs) :], strict=True):
        new[value] = result.variable(name, variable.initial)
    for node in live_nodes(graph):
        new.update(zip(node.outputs, replay(result, node, [new[value] for value in node.inputs]), strict=True))
    for name, value in outputs[: len(source.outputs)]:
        result.output(name, new[value])
    for variable, (_, value) in zip(result.variables.values(), outputs[len(source.outputs) :], strict=True):
        result.assign(variable.value, new[value])
    result.metadata.update(source.metadata)
    if source.provenance.rebuild or source.provenance.relies_on_sizes or graph.provenance.relies_on_sizes:
        result.provenance.rebuild = _refuse_other_sizes
    return result


def with_input_shapes(source: Graph, shapes: Mapping[str, DeclaredShape | None]) -> Graph:
    """The model for other fixed sizes, as `reshape` would make it."""
    if source.provenance.rebuild:
        return source.provenance.rebuild(shapes)
    plain = exposed(source, [], {})
    return with_interface_of(
        source, prune(plain, {name: shapes.get(name, x.shape) for name, x in plain.inputs.items()})
    )


def _refuse_other_sizes(_: object) -> Graph:
    raise InvalidParameterError(
        "this model was quantized with its fixed sizes worked in, so they cannot change; quantize it for the new ones"
    )


class Observer:
    """Runs a graph natively, and gives some of its tensors."""

    def __init__(self, graph: Graph, tensors: Sequence[Value], threads: int | None) -> None:
        self._runtime, self._own = Runtime(exposed(graph, tensors, {}), threads=threads), len(graph.outputs)

    def run(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The outputs, and the tensors."""
        results = list(self._runtime.run(*arrays).values())
        return results[: self._own], results[self._own :]
