"""How a microkernel is called. All have the same parameters, so a kernel can choose one at run time."""

from typing import NamedTuple

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import BIT, I64, PTR, U8, Int, Pointer, Reg


class LhsRows(NamedTuple):
    """The lhs is read where it lies. K comes in `segments`, such as the taps of a window."""

    indirection: Pointer
    """`[segments][max_mr]`: where each segment of each row starts."""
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


class Arguments(NamedTuple):
    lhs: LhsRows
    rhs: Pointer
    result: Pointer
    adding: Reg
    next_lhs: Prefetch
    next_rhs: Prefetch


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
    idle = Prefetch(rhs, 0)
    address.fn.run(address, *lhs, rhs, result, adding, *(next_lhs or idle), *(next_rhs or idle))


def start_microkernel() -> tuple[Function, Arguments]:
    """An empty function, and what it has been given."""
    fn = Function("microkernel", [PTR, I64, I64, I64, I64, PTR, PTR, BIT, PTR, I64, PTR, I64])
    indirection, rows, segments, steps, stride, rhs, result, adding = fn.parameters[:8]
    next_lhs, next_lhs_stride, next_rhs, next_rhs_stride = fn.parameters[8:]
    return fn, Arguments(
        lhs=LhsRows(indirection.pointing_at(PTR), rows, segments, steps, stride),
        rhs=rhs.pointing_at(U8),
        result=result.pointing_at(U8),
        adding=adding,
        next_lhs=Prefetch(next_lhs.pointing_at(U8), next_lhs_stride),
        next_rhs=Prefetch(next_rhs.pointing_at(U8), next_rhs_stride),
    )
