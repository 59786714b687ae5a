"""Our linker against LLVM's, and its instructions for Arm against the encodings of the architecture."""

import ctypes
import gc
import struct
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.processors import BARE, HOST_TRIPLE
from support.serving import EVERY_KERNEL, bits
from support.systems import only_on_linux

import graphkiln as gk
from graphkiln.system import calls
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm import object_code
from graphkiln.targets.cpu.llvm.linker import can_link, link
from graphkiln.targets.cpu.llvm.machine_code import ZERO_BYTES
from graphkiln.targets.cpu.llvm.relocations import ABIS
from graphkiln.targets.cpu.runtime.loader import Library

pytestmark = pytest.mark.skipif(not can_link(HOST_TRIPLE), reason="here LLVM does the linking")

TABLE = """
@numbers = private constant [4 x i64] [i64 5, i64 6, i64 7, i64 8]
@table = private constant [3 x ptr] [ptr getelementptr (i64, ptr @numbers, i64 2), ptr @twice, ptr @llabs]
@zeros = external constant [8 x i8]
declare i64 @twice(i64)
declare i64 @llabs(i64)
define i64 @entry(i64 %n) {
  %slot = getelementptr ptr, ptr @table, i64 %n
  %pointer = load ptr, ptr %slot
  %address = ptrtoint ptr %pointer to i64
  ret i64 %address
}
define ptr @find_zeros(i64) { ret ptr @zeros }
define i64 @four_times(i64 %x) {
  %y = call i64 @twice(i64 %x)
  %z = tail call i64 @twice(i64 %y)
  ret i64 %z
}
"""
TWICE = "define i64 @twice(i64 %x) { %y = add i64 %x, %x  ret i64 %y }"


def linked(texts, entries, target=None):
    target = target or host_target()
    object_code.initialize(target.triple)
    with object_code.machine_for(target) as machine:
        objects = [machine.emit_object(llvm.parse_assembly(text)) for text in texts]
    return link(objects, entries, target.triple)


def call(address, argument):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(argument)


def test_an_image_runs_wherever_it_is_loaded():
    image = linked([TABLE, TWICE], ["entry", "find_zeros", "four_times"])
    libraries = [Library(image), Library(image)]
    assert libraries[0].addresses != libraries[1].addresses
    while libraries:
        entry, find_zeros, four_times = libraries[-1].addresses
        assert ctypes.c_int64.from_address(call(entry, 0)).value == 7
        assert (call(call(entry, 1), 21), call(call(entry, 2), -3), call(four_times, 5)) == (42, 3, 20)
        zeros = call(find_zeros, 0)
        assert zeros % 64 == 0 and ctypes.string_at(zeros, ZERO_BYTES) == bytes(ZERO_BYTES)
        libraries.pop()
        gc.collect()


@only_on_linux("JITLink for ELF")
def test_a_model_has_the_same_bits_with_either_linker(monkeypatch):
    expected = bits(gk.compile(EVERY_KERNEL), 37, 131)
    monkeypatch.setattr(object_code, "can_link", lambda _: False)
    assert bits(gk.compile(EVERY_KERNEL), 37, 131) == expected


def test_a_function_that_the_system_lacks_is_named():
    with pytest.raises(gk.UnsupportedError, match="calls twice, which"):
        Library(linked([TABLE], ["entry"]))


def test_state_is_refused_since_no_page_of_an_image_can_be_written():
    with pytest.raises(AssertionError, match="keeps no state"):
        linked(["@count = global i64 1"], [])


def test_a_process_that_may_not_run_new_code_is_told_so(monkeypatch):
    image = linked([TWICE], ["twice"])
    monkeypatch.setattr(calls, "make_executable", mock.Mock(side_effect=OSError(13, "Permission denied")))
    with pytest.raises(gk.UnsupportedError, match=r"Permission denied.*allowed to make memory executable"):
        Library(image)


def test_on_arm_a_call_goes_straight_to_our_own_function_and_through_a_stub_to_another():
    def destination(image):
        words = np.frombuffer(image.contents, "<u4", 12, image.entries[0])
        (number,) = np.flatnonzero(words >> 26 == 0b100101)[:1]  # bl
        return image.entries[0] + 4 * (number + (np.int32(words[number] << 6) >> 6))

    whole = linked([TWICE, TABLE], ["four_times", "twice"], BARE["neon"])
    assert destination(whole) == whole.entries[1] < whole.entries[0]
    alone = linked([TABLE], ["four_times"], BARE["neon"])
    assert struct.unpack_from("<II", alone.contents, destination(alone)) == (0x58000050, 0xD61F0200)
    assert (destination(alone) + 8, "twice") in alone.fixups


@pytest.mark.parametrize(
    ("kind", "blank", "place", "address", "patched"),
    [
        (275, 0x90000008, 0x0FFC, 0x7000, 0xF0000028),  # adrp x8, 7 pages on
        (275, 0x90000008, 0x1000, 0x0FFF, 0xF0FFFFE8),  # adrp x8, 1 page back
        (277, 0x91000108, 0, 0x5FFF, 0x913FFD08),  # add x8, x8, #4095
        (285, 0xBD400100, 0, 0x5010, 0xBD401100),  # ldr s0, [x8, #16]
        (286, 0xFD400100, 0, 0x5010, 0xFD400900),  # ldr d0, [x8, #16]
        (299, 0x3DC00100, 0, 0x5010, 0x3DC00500),  # ldr q0, [x8, #16]
        (282, 0x14000000, 0x10, 0x0C, 0x17FFFFFF),  # b .-4
    ],
)
def test_the_fields_of_arm_instructions(kind, blank, place, address, patched):
    assert ABIS["aarch64"].kinds[kind].patch(blank, place, address) == patched


@pytest.mark.parametrize(("kind", "address"), [(283, 1 << 27), (299, 8)])
def test_an_address_that_a_field_cannot_hold_is_refused(kind, address):
    with pytest.raises(AssertionError, match="a symbol is"):
        ABIS["aarch64"].kinds[kind].patch(0, 0, address)
