"""Divisions of integers that never trap."""

from graphkiln.targets.cpu.llvm.values import Reg


def quotient(x: Reg, y: Reg) -> Reg:
    """The processor traps on a division by 0, and on that of the lowest integer by -1."""
    if x.type.kind == "uint":
        return y.eq(0).select(0, x / y.max(1))
    traps = y.eq(0) | y.eq(-1)
    return traps.select(x * y, x / traps.select(1, y))


def floor_quotient(x: Reg, y: Reg) -> Reg:
    x, y = x.fn.matched(x, y)
    truncated = quotient(x, y)
    was_rounded_up = (truncated * y).ne(x) & ((x ^ y) < 0) & y.ne(0)
    return truncated - was_rounded_up.to(truncated.type)
