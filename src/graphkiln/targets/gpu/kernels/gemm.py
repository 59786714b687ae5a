"""The kernel for matrix multiplications and convolutions. A program has one tile of the result.

for each block of K                 in a convolution, of the taps and the channels
  sums += left @ right              on the matrix units, while later blocks are on their way
run the epilogue on the sums
"""

from collections.abc import Sequence

from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.size import Size, Symbol, bounds, ceil_div, evaluate, index_symbol
from graphkiln.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from graphkiln.ops.matmul import sum_type
from graphkiln.ops.views import flatten
from graphkiln.passes.precision import HALVES
from graphkiln.planner.ir.expressions import Accumulator, Apply, Load, ScalarExpr, literal, position
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.planner.ir.packing import BlockQuantization
from graphkiln.targets.gpu.codegen.arithmetic import type_name
from graphkiln.targets.gpu.codegen.scope import BlockScope, block_for
from graphkiln.targets.gpu.source import TritonSource
from graphkiln.targets.gpu.target import Arch, Tile

MIN_TILE_SIDE = 16
"""Of a tile that the matrix units take."""
TALL_ENOUGH = 64
"""Hopper's fastest instructions need this many rows."""
LIKELY_BATCH, LIKELY_ROWS = 4, 512
"""What a symbol is taken to be, and the least that a size made of symbols is."""


def emit_gemm(kernel: Gemm, arch: Arch, precision: str) -> list[TritonSource]:
    """The default is the largest tile that gives each processor a program. Smaller ones follow it."""
    rows, columns, batch = (
        min(bounds(size)[1], max(evaluate(size, lambda _: LIKELY_BATCH), LIKELY_ROWS))
        for size in (kernel.m.extent, kernel.n.extent, volume(*kernel.batch))
    )
    tiles = [fitted(tile, kernel.m.extent, kernel.n.extent) for tile in arch.gemm_tiles]
    tall = [tile for tile in tiles if tile.rows >= min(tiles[0].rows, TALL_ENOUGH)]
    busy = (t for t in tall if batch * -(-rows // t.rows) * -(-columns // t.columns) >= arch.sms)
    first = tiles.index(next(busy, tall[-1]))
    return [_emit(kernel, tile, arch, precision) for tile in dict.fromkeys(tiles[first:] + tiles[:first])]


def fitted(tile: Tile, rows: Size, columns: Size) -> Tile:
    return tile._replace(
        rows=block_for(rows, tile.rows, MIN_TILE_SIDE),
        columns=block_for(columns, tile.columns, MIN_TILE_SIDE),
    )


def dot(lhs: str, rhs: str, accumulators: str, arch: Arch, precision: str) -> str:
    """Unless it is told otherwise, Triton rounds float32 operands to TF32."""
    rounding = "tf32" if precision == "tf32" and arch.has_tf32 else "ieee"
    return f"tl.dot({lhs}, {rhs}, {accumulators}, input_precision={rounding!r})"


def operand(scope: BlockScope, node: ScalarExpr, dtype: DType, *shape: int) -> str:
    return scope.let(f"tl.broadcast_to({scope.value_as(node, dtype)}, {list(shape)})")


def _emit(kernel: Gemm, tile: Tile, arch: Arch, precision: str) -> TritonSource:
    lhs, rhs, k = _unpacked(kernel, kernel.blocks) if kernel.blocks else _plain(kernel)
    dtype = HALVES.get(precision, FLOAT32) if kernel.blocks else lhs.dtype
    result = sum_type(lhs.dtype, rhs.dtype)
    is_exact = dtype == FLOAT32 and precision != "tf32"  # Each multiplication may be an instruction.
    length = MIN_TILE_SIDE if is_exact else _block_depth(tile, dtype, k)
    root, counts = (
        BlockScope(kernel),
        (ceil_div(kernel.m.extent, tile.rows), ceil_div(kernel.n.extent, tile.columns)),
    )
    tiles = root.tiles(volume(*kernel.batch), *counts)
    matrix = root.distribute(kernel.batch, 1, 0, tiles[0])
    scope = matrix.distribute([kernel.m], tile.rows, 0, tiles[1]).distribute(
        [kernel.n], tile.columns, 1, tiles[2]
    )

    accumulators = scope.let(f"tl.full([{tile.rows}, {tile.columns}], 0, {type_name(result)})", "sums")
    for inner, step in scope.steps(ceil_div(volume(*k), length)):
        a = operand(inner.distribute(k, length, 1, step, summed=True), lhs, dtype, tile.rows, length)
        along = inner.distribute(k, length, 0, step, summed=True)
        b = operand(along, rhs, INT8 if dtype == UINT8 else dtype, length, tile.columns)
        if length == 1:
            inner.line(f"{accumulators} += {a} * {b}")
        elif dtype == UINT8:
            inner.line(f"{accumulators} = device.dot_bytes({a}, {b}, {accumulators})")
        else:
            inner.line(f"{accumulators} = {dot(a, b, accumulators, arch, precision)}")
    scope.at({Accumulator(result): accumulators}).write(kernel.store)
    return root.code(tile.warps, tile.stages)


def _block_depth(tile: Tile, dtype: DType, k: Sequence[Symbol]) -> int:
    """Where it can, a block stays within one run of the last loop. Types without matrix units go singly."""
    if dtype not in (UINT8, FLOAT16, BFLOAT16, FLOAT32):
        return 1
    shortest = max(MIN_TILE_SIDE, 32 // dtype.itemsize)
    longest = block_for(volume(*k), 2 * tile.k // dtype.itemsize, shortest)
    lengths = (n for n in (longest, longest // 2) if n >= shortest and k[-1].extent % n == 0)
    return next(lengths, longest)


def _in_panels(kernel: Gemm, line: Size, lines: Size) -> Size:
    """The offset of one of the `lines` elements that each column of the rhs has."""
    assert kernel.packing is not None
    nr = kernel.packing.nr
    panel, lane = kernel.n // nr, kernel.n % nr
    return kernel.rhs.offset + (panel * lines + line) * nr + lane


def _plain(kernel: Gemm) -> tuple[ScalarExpr, ScalarExpr, Sequence[Symbol]]:
    rhs, k = kernel.rhs, kernel.k
    if kernel.packing:
        offset = _in_panels(kernel, flatten(k, tuple(loop.extent for loop in k)), volume(*k))
        rhs = Load(rhs.dtype, rhs.slot, offset, (), ())
    return kernel.lhs, rhs, k


def _unpacked(kernel: Gemm, blocks: BlockQuantization) -> tuple[ScalarExpr, ScalarExpr, Sequence[Symbol]]:
    """Bodies that dequantise the elements of both sides, which then meet in an ordinary GEMM."""
    (block,), element = kernel.k, index_symbol("element", blocks.size)

    def apply(function: str, *args: ScalarExpr) -> ScalarExpr:
        return Apply(FLOAT32 if function == "cast" else args[0].dtype, function, args)

    def row_word(dtype: DType, number: Size) -> ScalarExpr:
        return Load(dtype, kernel.lhs.slot, kernel.lhs.offset * (4 // dtype.itemsize) + number, (), ())

    def column_word(dtype: DType, number: Size) -> ScalarExpr:
        offset = _in_panels(kernel, block * blocks.rhs_words + number, block.extent * blocks.rhs_words)
        return Load(dtype, kernel.rhs.slot, offset, (), ())

    lhs = row_word(FLOAT32, element)
    if blocks.in_bytes:
        lhs = apply("mul", apply("cast", row_word(INT8, element)), row_word(FLOAT32, blocks.size // 4))
    per_word = 32 // blocks.bits
    shift = Apply(INT32, "cast", (position(element % 4 * 8 + element % per_word // 4 * blocks.bits),))
    field = apply("shr", column_word(INT32, element // per_word), shift)
    code, scale = (
        apply("and", field, literal(2**blocks.bits - 1, INT32)),
        column_word(FLOAT32, blocks.code_words),
    )
    if blocks.has_zero_points:
        rhs = apply("fma", apply("cast", code), scale, column_word(FLOAT32, blocks.code_words + 1))
    else:
        rhs = apply("mul", apply("cast", apply("sub", code, literal(2 ** (blocks.bits - 1), INT32))), scale)
    return lhs, rhs, (block, element)
