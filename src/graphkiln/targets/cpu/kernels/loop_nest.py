"""Kernels for pointwise work and reductions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphkiln.ir.size import Size, Symbol, bounds, ceil_div, index_symbol, product, stride_of, substitute
from graphkiln.ir.types import FLOAT32
from graphkiln.ops.rules import integers
from graphkiln.planner.ir.expressions import Apply, Load, Reduction, Store, rebuild, walk
from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.planner.lower.loops import SHORT_LOOP
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.depthwise import as_depthwise, emit_depthwise, run_length
from graphkiln.targets.cpu.kernels.reduce import (
    emit_reduction,
    float_mode,
    pointwise_lanes,
    reduction_lanes,
    wide_vectors,
)
from graphkiln.targets.cpu.kernels.transpose import crossing_loads, emit_transpose
from graphkiln.targets.cpu.target import CpuTarget

FEW_CHANNELS = 192


class NestStrategy(NamedTuple):
    lanes: int
    """Across the rows."""
    has_whole_vectors: bool
    run: int = 0
    """In pixels, if the kernel is depthwise."""
    few_channels: Size = 0
    """If a depthwise kernel has so few that listing its pixels is a noticeable part of its work."""


def nest_strategy(kernel: LoopNest, target: CpuTarget) -> NestStrategy:
    if depthwise := as_depthwise(kernel, target):
        channels, run = depthwise.group.extent, run_length(depthwise.pixel.extent)
        few_channels = channels if bounds(channels)[1] < FEW_CHANNELS else 0
        return NestStrategy(target.lanes, channels % target.lanes == 0, run, few_channels)
    if not (kernel.across_rows and kernel.rows):
        return NestStrategy(1, all(loop.extent % target.lanes == 0 for loop in kernel.inner[-1:]))
    if kernel.reductions:
        lanes = reduction_lanes(kernel.rows[-1], *kernel.reductions, target=target)
    else:
        lanes = pointwise_lanes(kernel.rows[-1], *kernel.roots, target=target)
    return NestStrategy(lanes, kernel.rows[-1].extent % lanes == 0)


def emit_loop_nest(kernel: LoopNest, target: CpuTarget, strategy: NestStrategy) -> EmittedKernel:
    lanes = strategy.lanes
    if strategy.run and (depthwise := as_depthwise(kernel, target)):
        return emit_depthwise(kernel, depthwise, strategy.run, target)
    joined = _with_groups_joined(kernel) if _interleaves(kernel) else kernel
    if crossing := crossing_loads(joined):
        return emit_transpose(joined, *crossing, target)
    root = VectorScope(Frame(kernel, target))
    if _interleaves(kernel):
        *outer, short, long = kernel.rows
        group = [rebuild(kernel.store, {short: step}) for step in range(*integers([short.extent]))]
        for row in each_row(root, [*outer, long], target.lanes):
            row.write_interleaved(group)
        return EmittedKernel(root.fn, row_units([*outer, long], target.lanes), kernel.cost // target.lanes)
    kept, stores = _without_second_exponential(kernel)
    with float_mode(root.frame, kernel):
        for row in each_row(root, kernel.rows, lanes):
            for reduction in kernel.reductions:
                row = row.at({reduction: emit_reduction(row, reduction, kept.get(reduction))})
            for element in _each_element(row, kernel.inner, stores):
                for store in stores:
                    element.write(store)
    return EmittedKernel(root.fn, row_units(kernel.rows, lanes), kernel.cost // target.lanes)


def _without_second_exponential(kernel: LoopNest) -> tuple[dict[Reduction, Store], Sequence[Store]]:
    """A softmax sums what it then scales. So the sum leaves its terms where their results will be.

    Returns what a reduction is to store, and the kernel's stores, which read it back.
    """
    store = kernel.store
    if not (kernel.more_stores or store.mask or store.indirect) and store.dtype == FLOAT32 and kernel.inner:
        for reduction in kernel.reductions:
            term, extents = reduction.value, [loop.extent for loop in reduction.loops]
            is_exponential = isinstance(term, Apply) and (term.function, term.dtype) == ("exp", FLOAT32)
            if not is_exponential or extents != [loop.extent for loop in kernel.inner]:
                continue
            again = rebuild(term, dict(zip(reduction.loops, kernel.inner)))
            if again in walk(store, using=frozenset(kernel.inner)):
                offset = substitute(store.offset, dict(zip(kernel.inner, reduction.loops)))
                load = Load(FLOAT32, store.slot, store.offset, (), ())
                return {reduction: Store(FLOAT32, store.slot, offset, term, (), ())}, [
                    rebuild(store, {}, {again: load})
                ]
    return {}, kernel.roots


def _interleaves(kernel: LoopNest) -> bool:
    """Whether vectors run across short groups of elements, such as the colours of pixels, and fill them."""
    store = kernel.store
    if kernel.reductions or kernel.more_stores or len(kernel.rows) < 2 or store.mask or store.indirect:
        return False
    short, long = kernel.rows[-2:]
    steps = stride_of(store.offset, short), stride_of(store.offset, long)
    return isinstance(short.extent, int) and 1 < short.extent <= SHORT_LOOP and steps == (1, short.extent)


def _with_groups_joined(kernel: LoopNest) -> LoopNest:
    *outer, short, long = kernel.rows
    both = index_symbol(long.name, short.extent * long.extent)
    store = rebuild(kernel.store, {long: both // short.extent, short: both % short.extent})
    return replace(kernel, store=store, rows=(*outer, both))


def _each_element(
    row: VectorScope, loops: Sequence[Symbol], stores: Sequence[Store]
) -> Iterator[VectorScope]:
    """Vectors run along the last loop, unless they already run across rows."""
    if row.lanes > 1 or not loops:
        yield from row.nest(loops)
        return
    lanes = pointwise_lanes(loops[-1], *stores, target=row.target)
    for line in row.nest(loops[:-1]):
        yield from wide_vectors(line, loops[-1], lanes, 0, line.size(ceil_div(loops[-1].extent, lanes)))


def row_counts(rows: Sequence[Symbol], lanes: int) -> list[Size]:
    return [*(row.extent for row in rows[:-1]), *(ceil_div(row.extent, lanes) for row in rows[-1:])]


def row_units(rows: Sequence[Symbol], lanes: int) -> Size:
    return product(row_counts(rows, lanes))


def each_row(root: VectorScope, rows: Sequence[Symbol], lanes: int) -> Iterator[VectorScope]:
    """Loop over this call's share of the rows. A unit is one vector of the last loop."""
    if not rows:
        yield root
        return
    for outer, first, stop in root.frame.runs(*map(root.size, row_counts(rows, lanes))):
        yield from wide_vectors(root.at(dict(zip(rows, outer))), rows[-1], lanes, first, stop)
