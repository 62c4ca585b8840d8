"""A compiled graph for one signature of its inputs, with a runtime's variables and its `watch` around it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lanewise.backends.host import Executable, Resources, fill_outputs
from lanewise.compiler.compiled import CompiledGraph
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import FixedShape, is_complete
from lanewise.graph.signature import Signature
from lanewise.plan.outcomes import Measures
from lanewise.runtime.state import State

Watch = Callable[[str, Array], object]
_KEPT_PITCHES = 8


class Session:
    """The compiled graph's inputs are the user's and then the variables. Its outputs are the user's, the watched
    tensors, and the variables' next values."""

    def __init__(
        self, compiled: CompiledGraph, signature: Signature, resources: Resources, state: State, watch: Watch | None
    ) -> None:
        self.compiled, self.signature, self.resources, self._state = compiled, signature, resources, state
        self._declared = [*signature.declared.values(), *state.shapes]
        self._inputs = len(signature.declared)
        self._outputs = len(compiled.whole.outputs) - len(compiled.choices.watched) - len(state.shapes)
        self.executable = compiled.executable(self._declared, resources)
        self._pitched: dict[tuple[int | None, ...], Executable] = {}
        results = functools.partial(state.results, self.executable) if state.shapes else self.executable.results
        self.results: Callable[[Sequence[Array]], list[Array]] = results
        """Fresh outputs, for checked arrays. No function here refers to this object, so it is freed without a cycle."""
        self._watches = watch is not None
        if watch is not None:
            self.results = functools.partial(_watched, results, watch, compiled.choices.watched)
        if all(map(is_complete, self._declared)):
            self.measure([shape or () for shape in signature.declared.values()])

    def measure(self, shapes: Sequence[FixedShape]) -> Measures:
        """Check shapes of the user's inputs. The outputs are the user's too."""
        self.signature.check(shapes)
        outputs, arena_bytes = self.executable.measure([*shapes, *self._state.shapes])
        self._state.check(outputs[len(outputs) - len(self._state.shapes) :])
        return Measures(outputs[: self._outputs], arena_bytes)

    def function(self, pitches: tuple[int | None, ...]) -> Callable[..., None]:
        """What computes the user's outputs from the inputs before them, in arrays with these pitches."""
        if self._watches or self._state.shapes:
            is_known = all(is_complete(v.shape) for v in self.compiled.whole.outputs[self._outputs :])
            if self._watches or any(pitches) or not is_known:
                return functools.partial(_filled, self.results, self._inputs)
            return functools.partial(_stateful, self._state, self.executable, self._inputs)
        if any(pitches) and pitches not in self._pitched:
            pitched = self.compiled.executable(self._declared, self.resources, pitches)
            self._pitched = dict([*self._pitched.items(), (pitches, pitched)][-_KEPT_PITCHES:])
        return self._pitched[pitches].run if any(pitches) else self.executable.run


def _watched(
    compute: Callable[[Sequence[Array]], list[Array]], watch: Watch, names: Sequence[str], arrays: Sequence[Array]
) -> list[Array]:
    results = compute(arrays)
    own = len(results) - len(names)
    for name, array in zip(names, results[own:], strict=True):
        watch(name, array)
    return results[:own]


def _filled(compute: Callable[[Sequence[Array]], list[Array]], inputs: int, *arrays: Array) -> None:
    fill_outputs(compute, arrays, inputs)


def _stateful(state: State, executable: Executable, inputs: int, *arrays: Array) -> None:
    state.run(executable, arrays[:inputs], arrays[inputs:])
