"""Any machine compiles for any target, and runs wide code that it could not run natively."""

import re
from unittest import mock

import numpy as np
import pytest
from replay.corpus import layers, quantized_layers
from support import normal, parse
from support.intrinsics import Portable
from support.native import IN_MEMORY, Checked
from support.processors import BARE, EMULATOR, HOST_TRIPLE, WIDEST, Processor
from support.quantized import nbits_model
from support.rewrites import imported

import graphkiln as gk
from graphkiln.system import topology
from graphkiln.targets.cpu.compile import compile_module, lower
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm import object_code
from graphkiln.targets.cpu.llvm.machine_code import Image
from graphkiln.targets.cpu.llvm.object_code import assembly
from graphkiln.targets.cpu.microkernels.loop import microkernel
from graphkiln.targets.cpu.microkernels.steps import RegisterTile

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
FOREIGN = {name: target for name, target in BARE.items() if target.triple != HOST_TRIPLE}
ROUNDINGS = "(float[n] x) => (y, z) { r = Round(x) y = Cast<to = 6>(r) z = Cast<to = 6>(x) }"


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_ISA", "abacus")
    with pytest.raises(gk.UnsupportedError, match=r"'abacus'.*generic"):
        gk.compile(parse("(float[n] x) => (y) { y = Relu(x) }"))


def test_an_extension_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(topology, "host_triple", lambda: WIDEST.triple)
    Processor(WIDEST).choose(monkeypatch)
    monkeypatch.setenv("GRAPHKILN_WITHOUT", "avx512vnni, avxvnni")
    assert host_target().extensions == ("avx512bf16",)
    monkeypatch.setenv("GRAPHKILN_WITHOUT", "vnni")
    with pytest.raises(gk.UnsupportedError, match=r"'vnni'.*avx512vnni"):
        host_target()


@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
@pytest.mark.parametrize("name", ["network", "attention", "bytes"])
def test_a_model_compiles_for_another_architecture(name, target, monkeypatch):
    monkeypatch.setattr(object_code, "link", link := mock.Mock(wraps=object_code.link))
    model = dict([*layers(), *quantized_layers()])[name]
    binary = compile_module(lower(imported(model), target), target, IN_MEMORY).binary
    assert isinstance(binary.kernels, Image) and isinstance(binary.vm, Image)
    machines = {file[18] for call in link.call_args_list for file in call.args[0]}
    assert machines == {ELF_MACHINES[target.triple.partition("-")[0]]}


@pytest.mark.skipif(EMULATOR is None, reason="emulation needs AVX2")
def test_emulation_gives_the_right_answers_without_the_wide_instructions(monkeypatch):
    """It runs on every machine, so that it still works by the time that one needs it."""
    for target in WIDEST, BARE["avx512"]:
        with monkeypatch.context() as patches:
            Processor(target, is_emulated=True).choose(patches)
            Checked(nbits_model(64, 19, 4, 32, level=4)[0], atol=1e-4).at(m=3)
            Checked(parse(ROUNDINGS)).run({"x": np.float32([*100 * normal(40), 2.5, -3.5])})
        for types in ("uint8", "int8"), ("bfloat16", "bfloat16"):
            text = assembly(Portable(microkernel(RegisterTile.of(target, 1, *types))), EMULATOR)
            assert "%ymm" in text and not re.search("%zmm|vp?dp", text)
