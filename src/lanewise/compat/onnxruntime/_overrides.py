"""How a session's options and `set_seed` change the model that it loads, and which models the options refuse."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from lanewise.compat.onnxruntime._errors import Fail, InvalidArgument
from lanewise.compat.onnxruntime._options import DATA_FOLDER, IMPOSSIBLE_ENTRIES, STRICT_SHAPES, SessionOptions
from lanewise.formats.onnx import schema
from lanewise.formats.onnx.tensors import Tensors
from lanewise.graph.declared import DeclaredShape
from lanewise.graph.dtypes import Array
from lanewise.graph.source import Source


def seed_random_operators(graph: schema.Graph, seed: int | None) -> None:
    """After `set_seed`, give each random operator without a seed one of its own."""
    if seed is None:
        return
    generator = np.random.default_rng(seed)
    for node in schema.every_node(graph.nodes):
        if node.op_type.startswith("Random") and not node.domain:
            node.attributes.setdefault("seed", generator.random())


def tensors(graph: schema.Graph, source: str | bytes, weights: Source, options: SessionOptions) -> Tensors:
    """The model's tensors, with those of the options in their places."""
    if folder := options._entries.get(DATA_FOLDER):
        found = Tensors(os.path.abspath(os.path.join(folder, "<model>")), weights)
    else:
        found = Tensors(os.path.abspath(source) if isinstance(source, str) else None, weights)
    for name, array in options._external_initializers.items():
        _check_external(name, graph.initializers.get(name), array)
    for name, array in (options._external_initializers | options._initializers).items():
        if name in graph.initializers:
            found.replace(graph.initializers[name], array)
    return found


def check_options(graph: schema.Graph, inferred: Sequence[DeclaredShape | None], options: SessionOptions) -> None:
    """Refuse options that contradict the model, whose outputs have the `inferred` shapes."""
    for (key, value), reason in IMPOSSIBLE_ENTRIES.items():
        if options._entries.get(key) == value:
            raise Fail.with_message(f"{key} cannot be {value!r}: {reason}")
    for entry in graph.inputs:
        for axis in entry.type.message(1).message(2).messages(1):
            size = options._sizes_by_denotation.get(axis.text(3).lower())
            if size is not None and axis.integer(1, size) != size:
                raise InvalidArgument.with_message(f'{axis.text(3)} cannot be {size}: "{entry.name}" is {entry.shape}')
    if options._entries.get(STRICT_SHAPES) == "1":
        for entry, shape in zip(graph.outputs, inferred, strict=True):
            if entry.shape is not None and shape is not None and _conflict(entry.shape, shape):
                raise Fail.with_message(f'the output "{entry.name}" is declared as {entry.shape}, but it is {shape}')


def _conflict(first: DeclaredShape, second: DeclaredShape) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def _check_external(name: str, tensor: schema.Tensor | None, array: Array) -> None:
    if tensor is None or tensor.message.integer(14) != 1:
        raise Fail.with_message(f'the model has no initializer "{name}" with external data')
    dtype, shape = schema.dtype_of(tensor.message.integer(2)), tensor.message.integers(1)
    if (array.dtype, array.shape) != (dtype.numpy, shape) or dtype.bits < 8:
        raise Fail.with_message(
            f'the initializer "{name}" is {dtype} {shape}, so it cannot be {array.dtype} {array.shape}'
        )
