"""A graph's variables, from one run to the next. They are the last inputs and the last outputs of its executable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.backends.host import Executable
from lanewise.errors import InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import is_complete
from lanewise.graph.tensors import TensorType, copy_of
from lanewise.plan.workspace import allocate
from lanewise.process import ForkSafeLock
from lanewise.runtime.arrays import as_input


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
        self._mutex = ForkSafeLock()

    def read(self) -> dict[str, Array]:
        with self._mutex.lock:
            return {name: copy_of(array) for name, array in zip(self._types, self._sets[0], strict=True)}

    def reset(self, given: Mapping[str, Any]) -> None:
        arrays = [as_input(n, given.get(n, self._initial[n]), type, "variable") for n, type in self._types.items()]
        self.check([array.shape for array in arrays])
        with self._mutex.lock:
            self._sets = [copy_of(array) for array in arrays], self._sets[1]

    def run(self, executable: Executable, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Compute these outputs, for an executable that is known to keep the variables' shapes."""
        with self._mutex.lock:
            current, following = self._sets
            executable.run(*inputs, *current, *outputs, *following)
            self._sets = following, current

    def results(self, executable: Executable, inputs: Sequence[Array]) -> list[Array]:
        with self._mutex.lock:
            current, spare = self._sets
            results = executable.results([*inputs, *current], spare)
            following = results[-len(current) :]
            self.check([array.shape for array in following])
            self._sets = following, current
            return results[: -len(current)]

    def check(self, shapes: Sequence[Any]) -> None:
        for name, own, shape in zip(self._types, self.shapes, shapes, strict=True):
            if is_complete(shape) and shape != own:
                raise InvalidParameterError(f'the variable "{name}" has the shape {own}, so it cannot become {shape}')
