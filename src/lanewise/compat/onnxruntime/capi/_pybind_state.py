"""The original's other name for its compiled module."""

from lanewise.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403


def __getattr__(name: str) -> object:
    if name.startswith("quantize_"):
        raise ImportError(
            f"{name} is compiled into the real onnxruntime; quantize in a process without lanewise.compat.install()"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
