"""All that the commands print. Names come from files that anyone may have written, so text is always escaped."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

import click

from lanewise.graph.shapes import DeclaredShape


def printable(text: str) -> str:
    """The text, with line breaks, control characters and direction marks written as Python escapes."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    click.echo(printable(line))


def complain(severity: str, message: str) -> None:
    click.echo(printable(f"lanewise: {severity}: {message}"), err=True)


def say_table(rows: Iterable[Sequence[object]], *, indent: int = 2) -> None:
    """Print rows in aligned columns: integers to the right, all else to the left."""
    rows = list(rows)
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row, row_texts in zip(rows, texts, strict=True):
        cells = zip(row, row_texts, widths, strict=True)
        padded = (text.rjust(width) if isinstance(cell, int) else text.ljust(width) for cell, text, width in cells)
        say(" " * indent + "  ".join(padded).rstrip())


def shape_text(shape: DeclaredShape | None) -> str:
    """A shape, with a name or ? for each size that varies."""
    return "any shape" if shape is None else f"({', '.join('?' if size is None else str(size) for size in shape)})"
