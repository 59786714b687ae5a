"""DynamicTimeWarping, with which Whisper aligns its tokens with the audio."""

import math
from collections.abc import Sequence

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.control import flipped
from graphkiln.frontends.onnx.operators.expectations import expect_rank
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, minimum
from graphkiln.ir.types import INT8, INT32, INT64
from graphkiln.ops import Builder, Gather, Trip

_DIAGONAL, _UP, _LEFT = range(3)


@operator("DynamicTimeWarping", domain="com.microsoft")
def dynamic_time_warping(b: Builder, costs: Value) -> Value:
    """The cells of an antidiagonal need only the two before it, so each is one step over all the rows.

    As in Whisper's own code, a cell is entered from the left unless another way is strictly the cheapest.
    """
    expect_rank("input", costs, 2, 3)
    costs = wide_float(b, b.squeeze(costs, 0) if costs.rank == 3 else costs)
    rows, columns = costs.shape
    diagonals = b.named(minimum(rows * columns, 1) * (rows + columns - 1))

    def advance(b: Builder, diagonal: Size, carried: Sequence[Value]) -> Trip:
        corner, left = carried
        up = b.pad(left, [1], [rows], math.inf)
        by_corner = b.map("and", b.lt(corner, up), b.lt(corner, left))
        from_above = b.map("and", b.lt(up, corner), b.lt(up, left))
        column = b.sub(diagonal, b.iota(rows))
        inside = b.clamp(column, 0, columns - 1)
        cheapest = b.select(by_corner, corner, b.select(from_above, up, left))
        total = b.select(
            b.eq(column, inside), b.add(cheapest, b.emit(Gather((0, None)), costs, inside)), math.inf
        )
        move = b.select(by_corner, _DIAGONAL, b.select(from_above, _UP, _LEFT))
        return Trip([up, total], [b.cast(move, INT8)])

    unreached = b.full([rows], math.inf, costs.dtype)
    _, (moves,) = b.loop(advance, [b.select(b.eq(b.iota(rows), 0), 0, unreached), unreached], diagonals)

    def retrace(b: Builder, _: Size, cell: Sequence[Value]) -> Trip:
        row, column = cell
        move = b.emit(Gather((None, None)), moves, b.add(row, column), row)
        before = (
            b.select(b.eq(move, _LEFT), row, b.sub(row, 1)),
            b.select(b.eq(move, _UP), column, b.sub(column, 1)),
        )
        return Trip(before, [b.concat(cell, 0)], b.reshape(b.le(0, b.min(*before)), []))

    last = [b.full([1], size - 1, INT64) for size in costs.shape]
    _, (path,) = b.loop(retrace, last, diagonals, b.constant(True))
    return b.cast(b.transpose(flipped(b, path), [1, 0]), INT32)
