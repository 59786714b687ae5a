"""The innermost loop of every product: matrices, convolutions and attention all call this one routine.

A tile is a few rows by a few vectors of sums, which stay in registers while the depth goes by. At each step
it loads one row of the right side, and multiplies it by one element of each left row.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphkiln.targets.cpu.function import Function
from graphkiln.targets.cpu.isa import TALLEST_TILE, Isa
from graphkiln.targets.cpu.memory import CACHE_LINE
from graphkiln.targets.cpu.registers import BIT, I64, PTR, U8, Int, Pointer, Reg, Type


@dataclass
class Left:
    """The left side is read where it lies. Its depth comes in `segments`, such as the taps of a window."""

    starts: Pointer
    """`[segments][TALLEST_TILE]`: where each segment of each row starts."""
    height: Int
    segments: Int
    length: Int
    stride: Int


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
def tile(isa: Isa, element: Type, vectors: int) -> Function:
    fn = Function("tile", [PTR, I64, I64, I64, I64, PTR, PTR, BIT, PTR, I64, PTR, I64])
    starts, height, segments, length, stride, right, result, adding = fn.parameters[:8]
    next_left, left_pace, next_right, right_pace = fn.parameters[8:]
    lanes = 8 * isa.vector_bytes // element.bits
    vector = element.times(lanes)
    lines = -(-vectors * isa.vector_bytes // CACHE_LINE)
    for rows in fn.switch(height, range(1, isa.tile_height(vectors) + 1)):
        places = [result.pointing_at(element) + n * lanes for n in range(rows * vectors)]
        sums = [fn.variable(fn.constant(0, vector)) for _ in places]
        with fn.when(adding):
            for total, place in zip(sums, places):
                total.value = place.load(lanes)
        for segment in fn.range(0, segments):
            table = starts.pointing_at(PTR) + segment * TALLEST_TILE
            left = [table[row].pointing_at(element) for row in range(rows)]
            for k in fn.range(0, length):
                step = segment * length + k
                line = right.pointing_at(element) + step * (vectors * lanes)
                columns = [(line + n * lanes).load(lanes) for n in range(vectors)]
                for n in range(lines):
                    (next_right.pointing_at(U8) + step * right_pace + n * CACHE_LINE).prefetch(2)
                (next_left.pointing_at(U8) + k * left_pace).prefetch(1)
                for row in range(rows):
                    factor = left[row][k * stride]
                    for total, column in zip(sums[row * vectors :], columns):
                        total.value = column.times_plus(factor, total.value)
        for total, place in zip(sums, places):
            place.store(total.value)
    return fn
