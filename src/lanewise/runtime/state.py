"""A graph's variables, from one run to the next. They are the last inputs and the last outputs of a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import Shape, is_complete
from lanewise.graph.tensors import TensorType, allocate, copy_of
from lanewise.process import Turn
from lanewise.runtime.arrays import as_input
from lanewise.runtime.stages import Schedule, filling


class State:
    """A run reads one set of arrays and writes another, so one that fails or is interrupted changes nothing."""

    def __init__(self, variables: Mapping[str, tuple[TensorType, Array]]) -> None:
        """`variables` has the type and the initial array of each."""
        self.variables, self.names = variables, list(variables)
        self._types = {name: type for name, (type, _) in variables.items()}
        self._initial = {name: initial for name, (_, initial) in variables.items()}
        self.shapes = [array.shape for array in self._initial.values()]
        self._sets = (
            [copy_of(array) for array in self._initial.values()],
            [allocate(array.shape, array.dtype) for array in self._initial.values()],
        )
        self._turn = Turn()

    def read(self) -> dict[str, Array]:
        with self._turn.lock:
            return {name: copy_of(array) for name, array in zip(self._types, self._sets[0], strict=True)}

    def reset(self, given: Mapping[str, Any]) -> None:
        arrays = [as_input(n, given.get(n, self._initial[n]), type, "variable") for n, type in self._types.items()]
        self._check([array.shape for array in arrays])
        with self._turn.lock:
            self._sets = [copy_of(array) for array in arrays], self._sets[1]

    def around(self, schedule: Schedule) -> Schedule:
        """The same schedule, which feeds and keeps the variables by itself."""
        inputs, outputs = (len(ends) - len(self.shapes) for ends in (schedule.inputs, schedule.outputs))
        self._check([shape for shape, _ in schedule.outputs[outputs:]])

        def run(*arrays: Array) -> None:
            with self._turn.lock:
                current, following = self._sets
                schedule.run(*arrays[:inputs], *current, *arrays[inputs:], *following)
                self._sets = following, current

        def compute(arrays: Sequence[Array]) -> list[Array]:
            with self._turn.lock:
                results = schedule.results([*arrays, *self._sets[0]])
                self._check([result.shape for result in results[outputs:]])
                self._sets = results[outputs:], self._sets[1]
                return results[:outputs]

        own = schedule.inputs[:inputs], schedule.outputs[:outputs]
        unsure = not all(is_complete(shape) for shape, _ in schedule.outputs[outputs:])
        return Schedule(
            filling(compute, inputs) if unsure else run, *own, schedule.arena_bytes, schedule.compute and compute
        )

    def _check(self, shapes: Sequence[Shape]) -> None:
        for name, own, shape in zip(self._types, self.shapes, shapes, strict=True):
            if is_complete(shape) and shape != own:
                raise InvalidParameterError(f'the variable "{name}" has the shape {own}, so it cannot become {shape}')
