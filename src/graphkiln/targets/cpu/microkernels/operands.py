"""The ways in which the rows of a tile meet the lines of a panel in registers."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from graphkiln.targets.cpu.llvm.values import U64, Pointer, Reg

Multiply = Callable[[Reg, Reg, Reg], Reg]
Lines = Sequence[Iterable[Reg]]
"""For each step, the vectors of the rhs."""
Accumulators = Sequence[Sequence[Pointer]]
"""For each row of a tile, a variable for each vector."""


def by_splat(multiply: Multiply, lhs: Sequence[Pointer], line: Sequence[Reg], totals: Accumulators) -> None:
    """One step. Each row's element is loaded into every lane."""
    for row, row_totals in zip(lhs, totals):
        factor = row.load().splat(line[0].lanes)
        for vector, total in zip(line, row_totals):
            total.value = multiply(factor, vector, total.value)


def by_lane(multiply: Multiply, lhs: Sequence[Pointer], lines: Lines, totals: Accumulators) -> None:
    """A step for each lane. One load of a row serves them all, since the instruction can name a lane."""
    rows = [row.load(len(lines)) for row in lhs]
    for lane, line in enumerate(lines):
        outer_product(multiply, [row.shuffle([lane] * len(lines)) for row in rows], line, totals)


def by_pairs(multiply: Multiply, lhs: Sequence[Pointer], lines: Lines, squares: Accumulators) -> None:
    """Steps of a matrix product, each of 64 bits of a row. A row without a partner is taken twice."""
    rows = [row.cast(U64).load(len(lines)) for row in lhs]
    pairs = [
        [upper.splat(2).shuffle([step, step + 2], lower.splat(2)) for step in range(len(lines))]
        for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]])
    ]
    for factors, line in zip(zip(*pairs), lines):
        outer_product(multiply, factors, line, by_pair(squares))


def by_pair(squares: Accumulators) -> Accumulators:
    """For each pair of rows, its squares from left to right."""
    return [[*chain(*zip(upper, lower))] for upper, lower in zip(squares[::2], squares[1::2])]


def outer_product(multiply: Multiply, rows: Sequence[Reg], line: Iterable[Reg], totals: Accumulators) -> None:
    """Each vector of the line is done with before the next, so that only a few need registers."""
    for vector, column in zip(line, zip(*totals)):
        for row, total in zip(rows, column):
            total.value = multiply(row, vector, total.value)


def swap_squares(totals: Accumulators) -> None:
    """Turn each two rows' vectors into two squares of 2 × 2, or back."""
    for upper, lower in zip(chain(*totals[::2]), chain(*totals[1::2])):
        first, second = upper.value.regrouped(U64), lower.value.regrouped(U64)
        for half, total in enumerate([upper, lower]):
            total.value = first.shuffle([half, half + 2], second).regrouped(total.element.times(1))


def rows_of_squares(upper: Reg, lower: Reg) -> Reg:
    """A scalar of each row, in the lanes that the row has in a square."""
    return upper.splat(4).shuffle([0, 0, 4, 4], lower.splat(4))


def columns_of_squares(line: Sequence[Reg], half: int) -> list[Reg]:
    """The same for a scalar of each column, in the squares that take the place of an upper or a lower row."""
    return [vector.shuffle([2 * half, 2 * half + 1] * 2) for vector in line]
