"""Neural network inference on CPUs, with SIMD kernels written in Python."""

from lanewise import backends, ops
from lanewise.api.models import load, read
from lanewise.api.operator import Operator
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
from lanewise.runtime.runtime import Runtime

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
    "backends",
    "load",
    "ops",
    "read",
]
