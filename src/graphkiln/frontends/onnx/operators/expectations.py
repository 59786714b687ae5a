"""Checks for operators with many inputs, whose complaints must say which input is at fault."""

from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import show
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


def expect_rank(name: str, x: Value, *ranks: int) -> None:
    expect(x.rank in ranks, f"{name!r} must have rank {' or '.join(map(str, ranks))}, but is {x.type}")


def expect_paired(**given: Value | None) -> None:
    names = " and ".join(map(repr, given))
    expect(len({value is None for value in given.values()}) == 1, f"{names} must be given together")


def shaped(b: Builder, name: str, x: Value, *shape: Size | None) -> Value:
    """Require that an input has this shape, in which None stands for any size."""
    expect_rank(name, x, len(shape))
    wanted = [actual if size is None else size for size, actual in zip(shape, x.shape)]
    return b.conform(x, wanted, f"{name!r} must have the shape {show(wanted)}, but is {x.type}")


def rows_at(b: Builder, table: Value, positions: Value) -> Value:
    """Look up rows. A negative position is out of range here, and does not count from the end."""
    positions = b.index(positions)
    return b.take(table, b.select(b.lt(positions, 0), b.sub(positions, table.shape[0]), positions), 0)
