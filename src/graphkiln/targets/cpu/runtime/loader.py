"""Links object files into this process."""

import weakref
from typing import Any

import llvmlite.binding as llvm

from graphkiln.system.forks import delaying_forks
from graphkiln.system.topology import host_triple
from graphkiln.targets.cpu.llvm.function import ZERO_BYTES
from graphkiln.targets.cpu.llvm.object_code import MachineCode, initialize
from graphkiln.targets.memory import address_of, aligned_bytes

_zeros = aligned_bytes(ZERO_BYTES)
_zeros.fill(0)


class Library:
    """Machine code that is linked into this process for as long as this object lives."""

    def __init__(self, code: MachineCode) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process().import_symbol("zeros", address_of(_zeros))
        for object_file in code.objects:
            builder.add_object_img(object_file)
        for name in code.entries:
            builder.export_symbol(name)
        with delaying_forks():
            initialize(host_triple())
            linker = llvm.create_lljit_compiler(use_jit_link=True)  # A shared one never forgets a library.
            linked = builder.link(linker, "graphkiln") if code.entries else None
        weakref.finalize(self, _unlink, linked, linker).atexit = False
        self.addresses = [int(linked[name]) for name in code.entries] if linked else []


def _unlink(*parts: Any) -> None:
    """In this order, which the garbage collector would not keep."""
    for part in filter(None, parts):
        part.close()
