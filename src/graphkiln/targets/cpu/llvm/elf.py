"""Reads what a linker needs of a 64-bit, little-endian ELF object file. The System V ABI gives the format."""

import struct
from typing import NamedTuple

UNDEFINED = 0
"""The section of a symbol that another file defines."""
_SYMBOLS, _RELOCATIONS = 2, 4
_WRITABLE, _LOADED = 1, 2
_HEADER = struct.Struct("<40xQ12xHH")
_SECTION = struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")


class ElfSymbol(NamedTuple):
    name: str
    is_local: bool
    section: int
    offset: int


class Relocation(NamedTuple):
    """A place in a section that depends on where a symbol ends up."""

    offset: int
    kind: int
    symbol: int
    addend: int


class ElfSection(NamedTuple):
    contents: bytes
    alignment: int
    relocations: list[Relocation]


class ObjectFile(NamedTuple):
    sections: dict[int, ElfSection]
    """By number, those that are needed in memory."""
    symbols: list[ElfSymbol]


class _SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    start: int
    size: int
    link: int
    info: int
    alignment: int


def read_object(file: bytes) -> ObjectFile:
    assert file.startswith(b"\x7fELF\x02\x01"), "not a 64-bit, little-endian ELF file"
    table, count, section_names = _HEADER.unpack_from(file)
    headers = [*map(_SectionHeader._make, _SECTION.iter_unpack(file[table : table + count * _SECTION.size]))]

    def contents(header: _SectionHeader) -> bytes:
        return file[header.start : header.start + header.size]

    def text(strings: int, offset: int) -> str:
        start = headers[strings].start + offset
        return file[start : file.index(0, start)].decode()

    sections, symbols = {}, []
    for number, header in enumerate(headers):
        # No exception ever passes through generated code, so it needs no tables for unwinding.
        if header.flags & _LOADED and (name := text(section_names, header.name)) != ".eh_frame":
            is_constant = not header.flags & _WRITABLE or name.startswith(".data.rel.ro")
            assert is_constant, "generated code keeps no state of its own"
            sections[number] = ElfSection(contents(header), header.alignment or 1, [])
    for header in headers:
        if header.kind == _RELOCATIONS and header.info in sections:
            sections[header.info].relocations.extend(
                map(Relocation._make, _RELOCATION.iter_unpack(contents(header)))
            )
        elif header.kind == _SYMBOLS:
            symbols = [
                ElfSymbol(text(header.link, name), info >> 4 == 0, section, offset)
                for name, info, section, offset in _SYMBOL.iter_unpack(contents(header))
            ]
    return ObjectFile(sections, symbols)
