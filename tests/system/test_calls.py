"""Each system's calls keep the same promises. These run on whichever system this is."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import pytest
from support.systems import only_on_windows

from graphkiln.system import calls, files, memory, topology
from graphkiln.system.linking import address_of_function
from graphkiln.system.mapping import PAGE_BYTES, FileMapping
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.object_code import assembly, compile_functions
from graphkiln.targets.cpu.llvm.values import F32, I64
from graphkiln.targets.cpu.runtime import os_calls
from graphkiln.targets.cpu.runtime.loader import Library
from graphkiln.targets.cpu.target import CpuTarget, isas_for

WINDOWS = "x86_64-pc-windows-msvc"


def call(fn, *arguments):
    library = Library(compile_functions([fn], host_target()))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(arguments)))(library.addresses[0])(*arguments)


def ask(question):
    fn = Function("ask", [], I64)
    fn.finish(question(fn, host_target()))
    return call(fn)


def test_generated_code_and_python_agree_on_the_time_and_the_thread():
    assert time.perf_counter_ns() <= ask(os_calls.now) <= time.perf_counter_ns()
    assert ask(os_calls.thread_id) == threading.get_ident()


def with_a_large_frame():
    """It has eight arguments, and keeps vectors across a call."""
    fn = Function("large_frame", [I64] * 8, I64)
    numbers = fn.array(I64, 20_000)
    for n in fn.range(0, 20_000):
        numbers[n] = n
    kept = fn.parameters[6].to(F32) * 0.5
    total = kept + fn.call("fmodf", F32, kept, fn.constant(3, F32))
    fn.finish(numbers[fn.parameters[7]] + total.to(I64))
    return fn


def test_a_large_frame_and_arguments_on_the_stack():
    assert call(with_a_large_frame(), *range(6), 20, 19_000) == 19_011


def test_code_for_windows_probes_the_stack_and_saves_vectors():
    text = assembly(with_a_large_frame(), CpuTarget(WINDOWS, isas_for(WINDOWS)["avx2"]))
    assert "__chkstk" in text and "vmovaps\t%xmm6, " in text and "fmodf" in text


@only_on_windows
def test_maths_comes_from_the_universal_c_runtime():
    assert ctypes.CDLL("msvcrt").sinf
    assert address_of_function("sinf") == ctypes.cast(calls.libc.sinf, ctypes.c_void_p).value


def test_the_machine_has_cores_memory_and_caches_of_a_likely_size():
    assert 1 <= topology.usable_cores() <= os.cpu_count()
    assert 1 << 26 < memory.available_bytes() < 1 << 50
    assert all(4 << 10 <= size <= 1 << 30 for size in topology.data_caches().values())


def test_a_file_is_replaced_while_it_is_open_and_mapped(tmp_path):
    path, draft = tmp_path / "modèle 模型", tmp_path / "draft"
    path.write_bytes(b"old")
    with files.open_to_read(path) as reader, files.create_locked(draft) as writer:
        mapping = FileMapping(reader)
        writer.write(b"new")
        writer.flush()
        with pytest.raises(OSError):
            files.remove_unlocked(draft)
        files.replace_file(draft, path, aside=tmp_path / "aside")
    mapping.release(0, PAGE_BYTES)
    assert (path.read_bytes(), mapping.contents) == (b"new", b"old")
    del mapping
    assert os.listdir(tmp_path) == [path.name]


TOUCHING = """
import ctypes, os, sys
from graphkiln.system.mapping import PAGE_BYTES, fresh_pages, protect
address = ctypes.addressof(ctypes.c_char.from_buffer(pages := fresh_pages(2 * PAGE_BYTES)))
assert protect(address, PAGE_BYTES, "read")
ctypes.memset(address + PAGE_BYTES, 1, 1)
print(ctypes.string_at(address, 1), flush=True)
ctypes.memset(address, 1, 1)
print("written")
"""


def test_a_protected_page_cannot_be_written():
    done = subprocess.run([sys.executable, "-c", TOUCHING], capture_output=True, text=True)
    assert done.returncode != 0 and done.stdout == "b'\\x00'\n"


@only_on_windows
def test_a_pipe_gets_utf_8():
    program = "from graphkiln.system.console import pipe_in_utf8; pipe_in_utf8(); print('模型', end='')"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONIOENCODING"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == "模型".encode()
