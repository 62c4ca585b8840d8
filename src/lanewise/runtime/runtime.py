"""The public face of a graph that is ready to run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from lanewise import passes, settings
from lanewise.backends import Backend
from lanewise.backends.host import Resources, Timing
from lanewise.backends.workspace import Workspace
from lanewise.errors import InvalidParameterError, InvalidStateError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph
from lanewise.graph.shapes import Shape, declared_shape, is_complete
from lanewise.graph.tensors import TensorType, allocate
from lanewise.runtime.arguments import check_names, full_shape, listed_names
from lanewise.runtime.arrays import as_input
from lanewise.runtime.binding import Binding, bind
from lanewise.runtime.executable import Executable, checked_resources
from lanewise.runtime.partition import DEFAULT_BACKENDS, Placement
from lanewise.runtime.preparation import Choices, prepare
from lanewise.runtime.profile import NodeProfile, summarize
from lanewise.runtime.remaking import reopened
from lanewise.runtime.signature import Signature
from lanewise.runtime.stages import KEPT_SCHEDULES, Schedule
from lanewise.runtime.state import State
from lanewise.runtime.watching import Watcher


class Runtime:
    """A graph with its weights packed and its kernels compiled. Later changes to the graph do not reach it.

    `threads` defaults to the CPUs that the process may use. Each node runs on the first of `backends` that supports
    it. `skip_passes` names graph rewrites to leave out, for finding a fault.

    Two options trade accuracy for memory. `quantize_weights` ("int8" or "int4") quantizes the float fully connected
    layers, and `precision="float16"` stores the remaining float32 weights in 16 bits. `winograd=False` makes every
    3x3 convolution sum its products the plain way, which is slower, but smaller and a little more exact.

    Runtimes of one graph share their packed weights, and those given one `workspace` share their arena.
    `max_memory` bounds the bytes of the weights, the arena and the outputs; by default, to what the process may use.

    `extra_outputs` names intermediate tensors to give after the graph's outputs. `watch(name, array)` is called at
    the end of each run with the result of every node.

    A pickle holds the model itself, the options, the shapes and the state, but not the buffers of `setup`.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int | None = None,
        backends: Sequence[str | Backend] = DEFAULT_BACKENDS,
        precision: DTypeLike = "float32",
        quantize_weights: DTypeLike | None = None,
        winograd: bool = True,
        skip_passes: Collection[str] = (),
        workspace: Workspace | None = None,
        max_memory: int | None = None,
        extra_outputs: Sequence[str] = (),
        watch: Callable[[str, Array], object] | None = None,
    ) -> None:
        resources = self._resources(threads, workspace, max_memory)
        skipped, extra = listed_names("skip_passes", skip_passes), listed_names("extra_outputs", extra_outputs)
        if watch is not None and not callable(watch):
            raise InvalidParameterError(f"watch must be a function of a name and an array, not {watch!r}")
        if not isinstance(winograd, (bool, np.bool_)):
            raise InvalidParameterError(f"winograd must be True or False, not {winograd!r}")
        extra = tuple(name for name in extra if isinstance(graph, Graph) and name not in graph.outputs)
        choices = Choices(backends, skipped, passes.weight_types(precision, quantize_weights), extra, watch is not None)
        choices = choices._replace(winograd=bool(winograd))
        with resources.budget():
            self._executable = Executable(prepare(graph, choices), resources)
        self._metadata = dict(graph.metadata)
        self._state = State({name: (value.type, initial) for name, (value, initial, _) in graph.variables.items()})
        self._watch = watch
        self._inputs = {name: value.type for name, value in zip(graph.inputs, self._executable.inputs, strict=False)}
        if repeated := [name for name in extra if name in self._inputs]:
            raise InvalidParameterError(f'"{repeated[0]}" is an input, so it cannot be among extra_outputs')
        names = *graph.outputs, *extra
        self._outputs = {name: value.type for name, value in zip(names, self._executable.outputs, strict=False)}
        self._signature = Signature({name: type.shape for name, type in self._inputs.items()})
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        own = vars(self).copy()  # in one step, as another thread may `reshape`
        executable = own["_executable"]
        return {
            "kept": {name: own[name] for name in ("_metadata", "_watch", "_inputs", "_outputs", "_signature")},
            "prepared": executable.prepared,
            "resources": (self._asked_threads, executable.resources.workspace, executable.resources.max_memory),
            "state": (self._state.variables, self._state.read()),
        }

    def __setstate__(self, given: dict[str, Any]) -> None:
        vars(self).update(given["kept"])
        self._executable = Executable(given["prepared"], self._resources(*given["resources"]))
        variables, state = given["state"]
        self._state = State(variables)
        self._state.reset(state)
        self._start()

    def _resources(self, threads: int | None, workspace: Workspace | None, max_memory: int | None) -> Resources:
        self._asked_threads, self._threads = threads, settings.default_threads() if threads is None else threads
        return checked_resources(self._threads, workspace, max_memory)

    def _start(self) -> None:
        self._feeds = [(name, type.dtype.numpy.num) for name, type in self._inputs.items()]
        self._schedules: dict[tuple[Any, ...], Schedule] = {}
        self._largest = [-1] * (len(self._outputs) + 1)
        self._current: Schedule | None = None
        self._setup: Binding | None = None
        if all(is_complete(type.shape) for type in self._inputs.values()):
            self.reshape({})

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """Each input's type, in order. The shapes are the declared ones until a `reshape`."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """Each output's type, in order, for the shapes in `inputs`."""
        return MappingProxyType(self._outputs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """What the model file says about itself, such as its class names."""
        return MappingProxyType(self._metadata)

    @property
    def threads(self) -> int:
        return int(self._threads)

    @property
    def placements(self) -> Sequence[Placement]:
        """For each node of the optimized graph: the `node`, its `backend`, and the `refusals` of earlier ones."""
        prepared = self._executable.prepared
        prepared.show(prepared.graph.nodes)
        return tuple(prepared.placements)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each of the graph's variables, as the last run left it."""
        return self._state.read()

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Set the variables to these arrays, and the others to their initial ones."""
        check_names("variable", {} if state is None else state, self._state.names, complete=False)
        self._state.reset(state or {})

    def run(self, *inputs: Any) -> dict[str, Array]:
        """Compute fresh outputs from a dict of inputs, or from one array per input. Safe from many threads."""
        # On a tiny model this function takes as long as the kernels, so it makes few calls.
        arrays, shapes = self._arrays(inputs)
        schedule = self._schedules.get(shapes) or self._schedule(shapes, self._signature, self._executable)
        if schedule.compute:
            return dict(zip(self._outputs, schedule.compute(arrays), strict=True))
        results, planned = {}, iter(schedule.outputs)
        for name in self._outputs:
            results[name] = allocate(*next(planned))
        schedule.run(*arrays, *results.values())
        return results

    def profile(self, *inputs: Any, runs: int = 20) -> list[NodeProfile]:
        """Time each node, as the median of some `runs` on these inputs. The variables are left as they were."""
        if not isinstance(runs, (int, np.integer)) or runs < 1:
            raise InvalidParameterError(f"runs must be a whole number of at least 1, not {runs!r}")
        (arrays, shapes), log, logs = self._arrays(inputs), list[Timing](), []
        (signature := self._signature).check(shapes)
        timed = Executable(self._executable.prepared, self._executable.resources._replace(log=log))
        schedule = timed.schedule([*signature.marked(shapes), *self._state.shapes])
        arrays += self._state.read().values()
        for _ in range(runs + 1):
            schedule.results(arrays)
            logs.append(log.copy())
            log.clear()
        timed.prepared.show(node for timing in logs[-1] for node in timing.nodes)
        return summarize(logs[1:])

    def reshape(self, shapes: Mapping[str, Iterable[int]]) -> bool:
        """Set the shapes of some inputs for `setup` and `invoke`. A fixed size that changes varies from then on.

        Returns whether an output or the arena is now larger than for every earlier shape.
        """
        check_names("input", shapes, self._inputs, complete=False)
        wanted = tuple(full_shape(name, shapes.get(name, type.shape)) for name, type in self._inputs.items())
        if self._current and wanted == self._current.inputs:
            return False
        signature, earlier = self._signature.widened(wanted), self._largest
        executable = old = self._executable
        if signature is not self._signature:
            with old.resources.budget():
                new = reopened(old.prepared, signature.declared)
            executable = old if new is old.prepared else Executable(new, old.resources)
        schedule = self._schedule(wanted, signature, executable)
        schedules = self._schedules if executable is old else {wanted: schedule}  # old plans would keep old weights
        inputs = _with_shapes(self._inputs, wanted)
        outputs = _with_shapes(self._outputs, [shape for shape, _ in schedule.outputs])
        # No call comes between these, so neither Ctrl-C nor another thread can find the shapes of another plan.
        self._executable, self._schedules, self._signature = executable, schedules, signature
        self._current, self._setup, self._inputs, self._outputs = schedule, None, inputs, outputs
        return self._largest != earlier

    def setup(self, buffers: Mapping[str, Any]) -> None:
        """Bind an array to every input and output, for `invoke`. They are used in place, and kept alive."""
        self._bind(buffers, sliced=False)

    def invoke(self) -> None:
        """Compute the bound outputs from the bound inputs."""
        if self._setup is None:
            raise InvalidStateError("invoke needs buffers; call setup first, and again after a reshape")
        run, buffers, copies = self._setup
        run(*buffers)
        for result, buffer in copies:
            buffer[...] = result

    def _bound(self) -> Callable[[], None]:
        """`invoke` for a setup whose buffers are all distinct. It outlasts any later `reshape` or `setup`."""
        assert self._setup and not self._setup.copies
        return functools.partial(self._setup.run, *self._setup.buffers)

    def _bind(self, buffers: Mapping[str, Any], sliced: bool) -> None:
        if self._current is None:
            raise InvalidStateError("setup needs the input shapes, and some vary; call reshape first")
        plan = functools.partial(self._schedule, self._current.inputs, self._signature, self._executable)
        self._setup = bind(buffers, self._inputs, self._outputs, self._executable, self._current, plan, sliced=sliced)

    def _arrays(self, inputs: Sequence[Any]) -> tuple[list[Array], tuple[Shape, ...]]:
        given = inputs[0] if len(inputs) == 1 and type(inputs[0]) is dict else self._by_name(inputs)
        if len(given) != len(self._feeds):
            check_names("input", given, self._inputs, complete=True)
        arrays: list[Array] = []
        shapes: tuple[Shape, ...] = ()
        for name, number in self._feeds:
            array = given.get(name)
            if not (
                type(array) is ndarray
                and (kind := array.dtype).num == number
                and kind.isnative
                and array.flags.c_contiguous
            ):
                check_names("input", given, self._inputs, complete=True)
                array = as_input(name, array, self._inputs[name])
            arrays.append(array)
            shapes += (array.shape,)
        return arrays, shapes

    def _by_name(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        if len(inputs) == 1 and type(inputs[0]) is not ndarray and isinstance(inputs[0], Mapping):
            return inputs[0]
        if len(inputs) != len(self._inputs):
            raise InvalidParameterError(f"expected the inputs {list(self._inputs)}, but got {len(inputs)} array(s)")
        return dict(zip(self._inputs, inputs, strict=True))

    def _schedule(
        self, shapes: tuple[Shape, ...], signature: Signature, executable: Executable, pitches: tuple[Any, ...] = ()
    ) -> Schedule:
        key = (shapes, pitches) if pitches else shapes
        schedules = self._schedules if executable is self._executable else {}
        if known := schedules.get(key):
            return known
        signature.check(shapes)
        marked = signature.marked([declared_shape(shape) for shape in shapes])
        schedule = executable.schedule([*marked, *self._state.shapes], pitches)
        schedule = self._state.around(schedule) if self._state.shapes else schedule
        if self._watch is not None:
            schedule = Watcher(self._watch, executable.prepared.choices.watched).around(schedule)
        sizes = [
            schedule.arena_bytes,
            *(math.prod(shape) if is_complete(shape) else 0 for shape, _ in schedule.outputs),
        ]
        self._largest = list(map(max, self._largest, sizes))
        schedules[key] = schedule
        while len(schedules) > KEPT_SCHEDULES:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread is evicting too
                del schedules[next(iter(schedules))]
        return schedule


def _with_shapes(types: Mapping[str, TensorType], shapes: Sequence[Shape]) -> dict[str, TensorType]:
    return {name: type.with_shape(shape) for (name, type), shape in zip(types.items(), shapes, strict=True)}
