"""`lanewise info`: a model's inputs and outputs, and what its optimized graph holds."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click

import lanewise as lw
from lanewise.cli import options
from lanewise.cli.drawing import draw_graph
from lanewise.cli.feeds import whole_shapes
from lanewise.cli.terminal import say, say_json, say_table, shape_text
from lanewise.graph.declared import is_complete
from lanewise.graph.graph import Node
from lanewise.graph.operation import Movement
from lanewise.runtime import inspection
from lanewise.runtime.ports import PortType
from lanewise.runtime.profile import count_flops


class _Contents(NamedTuple):
    """What the optimized graph holds, with its subgraphs."""

    operators: Counter[tuple[str, str, tuple[str, ...]]]
    """The number of nodes for each operator, back end and refusals of other back ends."""
    subgraphs: int
    subgraph_nodes: int
    weights: int
    flops: int
    uncounted_nodes: int
    """The number of nodes that `flops` leaves out, as their sizes are not known."""


@click.command()
@options.model_options(threads=False)
@click.option(
    "--graph", type=options.output_path(".svg", ".png", ".dot"), help="Draw the optimized graph: .svg, .png or .dot."
)
@options.json_option
def info(model: options.Model, graph: Path | None, as_json: bool) -> None:
    """Show a model's inputs, outputs, operators, weights and work.

    Operators are counted after optimization, also inside branches and loops. Each is listed with the back end that runs
    it, and the reasons of any that refused it.
    """
    with warnings.catch_warnings(action="ignore", category=lw.FallbackWarning):
        runtime = model.load()
        if model.shapes:
            runtime.reshape(whole_shapes(options.input_types(runtime.inputs, model.shapes)))
        contents = _count_contents(runtime)
        if graph:
            draw_graph(runtime, graph)
    if as_json:
        say_json(_json_document(runtime, contents))
        return
    if signatures := runtime.metadata.get("signatures"):
        say(f"Signatures: {signatures}")
    _say_tensors("Inputs", runtime.inputs)
    _say_tensors("Outputs", runtime.outputs)
    _say_contents(contents)
    if not all(is_complete(type.shape) for type in runtime.inputs.values()):
        say("A size shown as ? or by name varies; --shape gives the outputs and the work for sizes of your choice.")


def _count_contents(runtime: lw.Runtime) -> _Contents:
    placements, shapes = inspection.every_placement(runtime), inspection.tensor_shapes(runtime)
    nodes = [placement.node for placement in placements]
    constants = [value.constant for node in nodes for value in node.inputs if value.constant is not None]
    distinct = {id(data): data for data in constants}  # subgraphs have their own values for the same weights
    flops = [_flops_if_known(node, shapes) for node in nodes if not node.attributes.graphs]
    return _Contents(
        operators=Counter((node.op, backend.name, refusals) for node, backend, refusals in placements),
        subgraphs=sum(len(node.attributes.graphs) for node in nodes),
        subgraph_nodes=len(nodes) - len(runtime.placements),
        weights=sum(data.size for data in distinct.values()),
        flops=sum(filter(None, flops)),
        uncounted_nodes=flops.count(None),
    )


def _flops_if_known(node: Node, shapes: inspection.TensorShapes) -> int | None:
    if isinstance(node.attributes, Movement):
        return 0
    values = {*node.inputs, node.outputs[0]}
    known = {value: shape for value in values if (shape := shapes[value]) is not None and is_complete(shape)}
    return count_flops(node, known) if len(known) == len(values) else None


def _say_contents(contents: _Contents) -> None:
    inside = f", of which {contents.subgraph_nodes} in {contents.subgraphs} subgraph(s)" if contents.subgraphs else ""
    say(f"Operators ({contents.operators.total()}{inside})")
    say_table(
        (count, op, backend, f"refused by {'; '.join(refusals)}" if refusals else "")
        for (op, backend, refusals), count in contents.operators.most_common()
    )
    say(f"Weights: {contents.weights:,} values")
    if contents.flops or not contents.uncounted_nodes:
        once = ", with each subgraph counted once" if contents.subgraphs else ""
        rest = f", and {contents.uncounted_nodes} node(s) whose sizes vary" if contents.uncounted_nodes else ""
        say(f"Work: {contents.flops:,} operations{once}{rest}")


def _json_document(runtime: lw.Runtime, contents: _Contents) -> dict[str, object]:
    operators = [
        {"op": op, "backend": backend, "count": count, "refusals": refusals}
        for (op, backend, refusals), count in contents.operators.most_common()
    ]
    return {
        "inputs": {name: _type_record(type) for name, type in runtime.inputs.items()},
        "outputs": {name: _type_record(type) for name, type in runtime.outputs.items()},
        **contents._asdict(),
        "operators": operators,
        "metadata": dict(runtime.metadata),
    }


def _type_record(type: lw.TensorType) -> dict[str, object]:
    q = type.quantization
    quantization = q and {"scale": q.scale, "zero_point": q.zero_point, "axis": q.axis}
    return {"dtype": type.dtype, "shape": type.shape, "quantization": quantization}


def _say_tensors(title: str, types: Mapping[str, lw.TensorType]) -> None:
    say(title)
    say_table(
        (name, _element_text(t), shape_text(t.shape), _quantization_text(t.quantization)) for name, t in types.items()
    )


def _element_text(type: lw.TensorType) -> str:
    return f"{type.kind} of {type.dtype}" if isinstance(type, PortType) else type.dtype


def _quantization_text(quantization: lw.Quantization | None) -> str:
    if quantization is None:
        return ""
    if quantization.axis is not None:
        return f"{quantization.scale.size} scales along axis {quantization.axis}"
    return f"scale {quantization.scale:.6g}, zero point {quantization.zero_point}"
