"""Turns functions into machine code in this process, by way of a cache of object files."""

import hashlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from graphkiln.targets.cpu.function import ZERO_BYTES, Function
from graphkiln.targets.cpu.isa import Isa
from graphkiln.targets.cpu.memory import address_of, aligned_bytes

_lock = threading.RLock()
_library_numbers = itertools.count()
_zeros = aligned_bytes(ZERO_BYTES)
_zeros.fill(0)

# A child that was forked in the middle of a compilation would find LLVM locked for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Library:
    """Functions, with all that they call, linked into this process for as long as this object lives."""

    def __init__(
        self, functions: Iterable[Function], isa: Isa, progress: Callable[[int, int], None] | None = None
    ) -> None:
        needed: dict[str, Function] = {}
        waiting = list(functions)
        while waiting:
            function = waiting.pop()
            needed[function.name] = function
            waiting += function.callees
        builder = llvm.JITLibraryBuilder().add_current_process().import_symbol("zeros", address_of(_zeros))
        for done, function in enumerate(needed.values(), 1):
            builder.add_object_img(_object_file(function, isa)).export_symbol(function.name)
            if progress:
                progress(done, len(needed))
        with _lock:
            self._linked = builder.link(_linker(), f"graphkiln{next(_library_numbers)}") if needed else {}

    def __getitem__(self, function: Function) -> int:
        return int(self._linked[function.name])


def assembly(function: Function, isa: Isa) -> str:
    with _lock, closing(_optimized(function, isa)) as module:
        return str(_machine(isa).emit_assembly(module))


def _object_file(function: Function, isa: Isa) -> bytes:
    """A cached file starts with a checksum, since a damaged one would be run all the same."""
    folder = Path(os.environ.get("GRAPHKILN_CACHE") or platformdirs.user_cache_dir("graphkiln"))
    path = folder / _toolchain(isa) / function.name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(path, stored[32:]):
            return stored[32:]
    with _lock, closing(_optimized(function, isa)) as module:
        code: bytes = _machine(isa).emit_object(module)
    with suppress(OSError):  # Without a cache all still works, only slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(path, code) + code)
        os.replace(file.name, path)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _toolchain(isa: Isa) -> str:
    """A function's name covers its text. This covers all else that decides its code, this file included."""
    settings = f"{isa} {llvm.llvm_version_info} {llvm.get_process_triple()}".encode()
    return f"{isa.name}-{hashlib.sha256(settings + Path(__file__).read_bytes()).hexdigest()[:16]}"


@cache
def _machine(isa: Isa) -> Any:
    _linker()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=isa.llvm_cpu, opt=2, reloc="pic", codemodel="small")


@cache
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
