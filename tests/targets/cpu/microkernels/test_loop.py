import platform
import re

import pytest
from support import parse

import graphkiln as gk
from graphkiln.targets.cpu.llvm.object_code import assembly
from graphkiln.targets.cpu.microkernels.loop import tile
from graphkiln.targets.cpu.microkernels.steps import Dot
from graphkiln.targets.cpu.target import ISAS

MULTIPLIES = {"avx512": r"vfmadd\d+ps.*%zmm", "avx2": r"vfmadd\d+ps.*%ymm", "generic": r"\bmulps.*%xmm"}
TOO_NEW = {"avx512": "%tmm", "avx2": r"%zmm|%k\d", "generic": "%[yz]mm|fmadd"}


@pytest.mark.skipif(platform.machine() != "x86_64", exit_="it reads x86 assembly")
@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
def test_a_tile_multiplies_whole_vectors_and_keeps_its_sums_in_registers(isa):
    text = assembly(tile(Dot(isa), isa.widest_tile), isa)
    assert len(re.findall(MULTIPLIES[isa.name], text)) >= isa.widest_tile * isa.tile_height(isa.widest_tile)
    assert not re.search(TOO_NEW[isa.name], text)
    assert not re.search(r"(mul|fmadd\d+)ss", text)
    assert not re.search(r"%[xyz]mm\d+, -?\d*\(%rsp\)", text)


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_ISA", "abacus")
    with pytest.raises(gk.UnsupportedError, match=r"'abacus'.*generic"):
        gk.compile(parse("(float[n] x) => (y) { y = Relu(x) }"))
