"""Neural network inference on CPUs, with SIMD kernels written in Python."""

from typing import TYPE_CHECKING

from lanewise import backends
from lanewise.api.models import load, read, save
from lanewise.errors import (
    Error,
    FallbackWarning,
    InvalidParameterError,
    InvalidStateError,
    ModelFormatError,
    OutOfMemoryError,
    UnsupportedError,
)
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.quantization import Quantization
from lanewise.graph.tensors import Quantized, TensorType
from lanewise.plan.workspace import Workspace
from lanewise.runtime.runtime import Runtime

if TYPE_CHECKING:
    from lanewise import ops
    from lanewise.api.custom import custom_operator
    from lanewise.api.operator import Operator
else:
    _LATER = {
        "ops": "lanewise.ops",
        "custom_operator": "lanewise.api.custom:custom_operator",
        "Operator": "lanewise.api.operator:Operator",
    }
    """A program that only runs a model need not wait for these to be imported."""

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'lanewise' has no attribute {name!r}")
        import pkgutil

        return globals().setdefault(name, pkgutil.resolve_name(_LATER[name]))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


__version__ = "0.1.0"

__all__ = [
    "Error",
    "FallbackWarning",
    "Graph",
    "InvalidParameterError",
    "InvalidStateError",
    "ModelFormatError",
    "Node",
    "Operator",
    "OutOfMemoryError",
    "Quantization",
    "Quantized",
    "Runtime",
    "TensorType",
    "UnsupportedError",
    "Value",
    "Workspace",
    "backends",
    "custom_operator",
    "load",
    "ops",
    "read",
    "save",
]
