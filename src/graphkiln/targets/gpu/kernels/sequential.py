"""Kernels whose steps have an order: scatters, scans and sorts."""

from graphkiln.ir.size import ceil_div, index_symbol, maximum, minimum, stride_of
from graphkiln.ir.types import INT64
from graphkiln.planner.ir.expressions import Store, rebuild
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

MIN_UPDATES, OWNERS_PER_SM = 16, 8
RIVALS = 32
"""With how many others a sort compares an element at once."""


def emit_scatter(kernel: ScatterUpdate, root: BlockScope) -> None:
    """Plain updates are made at once, since ONNX forbids them to collide.

    Of those that combine, each target has one program that owns it. That goes through all the indices, and
    makes its own updates in order. So a sum has the same bits in every run, which atomics would not give.
    """
    store, steps = kernel.store, volume(*kernel.steps)
    if kernel.combine is None:
        emit_pointwise(make_loop_nest(store, kernel.loops), root)
        return
    by_row = any(not index.symbols.isdisjoint(kernel.rows) for _, index in store.indirect)
    height = block_for(
        volume(*kernel.rows), max(ELEMENTS // block_for(steps, ELEMENTS), 16) if by_row else 256
    )
    width = block_for(steps, ELEMENTS // height if by_row else ELEMENTS)
    tiles = ceil_div(volume(*kernel.rows), height)
    owners = maximum(
        minimum(steps // MIN_UPDATES, OWNERS_PER_SM * root.flavour.arch.sms // maximum(tiles, 1)), 1
    )
    tile, owner = root.tiles(tiles, owners)
    lane, shape = index_symbol("lane", width), [height if by_row else 1, width]
    for scope, block in root.distribute(kernel.rows, height, 0, tile).steps(ceil_div(steps, width)):
        lanes = scope.distribute(kernel.steps, width, 1, block)
        is_ours = f"device.owner_of({_target_key(lanes, store)}, {scope.size(owners)}) == {scope.size(owner)}"
        ours = lanes.within(kernel.loops if by_row else kernel.steps, f"({is_ours}).to(tl.int32)", "0")
        ranks = scope.let(f"tl.associative_scan(tl.broadcast_to({ours}, {shape}), 1, device.add)", "ranks")
        for inner, rank in scope.steps(width, stop=f"tl.reduce({ranks}, None, device.max)"):
            earlier = f"({ranks} <= {inner.size(rank)}).to(tl.int32)"
            found = inner.let(f"tl.reduce({earlier}, 1, device.add, keep_dims=True)", "found")
            step = inner.only_where(f"{found} < {width}").at({lane: found})
            step = step.distribute(kernel.steps, 1, 1, block * width + lane)
            old = step.read(store, *step.in_range_conditions(store))
            step.write(store, arithmetic.apply(kernel.combine, store.dtype, old, step.value(store.value)))
            step.line("tl.debug_barrier()")  # Triton may give an element's load and its store to two threads.


def _target_key(scope: BlockScope, store: Store) -> str:
    """An int64 that is the same for the updates of a row that collide."""
    key = arithmetic.constant(0, INT64)
    for symbol, index in store.indirect:
        key = f"({key}) * {scope.size(symbol.extent)} + {scope.value(index)}"
    return key


def emit_scan(kernel: Scan, root: BlockScope) -> None:
    store, combine = kernel.store, f"device.{kernel.combine}"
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


def emit_sort(kernel: Sort, root: BlockScope) -> None:
    """Each step goes where the count of those that precede it says. That is quadratic, but all parallel."""
    (step,), dtype = kernel.steps, arithmetic.working_type(kernel.keys.dtype)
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
