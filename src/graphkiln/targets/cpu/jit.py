"""Turns functions into machine code in this process, by way of a cache of object files."""

import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from graphkiln import cache
from graphkiln.targets.cpu.function import ZERO_BYTES, Function
from graphkiln.targets.cpu.isa import Isa
from graphkiln.targets.cpu.memory import address_of, aligned_bytes

_lock = threading.RLock()
_library_numbers = itertools.count()
_zeros = aligned_bytes(ZERO_BYTES)
_zeros.fill(0)

# A child that was forked in the middle of a compilation would find LLVM locked for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True)
class MachineCode:
    objects: tuple[bytes, ...]
    entries: tuple[str, ...]
    """The names of the functions that were asked for. The other objects are for what those call."""


def translate(
    functions: Sequence[Function], isa: Isa, progress: Callable[[int, int], None] | None = None
) -> MachineCode:
    needed: dict[str, Function] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        needed[function.name] = function
        waiting += function.callees
    objects = []
    for function in needed.values():
        objects.append(_object_file(function, isa))
        if progress:
            progress(len(objects), len(needed))
    return MachineCode(tuple(objects), tuple(function.name for function in functions))


class Library:
    """Machine code that is linked into this process for as long as this object lives."""

    def __init__(self, code: MachineCode) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process().import_symbol("zeros", address_of(_zeros))
        for object_file in code.objects:
            builder.add_object_img(object_file)
        for name in code.entries:
            builder.export_symbol(name)
        with _lock:
            name = f"graphkiln{next(_library_numbers)}"
            self._linked = builder.link(_linker(), name) if code.entries else {}
        self.addresses = [int(self._linked[name]) for name in code.entries]


def assembly(function: Function, isa: Isa) -> str:
    with _lock, closing(_optimized(function, isa)) as module:
        return str(_machine(isa).emit_assembly(module))


def _object_file(function: Function, isa: Isa) -> bytes:
    name = cache.name_for("kernel", function.name, _toolchain(isa))
    code = cache.read(name)
    if code is None:
        with _lock, closing(_optimized(function, isa)) as module:
            code = bytes(_machine(isa).emit_object(module))
        cache.write(name, code)
    return code


@functools.cache
def _toolchain(isa: Isa) -> str:
    """A function's name covers its text. This covers all else that decides its code, this file included."""
    settings = f"{isa} {llvm.llvm_version_info} {llvm.get_process_triple()}".encode()
    return hashlib.sha256(settings + Path(__file__).read_bytes()).hexdigest()


@functools.cache
def _machine(isa: Isa) -> Any:
    _linker()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=isa.llvm_cpu, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _optimized(function: Function, isa: Isa) -> Any:
    machine = _machine(isa)
    module = llvm.parse_assembly(str(function))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The generators choose vectors and unrolling themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with closing(llvm.create_pass_builder(machine, options)) as builder:
        manager = builder.getModulePassManager()
        manager.run(module, builder)
        llvm.NewPassManager._dispose(manager)  # Its own `close` frees nothing.
        manager.detach()
    return module
