"""Options for sessions and runs. Those that tune the original's own machinery are kept, and change nothing."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from lanewise.compat.onnxruntime._environment import CPU
from lanewise.compat.onnxruntime._errors import Fail
from lanewise.compat.onnxruntime._values import OrtValue
from lanewise.graph.dtypes import Array

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
STRICT_SHAPES = "session.strict_shape_type_inference"
IMPOSSIBLE_ENTRIES = {
    ("session.load_model_format", "ORT"): "the model is in the ONNX format",
    ("session.disable_cpu_ep_fallback", "1"): f"the only provider is {CPU}",
}


class _Choice(enum.IntEnum):
    __str__ = enum.Enum.__str__


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False, slots=True)
class _Options:
    """An attribute keeps the type of its default."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(getattr(self, name, value))
        if kind is int:
            value = operator.index(value)
        elif kind is bool:
            value = bool(value)
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        object.__setattr__(self, name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"a configuration entry's key and value are strings, not {key!r} and {value!r}")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the {type(self).__name__} have no configuration entry {key!r}")
        return self._entries[key]


@dataclass(eq=False, slots=True)
class RunOptions(_Options):
    """While `terminate` is set, runs with these options fail. It does not interrupt one that has begun."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._entry


@dataclass(eq=False, slots=True)
class SessionOptions(_Options):
    """`intra_op_num_threads` is the number of threads, with 0 for every CPU that the process may use."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name.setdefault(name, operator.index(size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation.setdefault(denotation.lower(), operator.index(size))

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use `value` instead of the model's initializer of this name."""
        _add_once(self._initializers, name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Use `values` instead of the external data of these initializers, whose types and shapes they must have."""
        for name, value in zip(names, values, strict=True):
            _add_once(self._external_initializers, name, value)

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> None:
        raise Fail.with_message(f"Lanewise cannot load the operators in {path}; define them with lw.custom_operator")

    def _cache_key(self) -> tuple[object, ...]:
        """The options that change the graph or refuse the model, other than initializers and `DATA_FOLDER`."""
        entries = [entry for entry in [(STRICT_SHAPES, "1"), *IMPOSSIBLE_ENTRIES] if entry in self._entries.items()]
        return sorted(self._sizes_by_name.items()), sorted(self._sizes_by_denotation.items()), entries

    def _snapshot(self) -> SessionOptions:
        """A copy that later changes to these options do not reach."""
        snapshot = SessionOptions()
        for entry in fields(self):
            setattr(snapshot, entry.name, copy.copy(getattr(self, entry.name)))
        return snapshot


def _add_once(initializers: dict[str, Array], name: str, value: OrtValue) -> None:
    if name in initializers:
        raise RuntimeError(f'the options already have a value for the initializer "{name}"')
    initializers[name] = value.numpy()
