"""Rewrites that suit the kernels that exist, rather than make the program simpler."""

import math
from dataclasses import replace

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, bounds, ceil_div, floor_div, product
from graphkiln.ir.types import FLOAT32, extremes, is_integer
from graphkiln.ops import (
    Attention,
    Cast,
    Composite,
    Constant,
    Conv,
    Gather,
    Map,
    MatMul,
    Pad,
    Reduce,
    Windows,
    beneath_views,
    constant_of,
    scalar_of,
)
from graphkiln.ops.boxes import Suppress
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.quantized import BlockMatMul
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.trees import TreeWalk
from graphkiln.ops.views import replaced
from graphkiln.passes.driver import Rewrite, Rewriter
from graphkiln.passes.patterns import is_wide_gemm

MAX_HEAD_SIZE = 1024
MAX_SMALL_GROUP = 8
MAX_SMALL_WINDOW = 49
FEW_ROWS = 8
LONG_ROW = 1 << 15
ROW_CHUNK = 1 << 13
COLUMN_CHUNK = 32


def has_attention_kernel(queries: Value, values: Value) -> bool:
    sizes = queries.shape[-1], values.shape[-1]
    return queries.dtype == FLOAT32 and all(isinstance(n, int) and 0 < n <= MAX_HEAD_SIZE for n in sizes)


def _has_block_kernel(op: BlockMatMul, *weights: Value) -> bool:
    fills_words = op.size * op.bits % 32 == 0 and weights[0].type.count != 0
    return fills_words and all(constant_of(value) is not None for value in weights)


def decompose(b: Rewriter, value: Value) -> Value | None:
    """The planner fuses the primitives of a softmax or a normalisation back into one kernel."""
    if isinstance(value.op, Attention) and has_attention_kernel(value.args[0], value.args[2]):
        return None
    if isinstance(value.op, BlockMatMul) and _has_block_kernel(value.op, *value.args[1:]):
        return None
    if isinstance(value.op, GroupedMatMul) and isinstance(gemm := value.op.gemm, BlockMatMul):
        x, *weights, groups = value.args
        if not _has_block_kernel(gemm, *weights):
            return b.emit(replace(value.op, gemm=MatMul()), *gemm.in_floats(b, x, *weights), groups)
    if isinstance(value.op, TreeWalk | Suppress):
        return None
    return value.op.decompose(b, *value.args) if isinstance(value.op, Composite) else None


def thin_matmul(b: Rewriter, value: Value) -> Value | None:
    """A single column would leave all lanes of a microkernel but one idle."""
    if value.op != MatMul() or value.shape[-1] != 1:
        return None
    left, right = value.args
    return b.reduce("add", b.mul(left, b.move_axis(right, -1, -2)), [-1])


def one_row(b: Rewriter, value: Value) -> Value | None:
    """For a single row, packing an rhs that is not constant would take longer than the product."""
    if value.op != MatMul() or value.shape[-2] != 1 or value.args[0].dtype != FLOAT32:
        return None
    left, right = value.args
    if isinstance(beneath_views(right).op, Constant):
        return None
    return b.reduce("add", b.mul(b.move_axis(left, -1, -2), right), [-2])


def thin_convolution(b: Rewriter, value: Value) -> Value | None:
    """With very few maps in a group, as in a depthwise convolution, vectors must run across the groups."""
    if not isinstance(conv := value.op, Conv) or is_wide_gemm(value):
        return None
    return _as_reduction(b, value, conv)


def small_groups(lanes: int) -> Rewrite:
    """A group that fills one vector at most would leave a microkernel waiting for its loads."""

    def rewrite(b: Rewriter, value: Value) -> Value | None:
        if not isinstance(conv := value.op, Conv) or conv.groups == 1 or value.dtype != FLOAT32:
            return None
        if (weights := constant_of(value.args[1])) is None or weights.size == 0:
            return None
        maps, channels, taps = len(weights) // conv.groups, weights.shape[1], weights[0, 0].size
        suits = lanes % maps == 0 and max(maps, channels) <= MAX_SMALL_GROUP and 1 < taps <= MAX_SMALL_WINDOW
        return _as_reduction(b, value, conv) if suits else None

    return rewrite


def _as_reduction(b: Rewriter, value: Value, conv: Conv) -> Value:
    x, weights = value.args
    maps, (channels, *window) = floor_div(weights.shape[0], conv.groups), weights.shape[1:]
    if (array := constant_of(weights)) is not None:
        fastest = 0 if conv.groups > 1 else 1  # The axis along which the vectors run.
        weights = b.constant(np.moveaxis(np.moveaxis(array, fastest, -1).copy(), -1, fastest))
    padding = conv.padding(x.shape, tuple(window))
    patches = b.emit(conv.windows(tuple(window)), _padded(b, x, padding))
    patches = b.reshape(patches, (x.shape[0], conv.groups, 1, channels, *conv.positions, *window))
    weights = b.reshape(weights, (conv.groups, maps, channels, *[1] * len(window), *window))
    summed = b.reduce("add", b.mul(patches, weights), [3, *range(-len(window), 0)])
    return b.reshape(summed, value.shape)


def _padded(b: Rewriter, x: Value, padding: Pad, fill: int = 0) -> Value:
    """Codes are padded with their zero point, and widened afterwards. That spares each tap a selection."""
    match x:
        case Value(Map("mul"), [Value(Cast(), [whole]) as codes, scale]) if is_integer(whole.dtype):
            if fill == 0 < (factor := scalar_of(scale) or 0) < math.inf:
                return b.mul(_padded(b, codes, padding), factor)
        case Value(Cast(dtype), [codes]) if is_integer(codes.dtype) and _fits(fill, codes):
            return b.cast(_padded(b, codes, padding, fill), dtype)
        case Value(Map("sub"), [codes, zero_point]) if is_integer(x.dtype):
            if (zero := scalar_of(zero_point)) is not None and _fits(fill + zero, codes):
                return b.sub(_padded(b, codes, padding, fill + zero), zero)
    return b.pad(x, padding.before, padding.shape, fill)


def _fits(number: int, value: Value) -> bool:
    low, high = extremes(value.dtype)
    return low <= number <= high


def split_reduction(b: Rewriter, value: Value) -> Value | None:
    """Reduce chunks first, and then their results. The chunks do not depend on the number of threads.

    A few long rows then give work to every thread. Long columns are read a band of rows at a time, which
    the processor's prefetcher can follow.
    """
    if not isinstance(value.op, Reduce) or _is_window(value.args[0]):
        return None
    combine, axes, x = value.op.combine, value.op.axes, value.args[0]
    last = first = axes[-1]
    while first - 1 in axes or (first > axes[0] and x.shape[first - 1] == 1):
        first -= 1
    length, inner = product(x.shape[first : last + 1]), product(x.shape[last + 1 :])
    if inner != 1 and bounds(length)[1] > 8 * COLUMN_CHUNK:
        chunk = COLUMN_CHUNK
    elif bounds(value.type.count)[1] < FEW_ROWS and bounds(length)[1] > LONG_ROW:
        chunk = ROW_CHUNK
    else:
        return None
    chunks = ceil_div(length, chunk)
    merged: tuple[Size, ...] = (*x.shape[:first], length, *x.shape[last + 1 :])
    padded = replaced(merged, first, chunks * chunk)
    x = b.pad(b.reshape(x, merged), [0] * len(merged), padded, identity_of(combine, x.dtype))
    partial = b.reduce(combine, b.reshape(x, replaced(merged, first, chunks, chunk)), [first + 1])
    return b.reshape(
        b.reduce(combine, partial, [*(axis for axis in axes if axis < first), first]), value.shape
    )


def _is_window(value: Value, depth: int = 4) -> bool:
    """Whether this is a sliding window or the taps of samples. They are few, whatever their bounds."""
    if isinstance(value.op, Windows) or (isinstance(value.op, Gather) and len(value.args) > 2):
        return True
    return depth > 0 and any(_is_window(arg, depth - 1) for arg in value.args)
