"""Kernels whose steps have an order: scatters, scans and sorts."""

from graphkiln.ir.size import ceil_div, index_symbol, stride_of
from graphkiln.ir.types import INT64
from graphkiln.planner.ir.expressions import rebuild
from graphkiln.planner.ir.kernels import Scan, ScatterUpdate, Sort, volume
from graphkiln.planner.lower.loops import make_loop_nest
from graphkiln.targets.gpu.codegen import arithmetic
from graphkiln.targets.gpu.codegen.scope import BlockScope, block_for
from graphkiln.targets.gpu.kernels.loop_nest import (
    ELEMENTS,
    ROWS_ACROSS,
    emit_pointwise,
    start_reduction,
    width_for,
)
from graphkiln.targets.gpu.source import TritonSource

RIVALS = 32
"""With how many others a sort compares an element at once."""


def emit_scatter(kernel: ScatterUpdate) -> TritonSource:
    """Updates that combine are taken in order. Plain ones are made at once: ONNX forbids them to collide."""
    root, store = BlockScope(kernel), kernel.store
    if kernel.combine is None:
        return emit_pointwise(make_loop_nest(store, kernel.loops), root)
    height = block_for(volume(*kernel.rows), ROWS_ACROSS)
    tiles = root.tiles(ceil_div(volume(*kernel.rows), height))
    for step in root.distribute(kernel.rows, height, 0, tiles[0]).blocks(kernel.steps, 1, 1):
        old = step.read(store, *step.in_range_conditions(store))
        step.write(store, arithmetic.apply(kernel.combine, store.dtype, old, step.value(store.value)))
        step.line("tl.debug_barrier()")  # Triton may give an element's load and its store to two threads.
    return root.code()


def emit_scan(kernel: Scan) -> TritonSource:
    root, store, combine = BlockScope(kernel), kernel.store, f"device.{kernel.combine}"
    dtype = arithmetic.working_type(store.dtype)
    across_rows = bool(kernel.rows) and stride_of(store.offset, kernel.rows[-1]) == 1
    width = 1 if across_rows else width_for(volume(*kernel.steps))
    height = block_for(volume(*kernel.rows), min(ELEMENTS // width, ROWS_ACROSS))
    tiles = root.tiles(ceil_div(volume(*kernel.rows), height))
    rows = root.distribute(kernel.rows, height, 0, tiles[0])
    _, total = start_reduction(rows, kernel.combine, dtype, height, 1)
    for steps in rows.blocks(kernel.steps, width, 1):
        steps.line(f"values = tl.broadcast_to({steps.value_as(store.value, dtype)}, [{height}, {width}])")
        steps.write(store, f"{combine}({total}, tl.associative_scan(values, 1, {combine}))")
        steps.line(f"{total} = {combine}({total}, tl.reduce(values, 1, {combine}, keep_dims=True))")
    return root.code()


def emit_sort(kernel: Sort) -> TritonSource:
    """Each step goes where the count of those that precede it says. That is quadratic, but all parallel."""
    root, (step,), dtype = BlockScope(kernel), kernel.steps, arithmetic.working_type(kernel.keys.dtype)
    other, width = index_symbol("other", step.extent), block_for(step.extent, RIVALS)
    height = block_for(volume(*kernel.loops), ELEMENTS // width)
    (tile,) = root.tiles(ceil_div(volume(*kernel.loops), height))
    ours = root.distribute(kernel.loops, height, 0, tile)
    key, at = ours.value_as(kernel.keys, dtype), ours.size(step)
    _, count = start_reduction(ours, "add", INT64, height, width)
    for others in ours.blocks([other], width, 1):
        rival = others.value_as(rebuild(kernel.keys, {step: other}), dtype)
        x, y = (key, rival) if kernel.descending else (rival, key)
        wins_ties = f"{others.size(other)} < {at}"
        is_ahead = f"tl.where({wins_ties}, ~device.precedes({y}, {x}), device.precedes({x}, {y}))"
        others.line(f"{count} += {others.within([other], f'{is_ahead}.to(tl.int64)', '0')}")
    rank = ours.let(f"tl.reduce({count}, 1, device.add, keep_dims=True)", "rank")
    ours.at({other: rank}).write(rebuild(kernel.store, {step: other}), at)
    return root.code()
