"""From the files on a command line to one array for each of a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import click

import lanewise as lw
from lanewise.cli.arrays import fit_array, read_arrays
from lanewise.cli.options import match_inputs
from lanewise.cli.pictures import Normalization, read_picture
from lanewise.graph.dtypes import Array

_ARRAY_SUFFIXES = (".npy", ".npz")

_Source = tuple[Path, Array | None]
"""A file, and the array taken from it. A picture has none yet: how it is read depends on the input that gets it."""


def read_feeds(
    arguments: Sequence[str], types: Mapping[str, lw.TensorType], normalization: Normalization | None
) -> dict[str, Array]:
    """Read each `FILE` or `NAME=FILE`, and fit it to its input."""
    given = [source for argument in arguments for source in _sources(*_split(argument, types), types)]
    sources = match_inputs(given, types, "an array or picture")
    if missing := [name for name in types if name not in sources]:
        raise click.UsageError(f"no file is given for the input(s) {missing}")
    if normalization and all(array is not None for _, array in sources.values()):
        raise click.UsageError("--mean and --std apply to pictures, and no input is one")
    feeds = {}
    for name, (path, array) in sources.items():
        try:
            type = types[name]
            feeds[name] = read_picture(path, type, normalization) if array is None else fit_array(array, type)
        except lw.Error as error:
            raise error.within(f'{path} as the input "{name}"') from None
    return feeds


def _split(argument: str, names: Collection[str]) -> tuple[str | None, Path]:
    """Both an input's name and a path may hold an equals sign."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    return name, Path(os.path.expanduser(argument if name is None else argument[len(name) + 1 :]))


def _sources(name: str | None, path: Path, names: Collection[str]) -> list[tuple[str | None, _Source]]:
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        return [(name, (path, None))]
    arrays = read_arrays(path)
    if name in arrays:
        return [(name, (path, arrays[name]))]
    if len(arrays) == 1:
        ((key, array),) = arrays.items()
        return [(key if name is None and key in names else name, (path, array))]
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    if name is None and arrays and (unnamed or all(key in names for key in arrays)):
        return [(key if key in names else None, (path, array)) for key, array in arrays.items()]
    wanted = list(names) if name is None else [name]
    raise click.ClickException(f"{path} holds the arrays {list(arrays)}; name them after the input(s) {wanted}")
