"""Other forms of a graph that must give the same outputs. The reference and the judge only ever see the plain one.

Each takes a `random.Random`, a graph and the inputs of its runs, and gives a `Disguised`.
"""

import functools
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lanewise as lw
from lanewise import ops
from lanewise.compiler.passes.rewriting import Counterparts, replay
from lanewise.graph.atoms import symbols_of
from lanewise.graph.declared import conforms
from lanewise.graph.graph import add_node, free_inputs
from lanewise.graph.patterns import live_nodes
from lanewise.operators.control_flow import LARGEST_NUMBER, If, Loop, Scan
from tests.random_graphs.builder import need


class Disguised(NamedTuple):
    graph: lw.Graph
    name: str = "as it is"
    variable: str | None = None
    """The input that has become a variable."""
    assigned: str | None = None
    """The output that it then holds, if it changes."""
    content: bytes | None = None
    """The graph's file, if the runtime is to come from the model cache."""


def saved(random, graph, runs):
    with tempfile.TemporaryDirectory() as folder:
        lw.save(graph, path := Path(folder, "graph.onnx"))
        return Disguised(lw.read(path), "saved")


def cached(random, graph, runs):
    """Some other disguise may lie beneath."""
    inner = random.choice([None, None, with_a_variable, in_control_flow])
    disguised = inner(random, graph, runs) if inner else Disguised(graph)
    with tempfile.TemporaryDirectory() as folder:
        lw.save(disguised.graph, path := Path(folder, "graph.onnx"))
        name = f"{disguised.name}, from the model cache"
        return disguised._replace(graph=lw.read(path), name=name, content=path.read_bytes())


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
    # Updated in place, a cache keeps the unused rows that `clears` otherwise zeroes, as in ONNX Runtime.
    may_keep_rows = any(node.op == "write_rows" and node.attributes.clears for node in graph.nodes)
    if assigned := random.choice(alike) if alike and not may_keep_rows else None:
        new.graph.assign(new[old], new[graph.outputs[assigned]])
    return Disguised(new.finish(), f"with {name} as a variable", name, assigned)


def in_control_flow(random, graph, runs):
    """Some consecutive nodes become the body of a branch, a loop or a scan."""
    nodes = live_nodes(graph)
    need(nodes and all(conforms(run[name].shape, x.shape) for run in runs for name, x in graph.inputs.items()))
    start = random.randrange(len(nodes))
    stop = random.randint(start + 1, len(nodes))
    later = {*graph.outputs.values(), *(value for node in nodes[stop:] for value in node.inputs)}
    inside = nodes[start:stop]
    captured, results = free_inputs(inside), [value for node in inside for value in node.outputs if value in later]
    written = symbols_of(*(symbol for node in inside for symbol in node.symbols))
    need(all(node.attributes.symbols_used <= written for node in inside))
    need(all(written.isdisjoint(node.attributes.symbols_used) for node in nodes[stop:]))
    need(all(value.shape is not None and len(value.shape) < 8 for value in (*captured, *results)))

    def innermost(inner, operands):
        copies = Counterparts(lw.Graph())
        copies.graph = inner
        copies.update(zip(captured, operands, strict=True))
        _copy(copies, inside)
        return [copies[value] for value in results]

    compute, forms = innermost, random.choices([_branch, _loop, _growing_loop, _scan], k=random.choice([1, 1, 2, 3]))
    for form in forms:
        compute = functools.partial(form, random, compute, [value.type for value in results])
    new = Counterparts(graph)
    _copy(new, nodes[:start])
    new.update(zip(results, compute(new.graph, [new[value] for value in captured]), strict=True))
    _copy(new, nodes[stop:])
    places = "".join(f" in a {form.__name__[1:]}" for form in forms)
    return Disguised(new.finish(), f"with the nodes {start}:{stop}{places}")


# Each form puts `compute(graph, operands)`, whose results have these types, into a subgraph of `outer`.

_COUNTERS = lw.TensorType("int64", shape=()), lw.TensorType("bool", shape=())


def _with_inputs(*types):
    graph = lw.Graph()
    return graph, [graph.input(f"c{n}", type.shape, type.dtype, type.quantization) for n, type in enumerate(types)]


def _branch(random, compute, types, outer, captured):
    graphs = [_with_inputs(*(value.type for value in captured)) for _ in range(2)]
    operation = If(tuple(types), *(_giving(inner, compute(inner, inputs)) for inner, inputs in graphs))
    return add_node(outer, operation, [outer.constant(random.random() < 0.5), *captured]).outputs


def _loop(random, compute, types, outer, captured):
    """Some captured values are carried unchanged. The results are stacked."""
    inner, inputs = _with_inputs(*_COUNTERS, *(value.type for value in captured))
    trips, carried = random.randint(1, 3), random.randint(0, len(captured))
    _giving(inner, [*inputs[1 : 2 + carried], *compute(inner, inputs[2:])])
    operation = Loop((*(value.type for value in captured[:carried]), *_stacked(types, trips)), inner, carried, True)
    node = add_node(outer, operation, [outer.constant(np.int64(trips)), outer.constant(True), *captured])
    return _one_trip(random, node.outputs[carried:], trips)


def _growing_loop(random, compute, types, outer, captured):
    """A copy of one value doubles its rows in each trip, and its last rows serve as that value. The body ends it."""
    need(ranked := [number for number, value in enumerate(captured) if value.shape and value.shape[0] is None])
    start, trips = captured[chosen := random.choice(ranked)], random.randint(1, 4)
    inner, (trip, _, state, *inputs) = _with_inputs(*_COUNTERS, start.type, *(value.type for value in captured))
    inputs[chosen] = ops.slice(state, [state.sizes[0] - inputs[chosen].sizes[0]], [None])
    _giving(inner, [ops.less(trip, trips - 1), ops.concat([state, state]), *compute(inner, inputs)])
    operation = Loop((start.type, *_stacked(types, None)), inner, 1, True)
    node = add_node(
        outer, operation, [outer.constant(np.int64(LARGEST_NUMBER)), outer.constant(True), start, *captured]
    )
    return _one_trip(random, node.outputs[1:], trips)


def _scan(random, compute, types, outer, captured):
    trips, step = random.randint(1, 3), random.choice([1, -1])
    inner, (_, *inputs) = _with_inputs(lw.TensorType("int32", shape=()), *(value.type for value in captured))
    body = _giving(inner, compute(inner, inputs))
    operation = Scan(_stacked(types, trips), body, 0, ((0, 1),), ((0, step),) * len(types))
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


DISGUISES = (saved, saved, cached, cached, pickled, with_a_variable, with_a_variable, *[in_control_flow] * 5)
