"""The work on a graph that no shape or thread count changes: passes, placing nodes and packing weights.

It holds the packed weights and the model's `Source`, so everything that runs one graph with the same options shares
it for as long as any lives.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from lanewise import limits, settings
from lanewise.backends import Backend
from lanewise.backends.copying import CopyingProgram
from lanewise.backends.host import HostBackend, Program, Segment
from lanewise.backends.reference import ReferenceProgram
from lanewise.collector import collecting_rarely
from lanewise.compiler import passes
from lanewise.compiler.dispatch import Declaration, Dispatcher, executable_for
from lanewise.compiler.interpreter import Interpreter, Part, PythonControlFlowProgram
from lanewise.compiler.io_layout import IOLayout
from lanewise.compiler.passes.changes import may_overwrite
from lanewise.compiler.passes.interface import exposed, find_tensors, node_results
from lanewise.compiler.passes.rewriting import prune
from lanewise.compiler.passes.state import update_in_place
from lanewise.compiler.placement import Placement, cut, is_run_by_python, place, resolve_backends
from lanewise.errors import FallbackWarning, InvalidParameterError, warn_caller
from lanewise.graph.declared import DeclaredShape, FixedShape
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph, Node, every_node, extent
from lanewise.graph.lazy import LazyArray
from lanewise.graph.operation import ControlFlow, Function
from lanewise.graph.origin import origin_of
from lanewise.graph.patterns import Readers
from lanewise.graph.polynomials import forget_arithmetic
from lanewise.graph.signature import Signature
from lanewise.graph.source import source_of
from lanewise.graph.tensors import cast_within_kind, contiguous
from lanewise.operators.elementwise import Elementwise
from lanewise.plan.executable import Executable, Resources
from lanewise.process import cached_property

_NOTHING_QUANTIZED = (
    "quantize_weights changed nothing, as the model has no fully connected layer with float weights; "
    "lw.quantize and `lanewise quantize` also quantize convolutions"
)


class CompileOptions(NamedTuple):
    """The options of a runtime that shape this work."""

    backends: Sequence[str | Backend]
    skip_passes: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    """The names of the passes that store weights in fewer bits."""
    tensors: tuple[str, ...] = ()
    """The intermediate tensors to return after the graph's own outputs."""
    watch: bool = False
    """Whether every node's result is returned too, after the `tensors`."""
    winograd: bool = True
    watched: tuple[str, ...] = ()
    """The names of the watched results, once they are known. A model that is read again for other sizes may have other
    nodes."""

    fed_back: tuple[tuple[str, str], ...] = ()
    """Inputs that become variables, with the outputs that feed them."""
    variables: int = 0
    """How many of the last inputs and outputs a runtime holds as its state, and so lets a run update in place."""

    drops_outputs: bool = False
    """Whether the `tensors` take the place of the graph's own outputs."""

    def for_exposed(self) -> CompileOptions:
        """The options for a graph that has all its inputs and outputs already."""
        return self._replace(tensors=(), watch=False, fed_back=(), drops_outputs=False)


class CompiledGraph:
    @collecting_rarely()
    def __init__(self, graph: Graph, options: CompileOptions, *, optimized: bool = False) -> None:
        if unknown := [name for name in options.skip_passes if name not in passes.PASSES]:
            raise InvalidParameterError(f"there is no pass {unknown[0]!r}; the passes are {', '.join(passes.PASSES)}")
        self.source = source_of(graph)
        candidates = resolve_backends(options.backends)
        if not options.winograd:
            candidates = [each.without_winograd() if isinstance(each, HostBackend) else each for each in candidates]
        results = node_results(graph) if options.watch and not optimized else []
        tensors = [] if optimized else find_tensors(graph, options.tensors) + results
        plain = graph if optimized else exposed(graph, tensors, dict(options.fed_back), options.drops_outputs)
        self.options = options._replace(watched=tuple(value.name for value in results)) if results else options
        applied, skipped = set[str](), options.skip_passes
        with limits.temporary_budget(), np.errstate(all="ignore"):  # weights may hold anything, such as signalling NaN
            self.optimized = prune(plain) if optimized else passes.optimize(plain, skipped, options.weights, applied)
        quantized_nothing = not optimized and any(name != "float16" and name not in applied for name in options.weights)
        self.quantization_warning = _NOTHING_QUANTIZED if quantized_nothing else ""
        self.graph, self.updates = update_in_place(self.optimized, options.variables)
        self.placements = place(self.graph.nodes, candidates)
        self.rebuild, self.origin = graph.provenance.rebuild, origin_of(graph)
        self.plain = prune(plain) if self.graph.provenance.relies_on_sizes and not self.rebuild else None
        """The graph before the passes, if they are all that relies on sizes."""
        if not (self.rebuild or self.plain or any(map(_may_read_source, every_node(self.graph.nodes)))):
            self.source = None
        self._reopened: weakref.WeakValueDictionary[Hashable, CompiledGraph] = weakref.WeakValueDictionary()
        self.whole = Segment.of(self.graph)
        with limits.temporary_budget() as budget, np.errstate(all="ignore"):
            before = budget.held
            self.parts = self._parts(candidates)
            self.weight_bytes = budget.held - before
            """The size of the packed weights, and of the constants that are read as they are."""

    def __deepcopy__(self, _: object) -> CompiledGraph:
        return self

    @cached_property
    def io_layout(self) -> IOLayout:
        return IOLayout(
            inputs=[value.shape for value in self.whole.inputs],
            outputs={name: value.shape for name, value in self.graph.outputs.items()},
            watched=self.options.watched,
            first_variable=len(self.optimized.outputs) - self.options.variables,
            updates=self.updates,
            caches=self._caches(),
            is_elementwise=all(isinstance(node.attributes, Elementwise) for node in self.graph.nodes),
        )

    def with_nodes(self) -> CompiledGraph:
        return self

    def with_weights(self, resources: Resources) -> Resources:
        """Count the weights against a runtime's bound. Another runtime, with more room, may have packed them."""
        with resources.budget() as budget:
            limits.charge(self.weight_bytes, "the weights")
        return resources._replace(weight_bytes=budget.held)

    def _caches(self) -> dict[int, int]:
        """Map each output that may be computed in place, as a KV cache is, to the input that it updates."""
        users = self.whole.inputs[: len(self.optimized.inputs) - self.options.variables]
        readers, inputs = Readers(self.graph), {value: number for number, value in enumerate(users)}
        writes = ((number, value.producer) for number, value in enumerate(self.whole.outputs))
        return {
            number: inputs[node.inputs[0]]
            for number, node in writes
            if node and may_overwrite(node, readers) and node.inputs[0] in inputs and not node.attributes.logs
        }

    def executable(
        self, declared: Sequence[DeclaredShape | None], resources: Resources, pitches: Sequence[int | None] = ()
    ) -> Executable:
        """An executable for inputs of these shapes. `pitches` has a row stride for each input and output that is a
        slice of wider rows."""
        resources = self.with_weights(resources)
        if len(self.parts) > 1 or not (program := self.parts[0].program).makes_plans:
            signature = Signature(dict(zip(self.graph.inputs, declared, strict=True)))
            return Interpreter(self.whole, self.parts, signature, resources)
        pairs = zip((*self.whole.inputs, *self.whole.outputs), pitches, strict=False)
        pitch_by_value = {value: pitch for value, pitch in pairs if pitch}
        make = functools.partial(program.executable, resources=resources, pitches=pitch_by_value)
        if None not in declared:
            return executable_for(cast(Declaration, tuple(declared)), make)
        return Dispatcher(len(declared), functools.partial(_with_ranks, declared), make)

    def reopened(self, shapes: Mapping[str, DeclaredShape | None]) -> CompiledGraph:
        """A compiled graph for inputs with more dynamic sizes. It is `self`, unless that relies on their being
        fixed."""
        if known := self._reopened.get(key := tuple(shapes.items())):
            return known
        if self.rebuild:
            fed = {name: self.graph.inputs[name].shape for name, _ in self.options.fed_back}
            graph, options = self.rebuild({**shapes, **fed}), self.options
        elif self.plain:  # the inputs that stand for variables keep their shapes
            graph = prune(self.plain, {name: shapes.get(name, v.shape) for name, v in self.plain.inputs.items()})
            options = self.options.for_exposed()
        else:
            return self
        return self._reopened.setdefault(key, CompiledGraph(self.source.own(graph) if self.source else graph, options))

    def show(self, nodes: Iterable[Node]) -> None:
        """Keep the constants of these nodes readable for code that may outlive the runtime."""
        if self.source:
            for graph in {node.outputs[0].graph for node in nodes}:
                self.source.keep_alive_for(graph)

    def warn_of_fallback(self) -> None:
        built_in = [p for p in self.placements if p.node.op != "custom"]
        if fallbacks := [p for p in built_in if p.refusals and p.backend.name == "reference"]:
            examples = "; ".join(f"{p.node} ({p.refusals[0]})" for p in fallbacks[:3])
            count = f"{len(fallbacks)} of {len(self.placements)} nodes"
            warn_caller(f"{count} run on the slow reference back end: {examples}", FallbackWarning)

    def _parts(self, candidates: Sequence[Backend]) -> list[Part]:
        """Partition the graph where the back end changes, and prepare each part."""

        def owner(placement: Placement) -> Backend | Node:
            node, backend, _ = placement
            is_foreign = node.attributes.is_dynamic and not isinstance(backend, HostBackend)
            return node if is_foreign or is_run_by_python(placement, candidates) else backend

        runs = [(key, [p.node for p in run]) for key, run in itertools.groupby(self.placements, owner)]
        segments = cut(self.whole, [nodes for _, nodes in runs])
        return [Part(segment, self._program(key, segment)) for (key, _), segment in zip(runs, segments, strict=True)]

    def _program(self, owner: Backend | Node, segment: Segment) -> Program:
        if isinstance(owner, Backend):
            return owner.prepare(segment) if isinstance(owner, HostBackend) else CopyingProgram(owner, segment)
        if isinstance(owner.attributes, ControlFlow):
            return PythonControlFlowProgram(
                segment,
                functools.partial(_function, self.options.for_exposed()._replace(variables=0), owner.attributes.graphs),
            )
        return ReferenceProgram(segment)


_compiled: weakref.WeakKeyDictionary[Graph, weakref.WeakValueDictionary[Hashable, CompiledGraph]]
_compiled = weakref.WeakKeyDictionary()


def compile_graph(graph: Graph, options: CompileOptions, *, optimized: bool = False) -> CompiledGraph:
    if not graph.outputs:
        raise InvalidParameterError("the graph has no outputs; name one with graph.output(name, value)")
    options = options._replace(backends=tuple(options.backends))
    backends = tuple(entry if isinstance(entry, str) else id(entry) for entry in options.backends)
    key = extent(graph), backends, options[1:], settings.target_name()
    known = _compiled.setdefault(graph, weakref.WeakValueDictionary())
    if compiled := known.get(key):
        return compiled
    forget_arithmetic()
    return known.setdefault(key, CompiledGraph(graph, options, optimized=optimized))


def _function(options: CompileOptions, optimized: Sequence[Graph], graph: Graph, resources: Resources) -> Function:
    """Compile a subgraph for control flow that Python runs. The function checks its inputs against the declared
    shapes."""
    with resources.budget():
        compiled = compile_graph(graph, options, optimized=graph in optimized)
    signature = Signature({name: value.shape for name, value in compiled.graph.inputs.items()})
    executable = compiled.executable(list(signature.declared.values()), resources)
    if resources.log is None:
        compiled.warn_of_fallback()

    def run(arrays: Sequence[Array]) -> list[Array]:
        signature.check([array.shape for array in arrays])
        pairs = zip(compiled.whole.inputs, arrays, strict=True)
        return executable.results([contiguous(cast_within_kind(array, value.dtype)) for value, array in pairs])

    return run


def _with_ranks(declared: Sequence[DeclaredShape | None], shapes: Sequence[FixedShape]) -> tuple[DeclaredShape, ...]:
    return tuple([(None,) * len(shape) if own is None else own for own, shape in zip(declared, shapes, strict=True)])


def _may_read_source(node: Node) -> bool:
    return any(isinstance(value.constant, LazyArray) for value in node.inputs)
