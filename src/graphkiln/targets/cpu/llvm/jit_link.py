"""Has LLVM link into this process what `linker.py` cannot: Mach-O, and the ELF of other architectures."""

import weakref
from typing import Any

import llvmlite.binding as llvm

from graphkiln.system.code_pages import refusal
from graphkiln.system.topology import host_triple
from graphkiln.targets.cpu.llvm.machine_code import ZERO_BYTES, ObjectFiles
from graphkiln.targets.cpu.llvm.object_code import initialize
from graphkiln.targets.memory import address_of, aligned_bytes

_zeros = aligned_bytes(ZERO_BYTES)
_zeros.fill(0)


class Linked:
    """The code stays linked for as long as this object lives."""

    def __init__(self, code: ObjectFiles) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process().import_symbol("zeros", address_of(_zeros))
        for object_file in code.objects:
            builder.add_object_img(object_file)
        for name in code.entries:
            builder.export_symbol(name)
        initialize(host_triple())
        linker = llvm.create_lljit_compiler(use_jit_link=True)  # A shared one would never forget a library.
        try:
            library = builder.link(linker, "graphkiln")
        except RuntimeError as error:
            raise refusal(error) from None
        weakref.finalize(self, _unlink, library, linker).atexit = False
        self.addresses = [int(library[name]) for name in code.entries]


def _unlink(*parts: Any) -> None:
    """In this order, which the garbage collector would not keep."""
    for part in parts:
        part.close()
