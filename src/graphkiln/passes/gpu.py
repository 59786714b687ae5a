"""Rewrites that suit the kernels of a GPU."""

from dataclasses import replace

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, bounds, ceil_div, maximum, minimum
from graphkiln.ir.types import BOOL, extremes, is_float
from graphkiln.ops import ArgSort, Attention, Conv, constant_of
from graphkiln.ops.boxes import Suppress
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.quantized import BlockMatMul
from graphkiln.ops.trees import TreeWalk
from graphkiln.ops.views import replaced
from graphkiln.passes.driver import Rewriter

MAX_HEAD_SIZE = 256
MIN_PIXEL_BYTES = 8
HEAT_SIZE, MIN_HEAT_RATIO = 256, 8
"""A heat of a tournament has so many elements, or so many for each one that it keeps if that is more."""
MAX_ROUNDS, MAX_FINALISTS = 3, 2048


def searches(b: Rewriter, value: Value) -> Value | None:
    """These kernels branch on their data, which suits only a CPU."""
    return value.op.decompose(b, *value.args) if isinstance(value.op, TreeWalk | Suppress) else None


def large_heads(b: Rewriter, value: Value) -> Value | None:
    """A GPU keeps whole heads in its registers."""
    if isinstance(value.op, Attention):
        sizes = value.args[0].shape[-1], value.shape[-1]
        if any(bounds(size)[1] > MAX_HEAD_SIZE for size in sizes):
            return value.op.decompose(b, *value.args)
    return None


def unrounded_blocks(b: Rewriter, value: Value) -> Value | None:
    """A model only allows the lhs to be rounded to bytes. Here that would cost a kernel, and gain nothing."""
    if isinstance(value.op, BlockMatMul) and value.op.in_bytes:
        return b.emit(replace(value.op, in_bytes=False), *value.args)
    if isinstance(op := value.op, GroupedMatMul) and isinstance(op.gemm, BlockMatMul) and op.gemm.in_bytes:
        return b.emit(replace(op, gemm=replace(op.gemm, in_bytes=False)), *value.args)
    return None


def whole_pixels(b: Rewriter, value: Value) -> Value | None:
    """An image of three channels, say, gets one of zeros, so that a pixel can be loaded in one piece."""
    if not isinstance(conv := value.op, Conv) or conv.groups != 1 or not is_float(value.dtype):
        return None
    x, weights = value.args[0], constant_of(value.args[1])
    lanes = MIN_PIXEL_BYTES // x.dtype.itemsize
    if (
        weights is None
        or lanes < 4
        or weights.shape[1] < lanes / 2
        or not (missing := -weights.shape[1] % lanes)
    ):
        return None
    weights = np.pad(weights, [(0, missing * (axis == 1)) for axis in range(weights.ndim)])
    padding = conv.padding(x.shape, weights.shape[2:])
    x = b.pad(x, padding.before, replaced(padding.shape, 1, weights.shape[1]))
    return b.emit(replace(conv, before=(0,) * len(conv.before)), x, b.constant(weights))


def tournament(b: Rewriter, value: Value) -> Value | None:
    """The first few of many are found in heats, whose winners go on. A sort's work grows with the square."""
    if not isinstance(sort := value.op, ArgSort) or sort.count is None:
        return None
    (x,), kept = value.args, sort.count
    length, heat = x.shape[sort.axis], maximum(HEAT_SIZE, MIN_HEAT_RATIO * kept)
    if kept == length or bounds(length)[1] <= max(MAX_FINALISTS, 2 * bounds(heat)[0]):
        return None
    keys = b.move_axis(x, sort.axis, -1)
    positions = b.broadcast(b.iota(length), keys.shape)
    for _ in range(MAX_ROUNDS):
        if bounds(keys.shape[-1])[1] > MAX_FINALISTS:
            keys, positions = _winners(b, keys, positions, sort, heat)
    final = b.emit(replace(sort, axis=keys.rank - 1), keys)
    return b.move_axis(b.take_along_last(positions, final), -1, sort.axis)


def _winners(b: Rewriter, keys: Value, positions: Value, sort: ArgSort, heat: Size) -> tuple[Value, Value]:
    """The last heat is filled up with keys that come last. They lose ties too, so none wins in the end."""
    assert sort.count is not None
    *rows, length = keys.shape
    heats = ceil_div(length, heat)
    size = maximum(minimum(heat, length), sort.count)
    if is_float(keys.dtype):
        worst = -np.inf if sort.descending else np.nan
    else:
        worst = not sort.descending if keys.dtype == BOOL else extremes(keys.dtype)[not sort.descending]
    keys, positions = (
        b.reshape(b.pad(x, [0] * x.rank, (*rows, heats * size), fill), (*rows, heats, size))
        for x, fill in ((keys, worst), (positions, 0))
    )
    order = b.emit(replace(sort, axis=keys.rank - 1), keys)
    keys, positions = (
        b.reshape(b.take_along_last(x, order), (*rows, heats * sort.count)) for x in (keys, positions)
    )
    return keys, positions
