"""One executable for each way to declare the inputs, made when a run first needs it. A plan is for given ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise.backends.host import Executable, Symbols
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import DeclaredShape, FixedShape, declared_shape
from lanewise.plan.runner import Measures

Declaration = tuple[DeclaredShape, ...]


class Dispatcher:
    """`declare` gives what is fixed about some shapes of the `inputs`. It must have few different results."""

    nbytes = 0

    def __init__(
        self,
        inputs: int,
        declare: Callable[[Sequence[FixedShape]], Declaration],
        make: Callable[[Declaration], Executable],
    ) -> None:
        self._inputs, self._declare, self._make = inputs, declare, make
        self._made: dict[Declaration, Executable] = {}

    def run(self, *arrays: Array) -> None:
        self.choose([array.shape for array in arrays[: self._inputs]]).run(*arrays)

    def results(self, inputs: Sequence[Array], spare: Sequence[Array] = ()) -> list[Array]:
        return self.choose([array.shape for array in inputs]).results(inputs, spare)

    def call(self, inputs: Sequence[Array], symbols: Symbols) -> list[Array]:
        return self.choose([array.shape for array in inputs]).call(inputs, symbols)

    def measure(self, shapes: Sequence[FixedShape], symbols: Symbols | None = None) -> Measures:
        return self.choose(shapes).measure(shapes, symbols)

    def choose(self, shapes: Sequence[FixedShape]) -> Executable:
        if (known := self._made.get(declared := self._declare(shapes))) is None:
            known = self._made.setdefault(declared, self._make(tuple(map(declared_shape, declared))))
        return known
