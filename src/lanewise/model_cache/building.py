"""Making entries of the model cache."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from lanewise import limits
from lanewise.backends.native.arguments import requests_for
from lanewise.backends.native.program import NativeExecutable, NativeProgram, Planned
from lanewise.compiler.compiled import CompiledGraph
from lanewise.errors import UnsupportedError
from lanewise.graph.declared import DeclaredShape, is_complete
from lanewise.graph.graph import every_node
from lanewise.graph.guards import NeedsFixedSizes
from lanewise.model_cache import entries
from lanewise.model_cache.entries import Entry
from lanewise.model_cache.request import Request
from lanewise.plan.entry import run_request, serve_request
from lanewise.plan.executable import Resources
from lanewise.plan.stored import StoredPlan
from lanewise.plan.workspace import Array, Workspace
from lanewise.runtime.compiling import compile_for_runtime
from lanewise.runtime.prepared import Interface
from lanewise.simd import jit, loader
from lanewise.simd.self_check import probe_for


class NotOnePlan(UnsupportedError):
    """The model runs, but the cache cannot keep it."""


class Model(NamedTuple):
    compiled: CompiledGraph
    interface: Interface
    notes: Any
    copies: dict[str, Array]


def compile_model(request: Request, max_memory: int | None) -> Model:
    with request.files.reading() as source:
        with limits.Budget(max_memory):
            graph, notes = request.read(source)
        resources = Resources(1, Workspace(), max_memory=max_memory)
        return Model(*compile_for_runtime(source.own(graph), request.options, resources), notes, source.small_files())


def store(key: str, request: Request, model: Model, resources: Resources) -> None:
    """Plan a model, compile all its kernels and write its entry. Raises `NotOnePlan` or `OSError`."""
    compiled, program = model.compiled, _program(model.compiled)
    try:
        planned = program.plan(_declared(compiled), compiled.with_weights(resources))
    except NeedsFixedSizes:
        raise NotOnePlan("the size of an input decides a rank") from None
    entry = Entry(
        key,
        request.files.external,
        model.copies,
        model.interface,
        compiled.io_layout,
        program.target.name,
        resources.threads,
        notes=model.notes,
        **_plan_fields(program, planned, compiled.io_layout.inputs),
    )
    entries.write(entry)


def resume(entry: Entry, compiled: CompiledGraph, resources: Resources) -> NativeExecutable:
    """The entry's plan, made again in a form that can replace itself."""
    program = _program(compiled)
    nodes = list(every_node(program.segment.nodes))
    refuted = None if entry.refuted is None else frozenset(nodes[number] for number in entry.refuted)
    return NativeExecutable(program, _declared(compiled), compiled.with_weights(resources), {}, refuted)


def update(entry: Entry, executable: NativeExecutable) -> None:
    """Keep a plan that has replaced the entry's, so that later loads need not read the model for such inputs."""
    program, planned = executable.program, executable.planned
    if program.target.name == entry.target and _refuted(program, planned) != entry.refuted:
        with contextlib.suppress(NotOnePlan, OSError):
            entries.write(entry._replace(**_plan_fields(program, planned, entry.io_layout.inputs)))


def _program(compiled: CompiledGraph) -> NativeProgram:
    if others := [part.segment.nodes[0] for part in compiled.parts if not isinstance(part.program, NativeProgram)]:
        raise NotOnePlan(f"{others[0]} runs in Python")
    (part,) = compiled.parts
    assert isinstance(part.program, NativeProgram)
    return part.program


def _declared(compiled: CompiledGraph) -> list[DeclaredShape]:
    if unranked := [name for name, value in compiled.graph.inputs.items() if value.shape is None]:
        raise NotOnePlan(f'the input "{unranked[0]}" has no declared rank')
    return [value.shape for value in compiled.whole.inputs]


def _plan_fields(program: NativeProgram, planned: Planned, inputs: list[Any]) -> dict[str, Any]:
    sure = None
    if planned.assumes_of_data:
        sure = {tuple(inputs): program.static_output_shapes(inputs)} if all(map(is_complete, inputs)) else {}
    return {
        "stored": _stored(program, planned),
        "assumes": bool(planned.assumptions.nodes),
        "refuted": _refuted(program, planned),
        "output_shapes": sure,
    }


def _refuted(program: NativeProgram, planned: Planned) -> tuple[int, ...] | None:
    if (refuted := planned.assumptions.refuted) is None:
        return None
    return tuple(number for number, node in enumerate(every_node(program.segment.nodes)) if node in refuted)


def _stored(program: NativeProgram, planned: Planned) -> StoredPlan:
    (plan, codes, _), target = planned.assembled, program.target
    if planned.parameters:
        raise NotOnePlan("a size depends on no input")
    requests = [run_request(target), serve_request(target), *requests_for(codes, target)]
    code = loader.link(list(zip(jit.objects_of(requests, target), (each.name for each in requests), strict=True)))
    by_place: dict[tuple[int, int], Array] = {}  # a pickle stores one object once
    weights = [
        by_place.setdefault((array.ctypes.data, array.nbytes), array.reshape(-1).view(np.uint8))
        for array in plan.weights
    ]
    plan = plan._replace(weights=tuple(weights))
    return StoredPlan(plan, code, probe_for(target), planned.held_bytes)
