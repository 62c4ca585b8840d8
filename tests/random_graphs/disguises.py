"""Other forms of a graph that must give the same outputs. The reference and the judge only ever see the plain one.

Each takes a `random.Random`, a graph and the inputs of its runs, and gives a `Disguised`.
"""

import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes.rewriting import Counterparts, replay
from lanewise.graph.graph import add_node, free_inputs
from lanewise.graph.patterns import live_nodes
from lanewise.graph.shapes import conforms
from lanewise.operators.control_flow import If, Loop, Scan
from tests.random_graphs.builder import need


class Disguised(NamedTuple):
    graph: lw.Graph
    name: str = "as it is"
    variable: str | None = None
    """The input that has become a variable."""
    assigned: str | None = None
    """The output that it then holds, if it changes."""


def saved(random, graph, runs):
    with tempfile.TemporaryDirectory() as folder:
        lw.save(graph, path := Path(folder, "graph.onnx"))
        return Disguised(lw.read(path), "saved")


def pickled(random, graph, runs):
    return Disguised(pickle.loads(pickle.dumps(graph)), "pickled")


def with_a_variable(random, graph, runs):
    """One input becomes a variable, which the trial sets before each run."""
    steady = [name for name, x in graph.inputs.items() if all(run[name].shape == x.shape for run in runs)]
    need(steady)
    old = graph.inputs[name := random.choice(steady)]
    new = Counterparts(graph)
    del new.graph._inputs[name]
    initial = runs[0][name]
    new[old] = new.graph.variable(name, lw.Quantized(initial, old.quantization) if old.quantization else initial)
    _copy(new, live_nodes(graph))
    keeps_sizes = all(conforms(run[key].shape, x.shape) for run in runs for key, x in graph.inputs.items())
    alike = [key for key, y in graph.outputs.items() if y.type == old.type and keeps_sizes]
    if assigned := random.choice(alike) if alike else None:
        new.graph.assign(new[old], new[graph.outputs[assigned]])
    return Disguised(new.finish(), f"with {name} as a variable", name, assigned)


def in_control_flow(random, graph, runs):
    """Some consecutive nodes become the body of a branch, a loop or a scan, which splits the plan around them."""
    nodes = live_nodes(graph)
    need(nodes and all(conforms(run[name].shape, x.shape) for run in runs for name, x in graph.inputs.items()))
    start = random.randrange(len(nodes))
    stop = random.randint(start + 1, len(nodes))
    later = {*graph.outputs.values(), *(value for node in nodes[stop:] for value in node.inputs)}
    inside = nodes[start:stop]
    captured, results = free_inputs(inside), [value for node in inside for value in node.outputs if value in later]
    need(not any(node.attributes.is_symbolic for node in inside))
    need(all(value.shape is not None and len(value.shape) < 8 for value in (*captured, *results)))

    def body(*leading):
        """A graph that has these inputs before the captured ones, and its values for the results."""
        inner = Counterparts(lw.Graph())
        for name, dtype in leading:
            inner.graph.input(name, (), dtype)
        for number, value in enumerate(captured):
            inner[value] = inner.graph.input(f"c{number}", value.shape, value.dtype, value.quantization)
        _copy(inner, inside)
        return inner.graph, [inner[value] for value in results]

    new, form = Counterparts(graph), random.choice([_branch, _loop, _scan])
    _copy(new, nodes[:start])
    given = form(random, new.graph, body, [new[value] for value in captured], [value.type for value in results])
    new.update(zip(results, given, strict=True))
    _copy(new, nodes[stop:])
    return Disguised(new.finish(), f"with the nodes {start}:{stop} in a {form.__name__[1:]}")


def _branch(random, outer, body, captured, types):
    operation = If(tuple(types), *(_giving(*body()) for _ in range(2)))
    return add_node(outer, operation, [outer.constant(random.random() < 0.5), *captured]).outputs


def _loop(random, outer, body, captured, types):
    """Some captured values are carried unchanged. The results are stacked."""
    inner, results = body(("trip", "int64"), ("going", "bool"))
    trips, carried = random.randint(1, 3), random.randint(0, len(captured))
    _giving(inner, [*list(inner.inputs.values())[1 : 2 + carried], *results])
    operation = Loop((*(value.type for value in captured[:carried]), *_stacked(types, trips)), inner, carried, True)
    node = add_node(outer, operation, [outer.constant(np.int64(trips)), outer.constant(True), *captured])
    return _one_trip(random, node.outputs[carried:], trips)


def _scan(random, outer, body, captured, types):
    trips, step = random.randint(1, 3), random.choice([1, -1])
    operation = Scan(_stacked(types, trips), _giving(*body(("item", "int32"))), 0, ((0, 1),), ((0, step),) * len(types))
    node = add_node(outer, operation, [outer.constant(np.zeros(trips, np.int32)), *captured])
    return _one_trip(random, node.outputs, trips)


def _stacked(types, trips):
    return tuple(type.with_shape((trips, *type.shape)) for type in types)


def _one_trip(random, stacks, trips):
    return [ops.unstack(stack, 0, count=trips)[random.randrange(trips)] for stack in stacks]


def _giving(graph, results):
    for number, value in enumerate(results):
        graph.output(f"r{number}", value)
    return graph


def _copy(new, nodes):
    for node in nodes:
        new.update(zip(node.outputs, replay(new.graph, node, [new[value] for value in node.inputs]), strict=True))


DISGUISES = (saved, saved, pickled, with_a_variable, with_a_variable, *[in_control_flow] * 5)
