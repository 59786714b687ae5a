"""Kernels whose steps have an order: scatters, running folds and sorts."""

from graphkiln.ir.size import ceil_div, index_symbol, stride_of
from graphkiln.ir.types import INT64
from graphkiln.planner.body import rebuild
from graphkiln.planner.kernels import RunningFold, Sort, Update, volume
from graphkiln.planner.loops import make_nest
from graphkiln.targets.gpu import arithmetic
from graphkiln.targets.gpu.code import Code
from graphkiln.targets.gpu.nest import ELEMENTS, ROWS_ACROSS, emit_pointwise, start_fold, width_for
from graphkiln.targets.gpu.scope import Scope, block_for

RANKED_AT_ONCE = 32


def emit_update(kernel: Update) -> Code:
    """Updates that combine are taken in order. Plain ones are made at once: ONNX forbids them to collide."""
    root, store = Scope(kernel), kernel.store
    if kernel.combine is None:
        return emit_pointwise(make_nest(store, kernel.loops), root)
    height = block_for(volume(*kernel.rows), ROWS_ACROSS)
    tiles = root.tiles(ceil_div(volume(*kernel.rows), height))
    for step in root.spread(kernel.rows, height, 0, tiles[0]).blocks(kernel.steps, 1, 1):
        old = step.read(store, *step.valid_picks(store))
        step.write(store, arithmetic.apply(kernel.combine, store.dtype, old, step.value(store.value)))
        step.line("tl.debug_barrier()")  # Triton may give an element's load and its store to two threads.
    return root.code()


def emit_running_fold(kernel: RunningFold) -> Code:
    root, store, combine = Scope(kernel), kernel.store, f"device.{kernel.combine}"
    dtype = arithmetic.working_type(store.dtype)
    across_rows = bool(kernel.rows) and stride_of(store.offset, kernel.rows[-1]) == 1
    width = 1 if across_rows else width_for(volume(*kernel.steps))
    height = block_for(volume(*kernel.rows), min(ELEMENTS // width, ROWS_ACROSS))
    tiles = root.tiles(ceil_div(volume(*kernel.rows), height))
    rows = root.spread(kernel.rows, height, 0, tiles[0])
    _, total = start_fold(rows, kernel.combine, dtype, height, 1)
    for steps in rows.blocks(kernel.steps, width, 1):
        steps.line(f"values = tl.broadcast_to({steps.value_as(store.value, dtype)}, [{height}, {width}])")
        steps.write(store, f"{combine}({total}, tl.associative_scan(values, 1, {combine}))")
        steps.line(f"{total} = {combine}({total}, tl.reduce(values, 1, {combine}, keep_dims=True))")
    return root.code()


def emit_sort(kernel: Sort) -> Code:
    """Each step goes where the count of those that precede it says. That is quadratic, but all parallel."""
    root, (step,), dtype = Scope(kernel), kernel.steps, arithmetic.working_type(kernel.keys.dtype)
    height = block_for(step.extent, RANKED_AT_ONCE)
    width = block_for(step.extent, 4 * RANKED_AT_ONCE)
    tiles = root.tiles(volume(*kernel.rows), ceil_div(step.extent, height))
    row = root.spread(kernel.rows, 1, 0, tiles[0])
    ours = row.spread([step], height, 0, tiles[1])
    key, at = ours.value_as(kernel.keys, dtype), ours.size(step)
    _, count = start_fold(row, "add", INT64, height, width)
    for others in row.blocks([step], width, 1):
        x, y = (others.value_as(kernel.keys, dtype), key)[:: -1 if kernel.descending else 1]
        is_ahead = (
            f"tl.where({others.size(step)} < {at}, ~device.precedes({y}, {x}), device.precedes({x}, {y}))"
        )
        others.line(f"{count} += {others.within([step], f'{is_ahead}.to(tl.int64)', '0')}")
    rank = ours.let(f"tl.reduce({count}, 1, device.add, keep_dims=True)", "rank")
    place = index_symbol("rank", step.extent)
    ours.at({place: rank}).write(rebuild(kernel.store, {step: place}), at)
    return root.code()
