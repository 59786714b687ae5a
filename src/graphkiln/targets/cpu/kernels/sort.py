"""The kernel that sorts each row, by a stable merge sort of its keys and their positions."""

from functools import cache

from graphkiln.planner.ir.kernels import Sort
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import each_row
from graphkiln.targets.cpu.kernels.sequential import code_for
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import F64, I64, PTR, U64, Reg
from graphkiln.targets.cpu.target import CpuTarget

SORT_WORK = 100


def emit_sort(kernel: Sort, target: CpuTarget) -> EmittedKernel:
    root, (loop,) = VectorScope(Frame(kernel, target)), kernel.steps
    for row in each_row(root, kernel.rows, 1):
        pairs, _ = row.pointer(kernel.scratch)
        pairs.constant = False
        for step in row.nest(kernel.steps):
            key, position = _as_ordered_integer(step.value(kernel.keys)), step.size(loop)
            pairs[2 * position], pairs[2 * position + 1] = ~key if kernel.descending else key, position
        ordered = root.fn.call(_merge_sort(), PTR, pairs, row.size(loop.extent)).pointing_at(I64)
        for step in row.nest(kernel.steps):
            step.write(kernel.store, ordered[2 * step.size(loop) + 1])
    return code_for(root, kernel, 1, SORT_WORK)


def _as_ordered_integer(key: Reg) -> Reg:
    """An int64 that sorts as the key does. The two zeros are equal, and NaN comes last."""
    if key.type.kind != "float":
        return key.to(I64) ^ (-(2**63) if key.type == U64 else 0)
    magnitude = abs(key).to(F64).bitcast(I64)
    return key.ne(key).select(2**63 - 1, (key < 0).select(-magnitude, magnitude))


@cache
def _merge_sort() -> Function:
    """Sorts `count` pairs by their first halves. It needs as much memory again, and says where they end."""
    fn = Function("merge_sort", [PTR, I64], PTR)
    address, count = fn.parameters
    filled, spare = fn.variable(address), fn.variable((address.pointing_at(I64) + 2 * count).address)
    width = fn.variable(1)
    with fn.repeat() as leave_if:
        leave_if(width.value >= count)
        source, target = filled.value.pointing_at(I64), spare.value.pointing_at(I64)
        for start in fn.range(0, count, 2 * width.value):
            middle, stop = (start + width.value).min(count), (start + 2 * width.value).min(count)
            left, right = fn.variable(start), fn.variable(middle)
            for position in fn.range(start, stop):
                is_lower = source[2 * right.value.min(stop - 1)] < source[2 * left.value]
                from_right = (right.value < stop) & ((left.value >= middle) | is_lower)
                chosen = source + 2 * from_right.select(right.value, left.value)
                (target + 2 * position).store(chosen.load(2))
                right.value += from_right.to(I64)
                left.value += (~from_right).to(I64)
        filled.value, spare.value = spare.value, filled.value
        width.value *= 2
    fn.finish(filled.value)
    return fn
