import llvmlite.binding as llvm
import pytest
from support.processors import HOST_FEATURES, HOST_TRIPLE

from graphkiln.system import x86_features
from graphkiln.system.topology import read_caches
from graphkiln.targets.cpu.microkernels.table import extensions_of
from graphkiln.targets.cpu.target import ISAS

on_x86 = pytest.mark.skipif(not HOST_TRIPLE.startswith("x86_64"), reason="it is about CPUID")
X86_FEATURES = {
    name for isa in ISAS if isa.architecture == "x86_64" for name in (*isa.features, *extensions_of(isa))
}


def describe(folder, *caches):
    for number, facts in enumerate(caches):
        (index := folder / f"index{number}").mkdir()
        for name, text in zip(("type", "level", "shared_cpu_map", "size"), facts):
            (index / name).write_text(f"{text}\n")
    return folder


def test_a_core_gets_its_share_of_each_cache_for_data(tmp_path):
    twins, all_64 = "00000001,00000001", "ffffffff,ffffffff"
    caches = [
        ("Data", 1, twins, "48K"),
        ("Instruction", 1, twins, "32K"),
        ("Unified", 2, "1", "2048K"),
        ("Unified", 3, all_64, "65536K"),
    ]
    assert read_caches(describe(tmp_path, *caches)) == {1: 24 << 10, 2: 2 << 20, 3: 1 << 20}


def test_what_is_not_reported_is_left_out(tmp_path):
    assert read_caches(tmp_path / "missing") == {}
    assert read_caches(describe(tmp_path, ("Data", 1, "1"), ("Unified", 2, "1", "0K"))) == {}


def test_the_triple_is_llvms_but_for_the_vendor():
    ours, theirs = HOST_TRIPLE.split("-"), llvm.get_process_triple().split("-")
    assert (ours[0], *ours[2:]) == (theirs[0], *theirs[2:])


def test_every_feature_that_a_kernel_needs_is_asked_for():
    assert set(x86_features.PLACES) >= X86_FEATURES


@on_x86
def test_the_features_are_those_that_llvm_finds():
    theirs = llvm.get_host_cpu_features()
    assert {name for name in X86_FEATURES if theirs[name]} == HOST_FEATURES & X86_FEATURES


@on_x86
@pytest.mark.parametrize(
    ("has_xsave", "state", "expected"),
    [
        (True, 0xE7, {"bmi", "avx2", "fma", "avx512bw"}),
        (True, 7, {"bmi", "avx2", "fma"}),
        (False, 7, {"bmi"}),
    ],
)
def test_registers_that_the_system_does_not_save_are_not_used(has_xsave, state, expected, monkeypatch):
    ones = 2**32 - 1
    monkeypatch.setattr(x86_features, "_ask", lambda *_: [ones, ones, ones ^ (not has_xsave) << 27, ones])
    monkeypatch.setattr(x86_features, "_read_xcr0", lambda: state)
    assert x86_features.reported() & {"bmi", "avx2", "fma", "avx512bw", "amx-tile"} == expected
