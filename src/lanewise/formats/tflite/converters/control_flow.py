"""Operators that call subgraphs, and the resource variables that subgraphs share.

A resource is followed at import: reading one gives the value that was last assigned. A branch or a loop's body is a
graph of its own, which takes every resource that has a value as one more input, and gives it back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.importing.branches import either
from lanewise.formats.tflite import conversion, options
from lanewise.formats.tflite.call import Call
from lanewise.formats.tflite.converters.loops import find_counters, find_lists
from lanewise.formats.tflite.registry import REGISTRY
from lanewise.formats.tflite.scope import Argument, Handle, Scope
from lanewise.graph.atoms import is_computable
from lanewise.graph.dims import larger, surely
from lanewise.graph.dtypes import DType
from lanewise.graph.graph import Graph, Value, add_node
from lanewise.graph.tensors import TensorType
from lanewise.operators.control_flow import If, Loop, read_numbers

Branch: TypeAlias = Callable[[Scope, Sequence[Argument]], Sequence[Argument]]
"""Adds a branch's nodes to a scope, and gives its results for these arguments."""


def _values(arguments: Sequence[Argument]) -> list[Value]:
    values = [argument for argument in arguments if isinstance(argument, Value)]
    if len(values) < len(arguments):
        raise UnsupportedError("a resource that control flow chooses is not supported")
    return values


def _is_static(scope: Scope, argument: Argument) -> bool:
    return isinstance(argument, Handle) or scope.is_constant(argument)


def _enter(
    outer: Scope, inner: Scope, arguments: Sequence[Argument], fed: Sequence[int], types: Sequence[TensorType]
) -> list[Argument]:
    """The arguments as `inner` sees them. `types` are those of the ones that are `fed`, and then of the resources."""
    outer.context.count_work(len(outer.resources))
    inputs = [inner.graph.input(f"input {n}", t.shape, t.dtype, t.quantization) for n, t in enumerate(types)]
    inner.resources = dict(zip(outer.resources, inputs[len(fed) :], strict=True))
    inner.initializers, given = outer.initializers, dict(zip(fed, inputs, strict=False))
    return [
        given.get(at) or (inner.literal(outer.stored(a), a.type, a.name) if isinstance(a, Value) else a)
        for at, a in enumerate(arguments)
    ]


def _leave(inner: Scope, values: Sequence[Value]) -> list[TensorType]:
    """Make these the outputs of `inner`."""
    for number, value in enumerate(values):
        inner.graph.output(f"output {number}", value)
    inner.finish()
    return [value.type for value in values]


def _resume(scope: Scope, name: str, operation: If | Loop, inputs: Sequence[Value], own: int) -> Sequence[Value]:
    """Add the node, and give its results. The resources follow the first `own` of them."""
    scope.context.relies_on_sizes = True
    results = add_node(scope.graph, operation, inputs, name=name).outputs
    scope.resources = dict(zip(scope.resources, results[own:], strict=False))
    return results


def _condition(results: Sequence[Argument]) -> Value:
    if len(results) != 1 or not isinstance(flag := results[0], Value) or flag.dtype != "bool":
        raise ModelFormatError(f"the condition must be one bool tensor, not {list(results)}")
    if any(surely(size != 1) for size in flag.sizes or ()):
        raise ModelFormatError(f"the condition must have one element, not the shape {flag.shape}")
    return flag


def _if(call: Call) -> Sequence[Argument]:
    given, condition = call.options(options.If), _condition([call.argument(0)])
    then, otherwise = _subgraph_branch(given.then_index), _subgraph_branch(given.else_index)
    return add_branches(call.scope, call.name, condition, call.arguments()[1:], then, otherwise)


def _subgraph_branch(index: int) -> Branch:
    return lambda scope, arguments: conversion.inline(scope, index, arguments)


def add_branches(
    scope: Scope, name: str, condition: Value, arguments: Sequence[Argument], then: Branch, otherwise: Branch
) -> Sequence[Argument]:
    """The results of the branch that the condition chooses."""
    if scope.is_constant(condition):
        return (then if scope.numbers(condition) else otherwise)(scope, arguments)
    fed = [at for at, argument in enumerate(arguments) if not _is_static(scope, argument)]
    inputs = [*_values([arguments[at] for at in fed]), *scope.resources.values()]
    branches: list[Graph] = []
    results = []
    for branch in (then, otherwise):
        inner = Scope(scope.context)
        seen = _enter(scope, inner, arguments, fed, [value.type for value in inputs])
        own = _values(branch(inner, seen))
        results.append(_leave(inner, [*own, *(inner.resources[handle] for handle in scope.resources)]))
        branches.append(inner.graph)
    if len(results[0]) != len(results[1]):
        raise ModelFormatError("the branches must have the same number of outputs")
    types = tuple(map(either, *results))
    return _resume(scope, name, If(types, *branches), [condition, *inputs], len(own))[: len(own)] if types else []


def _while(call: Call) -> Sequence[Argument]:
    """The condition is worked out before the loop, and at the end of each trip. Sizes that a trip changes are open."""
    given, scope, arguments = call.options(options.While), call.scope, call.arguments()
    keep_going = _condition(conversion.inline(scope, given.condition_index, arguments))
    source = scope.context.subgraph(given.body_index)
    if not len(arguments) == len(source.inputs) == len(source.outputs):
        raise ModelFormatError(f"the body must take and give {len(arguments)} tensor(s)")
    # Weights reach the body as arguments that it hands on.
    handed_on = {at for at, read in enumerate(source.inputs) if read == source.outputs[at]}
    counters = find_counters(scope, source, arguments)
    unfed = {*counters, *(at for at in handed_on if _is_static(scope, arguments[at]))}
    fed = [at for at, argument in enumerate(arguments) if isinstance(argument, Value) and at not in unfed]
    state = [*_values([arguments[at] for at in fed]), *scope.resources.values()]
    if not state and not counters:
        _Body(call, fed, counters, [])
        return arguments
    body = _Body(call, fed, counters, [either(value.type, value.type) for value in state])
    while (widened := list(map(either, body.carried, body.next_types))) != body.carried:
        body = _Body(call, fed, counters, widened)
    endless = scope.constant(np.array(np.iinfo(np.int64).max))
    loop = Loop((*body.carried, *body.stacked), body.graph, len(state), True)
    results = _resume(scope, call.name, loop, [endless, keep_going, *state], len(fed))
    final, stacks = dict(enumerate(arguments)), results[len(state) :]
    final |= {at: result for at, result in zip(fed, results, strict=False) if at not in handed_on}
    final |= {at: scope.counter(stacks[0].sizes[0], dtype) for at, dtype in counters.items()}
    for (number, write), stack in zip(body.lists.items(), stacks, strict=False):
        final[fed[number]] = write.joined(state[number], stack)
    return list(final.values())


class _Body:
    """The graph of a `WHILE`'s trip, for state of the `carried` types: the arguments that are `fed`, then resources."""

    def __init__(
        self, call: Call, fed: Sequence[int], counters: Mapping[int, DType], carried: list[TensorType]
    ) -> None:
        given, outer, arguments = call.options(options.While), call.scope, call.arguments()
        inner = Scope(outer.context)
        self.graph, self.carried = inner.graph, carried
        trip = larger(read_numbers(inner.graph.input("trip", (), "int64"), 1)[0], 0)
        inner.graph.input("keep_going", (), "bool")
        seen = _enter(outer, inner, arguments, fed, carried)
        for at, dtype in counters.items():
            seen[at] = inner.counter(trip, dtype)
        results = conversion.inline(inner, given.body_index, seen)
        if any(isinstance(a, Handle) and result != a for a, result in zip(arguments, results, strict=True)):
            raise UnsupportedError("a resource that changes from trip to trip is not supported")
        for at, dtype in counters.items():
            results[at] = inner.counter(trip + 1, dtype)
        again = _condition(conversion.inline(inner, given.condition_index, results))
        before, after = (_values([side[at] for at in fed]) for side in (seen, results))
        resources = [inner.resources[handle] for handle in outer.resources]
        lists = find_lists(inner, trip, before, after, [again, *resources])
        starts = _values([arguments[at] for at in fed])
        self.lists = {number: write for number, write in lists.items() if all(map(is_computable, starts[number].sizes))}
        after = [before[number] if number in self.lists else value for number, value in enumerate(after)]
        rows = [write.row for write in self.lists.values()]
        if counters and not rows:  # a stack of nothing counts the trips
            rows = [inner.constant(np.empty(0, np.bool_))]
        self.next_types = _leave(inner, [again, *after, *resources, *rows])[1 : 1 + len(carried)]
        self.stacked = [row.type.with_shape((None, *either(row.type, row.type).shape)) for row in rows]


def _composite(call: Call) -> Sequence[Argument]:
    return conversion.inline(call.scope, call.other_options(options.Composite).decomposition_index, call.arguments())


def _call_once(call: Call) -> Sequence[Argument]:
    """Run CALL_ONCE's subgraph at import. What it assigns is each variable's initial value."""
    scope, index = call.scope, call.options(options.CallOnce).index
    if index not in scope.initializers:
        scope.initializers.add(index)
        conversion.inline(inner := Scope(scope.context), index, [])
        for handle, value in inner.resources.items():
            if handle in scope.resources or not inner.is_constant(value):
                raise UnsupportedError(f"the variable {handle.name!r} must start once, from constants")
            scope.resources[handle] = scope.kept[handle] = scope.variable(handle.name, inner.numbers(value), value.type)
    return []


def _var_handle(call: Call) -> Sequence[Argument]:
    given = call.options(options.VarHandle)
    return [Handle(given.container, given.shared_name)]


def _assign_variable(call: Call) -> Sequence[Argument]:
    if not isinstance(handle := call.argument(0), Handle):
        raise ModelFormatError(f"needs a resource, not {handle.type}")
    (call.scope.resources[handle],) = _values([call.argument(1)])
    return []


REGISTRY.family("Control flow").add(
    {
        "ASSIGN_VARIABLE": _assign_variable,
        "CALL_ONCE": _call_once,
        "IF": _if,
        "READ_VARIABLE": lambda call: call.scope.resource(call.argument(0)),
        "STABLEHLO_COMPOSITE": _composite,
        "VAR_HANDLE": _var_handle,
        "WHILE": _while,
    }
)
