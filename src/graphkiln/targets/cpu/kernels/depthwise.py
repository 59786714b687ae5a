"""The kernel for depthwise convolutions and pools, whose windows slide over pixels with their channels last.

    for each run of neighbouring pixels
      for each vector of channels
        for each row of the window
          load the row's weights and the pixels under the run once, and add to every pixel's sum

The windows of a run overlap, so it needs far fewer loads than its pixels would one at a time.
"""

from itertools import product as pairs

from graphkiln.ir.size import (
    Atom,
    Size,
    Symbol,
    bounds,
    ceil_div,
    index_symbol,
    product,
    stride_of,
    symbols_of,
)
from graphkiln.ops.reductions import identity_of
from graphkiln.planner.ir.expressions import Reduction, rebuild, walk
from graphkiln.planner.ir.indices import leading_load, step_of
from graphkiln.planner.ir.kernels import LoopNest, volume
from graphkiln.targets.cpu.codegen.conversions import register_type
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.lockstep import chains_for, write_together
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.reduce import SUM_BLOCK, combined, emit_reduction, float_mode
from graphkiln.targets.cpu.llvm.values import Reg
from graphkiln.targets.cpu.target import CpuTarget

MIN_RUN = 4
MAX_UNROLLED_TAPS = 7
"""A longer row of a window stays a loop."""
MAX_STEP_NODES = 6
"""In nodes. With more work for each element than this, loads are not what takes the time."""


def is_depthwise(kernel: LoopNest) -> bool:
    if not kernel.across_rows or kernel.inner or len(kernel.rows) < 2 or len(kernel.reductions) != 1:
        return False
    (reduction,), pixel, steps = kernel.reductions, kernel.rows[-2], volume(*kernel.reductions[0].loops)
    if not isinstance(steps, int) or steps > SUM_BLOCK or len(walk(reduction.value)) > MAX_STEP_NODES:
        return False
    load = leading_load(reduction)
    return (
        load is not None
        and not load.indirect
        and stride_of(load.offset, kernel.rows[-1]) == 1
        and {pixel, reduction.loops[-1]} <= symbols_of(load.offset)
        and step_of(load.offset, pixel) < steps * step_of(load.offset, reduction.loops[-1])
        and bounds(pixel.extent)[1] >= MIN_RUN
    )


def emit_depthwise(kernel: LoopNest, target: CpuTarget) -> EmittedKernel:
    """A unit of work is one vector of a run's channels."""
    root = VectorScope(Frame(kernel, target))
    fn, (*outer, pixel, channel), (reduction,) = root.fn, kernel.rows, kernel.reductions
    lengths = range(max(target.isa.registers // 4, 6), MIN_RUN - 1, -1)
    length = min(lengths, key=lambda n: pixel.extent % n if isinstance(pixel.extent, int) else 0)
    runs, vectors = ceil_div(pixel.extent, length), ceil_div(channel.extent, target.lanes)
    counts = (*(loop.extent for loop in outer), runs, vectors)
    results = fn.array(register_type(reduction.dtype).times(target.lanes), length)
    together = -(-length // -(-length // chains_for(kernel.store)))
    with float_mode(root.frame, kernel):
        for (*positions, run), first, stop in root.frame.runs(*map(root.size, counts)):
            start = run * length
            count = (root.size(pixel.extent) - start).min(length)
            for scope in root.at(dict(zip(outer, positions))).vectors(channel, target.lanes, first, stop):
                with fn.when(count.eq(length)):
                    for number, result in enumerate(_reduce_run(scope, reduction, pixel, start, length)):
                        results[number] = result
                if pixel.extent % length != 0:
                    for at in fn.range(0, count % length):
                        results[at] = emit_reduction(scope.at({pixel: start + at}), reduction)
                for at in fn.range(0, count, together):
                    places = [at, *((at + n).min(count - 1) for n in range(1, together))]
                    known = ({pixel: start + place, reduction: results[place]} for place in places)
                    write_together([*map(scope.at, known)], kernel.store)
    return EmittedKernel(fn, product(counts), kernel.cost // target.lanes)


def _reduce_run(
    scope: VectorScope, reduction: Reduction, pixel: Symbol, start: Reg, length: int
) -> list[Reg]:
    fn, tap, load = scope.fn, reduction.loops[-1], leading_load(reduction)
    assert load is not None and isinstance(tap.extent, int)
    rows, taps = (
        (reduction.loops[:-1], range(tap.extent))
        if tap.extent <= MAX_UNROLLED_TAPS
        else (reduction.loops, [tap])
    )
    # Taken from left to right, each pixel that is loaded serves all its windows, and then frees its register.
    across, along = step_of(load.offset, pixel), step_of(load.offset, tap)
    order = sorted(pairs(range(length), range(len(taps))), key=lambda at: across * at[0] + along * at[1])

    first = index_symbol("first", pixel.extent - length + 1)
    identity = fn.constant(identity_of(reduction.combine, reduction.dtype), register_type(reduction.dtype))
    sums = [fn.variable(identity.splat(scope.lanes)) for _ in range(length)]
    scope = scope.at({first: start})
    # The processor cannot foresee this order, so the next run's share of the newest rows is prefetched.
    for back in range(2 if len(reduction.loops) > 1 and across > along else 1):
        newest: dict[Atom, Size] = {row: row.extent - 1 - back for row in rows}
        loads = (rebuild(load, {pixel: first + length + n, tap: taps[t], **newest}) for n, t in order)
        for ahead in dict.fromkeys(loads):
            scope.pointer(ahead)[0].prefetch()
    for row in scope.nest(rows):
        for number, position in order:
            element = rebuild(reduction.value, {pixel: first + number, tap: taps[position]})
            sums[number].value = combined(row, reduction, sums[number].value, element)
    return [total.value for total in sums]
