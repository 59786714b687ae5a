"""Loads machine code into this process."""

from graphkiln.system.code_pages import CodePages
from graphkiln.system.forks import delaying_forks
from graphkiln.system.linking import address_of_function
from graphkiln.targets.cpu.llvm.machine_code import POINTER, Image, MachineCode


class Library:
    """Machine code that can be called for as long as this object lives."""

    def __init__(self, code: MachineCode) -> None:
        self._owner: object = None
        self.addresses: list[int] = []
        if isinstance(code, Image):
            self._owner = pages = _load(code)
            self.addresses = [pages.address + entry for entry in code.entries]
        elif code.entries:
            with delaying_forks():
                from graphkiln.targets.cpu.llvm.jit_link import Linked

                self._owner = linked = Linked(code)
            self.addresses = linked.addresses


def _load(image: Image) -> CodePages:
    pages = CodePages(len(image.contents))
    pages.contents[:] = image.contents
    for place, name in image.fixups:
        (offset,) = POINTER.unpack_from(image.contents, place)
        base = pages.address if name is None else address_of_function(name)
        POINTER.pack_into(pages.contents, place, base + offset)
    pages.seal()
    return pages
