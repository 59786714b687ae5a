"""The microkernel as a function. Matrix multiplications, convolutions and attention all call this one.

Its MR × NR accumulators stay in registers while K goes by. At each step it loads one line of a panel of the
rhs, and multiplies that by one element of each row of the lhs.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import BIT, I64, PTR, U8, Int, Pointer, Reg
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.table import MAX_MR
from graphkiln.targets.memory import CACHE_LINE


@dataclass
class LhsRows:
    """The lhs is read where it lies. K comes in `segments`, such as the taps of a window."""

    indirection: Pointer
    """`[segments][MAX_MR]`: where each segment of each row starts."""
    rows: Int
    segments: Int
    steps: Int
    """In each segment."""
    stride: Int
    """In bytes, from one step to the next."""


class Prefetch(NamedTuple):
    """Memory to fetch meanwhile: where it starts, and how many bytes go with each step."""

    start: Pointer
    stride: Int


def call_microkernel(
    address: Reg,
    lhs: LhsRows,
    rhs: Pointer,
    result: Pointer,
    adding: Reg,
    next_lhs: Prefetch | None = None,
    next_rhs: Prefetch | None = None,
) -> None:
    """Set `result` to `lhs @ rhs`, or add that to it. Its rows are NR long."""
    sizes, idle = (lhs.rows, lhs.segments, lhs.steps, lhs.stride), Prefetch(rhs, 0)
    address.fn.run(
        address, lhs.indirection, *sizes, rhs, result, adding, *(next_lhs or idle), *(next_rhs or idle)
    )


@cache
def microkernel(tile: RegisterTile) -> Function:
    fn = Function("microkernel", [PTR, I64, I64, I64, I64, PTR, PTR, BIT, PTR, I64, PTR, I64])
    indirection, row_count, segments, steps, stride, rhs, result, adding = fn.parameters[:8]
    next_lhs, next_lhs_stride, next_rhs, next_rhs_stride = fn.parameters[8:]
    vector, vectors, step_bytes = tile.accumulator.times(tile.lanes), tile.vectors, tile.rhs_step_bytes
    for rows in fn.switch(row_count, range(1, tile.mr + 1)):
        results = [result.pointing_at(vector) + n for n in range(rows * vectors)]
        accumulators = results if tile.accumulates_in_memory else [fn.array(vector, 1) for _ in results]
        by_row = [accumulators[row * vectors : (row + 1) * vectors] for row in range(rows)]
        for is_adding in fn.switch(adding.to(I64), (False, True)):
            for accumulator, stored in zip(accumulators, results):
                accumulator.value = stored.value if is_adding else 0
        for segment in fn.range(0, segments):
            starts = indirection.pointing_at(PTR) + segment * MAX_MR
            lhs = [starts[row].pointing_at(U8) for row in range(rows)]
            for k in fn.range(0, steps):
                step = segment * steps + k
                for line in range(0, step_bytes, CACHE_LINE):
                    (next_rhs.pointing_at(U8) + step * next_rhs_stride + line).prefetch(2)
                (next_lhs.pointing_at(U8) + k * next_lhs_stride).prefetch(1)
                tile.step([row + k * stride for row in lhs], rhs.pointing_at(U8) + step * step_bytes, by_row)
        for accumulator, stored in zip(accumulators, results):
            stored.value = accumulator.value
    return fn
