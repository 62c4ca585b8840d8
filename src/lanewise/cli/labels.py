"""Label files: UTF-8 text with the name of class 0 on the first line, of class 1 on the next, and so on.

Lines may instead start with the numbers of their classes, as they also do in a printed dictionary.
"""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Mapping
from pathlib import Path

import click

from lanewise.cli.files import read_text

_BACKGROUND = ("background", "__background__", "_background_", "dummy", "???")
_NUMBERED = re.compile(r'"?([0-9]{1,9})"?(?:\s*[,;:|]\s*|\.?\s+)(.*)')


def read_labels(path: Path) -> list[str]:
    """Every line, but for blank ones at the end."""
    text = read_text(path)
    if not text.strip():
        raise click.ClickException(f"{path} holds no labels")
    lines = [line.strip() for line in text.rstrip().split("\n")]
    entries = lines
    if lines[0].startswith("{") and lines[-1].endswith("}"):
        entries = [line.strip() for line in text.strip()[1:-1].split("\n")]
    return _by_number([line for line in entries if line.strip(",;")]) or list(map(_unquoted, lines))


def _by_number(lines: list[str]) -> list[str]:
    """The labels of a file with an index column and perhaps headers, or none.

    Names such as "5 cents" start with numbers too, so an index must count up from 1, or from 0 with few gaps.
    """
    matches = [_NUMBERED.fullmatch(line) for line in lines]
    body = matches[next((index for index, match in enumerate(matches[:4]) if match), 0) :]
    names = {int(match[1]): _unquoted(match[2].rstrip(",; \t")) for match in body if match}
    if len(names) != len(body) or len(names) < max(2, len(lines) / 2):
        return []
    if sorted(names) == list(range(1, len(names) + 1)):
        names[0] = _BACKGROUND[0]
    if 0 not in names or max(names) >= 2 * len(names):
        return []
    return [names.get(index, "") for index in range(max(names) + 1)]


def _unquoted(cell: str) -> str:
    if re.fullmatch("'[^']*'", cell):
        return cell[1:-1]
    return next(csv.reader([cell]))[0] if re.fullmatch(r'"([^"]|""){0,999}"', cell) else cell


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
