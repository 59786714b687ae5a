"""The kernel for pointwise work and reductions. A program has a block of rows, and its columns are the steps
of the reductions and of the inner loops.
"""

from graphkiln.ir.size import Size, bounds, ceil_div, typical
from graphkiln.ir.types import DType
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.planner.ir.expressions import Reduction, walk
from graphkiln.planner.ir.indices import leading_load, step_of
from graphkiln.planner.ir.kernels import LoopNest, volume
from graphkiln.targets.gpu.codegen import arithmetic
from graphkiln.targets.gpu.codegen.scope import BlockScope, block_for

ELEMENTS = 1024
"""How many a program takes at once."""
ROWS_ACROSS = 512
"""Where memory runs across rows, a thread has a few of them to itself."""
MAX_UNROLLED, MAX_UNROLLED_OPERATIONS = 32, 256
STEPS_ACROSS = 16
"""Across rows, a loop that is too long to unroll is shared by so many threads."""
MIN_RUN = 32


def emit_loop_nest(kernel: LoopNest, root: BlockScope) -> None:
    if not kernel.reductions and not kernel.inner:
        emit_pointwise(kernel, root)
        return
    lengths = [volume(*reduction.loops) for reduction in kernel.reductions] + [volume(*kernel.inner)]
    widths = [_width_across(length) if kernel.across_rows else width_for(length) for length in lengths]
    most = min(ELEMENTS // max(widths), ROWS_ACROSS if kernel.across_rows else ELEMENTS)
    height = block_for(volume(*kernel.rows), most)
    tiles = root.tiles(ceil_div(volume(*kernel.rows), height))
    rows = root.distribute(kernel.rows, height, 0, tiles[0])
    for reduction, width in zip(kernel.reductions, widths):
        rows = rows.at({reduction: _reduce(rows, reduction, height, width)})
    for elements in rows.blocks(kernel.inner, widths[-1], 1):
        for store in kernel.roots:
            elements.write(store)


def _width_across(length: Size) -> int:
    return 1 if bounds(length)[1] <= MAX_UNROLLED else STEPS_ACROSS


def width_for(length: Size) -> int:
    """A length that is not known may well be short."""
    return block_for(length, ELEMENTS if isinstance(length, int) else ELEMENTS // 8)


def emit_pointwise(kernel: LoopNest, root: BlockScope) -> None:
    """The columns are the last loop. If it is not the one along which memory is read, tiles are square."""
    outer, last = kernel.rows[:-1], kernel.rows[-1:]
    width = width_for(volume(*last)) if outer else block_for(volume(*last), ELEMENTS)
    load = leading_load(kernel.store)
    if outer and load and step_of(load.offset, outer[-1]) < step_of(load.offset, last[0]):
        width = min(width, max(MIN_RUN, ELEMENTS // block_for(typical(volume(*outer)), ELEMENTS)))
    height = block_for(volume(*outer), ELEMENTS // width)
    tiles = root.tiles(ceil_div(volume(*outer), height), ceil_div(volume(*last), width))
    elements = root.distribute(outer, height, 0, tiles[0]).distribute(last, width, 1, tiles[1])
    for store in kernel.roots:
        elements.write(store)


def start_reduction(scope: BlockScope, combine: Combiner, dtype: DType, *shape: int) -> tuple[str, str]:
    """The identity of a reduction, and a variable that is filled with it."""
    identity = scope.let(arithmetic.constant(identity_of(combine, dtype), dtype), "identity")
    return identity, scope.let(f"tl.broadcast_to({identity}, {list(shape)})", "total")


def _reduce(rows: BlockScope, reduction: Reduction, height: int, width: int) -> str:
    """Each lane combines its own steps, and the lanes are combined once, at the end."""
    dtype = arithmetic.working_type(reduction.dtype)
    identity, total = start_reduction(rows, reduction.combine, dtype, height, width)
    operations = len(walk(reduction.value, using=frozenset(reduction.loops)))
    unrolled = max(min(MAX_UNROLLED if width == 1 else 4, MAX_UNROLLED_OPERATIONS // max(operations, 1)), 1)
    for steps in rows.blocks(reduction.loops, width, 1, unrolled):
        value = steps.within(reduction.loops, steps.value_as(reduction.value, dtype), identity)
        steps.line(f"{total} = device.{reduction.combine}({total}, {value})")
    result = f"tl.reduce({total}, 1, device.{reduction.combine}, keep_dims=True)" if width > 1 else total
    return rows.let(arithmetic.cast(result, dtype, reduction.dtype))
