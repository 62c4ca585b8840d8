"""Back ends by name. Each is imported when it is first asked for."""

from __future__ import annotations

import pkgutil

from lanewise.backends.protocol import Backend
from lanewise.errors import InvalidParameterError

_BUILT_IN = {
    "native": "lanewise.backends.native.backend:NativeBackend",
    "reference": "lanewise.backends.reference:ReferenceBackend",
}


def get(name: str) -> Backend:
    """The back end with this name."""
    if not isinstance(name, str) or name not in _BUILT_IN:
        raise InvalidParameterError(f"there is no back end {name!r}; the back ends are {', '.join(_BUILT_IN)}")
    backend: Backend = pkgutil.resolve_name(_BUILT_IN[name])()
    return backend
