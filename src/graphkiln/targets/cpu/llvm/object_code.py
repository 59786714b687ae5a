"""Compiles functions into machine code, for any target, by way of the cache."""

import ctypes
import functools
import hashlib
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from graphkiln.storage import cache
from graphkiln.system.forks import delaying_forks, hold_during_forks
from graphkiln.system.linking import object_triple
from graphkiln.system.parallel import in_parallel
from graphkiln.system.topology import host_triple
from graphkiln.targets.cpu.llvm.function import ZEROS, Bundle, Function
from graphkiln.targets.cpu.llvm.linker import can_link, link
from graphkiln.targets.cpu.llvm.machine_code import MachineCode, ObjectFiles
from graphkiln.targets.cpu.target import CpuTarget

MAX_COMPILERS = 8
_MASKED_LOAD = re.compile(
    r"(?P<call>(?P<name>%v\d+) = call .* @llvm\.masked\.load\.v(?P<lanes>\d+)[if](?P<bits>\d+).* x i1> )"
    r"(?P<mask>%v\d+)"
)
_in_progress: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
"""A thread waits for an entry of the cache that another one is making."""
_spare_machines: dict[tuple[str, str, str], list[Any]] = {}

hold_during_forks(ffi.lib._lock._lock)  # llvmlite takes it around each short call.


def compile_functions(
    functions: Sequence[Function],
    target: CpuTarget,
    threads: int = 1,
    progress: Callable[[int, int], None] | None = None,
    bundled: bool = False,
) -> MachineCode:
    called, done = with_callees(functions), itertools.count(1)
    needed: list[Function | Bundle] = [Bundle(called)] if bundled else [*called]
    needed.sort(key=lambda function: -len(str(function)))  # So that no thread ends on a long one.

    def job(function: Function | Bundle) -> bytes:
        code = _object_file(function, target)
        if progress:
            progress(next(done), len(needed))
        return code

    with delaying_forks():
        initialize(target.triple)
        jobs = [functools.partial(job, function) for function in needed]
        objects = in_parallel(jobs, min(threads, MAX_COMPILERS))
    entries = tuple(function.name for function in functions)
    if can_link(target.triple):
        return link(objects, entries, target.triple)
    return ObjectFiles(tuple(objects), entries)


def with_callees(functions: Sequence[Function]) -> list[Function]:
    """Each distinct one once."""
    needed: dict[str, Function] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        needed[function.name] = function
        waiting += function.callees
    return [*needed.values()]


def assembly(function: Function, target: CpuTarget) -> str:
    with delaying_forks():
        initialize(target.triple)
        return _compile(function, target, binary=False).decode()


def _object_file(function: Function | Bundle, target: CpuTarget) -> bytes:
    name = cache.name_for("kernel", function.name, function.is_hot, _toolchain(target))
    with _in_progress.setdefault(name, threading.Lock()):
        code = cache.read(name)
        if code is None:
            code = _compile(function, target, binary=True)
            cache.write(name, code)
    return code


@functools.cache
def _toolchain(target: CpuTarget) -> str:
    """A function's name covers its text. This covers all else that decides its code, this file included."""
    settings = f"{target!r} {object_triple(target.triple)} {llvm.llvm_version_info}".encode()
    return hashlib.sha256(settings + Path(__file__).read_bytes()).hexdigest()


@functools.cache
def initialize(triple: str) -> None:
    if triple == host_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@contextmanager
def machine_for(target: CpuTarget) -> Iterator[Any]:
    """It is lent to one thread at a time. Making one takes as long as compiling a small function."""
    triple, cpu = object_triple(target.triple), target.isa.llvm_cpu
    features = ",".join(f"+{feature}" for feature in target.extensions)
    spare = _spare_machines.setdefault((triple, cpu, features), [])
    try:
        machine = spare.pop()
    except IndexError:
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small"
        )
    yield machine
    spare.append(machine)


@contextmanager
def optimized(function: Function | Bundle, target: CpuTarget) -> Iterator[tuple[Any, Any]]:
    """The function's module, and the machine. No other thread uses them meanwhile."""
    with (
        machine_for(target) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(_with_opaque_masks(str(function), target), context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimize(module, machine, function.is_hot)
        yield module, machine


def _compile(function: Function | Bundle, target: CpuTarget, binary: bool) -> bytes:
    """llvmlite takes one lock around every call, though LLVM needs none. The long ones go through `_cfn`."""
    with optimized(function, target) as (module, machine), ffi.OutputString() as complaint:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, binary, complaint)
        assert buffer, str(complaint)
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _with_opaque_masks(text: str, target: CpuTarget) -> str:
    """LLVM 22 splits a masked load that is wider than an AVX2 register. If it then finds that a part wants no
    lane, it may load that part whole, or abort. So each such mask is joined with a false that it cannot see.
    """

    def hidden(load: re.Match[str]) -> str:
        name, lanes, bits = load["name"], int(load["lanes"]), int(load["bits"])
        if bits < 32 or lanes * bits <= 8 * target.isa.vector_bytes:
            return load[0]
        mask = f"<{lanes} x i1>"
        return (
            f"{name}.byte = load i8, ptr @zeros, !invariant.load !{{}}\n"
            f"{name}.false = icmp ne i8 {name}.byte, 0\n"
            f"{name}.mask = select i1 {name}.false, {mask} splat (i1 true), {mask} {load['mask']}\n"
            f"{load['call']}{name}.mask"
        )

    if target.isa.name != "avx2" or (changed := _MASKED_LOAD.sub(hidden, text)) == text:
        return text
    return changed if ZEROS in text else f"{ZEROS}\n{changed}"


def _optimize(module: Any, machine: Any, is_hot: bool) -> None:
    # The generators choose vectors and unrolling themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as builder:
        manager = builder.getModulePassManager() if is_hot else _few_passes()
        ffi.lib.LLVMPY_RunNewModulePassManager._cfn(manager, module, builder)
        llvm.NewPassManager._dispose(manager)  # Its own `close` frees nothing.
        manager.detach()


def _few_passes() -> Any:
    """They take a seventh of the time of -O2, most of whose work `Function` has done already."""
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    return manager
