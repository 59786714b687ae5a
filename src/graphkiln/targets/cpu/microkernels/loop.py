"""The innermost loop of every product: matrices, convolutions and attention all call this one routine.

A tile is a few rows by a few vectors of sums, which stay in registers while the depth goes by. At each step
it loads one row of the right side, and multiplies it by one element of each left row.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import BIT, I64, PTR, U8, Int, Pointer, Reg
from graphkiln.targets.cpu.microkernels.steps import Dot
from graphkiln.targets.cpu.target import MAX_MR
from graphkiln.targets.memory import CACHE_LINE


@dataclass
class Left:
    """The left side is read where it lies. Its depth comes in `segments`, such as the taps of a window."""

    starts: Pointer
    """`[segments][MAX_MR]`: where each segment of each row starts."""
    height: Int
    segments: Int
    length: Int
    stride: Int
    """In bytes."""


class Stream(NamedTuple):
    """Memory to prefetch during a multiplication: where it starts, and how many bytes go with each step."""

    start: Pointer
    pace: Int


def multiply(
    routine: Reg,
    left: Left,
    right: Pointer,
    sums: Pointer,
    adding: Reg,
    next_left: Stream | None = None,
    next_right: Stream | None = None,
) -> None:
    """Set `sums` to `left @ right`, or add that to them. The rows of both are as long as the tile is wide."""
    sizes, idle = (left.height, left.segments, left.length, left.stride), Stream(right, 0)
    routine.fn.run(
        routine, left.starts, *sizes, right, sums, adding, *(next_left or idle), *(next_right or idle)
    )


@cache
def tile(dot: Dot, vectors: int) -> Function:
    fn = Function("tile", [PTR, I64, I64, I64, I64, PTR, PTR, BIT, PTR, I64, PTR, I64])
    starts, height, segments, length, stride, right, result, adding = fn.parameters[:8]
    next_left, left_pace, next_right, right_pace = fn.parameters[8:]
    vector, step_bytes = dot.sum.times(dot.lanes), dot.step_bytes(vectors)
    for rows in fn.switch(height, range(1, dot.isa.tile_height(vectors) + 1)):
        places = [result.pointing_at(vector) + n for n in range(rows * vectors)]
        sums = places if dot.sums_in_memory else [fn.array(vector, 1) for _ in places]
        by_row = [sums[row * vectors : (row + 1) * vectors] for row in range(rows)]
        for is_adding in fn.switch(adding.to(I64), (False, True)):
            for total, place in zip(sums, places):
                total.value = place.value if is_adding else 0
        for segment in fn.range(0, segments):
            table = starts.pointing_at(PTR) + segment * MAX_MR
            left = [table[row].pointing_at(U8) for row in range(rows)]
            for k in fn.range(0, length):
                step = segment * length + k
                for line in range(0, step_bytes, CACHE_LINE):
                    (next_right.pointing_at(U8) + step * right_pace + line).prefetch(2)
                (next_left.pointing_at(U8) + k * left_pace).prefetch(1)
                dot.step(
                    [row + k * stride for row in left], right.pointing_at(U8) + step * step_bytes, by_row
                )
        for total, place in zip(sums, places):
            place.value = total.value
    return fn
