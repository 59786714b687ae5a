"""No Mac is needed: sysctl is a mock, and Linux links and runs the code that is made for macOS."""

import ctypes
import sys
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import llvmlite.binding as llvm
import pytest
from support.processors import HOST_TRIPLE
from support.serving import EVERY_KERNEL, bits
from support.systems import only_on_linux

import graphkiln as gk
from graphkiln.system import calls, macos, memory, topology
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm import object_code
from graphkiln.targets.cpu.runtime import os_calls, thread_pool
from graphkiln.targets.cpu.runtime.loader import Library
from graphkiln.targets.cpu.target import CpuTarget, isas_for


def level(number, name, cores, l1, l2, sharers):
    facts = {"logicalcpu": cores, "l1dcachesize": l1, "l2cachesize": l2, "cpusperl2": sharers}
    values = {key: value.to_bytes(4, "little") for key, value in facts.items()} | {"name": name + b"\0"}
    return {f"hw.perflevel{number}.{key}": value for key, value in values.items()}


OLD = {"hw.logicalcpu": b"\x0a\0\0\0", "hw.memsize": (16 << 30).to_bytes(8, "little")}
LEVELS = OLD | {"hw.nperflevels": b"\2\0\0\0"} | level(0, b"Performance", 8, 128 << 10, 12 << 20, 4)
TWO_KINDS = LEVELS | level(1, b"Efficiency", 2, 64 << 10, 4 << 20, 2)
ALL_FAST = LEVELS | level(0, b"Super", 4, 128 << 10, 12 << 20, 4) | level(1, b"Performance", 6, 1, 1, 1)
CACHES = {1: 128 << 10, 2: 3 << 20}


@pytest.mark.parametrize(
    ("values", "cores", "caches"), [(TWO_KINDS, 8, CACHES), (ALL_FAST, 10, CACHES), (OLD, 10, {})]
)
def test_cores_caches_and_memory_come_from_sysctl(monkeypatch, values, cores, caches):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, old, size, new, new_size):
        value, room = values.get(name.decode()), ctypes.c_size_t.from_address(size)
        if value is None or len(value) > room.value or new or new_size:
            return -1
        ctypes.memmove(old, value, len(value))
        room.value = len(value)
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(calls, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
        patch.setattr(sys, "platform", "darwin")
        found = topology.usable_cores(), topology.data_caches.__wrapped__(), memory.available_bytes()
        assert macos.sysctl("hw.nothing") == b"" and not topology.request_matrix_registers()
    assert found == (cores, caches, 16 << 30)


def test_a_worker_reads_the_clock_that_python_does():
    triple = "arm64-apple-darwin23.6.0"
    text = str(thread_pool.worker(CpuTarget(triple, isas_for(triple)["generic"])))
    assert "@clock_gettime(i32 8," in text and "@clock_gettime(i32 1," not in text


LIBSYSTEM = """bzero calloc clock_gettime free malloc memcpy memmove memset realloc sched_yield pthread_create
pthread_cond_init pthread_cond_signal pthread_cond_wait pthread_join pthread_mutex_init pthread_mutex_lock
pthread_mutex_unlock"""


class Underscored(llvm.JITLibraryBuilder):
    """Spells symbols as the linker does on a Mac, and offers only functions that macOS has."""

    magics: ClassVar[set[bytes]] = set()

    def add_object_img(self, image):
        self.magics.add(image[:4])
        return super().add_object_img(image)

    def add_current_process(self):
        for name in LIBSYSTEM.split():
            self.import_symbol(name, ctypes.cast(getattr(calls.libc, name), ctypes.c_void_p).value)
        return self

    def import_symbol(self, name, address):
        return super().import_symbol(f"_{name}", address)

    def export_symbol(self, name):
        return super().export_symbol(f"_{name}")

    def link(self, *arguments):
        linked = super().link(*arguments)
        spelt = mock.MagicMock(close=linked.close)
        spelt.__getitem__ = lambda _, name: linked[f"_{name}"]
        return spelt


@only_on_linux("the functions of macOS, under the same convention")
@pytest.mark.skipif(not HOST_TRIPLE.startswith("x86_64"), reason="on Arm, the two conventions differ")
def test_mach_o_objects_link_and_give_the_same_bits_on_several_threads(monkeypatch):
    expected = bits(gk.compile(EVERY_KERNEL, threads=1), 37, 131)
    monkeypatch.setattr(topology, "host_triple", lambda: "x86_64-apple-darwin23.6.0")
    monkeypatch.setattr(llvm, "JITLibraryBuilder", Underscored)
    monkeypatch.setitem(os_calls._CLOCKS, "macos", os_calls._CLOCKS["linux"])
    model = gk.compile(EVERY_KERNEL, threads=2)
    assert bits(model, 37, 131) == expected
    assert Underscored.magics == {b"\xcf\xfa\xed\xfe"}


@only_on_linux("JITLink")
def test_a_refusal_that_llvm_meets_is_passed_on(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Permission denied")

    monkeypatch.setattr(object_code, "can_link", lambda _: False)
    monkeypatch.setattr(llvm.JITLibraryBuilder, "link", refuse)
    with pytest.raises(gk.UnsupportedError, match=r"Permission denied.*hardened runtime"):
        Library(object_code.compile_functions([thread_pool.worker(host_target())], host_target()))
