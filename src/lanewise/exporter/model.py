"""A graph as one LLVM module, with all that a header or a JavaScript module must say about it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lanewise.backends.native.assembly import Assembled, assemble
from lanewise.backends.native.backend import CrossBackend
from lanewise.backends.native.lowering import WINOGRAD
from lanewise.backends.native.program import NativeProgram
from lanewise.backends.native.standalone import Standalone, fixed_module, general_module, most_bytes
from lanewise.compiler.compiled import CompiledGraph, CompileOptions, compile_graph
from lanewise.errors import Error, InvalidParameterError, QuantizationWarning, UnsupportedError, warn_caller
from lanewise.graph.declared import DeclaredShape, conforms, is_complete
from lanewise.graph.graph import Graph, every_node
from lanewise.graph.guards import NeedsFixedSizes
from lanewise.graph.inference import Assumptions
from lanewise.graph.ports import ports_of, refuse_packed
from lanewise.graph.shapes import as_declared
from lanewise.graph.signature import Signature
from lanewise.graph.tensors import TensorType
from lanewise.plan.context import declared_words
from lanewise.simd.targets import Target


class ExportOptions(NamedTuple):
    shapes: Mapping[str, DeclaredShape] = {}
    """Other shapes for some inputs."""
    outputs: tuple[str, ...] = ()
    """The tensors to give in place of the graph's outputs."""
    threads: int = 1
    """The work is cut into enough tasks for this many threads."""
    weight_types: tuple[str, ...] = ()
    winograd: bool = True


class Port(NamedTuple):
    name: str
    type: TensorType
    """A type of known rank. A size that varies is None or, in an input, perhaps a name that other sizes share."""
    overwrites: int | None = None
    """For a KV cache among the outputs, the input that may be the very same memory if their shapes are equal."""


class ExportedModel(NamedTuple):
    name: str
    """The prefix of every symbol."""
    target: Target
    built: Standalone
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    variables: int
    """How many of the last inputs and outputs are state. Each starts as the array `{name}_initial_input_{index}`."""
    uses_winograd: bool

    @property
    def is_general(self) -> bool:
        """Whether it is a `general_module`, and not a `fixed_module`."""
        return self.built.context_words > 0


def compile_model(
    graph: Graph, name: str, target: Target, options: ExportOptions, general: bool = False
) -> ExportedModel:
    """Compile a graph for export. `general` asks for the entry that takes a context, even if no size varies."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidParameterError(f"the name starts each C name, so it takes letters, digits and _, not {name!r}")
    refuse_packed(ports_of(graph.metadata).values(), "an exported model")
    given = _input_shapes(graph, options.shapes)
    compiled = _compiled(graph, given, target, options)
    ((segment, program),) = compiled.parts
    reads, writes = segment.inputs, segment.outputs
    assert isinstance(program, NativeProgram)
    initial = [variable.initial for variable in graph.variables.values()]
    declared = [*given.values(), *(array.shape for array in initial)]
    plans, results = _plans(program, declared, options.threads, list(given))
    for shape, array in zip(results[len(results) - len(initial) :], initial, strict=True):
        if not conforms(array.shape, shape):
            raise InvalidParameterError("the model's variables would change their shapes with these inputs")
    input_names, output_names = [*given, *graph.variables], [*(options.outputs or graph.outputs), *graph.variables]
    caches = _caches(compiled, declared, results)
    inputs = [Port(key, x.type.with_shape(shape)) for key, x, shape in zip(input_names, reads, declared, strict=True)]
    outputs = [
        Port(key, y.type.with_shape(shape), caches.get(number))
        for number, (key, y, shape) in enumerate(zip(output_names, writes, results, strict=True))
    ]
    _check_addressable([*inputs, *outputs], target)
    if plans[0].plan.is_static and not general:
        built = fixed_module(name, plans[0], target)
    else:
        io_words = declared_words(
            (type.dtype.itemsize, same_memory, type.shape) for _, type, same_memory in (*inputs, *outputs)
        )
        built = general_module(name, plans, io_words, target)
    for index, array in enumerate(initial, len(given)):
        built.module.add_bytes(f"{name}_initial_input_{index}", array.tobytes(), public=True)
    return ExportedModel(name, target, built, inputs, outputs, len(initial), WINOGRAD in plans[0].plan.kernels)


def _input_shapes(graph: Graph, changed: Mapping[str, DeclaredShape]) -> dict[str, DeclaredShape]:
    """A size that `changed` fixes is fixed in every input that has its name. One that it leaves open keeps its name."""
    if unknown := [key for key in changed if key not in graph.inputs]:
        raise InvalidParameterError(f'there is no input "{unknown[0]}"; the inputs are {list(graph.inputs)}')
    shapes, named = dict(changed), dict[str, int | str]()
    for key, shape in shapes.items():
        if (own := graph.inputs[key].shape) is None:
            continue
        Signature({key: own}).widened([shape])  # raises for another rank
        for old, new in zip(own, shape, strict=True):
            if isinstance(old, str) and new is not None and named.setdefault(old, new) != new:
                raise InvalidParameterError(
                    f'input "{key}": the size "{old}" is {named[old]} elsewhere, but {new} in {shape}'
                )
        shapes[key] = tuple(
            old if new is None and isinstance(old, str) else new for old, new in zip(own, shape, strict=True)
        )
    if unranked := [f'"{key}"' for key, value in graph.inputs.items() if value.shape is None and key not in shapes]:
        raise UnsupportedError(f"an exported model needs every rank, so give a shape for {', '.join(unranked)}")
    return {key: tuple(named.get(size, size) for size in shapes.get(key, x.shape)) for key, x in graph.inputs.items()}


def _compiled(
    graph: Graph, given: Mapping[str, DeclaredShape], target: Target, options: ExportOptions
) -> CompiledGraph:
    choices = CompileOptions(
        [CrossBackend(target), "reference"],
        weights=options.weight_types,
        tensors=options.outputs,
        winograd=options.winograd,
        drops_outputs=bool(options.outputs),
    )
    compiled, declared = compile_graph(graph, choices), Signature({key: v.shape for key, v in graph.inputs.items()})
    if compiled.quantization_warning:
        warn_caller(compiled.quantization_warning, QuantizationWarning)
    if (signature := declared.widened(list(given.values()))) is not declared:
        compiled = compiled.reopened(signature.declared)
    if len(compiled.parts) > 1 or not isinstance(compiled.parts[0].program, NativeProgram):
        supports = ((node, CrossBackend(target).supports(node)) for node in every_node(compiled.graph.nodes))
        refused = ", ".join(f"{node} ({support.reason})" for node, support in supports if not support)
        raise UnsupportedError(f"an exported model must be native, unlike {refused}")
    return compiled


def _plans(
    program: NativeProgram, declared: Sequence[DeclaredShape], threads: int, names: Sequence[str]
) -> tuple[list[Assembled], list[DeclaredShape]]:
    """The plan that Python would start with and, if that assumes anything, one that does not. Also the outputs' shapes.

    Nothing is assumed about the data: `measure` could not tell whether the shapes that it gives are right.
    """
    try:
        general, shapes = program.lower(declared, threads)
    except NeedsFixedSizes as need:
        axes = ", ".join(
            f'axis {axis} of "{names[number]}"' for number, axis in sorted(need.axes) if number < len(names)
        )
        raise UnsupportedError(f"{need}, so give a shape that fixes {axes}") from None
    plans, results = [assemble(general)], [as_declared(shapes[value]) for value in program.segment.outputs]
    if not plans[0].plan.is_static:
        with contextlib.suppress(Error):  # an assumption may contradict a rule
            usual, shapes = program.lower(declared, threads, assumptions := Assumptions())
            if assumptions.nodes and not shapes.assumes_of_data:
                plans.insert(0, assemble(usual))
    return plans, results


def _caches(compiled: CompiledGraph, reads: Sequence[DeclaredShape], writes: Sequence[DeclaredShape]) -> dict[int, int]:
    """The outputs that only write some rows of an input, and may have its shape. Each may be that input's memory."""
    return {
        y: x
        for y, x in compiled.io_layout.caches.items()
        if reads[x] == writes[y] or not is_complete(writes[y]) or not is_complete(reads[x])
    }


def _check_addressable(ports: Sequence[Port], target: Target) -> None:
    for name, type, _ in ports:
        size = math.prod(size for size in type.shape if isinstance(size, int)) * type.dtype.itemsize
        if size > (most := most_bytes(target)):
            raise UnsupportedError(f'"{name}" takes {size:,} bytes, and a tensor has {most:,} at most on {target.name}')
