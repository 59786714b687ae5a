"""Turns functions into machine code in this process, by way of a cache of object files."""

import ctypes
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from graphkiln.storage import cache
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.cpu.llvm.function import ZERO_BYTES, Function
from graphkiln.targets.cpu.target import Isa, chosen_isa
from graphkiln.targets.memory import address_of, aligned_bytes

MOST_COMPILERS = 8

_lock = threading.RLock()
_zeros = aligned_bytes(ZERO_BYTES)
_zeros.fill(0)

LOCKS = _lock, ffi.lib._lock._lock
"""Whoever holds these, in this order, knows that no other thread is inside LLVM."""


@dataclass(frozen=True)
class MachineCode:
    objects: tuple[bytes, ...]
    entries: tuple[str, ...]
    """The names of the functions that were asked for. The other objects are for what those call."""


def compile_functions(
    functions: Sequence[Function],
    isa: Isa,
    threads: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> MachineCode:
    needed: dict[str, Function] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        needed[function.name] = function
        waiting += function.callees
    done = itertools.count(1)

    def job(function: Function) -> bytes:
        code = _object_file(function, isa)
        if progress:
            progress(next(done), len(needed))
        return code

    with _lock:
        _initialize()
        jobs = [functools.partial(job, function) for function in needed.values()]
        objects = in_parallel(jobs, min(threads, MOST_COMPILERS))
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
            _initialize()
            linker = llvm.create_lljit_compiler(use_jit_link=True)  # A shared one never forgets a library.
            linked = builder.link(linker, "graphkiln") if code.entries else None
        weakref.finalize(self, _unlink, linked, linker).atexit = False
        self.addresses = [int(linked[name]) for name in code.entries] if linked else []


def _unlink(*parts: Any) -> None:
    """In this order, which the garbage collector would not keep."""
    for part in filter(None, parts):
        part.close()


def describe_processor() -> str:
    """Machine code runs at its best wherever this is the same."""
    isa = chosen_isa()
    return " ".join([llvm.get_process_triple(), isa.name, *isa.extras])


def assembly(function: Function, isa: Isa) -> str:
    with _lock:
        _initialize()
        return _compile(function, isa, binary=False).decode()


def _object_file(function: Function, isa: Isa) -> bytes:
    name = cache.name_for("kernel", function.name, _toolchain(isa))
    code = cache.read(name)
    if code is None:
        code = _compile(function, isa, binary=True)
        cache.write(name, code)
    return code


@functools.cache
def _toolchain(isa: Isa) -> str:
    """A function's name covers its text. This covers all else that decides its code, this file included."""
    settings = f"{isa} {llvm.llvm_version_info} {llvm.get_process_triple()}".encode()
    return hashlib.sha256(settings + Path(__file__).read_bytes()).hexdigest()


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _compile(function: Function, isa: Isa, binary: bool) -> bytes:
    """It shares no object with another compilation, and that is all that LLVM asks of threads.

    llvmlite takes one lock around every call all the same, so the two long ones are made through `_cfn`.
    """
    target = llvm.Target.from_triple(llvm.get_process_triple())
    extras = ",".join(f"+{feature}" for feature in isa.extras)
    with (
        target.create_target_machine(
            cpu=isa.llvm_cpu, features=extras, opt=2, reloc="pic", codemodel="small"
        ) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(str(function), context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimize(module, machine)
        with ffi.OutputString() as complaint:
            buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, binary, complaint)
            assert buffer, str(complaint)
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _optimize(module: Any, machine: Any) -> None:
    # The generators choose vectors and unrolling themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as builder:
        manager = builder.getModulePassManager()
        ffi.lib.LLVMPY_RunNewModulePassManager._cfn(manager, module, builder)
        llvm.NewPassManager._dispose(manager)  # Its own `close` frees nothing.
        manager.detach()
