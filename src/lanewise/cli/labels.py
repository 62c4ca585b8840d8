"""Label files: UTF-8 text with the name of class 0 on the first line, of class 1 on the next, and so on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import click

_BACKGROUND = ("background", "__background__", "_background_", "dummy", "???")


def read_labels(path: Path) -> list[str]:
    """Every line, but for blank ones at the end."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise click.ClickException(f"{path} is not UTF-8 text; save it as UTF-8, with one label on each line")
    if not text.strip():
        raise click.ClickException(f"{path} holds no labels")
    return [line.strip() for line in text.rstrip().split("\n")]


def match_labels(path: Path, labels: list[str], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[str]]:
    """The labels of each output that has one score per label for each item of its batch.

    A first label that says "background" is dropped for an output that lacks such a class. Any other difference in
    count is refused, since it would shift every name.
    """
    counts = {name: count for name, shape in shapes.items() if (count := _class_count(shape))}
    candidates = [labels, labels[1:]] if labels[0].lower() in _BACKGROUND else [labels]
    for names in candidates:
        if matched := {output: names for output, count in counts.items() if count == len(names)}:
            return matched
    if not counts:
        raise click.ClickException(f"--labels needs an output of class scores, but the shapes are {dict(shapes)}")
    output, count = min(counts.items(), key=lambda item: abs(item[1] - len(labels)))
    hint = ""
    if "" in labels:
        hint = f"; line {labels.index('') + 1} is blank, and counts as one"
    elif count == len(labels) + 1:
        hint = '; if class 0 is the background, add "background" as the first line'
    raise click.ClickException(f'{path} has {len(labels)} labels, but the output "{output}" has {count} classes{hint}')


def _class_count(shape: tuple[int, ...]) -> int:
    """The classes of (C,), (N, C), (N, 1, 1, C), (N, C, 1, 1) and the like, or 0 for any other shape."""
    item = shape[1:] or shape
    return max(item) if item and max(item) == math.prod(item) else 0
