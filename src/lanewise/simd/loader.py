"""Putting objects into this process. Loaded code stays for good.

A kernel's object is one function and its constants, and refers to nothing outside. That is simple enough to link here,
on Linux and on x86-64 Windows, which spares a process whose kernels are all cached the time and the 40 MB of loading
LLVM. Under Wine, LLVM's own linker also crashes on some kernels.
"""

import ctypes
import mmap
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from lanewise.errors import OutOfMemoryError
from lanewise.process import keep_forever

if sys.platform == "win32":
    from lanewise import windows

_HEADER = struct.Struct("<18xH20xQ12xH")
"""The machine, where the sections' headers start, and their number."""
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<4xBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_WORD = struct.Struct("<I")

_X86, _AARCH64 = 62, 183
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_WRITTEN, _ALLOCATED = 1, 2
_GLOBAL_FUNCTION = 0x12
_X86_RELATIVE = (2, 4)
_ARM_PAGE = 275
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""For an addition, and for loads of each size: the shift of the offset within the page."""

_COFF_HEADER = struct.Struct("<HH4xII4x")
"""The machine, the number of sections, where the symbols start, and their number."""
_COFF_SECTION = struct.Struct("<16xIII4xH2xI")
_COFF_SYMBOL = struct.Struct("<8xIhHBB")
_COFF_RELOCATION = struct.Struct("<IIH")
_COFF_X86, _COFF_RELATIVE, _COFF_FUNCTION, _COFF_EXTERNAL = 0x8664, 4, 0x20, 2
_COFF_NOT_LOADED, _COFF_WRITTEN, _COFF_MORE_RELOCATIONS = 0x0200_0800, 0x8000_0000, 0x0100_0000


class _NeedsLinker(Exception):
    """The object needs a real linker."""


class Image(NamedTuple):
    """Objects that are linked to start on any page, and the offset of each one's function."""

    code: bytes
    entries: tuple[int, ...]


Objects: TypeAlias = Sequence[tuple[bytes, str]]
"""Object files, each with the name of its function."""


def link(objects: Objects) -> Image | Objects:
    """Link objects into an image, or return them unchanged if only LLVM can link them."""
    image = bytearray()
    try:
        append = {"linux": _link, "win32": _link_coff}.get(sys.platform)
        entries = [append(code, image) for code, _ in objects] if append else None
    except _NeedsLinker:
        entries = None
    return tuple(objects) if entries is None else Image(bytes(image), tuple(entries))


def load(code: Image | Objects) -> list[int]:
    """Load the code, and return the address of each function."""
    if isinstance(linked := code if isinstance(code, Image) else link(code), Image):
        start = _make_executable(linked.code)
        return [start + entry for entry in linked.entries]
    from lanewise.simd import llvm

    return [llvm.load(code, name) for code, name in linked]


def _link(code: bytes, image: bytearray) -> int:
    """Append an ELF object to an image that will start on a page, and give the offset of its function."""
    machine, headers, count = _HEADER.unpack_from(code)
    sections = [_SECTION.unpack_from(code, headers + index * _SECTION.size) for index in range(count)]
    starts, symbols = {}, []
    for index, (kind, flags, offset, size, _, _, alignment) in enumerate(sections):
        if kind == _SYMBOLS:
            symbols = list(_SYMBOL.iter_unpack(code[offset : offset + size]))
        elif flags & _ALLOCATED:
            if kind != _PROGRAM or flags & _WRITTEN:
                raise _NeedsLinker
            image += bytes(-len(image) % max(alignment, 64))
            starts[index] = len(image)
            image += code[offset : offset + size]
    for kind, _, offset, size, _, patched, _ in sections:
        if kind == _RELOCATIONS and patched in starts:
            for at, rule, symbol, addend in _RELOCATION.iter_unpack(code[offset : offset + size]):
                _, section, value = symbols[symbol]
                if section not in starts:
                    raise _NeedsLinker
                _relocate(image, machine, rule, starts[patched] + at, starts[section] + value + addend)
    (entry,) = [starts[section] + value for kind, section, value in symbols if kind == _GLOBAL_FUNCTION]
    return int(entry)


def _relocate(image: bytearray, machine: int, rule: int, place: int, target: int) -> None:
    (word,) = _WORD.unpack_from(image, place)
    if machine == _X86 and rule in _X86_RELATIVE:
        word = target - place
    elif machine == _AARCH64 and rule == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif machine == _AARCH64 and rule in _ARM_LOW_BITS:
        word |= (target & 0xFFF) >> _ARM_LOW_BITS[rule] << 10
    else:
        raise _NeedsLinker
    _WORD.pack_into(image, place, word & 0xFFFFFFFF)


def _link_coff(code: bytes, image: bytearray) -> int:
    """`_link`, for an object of Windows. Its sections are numbered from 1, and an addend lies in the patched word."""
    machine, count, table, symbol_count = _COFF_HEADER.unpack_from(code)
    symbols = list(_COFF_SYMBOL.iter_unpack(code[table:][: symbol_count * _COFF_SYMBOL.size]))
    sections = _COFF_SECTION.iter_unpack(code[_COFF_HEADER.size :][: count * _COFF_SECTION.size])
    starts, patches = {}, list[tuple[int, int, int]]()
    for number, (size, offset, relocations, relocation_count, flags) in enumerate(sections, 1):
        if size and not flags & _COFF_NOT_LOADED:
            if machine != _COFF_X86 or flags & (_COFF_WRITTEN | _COFF_MORE_RELOCATIONS):
                raise _NeedsLinker
            image += bytes(-len(image) % max(1 << (flags >> 20 & 15) >> 1, 64))
            starts[number] = len(image)
            image += code[offset : offset + size]
            listed = _COFF_RELOCATION.iter_unpack(code[relocations:][: relocation_count * _COFF_RELOCATION.size])
            patches += [(starts[number] + at, symbol, rule) for at, symbol, rule in listed]
    for place, symbol, rule in patches:
        value, section, *_ = symbols[symbol]
        if rule != _COFF_RELATIVE or section not in starts:
            raise _NeedsLinker
        (addend,) = _WORD.unpack_from(image, place)
        _WORD.pack_into(image, place, (starts[section] + value + addend - place - _WORD.size) & 0xFFFFFFFF)
    index = 0
    while symbols[index][2:4] != (_COFF_FUNCTION, _COFF_EXTERNAL):
        index += 1 + symbols[index][4]  # past the symbol's auxiliary records
    return int(starts[symbols[index][1]] + symbols[index][0])


def _make_executable(image: bytes) -> int:
    """Copy an image to executable memory, and return its address. Linux updates the instruction cache for it."""
    if sys.platform == "win32":
        if not (start := windows.executable_copy(image)):
            raise OutOfMemoryError("the system refuses to make more memory executable")
        return start
    pages = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    pages[:] = image
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OutOfMemoryError("the system refuses to make more memory executable")
    keep_forever(pages)
    return start
