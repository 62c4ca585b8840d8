"""Entries of the model cache, and their files.

    magic | CRC-32 of the rest | the sizes of the parts | a label | a pickle of the `Entry` | its arrays

The arrays lie apart from the pickle, each on a cache line, and are used where the file is mapped. So processes share
their pages. An entry is machine code, and is only opened if no other user could have written it. It is never changed:
a new one is renamed over it, and one that is mapped outlives its name. Windows can neither replace nor delete a mapped
file, so there the arrays are copied.

The file's name has a checksum of the key and one of the external data's digests. The label holds both in full.
"""

import contextlib
import itertools
import mmap
import os
import pickle
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanewise import drafts, settings
from lanewise.cache import digests
from lanewise.cache.folder import Section, create_entry, mark_used, open_entry
from lanewise.compiler.io_layout import IOLayout
from lanewise.graph.dtypes import Array
from lanewise.graph.files import MODEL
from lanewise.model_cache.files import ModelFiles
from lanewise.plan.calling import ARRAY_DATA
from lanewise.plan.stored import StoredPlan
from lanewise.plan.workspace import aligned_bytes
from lanewise.runtime.options import Options
from lanewise.runtime.prepared import Interface
from lanewise.simd.targets import Target

MODELS = Section("models", r"[0-9a-f]{8}(-[0-9a-f]{8}\.plan|\.lock)")
_MAGIC = b"Lanewise compiled plan\n\0"
_CHECKED_FROM = len(_MAGIC) + 8
_ALIGNMENT = 64
_PACKAGE = Path(__file__).parents[1]


class Entry(NamedTuple):
    key: str
    external: dict[str, str]
    """The digest of each file of external data, by its location."""
    copies: dict[str, Array]
    """The content of the model's small files, by name. It is not touched unless the model has to be read."""
    interface: Interface
    io_layout: IOLayout
    target: str
    threads: int
    stored: StoredPlan
    assumes: bool
    """Whether some valid inputs may break an assumption of the plan."""
    refuted: tuple[int, ...] | None
    """The numbers of the nodes for which it assumes nothing, as an earlier plan was wrong there. None is all."""
    output_shapes: dict[Any, list[Any]] | None
    """Where the plan tells only the usual shapes of its outputs: the sure ones, by the shapes of the inputs."""
    notes: Any
    """What the caller of `loading.load` has to know of the model."""


class Notes(NamedTuple):
    """An entry with no plan (see `notes`)."""

    key: str
    external: dict[str, str]
    notes: Any


def key_of(files: ModelFiles, purpose: object, options: Options, threads: int, target: Target) -> str:
    """All that decides an entry, but for the external data. It is "" if this build of Lanewise cannot be told apart."""
    if not (build := digests.of_sources(_PACKAGE, remembered=True)):
        return ""
    machine = sys.platform, target.family, target.name, threads, ARRAY_DATA, np.__version__.partition(".")[0]
    options = options._replace(backends=(), skip_passes=tuple(sorted(options.skip_passes)))
    return repr((build, files.digests[MODEL], purpose, options, machine))


def find(key: str, files: ModelFiles) -> Entry | Notes | None:
    if not (folder := MODELS.private_folder()):
        return None
    try:
        names = [name for name in os.listdir(folder) if name.startswith(f"{_stem(key)}-")]
    except OSError:
        return None
    return next(filter(None, (_read(os.path.join(folder, name), key, files) for name in names)), None)


def _read(path: str, key: str, files: ModelFiles) -> Entry | Notes | None:
    """Read an entry, or return None if it is damaged or for other weights. In the latter case only its label is read,
    and it does not count as used."""
    try:
        with open_entry(path, is_used=False) as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            (count,) = struct.unpack_from("<Q", content, _CHECKED_FROM)
            sizes = struct.unpack_from(f"<{count}Q", content, _CHECKED_FROM + 8)
            label, pickled, *arrays = (content[at : at + size] for at, size in zip(_starts(sizes), sizes, strict=True))
            its_key, *external = str(label, errors="surrogatepass").split("\0")
            if its_key != key or not files.has_external(dict(zip(external[::2], external[1::2], strict=True))):
                return None
            checksum = digests.of_file(file.fileno(), digests.crc32, _CHECKED_FROM)
            if content[:_CHECKED_FROM] != _MAGIC + checksum.encode():
                return None
            mark_used(path, os.fstat(file.fileno()))
            if sys.platform == "win32":
                pickled, *arrays = _copies([pickled, *arrays])
    except (OSError, ValueError, OverflowError, MemoryError, struct.error):
        return None
    try:
        entry: Entry | Notes = pickle.loads(pickled, buffers=arrays)
    except Exception:  # a later NumPy may have written it
        return None
    return entry


def _copies(parts: list[memoryview]) -> list[memoryview]:
    """Read-only copies of the parts, each aligned to a cache line."""
    copies = [aligned_bytes(len(part)).data for part in parts]
    for copy, part in zip(copies, parts, strict=True):
        copy[:] = part
    return [copy.toreadonly() for copy in copies]


def _label(entry: Entry | Notes) -> bytes:
    return "\0".join([entry.key, *itertools.chain(*entry.external.items())]).encode(errors="surrogatepass")


def write(entry: Entry | Notes) -> None:
    """Write an entry to the cache. Raises `OSError` if there is no room for it, or no folder."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(entry, 5, buffer_callback=buffers.append)
    pieces = list(_pieces([_label(entry), pickled, *(each.raw() for each in buffers)]))
    size, most = _CHECKED_FROM + sum(map(len, pieces)), settings.model_cache_bytes()
    if size > most:
        raise OSError(f"its {size >> 20:,} MiB are more than LANEWISE_MODEL_CACHE_MB, which is {most >> 20:,}")
    if not (folder := MODELS.private_folder(create=True)):
        raise OSError("the cache has no folder that only this user can write to; set LANEWISE_CACHE_DIR")
    path = Path(folder, f"{_stem(entry.key)}-{_stem(repr(entry.external))}.plan")
    replaced = sum(status.st_size for other, status in MODELS.entries() if other.name == path.name)
    MODELS.trim(most - size + replaced)
    with drafts.draft_in(folder) as draft:
        with create_entry(draft) as file:
            file.writelines([_MAGIC, digests.crc32(pieces).encode(), *pieces])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    MODELS.trim(most)  # other processes may have written meanwhile


def write_lock(key: str) -> contextlib.AbstractContextManager[None]:
    """A lock between processes that make the same entry, so that one writes it and all then map one file."""
    folder = MODELS.private_folder(create=True)
    return drafts.advisory_lock(Path(folder, f"{_stem(key)}.lock")) if folder else contextlib.nullcontext()


def _stem(text: str) -> str:
    return digests.crc32([text.encode(errors="backslashreplace")])


def _starts(sizes: tuple[int, ...]) -> Iterator[int]:
    end = _CHECKED_FROM + 8 * (1 + len(sizes))
    for size in sizes:
        start = end + -end % _ALIGNMENT
        yield start
        end = start + size


def _pieces(parts: list[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """The file after its checksum."""
    sizes = tuple(map(len, parts))
    table = struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes)
    yield table
    end = _CHECKED_FROM + len(table)
    for start, part in zip(_starts(sizes), parts, strict=True):
        yield from (bytes(start - end), part)
        end = start + len(part)
