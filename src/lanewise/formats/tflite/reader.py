"""From the bytes of a model to the graph of its first subgraph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lanewise.errors import Error, InvalidParameterError, ModelFormatError, UnsupportedError
from lanewise.formats.names import unique_names
from lanewise.formats.tflite import schema
from lanewise.formats.tflite.call import Call
from lanewise.formats.tflite.converters import CONVERTERS
from lanewise.formats.tflite.tensors import Tensors
from lanewise.graph.graph import Graph

_ADVICE = {"custom 'edgetpu-custom-op'": "this model is compiled for an Edge TPU, so use the one it was compiled from"}


def read_tflite(content: bytes) -> Graph:
    try:
        with np.errstate(all="ignore"):  # a damaged scale may be a signalling NaN, or overflow
            return _read(content)
    except InvalidParameterError as error:  # the graph's rules were broken by the file, not by the caller
        raise ModelFormatError(str(error)) from None


def _read(content: bytes) -> Graph:
    model = schema.Model.root(content)
    if model.version != schema.VERSION:
        raise ModelFormatError(f"the TFLite schema version must be {schema.VERSION}, not {model.version}")
    subgraph = schema.entry(model.subgraphs, 0, "subgraph")
    if not subgraph.outputs:
        raise ModelFormatError("the model has no outputs")
    kinds = [schema.entry(model.operator_codes, op.opcode_index, "operator code").name for op in subgraph.operators]
    _check_supported(kinds)

    graph = Graph()
    tensors = Tensors(graph, content, model, subgraph)
    input_names, output_names = unique_names(
        [tensors.declaration(index).name for index in subgraph.inputs],
        [tensors.declaration(index).name for index in subgraph.outputs],
    )
    for index, name in zip(subgraph.inputs, input_names, strict=True):
        tensors.add_input(index, name)
    # Operators are stored in the order that they run, so a cycle shows as a tensor that is read before it is written.
    for number, (kind, operator) in enumerate(zip(kinds, subgraph.operators, strict=True)):
        try:
            Call(tensors, operator, f"{kind.lower()}_{number}").convert(CONVERTERS[kind])
        except Error as error:
            raise error.within(f"operator {number} ({kind})") from None
    for index, name in zip(subgraph.outputs, output_names, strict=True):
        graph.output(name, tensors.value(index))
    return graph


def _check_supported(kinds: Sequence[str]) -> None:
    if missing := Counter(kind for kind in kinds if kind not in CONVERTERS):
        first = {kind: number for number, kind in reversed(list(enumerate(kinds)))}
        listed = ", ".join(
            f"{kind} (operator {first[kind]}{f' and {count - 1} more' if count > 1 else ''})"
            for kind, count in missing.items()
        )
        advice = "".join(f"; {_ADVICE[kind]}" for kind in missing if kind in _ADVICE)
        raise UnsupportedError(f"these TFLite operators are not supported: {listed}{advice}")
