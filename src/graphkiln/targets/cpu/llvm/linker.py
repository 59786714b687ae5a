"""Links ELF object files into one image, so that a process which only runs it has no need of LLVM.

    | the sections of each file | zeros | a stub and a pointer for each symbol that needs one |

A function of the system may be any distance away, so a call to it goes through its stub.
"""

import struct
from collections.abc import Sequence

from graphkiln.system.linking import system_of
from graphkiln.targets.cpu.llvm.elf import UNDEFINED, ObjectFile, Relocation, read_object
from graphkiln.targets.cpu.llvm.machine_code import POINTER, ZERO_BYTES, Image
from graphkiln.targets.cpu.llvm.relocations import ABIS, STUB_BYTES, Abi
from graphkiln.targets.cpu.target import architecture_of
from graphkiln.targets.memory import CACHE_LINE

_WORD = struct.Struct("<I")

Place = int | str
"""An offset into the image, or the name of a function of the system."""


def can_link(triple: str) -> bool:
    return system_of(triple) != "macos" and architecture_of(triple) in ABIS


def link(objects: Sequence[bytes], entries: Sequence[str], triple: str) -> Image:
    linker = _Linker(ABIS[architecture_of(triple)])
    files = [read_object(each) for each in objects]
    starts = [linker.place(file) for file in files]
    linker.defined["zeros"] = linker.append(bytes(ZERO_BYTES), CACHE_LINE)
    for file, its_starts in zip(files, starts, strict=True):
        linker.relocate(file, its_starts)
    return linker.image(entries)


class _Linker:
    def __init__(self, abi: Abi) -> None:
        self._abi = abi
        self._contents = bytearray()
        self._stubs: dict[Place, int] = {}
        self._fixups: list[tuple[int, str | None]] = []
        self.defined: dict[str, int] = {}

    def append(self, contents: bytes, alignment: int) -> int:
        self._contents += bytes(-len(self._contents) % alignment) + contents
        return len(self._contents) - len(contents)

    def place(self, file: ObjectFile) -> dict[int, int]:
        """Where each section starts. A file starts a cache line, so its loops lie alike in any image."""
        self.append(b"", CACHE_LINE)
        starts = {n: self.append(each.contents, each.alignment) for n, each in file.sections.items()}
        for symbol in file.symbols:
            if not symbol.is_local and symbol.section != UNDEFINED:
                self.defined[symbol.name] = starts[symbol.section] + symbol.offset
        return starts

    def relocate(self, file: ObjectFile, starts: dict[int, int]) -> None:
        for number, section in file.sections.items():
            for relocation in section.relocations:
                name, _, its_section, offset = file.symbols[relocation.symbol]
                is_foreign = its_section == UNDEFINED
                symbol = self.defined.get(name, name) if is_foreign else starts[its_section] + offset
                self._patch(starts[number] + relocation.offset, relocation, symbol)

    def _patch(self, place: int, relocation: Relocation, symbol: Place) -> None:
        if relocation.kind == self._abi.absolute:
            self._point(place, symbol, relocation.addend)
            return
        patch, refers_to = self._abi.kinds[relocation.kind]
        if refers_to == "pointer":
            address = self._stub(symbol) + STUB_BYTES
        else:
            address = self._stub(symbol) if isinstance(symbol, str) else symbol
        (bits,) = _WORD.unpack_from(self._contents, place)
        _WORD.pack_into(self._contents, place, patch(bits, place, address + relocation.addend))

    def _stub(self, symbol: Place) -> int:
        if symbol not in self._stubs:
            self._stubs[symbol] = self.append(self._abi.stub + bytes(POINTER.size), 16)
            self._point(self._stubs[symbol] + STUB_BYTES, symbol)
        return self._stubs[symbol]

    def _point(self, place: int, symbol: Place, addend: int = 0) -> None:
        name, offset = (symbol, 0) if isinstance(symbol, str) else (None, symbol)
        POINTER.pack_into(self._contents, place, offset + addend)
        self._fixups.append((place, name))

    def image(self, entries: Sequence[str]) -> Image:
        return Image(
            bytes(self._contents), tuple(self._fixups), tuple(self.defined[name] for name in entries)
        )
