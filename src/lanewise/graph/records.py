"""Frozen dataclasses that are quick to define."""

from __future__ import annotations

from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from typing import Any, ClassVar, dataclass_transform

from lanewise.graph.dims import same


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """Each subclass is a frozen dataclass. They share these methods, because generating them for every class
    would double the time of importing the package."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _by_name: ClassVar[dict[str, Field[Any]]]
    _positional: ClassVar[list[str]]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        doc, cls.__doc__ = cls.__doc__, "-"  # or else `dataclass` makes one up, slowly
        dataclass(init=False, repr=False, eq=False, match_args=False)(cls)
        cls.__doc__, cls._by_name = doc, {entry.name: entry for entry in fields(cls)}
        cls._positional = [entry.name for entry in fields(cls) if not entry.kw_only]
        cls._defaults = {entry.name: entry.default for entry in fields(cls) if entry.default is not MISSING}

    def __init__(self, *arguments: Any, **named: Any) -> None:
        given = dict(zip(self._positional, arguments, strict=False), **named)
        if len(given) != len(arguments) + len(named) or not given.keys() <= self._by_name.keys():
            raise TypeError(f"{type(self).__name__} takes {', '.join(self._by_name) or 'no arguments'}")
        (own := vars(self)).update(self._defaults, **given)
        if len(own) < len(self._by_name):
            raise TypeError(f"{type(self).__name__} needs {next(name for name in self._by_name if name not in own)}")
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def _values(self) -> tuple[Any, ...]:
        return tuple(map(vars(self).__getitem__, self._by_name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and type(other) is type(self) and same(self._values(), other._values())

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={vars(self)[name]!r}' for name in self._by_name)})"

    def __setattr__(self, name: str, _: object = None) -> None:
        raise FrozenInstanceError(f"cannot change the field {name!r}")

    __delattr__ = __setattr__
