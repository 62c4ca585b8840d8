"""Results as Markdown."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def print_machine(threads: int, packages: Sequence[str]) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{_cpu_name()}; {threads} thread{'s' * (threads > 1)}; Python {platform.python_version()}, {versions}\n")


def print_header(*titles: str) -> None:
    """Start a table whose first column is text and whose others are numbers."""
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()
