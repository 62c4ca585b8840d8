"""Opening and saving model files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from lanewise import limits
from lanewise.backends import Backend
from lanewise.compiler.placement import DEFAULT_BACKENDS
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Graph
from lanewise.plan.workspace import Workspace
from lanewise.runtime.arguments import checked_memory
from lanewise.runtime.runtime import Runtime

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


def read(model: Model, *, signature: str | None = None) -> Graph:
    """The graph of a model, given its path or its bytes. The format is told by the content.

    `signature` names an entry point of a TFLite model, and the inputs and outputs then have that signature's names.
    """
    from lanewise.formats import read_model

    with limits.Budget(None):
        return read_model(model, signature)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a graph to a file that `read` and `load` open, in this release and every later one.

    The file is ONNX with Lanewise's own operators. If anything fails, `path` is left as it was.
    """
    from lanewise.formats import save_model

    save_model(graph, path)


def load(
    model: Model,
    *,
    signature: str | None = None,
    threads: int | None = None,
    backends: Sequence[str | Backend] = DEFAULT_BACKENDS,
    precision: DTypeLike = "float32",
    quantize_weights: DTypeLike | None = None,
    winograd: bool = True,
    skip_passes: Collection[str] = (),
    workspace: Workspace | None = None,
    max_memory: int | None = None,
    state: Mapping[str, str] | None = None,
    extra_outputs: Sequence[str] = (),
    watch: Callable[[str, Array], object] | None = None,
) -> Runtime:
    """A model, ready to run: `Runtime(read(model), ...)`."""
    from lanewise.formats import open_model

    with contextlib.ExitStack() as stack:
        with limits.Budget(checked_memory(max_memory)):
            graph = stack.enter_context(open_model(model, signature))
        return Runtime(
            graph,
            threads=threads,
            backends=backends,
            precision=precision,
            quantize_weights=quantize_weights,
            winograd=winograd,
            skip_passes=skip_passes,
            workspace=workspace,
            max_memory=max_memory,
            state=state,
            extra_outputs=extra_outputs,
            watch=watch,
        )
