"""What a runtime has made of its model, for tools that show it. Nothing here runs the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lanewise.backends.native.program import NativeProgram
from lanewise.backends.native.steps import Steps
from lanewise.compiler.placement import Placement, place, resolve_backends
from lanewise.errors import Error
from lanewise.graph.declared import DeclaredShape, conforms, is_complete
from lanewise.graph.graph import Graph, Node, Value, every_node
from lanewise.graph.inference import Shapes
from lanewise.graph.shapes import as_declared
from lanewise.runtime.runtime import Runtime, session_of

TensorShapes = dict[Value, DeclaredShape | None]


def optimized_graph(runtime: Runtime) -> Graph:
    """The graph whose nodes `Runtime.placements` lists."""
    return session_of(runtime).compiled.with_nodes().graph


def every_placement(runtime: Runtime) -> list[Placement]:
    """`Runtime.placements`, with the nodes inside each branch or loop after it."""
    candidates = resolve_backends(session_of(runtime).compiled.with_nodes().options.backends)
    placements = []
    for placement in runtime.placements:
        inside = [node for graph in placement.node.attributes.graphs for node in every_node(graph.nodes)]
        placements += [placement, *place(inside, candidates)]
    return placements


def fused_groups(runtime: Runtime) -> list[Sequence[Node]]:
    """The groups of two or more nodes that the native back end runs as one. No kernel is compiled.

    Left out are those inside control flow that Python runs, and those of a segment with an input of unknown rank.
    """
    session = session_of(runtime)
    parts = session.compiled.with_nodes().parts
    groups = []

    def collect(_: Steps, nodes: Sequence[Node]) -> None:
        if len(nodes) > 1:
            groups.append(nodes)

    for segment, program in parts:
        declared = session.declared if len(parts) == 1 else [value.shape for value in segment.inputs]
        ranked = [shape for shape in declared if shape is not None]
        if isinstance(program, NativeProgram) and len(ranked) == len(declared):
            with session.resources.budget():
                program.lower(ranked, runtime.threads, after_group=collect)
    return groups


def tensor_shapes(runtime: Runtime) -> TensorShapes:
    """The shape of every tensor, also in subgraphs, for the shapes in `runtime.inputs`.

    A loop's body has the shapes of its first iteration.
    """
    graph, types = optimized_graph(runtime), runtime.inputs
    given = {value: types[name].shape if name in types else value.shape for name, value in graph.inputs.items()}
    return _graph_shapes(graph, given)


def _graph_shapes(graph: Graph, given: TensorShapes) -> TensorShapes:
    shapes = {value: value.shape for node in graph.nodes for value in (*node.inputs, *node.outputs)} | given
    complete = {value: shape for value, shape in given.items() if shape is not None and is_complete(shape)}
    if len(complete) == len(given):
        shapes.update(_inferred_shapes(graph, complete))
    for node in graph.nodes:
        for subgraph in node.attributes.graphs:
            shapes.update(_graph_shapes(subgraph, _subgraph_input_shapes(subgraph, node, shapes)))
    return shapes


def _inferred_shapes(graph: Graph, given: Mapping[Value, DeclaredShape]) -> TensorShapes:
    try:
        inferred = Shapes.of(graph.nodes, given)
    except Error:  # a branch need not suit the shapes for which it is not taken
        return {}
    return {value: inferred[value] and as_declared(inferred[value]) for node in graph.nodes for value in node.outputs}


def _subgraph_input_shapes(subgraph: Graph, node: Node, outer: TensorShapes) -> TensorShapes:
    """A subgraph's last inputs are the node's last operands. Each takes its operand's shape, if that fits it."""
    shapes: TensorShapes = {value: value.shape for value in subgraph.inputs.values()}
    for value, operand in zip(reversed(list(shapes)), reversed(node.inputs), strict=False):
        if (shape := outer[operand]) is not None and is_complete(shape) and conforms(shape, value.shape):
            shapes[value] = shape
    return shapes
