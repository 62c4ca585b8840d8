"""Reading a session's model. A session that the model cache serves imports this only for a variant or a profile."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from lanewise.compat.onnxruntime import _errors as errors
from lanewise.compat.onnxruntime import _overrides as overrides
from lanewise.compat.onnxruntime._descriptions import Description, ModelMetadata, NodeArg, Shapes
from lanewise.compat.onnxruntime._maps import maps_type_name
from lanewise.compat.onnxruntime._options import SessionOptions
from lanewise.compat.onnxruntime._values import tensor_type_name, type_name
from lanewise.errors import ModelFormatError
from lanewise.formats.detection import describe, is_onnx
from lanewise.formats.onnx import interface, schema
from lanewise.formats.onnx.reader import convert_model, parse_onnx
from lanewise.graph.declared import DeclaredShape
from lanewise.graph.graph import Graph, Value
from lanewise.graph.ports import SMALL_KINDS, Port, ports_of
from lanewise.graph.source import Bytes, Source, contents


class ParsedModel:
    """A model with a session's options applied. It holds the `weights` that it is read through."""

    def __init__(self, model: str | bytes, options: SessionOptions, seed: int | None, weights: Source) -> None:
        self._path, self._options, self._weights = model if isinstance(model, str) else None, options, weights
        self._content = weights.hold(model) if isinstance(model, bytes) else _open(model, weights)
        self._header, self._written = _parse(self._content)
        overrides.seed_random_operators(self._written.graph, seed)
        self._tensors = overrides.tensors(self._written.graph, model, weights, options)

    def graph(self, shapes: Shapes) -> Graph:
        """The model's graph, for inputs that are declared with these shapes."""
        return self._weights.own(convert_model(self._written, self._tensors, shapes))

    def declared(self) -> tuple[Graph, Description]:
        """The graph for the inputs that the model declares. No file is opened after this."""
        header, written, options = self._header, self._written.graph, self._options
        entries = [entry for entry in written.inputs if header.has_defaults or entry.name not in written.initializers]
        sizes = options._sizes_by_name, options._sizes_by_denotation
        shapes = {entry.name: interface.fixed_shape(entry, *sizes) for entry in entries}
        required = [name for name in shapes if name not in written.initializers]
        graph = self.graph({name: shapes[name] for name in required})
        ports = ports_of(graph.metadata)
        hidden = {part for port in ports.values() for part in port.parts[1:]}
        outputs = {name: value for name, value in graph.outputs.items() if name not in hidden}
        overrides.check_options(written, [value.shape for value in outputs.values()], options)
        dtypes = {entry.name: str(dtype) for entry in entries if (dtype := entry.tensor.dtype)}
        feedable = [
            _node_argument(entry, dtype.numpy, shapes[entry.name], ports.get(entry.name))
            for entry in entries
            if (dtype := entry.tensor.dtype)
        ]
        results = zip(written.outputs, outputs.items(), strict=True)
        self.open_external_data()
        return graph, Description(
            self._metadata(),
            [entry for entry in feedable if entry.name not in written.initializers],
            [entry for entry in feedable if entry.name in written.initializers],
            [_result(entry, value, ports.get(name)) for entry, (name, value) in results],
            shapes,
            dtypes,
            required,
        )

    def open_external_data(self) -> None:
        self._tensors.open_external_data(self._written)

    def write_optimized(self) -> None:
        from lanewise.compat.onnxruntime._optimized import write_optimized

        write_optimized(self._content, self._path, self._tensors, self._options)

    def _metadata(self) -> ModelMetadata:
        header = self._header
        version = 2**63 - 1 if header.version is None else header.version
        texts = header.description, header.graph_name, header.graph_description
        return ModelMetadata(header.producer, header.domain, version, *texts, dict(self._written.metadata))


def _open(path: str, weights: Source) -> Bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise errors.InvalidProtobuf.with_message(f"the model {path} is not a regular file")
    try:
        return weights.open(os.path.abspath(path))
    except OSError as error:
        status = errors.NoSuchFile if isinstance(error, FileNotFoundError) else errors.Fail
        raise status.with_message(f"cannot read the model {path}: {error.strerror}") from None


def _parse(content: Bytes) -> tuple[interface.Header, schema.Model]:
    if bytes(contents(content[4:8])) == b"ORTM":
        raise errors.NotImplemented.with_message(
            "the model is in the .ort format; give the .onnx file that it was made from"
        )
    try:
        if not (header := interface.read_header(content)).has_graph:
            raise errors.InvalidArgument.with_message("the model has no graph")
        return header, parse_onnx(content)
    except ModelFormatError as error:
        reason = error if is_onnx(content) else f"not an ONNX model, but {describe(content)}"
        raise errors.InvalidProtobuf.with_message(reason) from None


def _result(entry: schema.Declaration, value: Value, port: Port | None) -> NodeArg:
    if port and port.kind == "maps":
        return NodeArg(entry.name, maps_type_name(port.labels), ())
    is_text = port and port.kind == "strings"
    return _node_argument(entry, np.dtype(object) if is_text else value.dtype.numpy, value.shape, port)


def _node_argument(
    entry: schema.Declaration, dtype: np.dtype[Any], known: DeclaredShape | None, port: Port | None
) -> NodeArg:
    """The written shape, completed by the `known` one. Where they conflict, only what they agree on is left."""
    type, written = type_name(dtype), interface.written_shape(entry.tensor)
    if port and port.kind in SMALL_KINDS:
        type = tensor_type_name(port.kind)
    if port and port.is_sequence:
        type, written, known = f"seq({type})", None, None
    if port and port.is_optional:
        type = f"optional({type})"
    if written is None or known is None:
        shape = list(written or known or ())
    elif len(written) != len(known):
        shape = []
    elif any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(written, known, strict=True)):
        shape = [a if a == b else None for a, b in zip(written, known, strict=True)]
    else:
        shape = [b if isinstance(b, int) or a is None else a for a, b in zip(written, known, strict=True)]
    return NodeArg(entry.name, type, tuple(shape))
