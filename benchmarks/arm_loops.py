"""What llvm-mca predicts for the inner loop of each Arm microkernel: `python -m benchmarks.arm_loops`.

Each figure is the share of the core's peak for the instruction that does the GEMM's multiplications. It comes
from LLVM's model of the core, with every load hitting L1, and is no measurement. It needs llvm-mca 22,
on the PATH or in `LLVM_MCA`.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from graphkiln.planner.ir.packing import BlockQuantization
from graphkiln.targets.cpu.llvm.object_code import assembly
from graphkiln.targets.cpu.microkernels.loop import microkernel
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.table import MICROKERNELS, CpuMachine
from graphkiln.targets.cpu.microkernels.unpacking import unpacking_for
from graphkiln.targets.cpu.target import CpuTarget, isas_for

TRIPLE = "aarch64-unknown-linux-gnu"
NEON = CpuTarget(TRIPLE, isas_for(TRIPLE)["neon"])
CORES = {
    "neoverse-n1": {"dotprod"},
    "neoverse-v2": {"dotprod", "i8mm", "bf16"},
    "apple-m2": {"dotprod", "i8mm", "bf16"},
}
BLOCKS = BlockQuantization(bits=4, size=32, in_bytes=True, has_zero_points=False)
MULTIPLICATION = re.compile(r"fmla|[a-z]+dot|[a-z]+mmla")


def tiles() -> Iterator[tuple[str, RegisterTile]]:
    """Each row at its usual NR, and with blocks of 4-bit codes if it takes those."""
    for row in (row for row in MICROKERNELS if row.isa == "neon"):
        machine = CpuMachine(replace(NEON, extensions=row.needs))
        yield row.name, RegisterTile(machine.target, row.packing_at(row.max_vectors(NEON) * NEON.lanes))
        if row.takes_codes:
            packed = RegisterTile(machine.target, machine.block_packing(BLOCKS, 64))
            yield f"{row.name}, int4", unpacking_for(packed).unpacked


class Loop(NamedTuple):
    """The instructions of a loop that has no branch within, and of the straight code on either side."""

    before: list[str]
    body: list[str]
    after: list[str]


def inner_loops(tile: RegisterTile) -> list[Loop]:
    """Those that multiply, the busiest first. There are one or two for each height of a tile."""
    parts = re.split(r"(?m)^(\.LBB\w+):\n", assembly(microkernel(tile), tile.target))
    blocks, loops = [[line.strip() for line in text.splitlines()] for text in parts[::2]], []
    for before, label, block in zip(blocks, parts[1::2], blocks[1:]):
        end = next((n + 1 for n, line in enumerate(block) if line.endswith(label)), 0)
        if multiplications(block[:end]):
            loops.append(Loop(before, block[:end], block[end:]))
    return sorted(loops, key=_busyness, reverse=True)


def _busyness(loop: Loop) -> tuple[int, int]:
    """A matrix product does twice the work of the others. A tile that lacks a row has fewer loads."""
    return sum(2 if "mmla" in line else 1 for line in multiplications(loop.body)), len(loop.body)


def multiplications(lines: list[str]) -> list[str]:
    return [line for line in lines if MULTIPLICATION.fullmatch(line.split()[0])]


def spills(lines: list[str]) -> list[str]:
    return [line for line in lines if "[sp" in line]


def cycles(lines: list[str], core: str) -> int:
    command = [os.environ.get("LLVM_MCA", "llvm-mca"), f"-mtriple={TRIPLE}", f"-mcpu={core}"]
    report = subprocess.check_output(command, input="\n".join(lines), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def print_line(name: str, tile: RegisterTile, useful: list[str], lines: list[str]) -> None:
    shares = (
        f"{cycles(useful, core) / cycles(lines, core):.0%}" if features.issuperset(tile.row.needs) else ""
        for core, features in CORES.items()
    )
    counts = f"{len(useful)} of {len(lines)}", len(spills(lines))
    print("", name, f"{tile.mr} × {tile.packing.nr}", *counts, *shares, "", sep=" | ")


def main() -> None:
    print("", "row", "MR × NR", "multiplications", "spills", *CORES, "", sep=" | ")
    for name, tile in tiles():
        before, body, after = inner_loops(tile)[0]
        print_line(name, tile, multiplications(body), body)
        if tile.packing.blocks:
            assert any("scvtf" in line for line in after), "the scaling of a block does not follow its loop"
            codes = body * (BLOCKS.size // NEON.isa.vector_bytes)
            print_line(f"{name}, a whole block", tile, multiplications(codes), before + codes + after)


if __name__ == "__main__":
    main()
