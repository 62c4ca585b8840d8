"""Writing a file so that its path holds the old content or all of the new, whatever fails."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from lanewise.drafts import draft_in, retry_while_busy
from lanewise.errors import InvalidParameterError


def write_atomically(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    """Write one file atomically. A link is followed. A new file's permissions follow the umask, and a replaced file
    keeps its own."""
    write_together({path: pieces})


def write_together(
    files: Mapping[str | os.PathLike[str], Iterable[bytes | memoryview]], label: str = "the file"
) -> None:
    """Write several files that must match. If replacing one fails, some may be missing, but none is stale.

    `label` is what an error calls them.
    """
    try:
        _replace({os.path.realpath(os.fsdecode(path)): pieces for path, pieces in files.items()})
    except (OSError, ValueError) as error:
        raise InvalidParameterError(f"cannot write {label}: {getattr(error, 'strerror', None) or error}") from None


def _replace(files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    with contextlib.ExitStack() as stack:
        drafts = {path: stack.enter_context(draft_in(os.path.dirname(path))) for path in files}
        for path, pieces in files.items():
            _write_draft(drafts[path], path, pieces)
        for path in filter(os.path.lexists, list(files)[1:]):
            retry_while_busy(os.unlink, path)
        for path, draft in drafts.items():
            retry_while_busy(os.replace, draft, path)
    for folder in set(map(os.path.dirname, files)):
        with contextlib.suppress(OSError):  # not every system can open or sync a folder
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _write_draft(draft: Path, path: str, pieces: Iterable[bytes | memoryview]) -> None:
    mode = os.stat(path).st_mode if os.path.lexists(path) else None
    if mode is not None and not stat.S_ISREG(mode):
        raise ValueError("the path holds something other than a regular file")
    with open(draft, "xb") as file:
        if mode is not None and sys.platform != "win32":  # there, a read-only draft could not be deleted
            os.chmod(draft, stat.S_IMODE(mode))
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
