"""Back ends: `get("native")`, `get("reference")`, and the protocol for writing another."""

from lanewise.backends.protocol import Backend, Support, Tensor, Workload
from lanewise.backends.registry import get

__all__ = ["Backend", "Support", "Tensor", "Workload", "get"]
