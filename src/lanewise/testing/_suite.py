"""Holding a back end to the reference, in one case or in all."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import lanewise as lw
from lanewise import ops
from lanewise.backends import Backend, Support
from lanewise.compiler import passes
from lanewise.compiler.placement import resolve_backends
from lanewise.testing._case import Case
from lanewise.testing._samples import raw
from lanewise.testing._tables import collect
from lanewise.testing._tolerances import assert_close


@dataclass(frozen=True)
class LayerTest:
    """One operator, or a small graph, with its inputs and its tolerance. `cases` makes these."""

    name: str
    operator: str | None
    """The name of the function in `lanewise.ops`, or None for a small graph."""
    _case: Case = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def check(self, backend: str | Backend) -> Support:
        """Compare a back end's results with the reference's, and raise an AssertionError that says where they differ.

        The graph is run with fixed sizes and with sizes that vary, twice each. If the back end takes neither form,
        the answer is false and has the `reason`.
        """
        (backend,) = resolve_backends([backend])
        answers = []
        for sizes in ("fixed",) if self._case.needs_sizes else ("fixed", "open"):
            graph = self._case.graph(sizes)
            answers.append(_support(backend, graph))
            if answers[-1]:
                self._compare(lw.Runtime(graph, backends=[backend], threads=1), sizes)
        return Support() if any(answers) else answers[0]

    def _compare(self, runtime: lw.Runtime, sizes: str) -> None:
        case = self._case
        for turn in ("first", "second"):
            results = runtime.run(*(raw(tensor).copy() for tensor in case.inputs)).values()
            for index, (result, type) in enumerate(zip(results, runtime.outputs.values(), strict=True)):
                try:
                    assert_close(
                        result, case.reference_results[index], case.tolerance, quantized=bool(type.quantization)
                    )
                except AssertionError as error:
                    raise AssertionError(f"output {index} of the {turn} run with {sizes} sizes: {error}") from None


def _support(backend: Backend, graph: lw.Graph) -> Support:
    answers = {node: backend.supports(node) for node in passes.optimize(graph, (), ()).nodes}
    if not answers:
        return Support("the graph is optimized away before a back end sees it")
    return next((Support(f"{node.op}: {answer.reason}") for node, answer in answers.items() if not answer), Support())


@dataclass(frozen=True)
class Report:
    """What became of each case, by name. It is true if some passed and none failed."""

    passed: tuple[str, ...]
    refused: Mapping[str, str]
    """The back end's reasons."""
    failed: Mapping[str, str]
    """Where a result is wrong, or what was raised."""

    def __bool__(self) -> bool:
        return bool(self.passed) and not self.failed

    def __repr__(self) -> str:
        counts = f"{len(self.passed)} passed, {len(self.refused)} refused, {len(self.failed)} failed"
        return "\n".join([counts, *(f"{name}: {fault}" for name, fault in self.failed.items())])


def cases(*, operators: Collection[str] | None = None, exhaustive: bool = False) -> list[LayerTest]:
    """The layer tests, each with a name of its own. Later releases may add, change and rename them.

    `operators` keeps only the cases of these functions of `lanewise.ops`. `exhaustive` adds many more types and sizes.
    """
    wanted = None if operators is None else _function_names(operators)
    seen: Counter[str] = Counter()
    tests = []
    for case in _every_case(bool(exhaustive)):
        seen[case.name] += 1
        if wanted is None or case.operator in wanted:
            tests.append(
                LayerTest(case.name + (f"-{seen[case.name]}" if seen[case.name] > 1 else ""), case.operator, case)
            )
    return tests


def check_backend(
    backend: str | Backend, *, operators: Collection[str] | None = None, exhaustive: bool = False
) -> Report:
    """Run the `cases` on a back end, given by name or as an instance. An exception from it is a failure too."""
    (backend,) = resolve_backends([backend])
    passed, refused, failed = [], {}, {}
    for test in cases(operators=operators, exhaustive=exhaustive):
        try:
            support = test.check(backend)
        except Exception as error:
            failed[test.name] = f"{type(error).__name__}: {error}"
        else:
            if support:
                passed.append(test.name)
            else:
                refused[test.name] = support.reason
    return Report(tuple(passed), refused, failed)


def _function_names(operators: Iterable[str]) -> set[str]:
    if isinstance(operators, str) or not isinstance(operators, Iterable):
        raise lw.InvalidParameterError(f'operators must be a list such as ["add", "conv2d"], not {operators!r}')
    known = {name: function.__name__ for name, function in vars(ops).items() if not name.startswith("_")}
    names = list(operators)
    if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
        raise lw.InvalidParameterError(f"{unknown[0]!r} is not the name of a function in lanewise.ops")
    return {known[name] for name in names}


@functools.cache
def _every_case(exhaustive: bool) -> list[Case]:
    from lanewise.testing._product_formats import EXTREME_LAYERS, random_layers  # importing it makes their tensors

    layers = [*random_layers(range(6 if exhaustive else 1)), *EXTREME_LAYERS]
    found = [
        *collect("CASES"),
        *(replace(layer, bounds=None).as_case() for layer in layers),
        *collect("REFERENCE_CASES"),
    ]
    if exhaustive:
        found += [*collect("SWEEP_CASES"), *(layer.as_case() for layer in layers if layer.bounds)]
    return found
