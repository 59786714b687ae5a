"""The microkernel for a single row, whose speed is that of reading the weights.

It takes several panels at once: memory delivers two streams faster than one, and there are more sums to work
on while an addition is under way. Each is made in the usual microkernel's order, so the bits are the same.
"""

from functools import cache

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I64, PTR, U8
from graphkiln.targets.cpu.microkernels.steps import RegisterTile

MAX_PANELS = 2
"""More are no faster for floats, and slower for quantised blocks."""


def has_gemv(tile: RegisterTile) -> bool:
    """Rows of the table that read a run of steps at once, or two rows, take one in their usual loops."""
    return not (tile.packing.needs_dense_lhs or (tile.row.by_pairs and not tile.packing.blocks))


@cache
def gemv(tile: RegisterTile) -> Function:
    """Strides and the distance of prefetches are in bytes. The panels' results lie end to end."""
    fn = Function("gemv", [PTR, I64, I64, PTR, I64, I64, I64, PTR], is_hot=True)
    lhs, lhs_stride, steps, rhs, panel_stride, panels, prefetch_distance, result = fn.parameters
    vector = tile.accumulator.times(tile.lanes)
    for count in fn.switch(panels, range(1, MAX_PANELS + 1)):
        results = [result.pointing_at(vector) + n for n in range(count * tile.vectors)]
        totals = results if tile.accumulates_in_memory else [fn.array(vector, 1) for _ in results]
        for total in totals:
            total.value = 0
        for k in fn.range(0, steps):
            for panel in range(count):
                weights = rhs.pointing_at(U8) + (panel * panel_stride + k * tile.rhs_step_bytes)
                for line in range(0, tile.rhs_step_bytes, tile.target.cache_line):
                    (weights + (prefetch_distance + line)).prefetch(2)
                own = totals[panel * tile.vectors : (panel + 1) * tile.vectors]
                tile.step([lhs.pointing_at(U8) + k * lhs_stride], weights, [own])
        for total, stored in zip(totals, results):
            stored.value = total.value
    return fn
