"""Answering imports of other engines with the stand-ins.

An import under an original's name gives the very module that `lanewise.compat` holds, so a class is the same one by
either name. ONNX Runtime's tools are plain Python, so where the real package is installed they come from it, and use
the stand-in to run models.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from lanewise.errors import InvalidStateError

VERSIONS = {"onnxruntime": "1.32.0", "tflite_runtime": "2.14.0", "ai_edge_litert": "2.4.1"}
"""The release of each package that its stand-in claims to be."""

_STAND_INS = {
    "onnxruntime": "lanewise.compat.onnxruntime",
    "tflite_runtime.interpreter": "lanewise.compat.tflite",
    "ai_edge_litert.interpreter": "lanewise.compat.tflite",
}
_TOOLS = tuple(f"onnxruntime.{name}." for name in ("backend", "datasets", "quantization", "tools", "transformers"))


def install() -> None:
    """Make `onnxruntime`, `tflite_runtime.interpreter` and `ai_edge_litert.interpreter` import as the stand-ins.

    Call it before importing a library that uses them. It imports nothing itself, and a second call changes nothing.
    """
    if _FINDER in sys.meta_path:
        return
    if imported := [name for name in VERSIONS if sys.modules.get(name) is not None]:
        raise InvalidStateError(
            f"the real {imported[0]} is already imported; call lanewise.compat.install() before anything imports it"
        )
    sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return _tool_spec(name, path) if f"{name}.".startswith(_TOOLS) else _stand_in_spec(name)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`. Only a question by name is answered, so lists show what is really installed."""
        name = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if name in VERSIONS:
            from lanewise.compat._distribution import StandInDistribution

            yield StandInDistribution(name, VERSIONS[name])


class _Loader:
    """Loads the module `ours`, or with None an empty package that holds a stand-in."""

    def __init__(self, ours: str | None) -> None:
        self._ours = ours

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._ours is None:
            vars(module)["__version__"] = VERSIONS[module.__name__]
        else:  # an import gives whatever is in sys.modules after this
            sys.modules[module.__name__] = importlib.import_module(self._ours)


def _stand_in_spec(name: str) -> ModuleSpec | None:
    for original, ours in _STAND_INS.items():
        if name == original or name.startswith(f"{original}."):
            found = importlib.util.find_spec(ours + name.removeprefix(original))
            return found and _spec(name, found)
    return _spec(name, None) if name in VERSIONS else None


def _tool_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The real package's module if that is installed, and otherwise the stand-in's."""
    real = PathFinder.find_spec("onnxruntime")
    if real and real.origin:  # what uninstalling leaves of a folder has no origin
        return PathFinder.find_spec(name, real.submodule_search_locations if name.count(".") == 1 else path)
    if found := _stand_in_spec(name):
        return found
    raise ModuleNotFoundError(
        f"Lanewise's stand-in has no {name}. Run `pip install onnxruntime`: its tools then import as usual, "
        "and models still run on Lanewise",
        name=name,
    )


def _spec(name: str, ours: ModuleSpec | None) -> ModuleSpec:
    loader: Any = _Loader(ours.name if ours else None)
    spec = ModuleSpec(name, loader, origin=ours.origin if ours else __file__)
    spec.submodule_search_locations = ours.submodule_search_locations if ours else []
    return spec


_FINDER = _Finder()
