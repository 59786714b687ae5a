"""The attention kernel. A program has a block of queries, and goes once through the keys that they see.

for each block of keys
  scores = queries @ keys + bias
  raise each query's row maximum, and rescale its row sum and its accumulators to match
  accumulators += exp(scores - row_max) @ values
store accumulators / row_sum
"""

from graphkiln.ir.size import ceil_div
from graphkiln.ir.types import FLOAT32
from graphkiln.passes.precision import HALVES
from graphkiln.planner.ir.expressions import literal, position
from graphkiln.planner.ir.kernels import TiledAttention, volume
from graphkiln.targets.gpu.codegen.arithmetic import type_name
from graphkiln.targets.gpu.codegen.scope import BlockScope
from graphkiln.targets.gpu.kernels.gemm import MIN_TILE_SIDE, dot, fitted, operand
from graphkiln.targets.gpu.source import TritonSource
from graphkiln.targets.gpu.target import Arch, Tile

NOTHING = "-float('inf')"
MAX_WORK, MAX_EXACT_WORK = 4096, 512
"""A thread's multiplications in one GEMM. A tile with more would spill, after a long compilation."""


def emit_attention(kernel: TiledAttention, arch: Arch, precision: str) -> list[TritonSource]:
    tiles = [fitted(tile, kernel.row.extent, kernel.key.extent) for tile in arch.attention_tiles]
    head = 1 + max(kernel.depth.high, kernel.feature.high)
    most = (MAX_EXACT_WORK if precision == "fp32" else MAX_WORK) * arch.warp_size
    modest = [tile for tile in tiles if tile.rows * tile.columns * head <= most * tile.warps] or tiles[-1:]
    return [_emit(kernel, tile, arch, precision) for tile in dict.fromkeys(modest)]


def _emit(kernel: TiledAttention, tile: Tile, arch: Arch, precision: str) -> TritonSource:
    root, op, dtype = BlockScope(kernel), kernel.op, HALVES.get(precision, FLOAT32)
    depth, features = (
        max(1 << loop.high.bit_length(), MIN_TILE_SIDE) for loop in (kernel.depth, kernel.feature)
    )
    tiles = root.tiles(volume(*kernel.batch), ceil_div(kernel.row.extent, tile.rows))
    rows = root.distribute(kernel.batch, 1, 0, tiles[0]).distribute([kernel.row], tile.rows, 0, tiles[1])
    along_depth = rows.distribute([kernel.depth], depth, 1, 0, summed=True)
    queries = operand(along_depth, kernel.queries, dtype, tile.rows, depth)
    scale, cap = (rows.value(literal(x, FLOAT32)) for x in (op.scale / (op.softcap or 1), op.softcap))
    low, high = _keys_in_sight(kernel, rows, tile)

    rows.line(f"row_max = tl.broadcast_to({rows.value(kernel.sink)}, [{tile.rows}, 1])")
    rows.line("row_sum = tl.exp(row_max - device.shift(row_max))")
    rows.line(f"accumulators = tl.full([{tile.rows}, {features}], 0, tl.float32)")
    count = ceil_div(kernel.key.extent, tile.columns)
    span = f"{low} // {tile.columns}", f"({high} + {tile.columns - 1}) // {tile.columns}"
    for inner, step in rows.steps(count, *span) if kernel.is_windowed else rows.steps(count):
        across, down = (
            inner.distribute([kernel.key], tile.columns, axis, step, summed=True) for axis in (1, 0)
        )
        if kernel.is_windowed:  # The unused end of a cache may hold anything, and 0 * NaN would spread it.
            across, down = (s.only_where(f"{s.size(kernel.key)} < {high}") for s in (across, down))
        along_depth = across.distribute([kernel.depth], depth, 0, 0, summed=True)
        keys = operand(along_depth, kernel.keys, dtype, depth, tile.columns)
        inner.line(f"scores = {dot(queries, keys, 'None', arch, precision)} * {scale}")
        if op.softcap:
            inner.line(f"scores = libdevice.tanh(scores) * {cap}")
        inner.line(f"scores += {across.value(kernel.bias)}")
        if kernel.is_windowed:
            key, first, stop = across.size(kernel.key), rows.value(kernel.first), rows.value(kernel.stop)
            across = across.only_where(f"({key} >= {first}) & ({key} < {stop})")
        seen = across.within([kernel.key], "scores", NOTHING)
        inner.line(f"weights, rescale, row_max, row_sum = device.softmax_step({seen}, row_max, row_sum)")
        along_features = down.distribute([kernel.feature], features, 1, 0)
        values = operand(along_features, kernel.values, dtype, tile.columns, features)
        weights = f"weights.to({type_name(dtype)})"
        inner.line(f"accumulators = {dot(weights, values, 'accumulators * rescale', arch, precision)}")

    has_keys = f"{rows.value(position(kernel.key.extent))} > 0"
    is_kept = {"never": has_keys, "masked": "row_sum != 0", "undefined": "row_sum > 0"}[op.zero_rows]
    rows.distribute([kernel.feature], features, 1, 0).write(
        kernel.store, f"tl.where({is_kept}, accumulators / row_sum, 0)"
    )
    return root.code(tile.warps, tile.stages)


def _keys_in_sight(kernel: TiledAttention, rows: BlockScope, tile: Tile) -> tuple[str, str]:
    """The range of keys that some query of the block sees."""
    length = rows.value(position(kernel.key.extent))
    if not kernel.is_windowed:
        return "0", length
    first, stop = (
        rows.within([kernel.row], operand(rows, edge, edge.dtype, tile.rows, 1), otherwise)
        for edge, otherwise in ((kernel.first, length), (kernel.stop, "0"))
    )
    low = rows.let(f"tl.maximum(tl.reduce({first}, None, device.min), 0)", "low")
    return low, rows.let(f"tl.minimum(tl.reduce({stop}, None, device.max), {length})", "high")
