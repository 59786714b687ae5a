"""Each row of the table, on each target that takes it. Its assembly can be read on any machine."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, normal, parse
from support.native import between_guard_pages, native_executable
from support.plans import launches
from support.processors import (
    BARE,
    HOST_TRIPLE,
    Processor,
    each_microkernel,
    microkernel_targets,
    ways_to_run,
)
from support.quantized import random_codes

import graphkiln as gk
from graphkiln.ir.types import FLOAT32, UINT32, TensorType
from graphkiln.ops import Builder, MatMul
from graphkiln.planner.ir.packing import BlockQuantization, Packing
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm.object_code import assembly
from graphkiln.targets.cpu.microkernels import table
from graphkiln.targets.cpu.microkernels.loop import microkernel
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.table import MICROKERNELS
from graphkiln.targets.cpu.target import CpuTarget

ROWS = {f"{row.name}-on-{name}": (row, target) for row, name, target in microkernel_targets()}
VECTOR_REGISTERS = {16: r"%xmm|\bv\d+\.", 32: "%ymm", 64: "%zmm"}
"""By their bytes, as the assembly of x86 and of Arm spells them."""


def tile_of(row, target, vectors):
    packing = row.packing_at(vectors * row.lanes(target))
    if row.add_halves:
        packing = Packing(
            UINT32, packing.nr, blocks=BlockQuantization(4, 32, True, False), microkernel=row.name
        )
    return RegisterTile(target, packing)


def widest_tile(row, target):
    return tile_of(row, target, row.max_vectors(target))


def test_every_row_has_a_target_and_a_name_of_its_own():
    assert {row for row, _ in ROWS.values()} == set(MICROKERNELS)
    assert len({row.name for row in MICROKERNELS}) == len(MICROKERNELS)


@pytest.mark.parametrize(("row", "target"), ROWS.values(), ids=ROWS)
def test_a_row_compiles_to_what_its_target_has(row, target):
    text = assembly(microkernel(tile_of(row, target, 1)), target)
    assert (
        max(size for size, name in VECTOR_REGISTERS.items() if re.search(name, text))
        == target.isa.vector_bytes
    )
    if not target.extensions:
        assert not re.search(r"\bvp?dp|\b[su]+dot\b", text), "a dot product needs an extension"


@pytest.mark.parametrize(
    ("row", "processor"),
    [
        pytest.param(row, *way.values, id=way.id, marks=way.marks)
        for name, (row, target) in ROWS.items()
        if not row.add_halves  # Only quantised blocks use those.
        for way in ways_to_run(target, name, row)
    ],
)
def test_a_row_multiplies_what_it_packs(row, processor, monkeypatch):
    """Small whole numbers are exact in every type. The last tile and the last panel are not full.

    There are enough tiles for the unrolled loop, and steps are left after it.
    """
    tile = widest_tile(row, processor.choose(monkeypatch))
    m, k, n = 8 * tile.mr - 1, 9 * row.kr, tile.packing.nr + 3
    lhs = (random_codes(np.uint8, m, k) % 8).astype(row.lhs)
    rhs = (random_codes(np.int8, k, n) // 16).astype(row.rhs)
    expected = (lhs.astype(np.int64) @ rhs.astype(np.int64)).astype(row.accumulator)
    assert_close(multiply(lhs, rhs, row), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "processor", each_microkernel(lambda row: row.isa == "neon" and row.accumulator == "float32")
)
def test_a_row_of_the_lhs_has_the_same_bits_in_any_company(processor, monkeypatch):
    """Tall tiles load a vector of each row, short ones an element, and a lone row has its own loop."""
    processor.choose(monkeypatch)
    precision = {"bfloat16": "bf16", "float16": "fp16"}.get(processor.row.rhs, "fp32")
    source = parse("(float[m, 76] x) => (y) { y = MatMul(x, w) }", w=normal(76, 48))
    model, x = gk.compile(source, precision=precision), normal(59, 76)
    together = model.run({"x": x})["y"]
    for rows in *range(1, 14), 25:
        assert model.run({"x": x[-rows:]})["y"].tobytes() == together[-rows:].tobytes()


def multiply(lhs, rhs, row):
    b = Builder()
    module = b.finish([b.emit(MatMul(), b.input("x", TensorType(lhs.dtype, lhs.shape)), b.constant(rhs))])
    executable = native_executable(module)
    assert launches(executable.plan)[-1].kernel.packing.microkernel == row.name
    return executable.run([between_guard_pages(lhs, at_end=True)], {}, [None])[0]


@pytest.mark.parametrize(("name", "wider"), [*((name, 0) for name in BARE), ("avx2", 1), ("avx512", 1)])
def test_a_tile_of_floats_multiplies_whole_vectors_and_keeps_its_accumulators_in_registers(name, wider):
    """Not for Windows, where saving xmm6 to xmm15 on entry would look like a spill."""
    target = CpuTarget(BARE[name].triple.replace("pc-windows-msvc", "unknown-linux-gnu"), BARE[name].isa)
    row = table.find_microkernel(target)
    tile = tile_of(row, target, row.max_vectors(target) + wider)
    text = assembly(microkernel(tile), target)
    assert len(re.findall(r"vfmadd\d+ps|\bmulps|\bfmla\s+v", text)) >= tile.vectors * tile.mr
    assert not re.search(r"(mul|fmadd\d+)ss|\bfmadd\s", text)
    assert not re.search(r"%[xyz]mm\d+, -?\d*\(%rsp\)|\bst[rp]\s+q\d+.*\[sp", text)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512-vnni-on-avx512", "vpdpbusd"),
        ("avx-vnni-on-avx2", "vpdpbusd"),
        ("avx512-bf16-on-avx512", "vdpbf16ps"),
    ],
)
def test_the_dot_products_are_single_instructions(name, instruction):
    row, target = ROWS[name]
    assert instruction in assembly(microkernel(tile_of(row, target, 1)), target)


@pytest.mark.skipif(BARE["avx2"].triple != HOST_TRIPLE, reason="this processor is no x86")
def test_one_more_row_is_all_that_another_instruction_needs(monkeypatch):
    (row,) = (row for row in MICROKERNELS if row.name == "avx-vnni")
    target = replace(BARE["avx2"], extensions=("avxvnni",))
    Processor(target).choose(monkeypatch)

    def choices():
        machine = table.CpuMachine(host_target())
        plain = machine.packing(np.dtype(np.uint8), np.dtype(np.int8), 16)
        return {
            plain.microkernel,
            machine.block_packing(BlockQuantization(4, 32, True, False), 16).microkernel,
        }

    assert host_target() == target and choices() == {row.name}
    monkeypatch.setattr(table, "MICROKERNELS", [other for other in MICROKERNELS if other is not row])
    assert host_target() == BARE["avx2"] and row.name not in choices()


@pytest.mark.parametrize(
    "name", ["avx2-small-pairs", "avx2-checked-pairs", "avx512-small-pairs", "avx512-checked-pairs"]
)
def test_bytes_without_dot_products_keep_their_accumulators_in_registers(name):
    row, target = ROWS[f"{name}-on-{name.partition('-')[0]}"]
    loops = re.findall(
        r"(?s)\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\1\n", assembly(microkernel(widest_tile(row, target)), target)
    )
    innermost = [body for _, body in loops if "vpmadd" in body]
    assert innermost and not any(re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", body) for body in innermost)


@pytest.mark.parametrize(
    ("name", "columns", "nr"),
    [("avx2", 24, 24), ("avx2", 48, 16), ("avx2", 768, 16), ("avx512", 80, 80), ("avx512", 320, 64)],
)
def test_a_tile_is_a_vector_wider_only_where_that_pads_less(name, columns, nr):
    assert table.CpuMachine(BARE[name]).packing(FLOAT32, FLOAT32, columns).nr == nr
