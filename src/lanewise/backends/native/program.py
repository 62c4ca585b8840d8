"""A native segment: its packed weights, and the plans that are made of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise import limits, settings
from lanewise.backends.host import Segment, hold_constants
from lanewise.backends.native.arguments import addresses_of, requests_for
from lanewise.backends.native.assembly import Assembled, Lowered, assemble
from lanewise.backends.native.bodies import Call, calls_of
from lanewise.backends.native.buffers import Buffer, Constants
from lanewise.backends.native.graphs import GraphLowering
from lanewise.backends.native.steps import PlanContext, Steps
from lanewise.backends.native.timing import Timer
from lanewise.collector import collecting_rarely
from lanewise.errors import Error
from lanewise.graph.atoms import Atom, symbols_of
from lanewise.graph.declared import DeclaredShape, FixedShape
from lanewise.graph.dims import Dim
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node, Value, every_node
from lanewise.graph.guards import recording
from lanewise.graph.inference import MEMORY_LIMIT, Assumptions, Shapes, worked_out
from lanewise.graph.reals import formula_of
from lanewise.graph.shapes import as_declared
from lanewise.plan.calling import run_function
from lanewise.plan.entry import run_request, serve_request
from lanewise.plan.executable import Executable, Resources
from lanewise.plan.format import FIRST_ARRAY, Header, Plan
from lanewise.plan.outcomes import BrokenAssumption, Measures
from lanewise.plan.runner import Linkage, Runner, bits_of, real_of
from lanewise.simd import jit
from lanewise.simd.memory import Pointer
from lanewise.simd.targets import Target
from lanewise.simd.types import u8

AfterGroup = Callable[[Steps, Sequence[Node]], None]


class Planned(NamedTuple):
    assembled: Assembled
    assumptions: Assumptions
    assumes_of_data: bool
    parameters: Mapping[Atom, int]
    """The word of each of the graph's symbols that a run must be given."""
    written: Mapping[Atom, int]
    """The word of each of the graph's symbols that a run writes."""
    held_bytes: int
    """The size of the weights, including those that lowering has added."""


class NativeProgram:
    makes_plans = True

    def __init__(self, segment: Segment, target: Target, disabled: Collection[str] = ()) -> None:
        self.segment, self.target = segment, target
        values = {value: value.constant for node in every_node(segment.nodes) for value in node.inputs}
        stored = [(data, value.dtype.bits) for value, data in values.items() if data is not None]
        limits.check_room(sum(data.size * bits for data, bits in stored) // 8, "the weights")
        weights = sum(data.nbytes for data, _ in stored)
        self._constants = Constants(weights + weights // 8)
        self._graph = GraphLowering(segment, self._constants, target, disabled)
        self._held = hold_constants(self._graph.reads)

    def executable(
        self, declared: Sequence[DeclaredShape], resources: Resources, pitches: Mapping[Value, int] | None = None
    ) -> Executable:
        jit.compile_ahead(run_request(self.target), self.target)  # while this thread lowers
        return NativeExecutable(self, declared, resources, pitches or {})

    @collecting_rarely()
    def plan(
        self,
        declared: Sequence[DeclaredShape],
        resources: Resources,
        refuted: frozenset[Node] | None = frozenset(),
        pitches: Mapping[Value, int] | None = None,
        timer: Timer | None = None,
    ) -> Planned:
        """Lower and assemble, with no assumption for the `refuted` nodes. Nothing is compiled."""
        assumptions = Assumptions(refuted)
        pitches = pitches or {}
        open_pitches = {value: Dim.new() for value in pitches}  # so that other pitches need no other kernels
        with resources.budget() as budget:
            try:
                lowered, shapes = self.lower(declared, resources.threads, assumptions, open_pitches, timer)
            except Error:
                if not assumptions.nodes:
                    raise
                return self.plan(declared, resources, None, pitches, timer)  # an assumption may contradict a rule
            written = {
                old.atom: new
                for node in self.segment.nodes
                for old, new in zip(node.symbols, shapes.written_by(node), strict=True)
            }
            wanted = symbols_of(*written.values(), *shapes.parameters.values(), *open_pitches.values())
            plan, _, variables = assembled = assemble(lowered, wanted)
        for value, pitch in open_pitches.items():
            plan.words[variables[_atom(pitch)]] = pitches[value]
        if settings.debug_level() >= 2:
            calls = list(calls_of(lowered.body))
            width = max((len(call.kernel) for call in calls), default=0)
            settings.debug("\n".join([_summary(plan), *(_described(call, width) for call in calls)]))
        return Planned(
            assembled,
            assumptions,
            shapes.assumes_of_data,
            {symbol: variables[_atom(formula)] for symbol, formula in shapes.parameters.items()},
            {symbol: variables[_atom(formula)] for symbol, formula in written.items()},
            budget.held,
        )

    def static_output_shapes(self, shapes: Sequence[FixedShape]) -> list[Any]:
        """The outputs' shapes, with no assumption about the data."""
        nodes, inputs, outputs = self.segment
        sure = Shapes.of(nodes, dict(zip(inputs, map(tuple, shapes), strict=True)))
        return [as_declared(sure[value]) for value in outputs]

    def lower(
        self,
        declared: Sequence[DeclaredShape],
        threads: int = 1,
        assumptions: Assumptions | None = None,
        pitches: Mapping[Value, Any] | None = None,
        after_group: AfterGroup | None = None,
    ) -> tuple[Lowered, Shapes]:
        """The steps for inputs of these shapes. It takes no lock, which a child of a fork could find held."""
        nodes, inputs, outputs = self.segment
        with recording() as recorder, np.errstate(all="ignore"):
            shapes, named = Shapes(recorder, assumptions), dict[str, Dim]()
            given = [tuple(_input_size(size, named) for size in shape) for shape in declared]
            recorder.input_shapes = given
            for value, shape in zip(inputs, given, strict=True):
                shapes.give(value, shape)
            shapes.infer(nodes)
            context = PlanContext(
                self._constants, self.target, threads, recorder, len(inputs) + len(outputs), after_group
            )
            steps = Steps(context, shapes, nodes[0])
            for base, value in enumerate((*inputs, *outputs), FIRST_ARRAY):
                buffer = Buffer(0, base)
                if base < FIRST_ARRAY + len(inputs):
                    steps.bind(value, Pointer(u8, buffer))
                else:
                    steps.bind_unallocated(value, buffer)
                if pitches and value in pitches:
                    steps.place(value, Pointer(u8, buffer), pitches[value])
            sizes = (size for shape in given for size in shape if isinstance(size, Dim))
            steps.next_phase([MEMORY_LIMIT, *sizes, *shapes.parameters.values(), *(pitches or {}).values()])
            self._graph.lower(steps)
        return Lowered(steps.body, context, given, [(shapes[value], value.dtype.numpy) for value in outputs]), shapes

    def linkage(self, assembled: Assembled) -> Linkage:
        (plan, codes, _), target = assembled, self.target

        def addresses(kernels: Sequence[int]) -> list[int]:
            return addresses_of([codes[kernel] for kernel in kernels], target)

        workers = [serve_request(target)] if plan.words[Header.MAX_THREADS] > 1 else []
        usual = requests_for([code for kernel, code in enumerate(codes) if kernel not in plan.variants], target)
        entries = [run_request(target), *workers]
        run, *serve = jit.addresses_of([*entries, *usual], target)[: len(entries)]  # one batch keeps the cores busy
        return Linkage(run_function(run), addresses, [array.ctypes.data for array in plan.weights], *serve)

    def runner(self, assembled: Assembled, resources: Resources, held_bytes: int) -> Runner:
        plan, linkage = assembled.plan, self.linkage(assembled)
        return Runner(plan, linkage, resources.workspace, resources.max_memory, held_bytes, resources.series)


def _input_size(size: int | str | None, named: dict[str, Dim]) -> int | Dim:
    if isinstance(size, int):
        return size
    return Dim.new() if size is None else named.setdefault(size, Dim.new())


class _Loaded(NamedTuple):
    planned: Planned
    runner: Runner
    timer: Timer | None


class NativeExecutable:
    """A plan for all sizes of the inputs. It is replaced by a more general one if an assumption of it proves wrong."""

    def __init__(
        self,
        program: NativeProgram,
        declared: Sequence[DeclaredShape],
        resources: Resources,
        pitches: Mapping[Value, int],
        refuted: frozenset[Node] | None = frozenset(),
    ) -> None:
        self.program, self._declared, self._resources, self._pitches = program, declared, resources, pitches
        self.nbytes = 0
        self._loaded = loaded = self._load(refuted)
        needs_wrapper = loaded.planned.assumptions.nodes or loaded.planned.parameters or loaded.timer
        if not needs_wrapper:  # a tiny model notices each call
            vars(self).update(run=loaded.runner.run, results=loaded.runner.results)

    @property
    def planned(self) -> Planned:
        return self._loaded.planned

    def run(self, *arrays: Array) -> None:
        self._attempt(lambda loaded: loaded.runner.run(*arrays))

    def results(self, inputs: Sequence[Array], given: Sequence[Array | None] = ()) -> list[Array]:
        if self._loaded.timer or self._loaded.planned.parameters:
            return self.call(inputs, {}, given)
        results: list[Array] = self._attempt(lambda loaded: loaded.runner.results(inputs, given))
        return results

    def call(
        self, inputs: Sequence[Array], symbols: dict[Atom, Any], given: Sequence[Array | None] = ()
    ) -> list[Array]:
        def attempt(loaded: _Loaded) -> list[Array]:
            plan, _, variables = loaded.planned.assembled
            wanted = {**loaded.planned.written, **(variables if loaded.timer and not plan.is_static else {})}
            known = _words_of(loaded.planned.parameters, symbols)
            results, words = loaded.runner.call(inputs, given, known, list(wanted.values()))
            numbers = {s: real_of(word) if s.is_real else word for s, word in zip(wanted, words, strict=False)}
            symbols.update({symbol: numbers[symbol] for symbol in loaded.planned.written})
            if loaded.timer:
                loaded.timer.report(numbers)
            return results

        results: list[Array] = self._attempt(attempt)
        return results

    def measure(self, shapes: Sequence[FixedShape], symbols: dict[Atom, Any] | None = None) -> Measures:
        measures: Measures = self._attempt(
            lambda loaded: loaded.runner.measure(shapes, _words_of(loaded.planned.parameters, symbols or {}))
        )
        if self.planned.assumes_of_data:  # the plan's shapes are only those of the usual case
            return measures._replace(outputs=self.program.static_output_shapes(shapes))
        return measures

    def _attempt(self, use: Callable[[_Loaded], Any]) -> Any:
        while True:
            loaded = self._loaded
            try:
                return use(loaded)
            except BrokenAssumption as broken:
                if self._loaded is loaded:
                    refuted = loaded.planned.assumptions.refuted or frozenset()
                    self._loaded = self._load(refuted | {loaded.planned.assumptions.nodes[int(broken.args[0])]})

    def _load(self, refuted: frozenset[Node] | None) -> _Loaded:
        resources = self._resources
        timer = None if resources.log is None else Timer(resources.log)
        planned = self.program.plan(self._declared, resources, refuted, self._pitches, timer)
        self.nbytes = planned.held_bytes - resources.weight_bytes + 3 * planned.assembled.plan.words.nbytes
        return _Loaded(planned, self.program.runner(planned.assembled, resources, planned.held_bytes), timer)


def _summary(plan: Plan) -> str:
    threads = plan.words[Header.MAX_THREADS]
    tensors = plan.words[Header.FIXED_PART] - plan.words[plan.scratch_bytes] * threads
    return f"plan on {threads} thread(s), {f'{tensors:,} bytes' if plan.is_static else 'for sizes that vary'}"


def _described(call: Call, width: int) -> str:
    tasks = "varying" if isinstance(call.tasks, Dim) else call.tasks or 0
    note = " (for some sizes only)" if call.is_variant else ""
    return f"  {call.kernel:{width}} {tasks:>7} tasks  {call.node}{note}"


def _atom(symbol: Any) -> Atom:
    atom: Atom = symbol.atom
    return atom


def _words_of(parameters: Mapping[Atom, int], symbols: dict[Atom, Any]) -> dict[int, int]:
    numbers = ((word, symbol.is_real, worked_out(formula_of(symbol), symbols)) for symbol, word in parameters.items())
    return {word: bits_of(number) if is_real else number for word, is_real, number in numbers}
