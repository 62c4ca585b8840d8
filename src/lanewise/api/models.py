"""Opening model files."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from lanewise.backends import Backend
from lanewise.graph.graph import Graph, discard
from lanewise.runtime.partition import DEFAULT_BACKENDS
from lanewise.runtime.runtime import Runtime

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


def read(model: Model) -> Graph:
    """The graph of a model, given its path or its bytes. The format is told by the content."""
    from lanewise.formats import read_model

    return read_model(model)


def load(
    model: Model,
    *,
    threads: int | None = None,
    backends: Sequence[str | Backend] = DEFAULT_BACKENDS,
    precision: DTypeLike = "float32",
    quantize_weights: DTypeLike | None = None,
    skip_passes: Collection[str] = (),
) -> Runtime:
    """A model, ready to run: `Runtime(read(model), ...)`."""
    graph = read(model)
    runtime = Runtime(
        graph,
        threads=threads,
        backends=backends,
        precision=precision,
        quantize_weights=quantize_weights,
        skip_passes=skip_passes,
    )
    discard(graph)
    return runtime
