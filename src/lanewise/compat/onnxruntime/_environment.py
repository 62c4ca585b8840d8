"""The module's own functions. The CPU is the only provider, and Lanewise has neither a log nor telemetry."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import lanewise
from lanewise.compat._importing import VERSIONS

CPU = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[dict[Any, Any]] | None
_seed: int | None = None


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """Warn of any but the CPU, and raise ValueError for a malformed list."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if providers and options and len(options) != len(listed):
        raise ValueError(f"there are {len(listed)} providers, but {len(options)} provider_options")
    seen = set()
    for provider in listed:
        match provider:
            case str(name) | (str(name), dict()):
                if name in seen:
                    warnings.warn(f"Duplicate provider '{name}' is ignored", stacklevel=3)
                elif name != CPU:
                    warnings.warn(
                        f"Specified provider '{name}' is not in available provider names: {CPU}", stacklevel=3
                    )
                seen.add(name)
            case _:
                raise ValueError(f"a provider is a name, or a tuple of a name and a dict, not {provider!r}")


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSIONS["onnxruntime"]


def get_build_info() -> str:
    return f"Lanewise {lanewise.__version__}, standing in for ONNX Runtime {get_version_string()}"


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int, /) -> None:
    if not 0 <= severity <= 4:
        raise RuntimeError(f"a severity is from 0 (verbose) to 4 (fatal), not {severity}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Does nothing."""


def enable_telemetry_events() -> None:
    """Does nothing."""


def disable_telemetry_events() -> None:
    """Does nothing."""


def set_seed(seed: int, /) -> None:
    """Make the random operators of the sessions that are created from now on repeat their series."""
    global _seed
    _seed = operator.index(seed) % (1 << 64)


def default_seed() -> int | None:
    return _seed


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing."""
