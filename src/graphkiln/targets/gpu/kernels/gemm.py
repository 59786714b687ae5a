"""The kernel for matrix multiplications and convolutions. A program has one tile of the result.

for each block of K                 in a convolution, of the taps and the channels
  sums += left @ right              on the matrix units, while later blocks are on their way
add the sums of the other programs  if several share K
run the epilogue on the sums

A tile of one row is a matrix-vector product. Its threads share out K, and add up their sums at the end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphkiln.ir.size import Size, Symbol, bounds, ceil_div
from graphkiln.ir.types import FLOAT32, INT8, UINT8, DType
from graphkiln.planner.ir.expressions import Accumulator, ScalarExpr, TwinAccumulator
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.targets.gpu.codegen.arithmetic import type_name
from graphkiln.targets.gpu.codegen.partials import gather_parts, share_of
from graphkiln.targets.gpu.codegen.scope import BlockScope, Flavour, block_for
from graphkiln.targets.gpu.kernels.operands import Operands, operands_of
from graphkiln.targets.gpu.schedule import MAX_UNROLLED, TileSchedule
from graphkiln.targets.gpu.source import TritonSource
from graphkiln.targets.gpu.target import Tile

MIN_TILE_SIDE = 16
"""Of a tile that the matrix units take."""
VECTOR_RATE = 64
"""The multiplications that an SM makes in a cycle without its matrix units, once it has fed them."""
VECTOR_LENGTH = 8
PARTS = 1, 2, 4, 8


def gemm_schedules(kernel: Gemm, flavour: Flavour) -> Iterator[TileSchedule]:
    operands, dtype = operands_of(kernel), _operand_type(kernel, flavour)
    sides = len(kernel.right_sides)
    for tile in flavour.arch.gemm_tiles:
        if tile.rows > 1:
            tile = fitted(replace(tile, columns=tile.columns // sides), kernel.m.extent, kernel.n.extent)
        tile = replace(tile, k=_block_depth(tile, dtype, operands, flavour))
        if tile.rows == 1:
            tile = _without_exchanges(tile, kernel, flavour)
        counts = _tile_counts(kernel, tile)
        steps = ceil_div(volume(*operands.k), tile.k)
        for parts in PARTS:
            if parts == 1 or (kernel.accumulator.itemsize == 4 and bounds(steps)[1] >= 2 * parts):
                yield TileSchedule(
                    tile=tile,
                    parts=parts,
                    tiles=counts[0] * counts[1] * counts[2],
                    steps=steps,
                    step_cycles=sides * tile.rows * tile.columns * tile.k / rate_of(tile, dtype, flavour),
                    step_bytes=tile.k * (tile.rows + sides * tile.columns) * dtype.itemsize,
                    result_bytes=tile.rows * tile.columns * kernel.store.dtype.itemsize,
                    unpacked=sides * tile.k * tile.columns if kernel.blocks else 0,
                )


def _without_exchanges(tile: Tile, kernel: Gemm, flavour: Flavour) -> Tile:
    """A thread that has one vector of K, for all the columns, needs nothing that another one loads."""
    columns = kernel.packing.nr if kernel.packing and kernel.blocks else tile.columns
    return replace(tile, columns=columns, warps=max(tile.k // (VECTOR_LENGTH * flavour.arch.warp_size), 1))


def fitted(tile: Tile, rows: Size, columns: Size) -> Tile:
    return replace(
        tile,
        rows=block_for(rows, tile.rows, MIN_TILE_SIDE),
        columns=block_for(columns, tile.columns, MIN_TILE_SIDE),
    )


def _operand_type(kernel: Gemm, flavour: Flavour) -> DType:
    """What no matrix unit takes is widened first."""
    return kernel.lhs.dtype if flavour.uses_matrix_units(kernel.lhs.dtype) else kernel.accumulator


def rate_of(tile: Tile, dtype: DType, flavour: Flavour) -> float:
    """The multiplications that an SM makes in a cycle."""
    if tile.rows == 1 or not flavour.uses_matrix_units(dtype):
        return VECTOR_RATE
    return flavour.arch.matrix_rate * 2 / dtype.itemsize


def _tile_counts(kernel: Gemm, tile: Tile) -> tuple[Size, Size, Size]:
    return (
        volume(*kernel.batch),
        ceil_div(kernel.m.extent, tile.rows),
        ceil_div(kernel.n.extent, tile.columns),
    )


def _block_depth(tile: Tile, dtype: DType, operands: Operands, flavour: Flavour) -> int:
    """Where it can, a block stays within one run of the last loop."""
    k: Sequence[Symbol] = operands.k
    if tile.rows == 1:
        return block_for(volume(*k), tile.k, MIN_TILE_SIDE)
    if not flavour.uses_matrix_units(dtype):  # Each multiplication is an instruction.
        return MIN_TILE_SIDE if dtype == FLOAT32 else 1
    shortest = max(MIN_TILE_SIDE, 32 // dtype.itemsize)
    longest = block_for(volume(*k), 2 * tile.k // dtype.itemsize, shortest)
    lengths = (n for n in (longest, longest // 2) if n >= shortest and k[-1].extent % n == 0)
    return next(lengths, longest) if operands.words is None else longest


def dot(lhs: str, rhs: str, accumulators: str, flavour: Flavour) -> str:
    """Unless it is told otherwise, Triton rounds float32 operands to TF32."""
    rounding = "tf32" if flavour.uses_matrix_units(FLOAT32) else "ieee"
    return f"tl.dot({lhs}, {rhs}, {accumulators}, input_precision={rounding!r})"


def operand(scope: BlockScope, node: ScalarExpr, dtype: DType, *shape: int) -> str:
    return scope.let(f"tl.broadcast_to({scope.value_as(node, dtype)}, {list(shape)})")


def emit_gemm(kernel: Gemm, schedule: TileSchedule, flavour: Flavour) -> TritonSource:
    root, tile, result = BlockScope(kernel, flavour), schedule.tile, kernel.accumulator
    matrix, row, column, part = root.tiles(*_tile_counts(kernel, tile), schedule.parts)
    scope = root.distribute(kernel.batch, 1, 0, matrix).distribute([kernel.m], tile.rows, 0, row)
    scope = scope.distribute([kernel.n], tile.columns, 1, column)

    is_vector, operands = tile.rows == 1, operands_of(kernel)
    height = tile.k if is_vector else tile.rows
    zeros = f"tl.full([{height}, {tile.columns}], 0, {type_name(result)})"
    sums = [scope.let(zeros, "sums") for _ in kernel.right_sides]
    if schedule.parts > 1:
        share = share_of(scope, "0", scope.size(schedule.steps), part, schedule.parts)
        steps = scope.steps(schedule.steps, *share)
    else:
        steps = scope.steps(schedule.steps, max_unrolled=MAX_UNROLLED if is_vector else 1)
    for inner, step in steps:
        _accumulate(inner, kernel, operands, tile, step, sums)
    if is_vector:
        sums = [scope.let(f"tl.reduce({each}, 0, device.add, keep_dims=True)", "sums") for each in sums]
    if schedule.parts > 1:
        scope, parts = gather_parts(scope, schedule, part, result, dict.fromkeys(sums, tile.columns))
        sums = [scope.let(" + ".join(blocks), "sums") for blocks in zip(*parts)]
    scope.at(dict(zip((Accumulator(result), TwinAccumulator(result)), sums))).write(kernel.store)
    return root.code(tile.warps, tile.stages, uses_scratch=schedule.parts > 1)


def _accumulate(
    scope: BlockScope, kernel: Gemm, operands: Operands, tile: Tile, step: Size, sums: Sequence[str]
) -> None:
    down = operands.down_rhs(scope, tile, step)
    if tile.rows == 1:
        dtype = kernel.accumulator
        a = operand(down, operands.lhs, dtype, tile.k, tile.columns)
    else:
        dtype, across = (
            _operand_type(kernel, scope.flavour),
            scope.distribute(operands.k, tile.k, 1, step, True),
        )
        a = operand(across, operands.lhs, dtype, tile.rows, tile.k)
    for rhs, total in zip(operands.right_sides, sums):
        b = operand(down, rhs, INT8 if dtype == UINT8 else dtype, tile.k, tile.columns)
        if tile.rows == 1 or tile.k == 1:
            scope.line(
                f"{total} = tl.fma({a}, {b}, {total})" if dtype == FLOAT32 else f"{total} += {a} * {b}"
            )
        elif dtype == UINT8:
            scope.line(f"{total} = device.dot_bytes({a}, {b}, {total})")
        else:
            scope.line(f"{total} = {dot(a, b, total, scope.flavour)}")
