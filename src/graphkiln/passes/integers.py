"""Moves quantised products onto integer instructions.

Every way of quantising a model ends in the same two steps. A product of dequantised operands becomes a
scaled product of integers. A product of integers that are bytes less a zero point becomes a product of the
bytes themselves, less a correction.
"""

from dataclasses import replace

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.size import never_negative
from graphkiln.ir.types import FLOAT32, INT8, INT32, UINT8, Array, extremes
from graphkiln.ops import Bitcast, Broadcast, Cast, Constant, Conv, Map, MatMul, View, constant_of, scalar_of
from graphkiln.ops.quantized import BlockMatMul, Dequantize
from graphkiln.ops.views import replaced
from graphkiln.passes.broadcasts import past_view
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order, is_wide_product, scaled, unbroadcast, with_whole_words

LONGEST_DEPTH = 2**31 // 255**2
"""No sum of this many products of bytes overflows."""

BLOCK_SIZES = (256, 128, 64, 32, 16)


def _weights(value: Value) -> list[Array] | None:
    """The codes, zero points and scales of dequantised weights, seen through any views."""
    if isinstance(value.op, View):
        arrays = _weights(value.args[0])
        is_fixed = all(isinstance(size, int) for size in value.shape)
        return [value.op.evaluate(array) for array in arrays] if arrays and is_fixed else None
    if not isinstance(value.op, Dequantize):
        return None
    return [array for arg in value.args if (array := constant_of(arg)) is not None]


def _activations(b: Rewriter, value: Value) -> tuple[float, Value] | None:
    """`value` as a scale times integers."""
    if isinstance(value.op, View):
        found = _activations(b, value.args[0])
        return found and (found[0], b.emit(value.op, found[1]))
    scale, steps = scaled(value)
    is_quantised = steps.op == Cast(FLOAT32) and _bytes(b, steps.args[0]) is not None
    return (scale, steps.args[0]) if is_quantised else None


def _bytes(b: Rewriter, value: Value) -> tuple[Value, Value] | None:
    """`value` as uint8 codes less an int32 zero point."""
    match value:
        case Value(View() as view, [x]) if found := _bytes(b, x):
            if (single := unbroadcast(b, found[1])).type.count == 1:
                return b.emit(view, found[0]), b.broadcast(b.reshape(single, ()), value.shape)
            points = b.emit(view, found[1])
            return b.emit(view, found[0]), past_view(b, points) or points
        case Value(Map("sub"), [x, y]) if found := _bytes(b, x):
            return found[0], b.broadcast(b.add(unbroadcast(b, found[1]), unbroadcast(b, y)), value.shape)
        case Value(Cast(), [codes]) if (codes.dtype, value.dtype) == (UINT8, INT32):
            return codes, b.full(value.shape, 0, INT32)
    return None


def unsigned_codes(b: Rewriter, value: Value) -> Value | None:
    """The instructions take unsigned activations. If every reader does, only those are ever stored."""
    if value.op != Cast(INT32) or value.args[0].dtype != INT8:
        return None
    return b.sub(b.cast(b.map("xor", b.bitcast(value.args[0], UINT8), 128), INT32), 128)


def _columns_first(value: Value, weights: Array) -> Array:
    """A row for each column of a product's result."""
    return weights.reshape(len(weights), -1) if isinstance(value.op, Conv) else weights.T


def _by_column(b: Rewriter, value: Value, numbers: Array) -> Value:
    return b.constant(numbers.reshape(-1, *[1] * (value.rank - 2)))


def dequantized_product(b: Rewriter, value: Value) -> Value | None:
    if not is_wide_product(value) or not (weights := _weights(value.args[1])):
        return None
    codes, zero_points, scales = weights
    scales, found = _columns_first(value, scales), _activations(b, value.args[0])
    if not found or codes.dtype not in (INT8, UINT8) or not 0 < scales.shape[1] <= LONGEST_DEPTH:
        return None
    if (scales != scales[:, :1]).any():
        return None
    sums = b.emit(value.op, found[1], b.constant(codes.astype(INT32) - zero_points.astype(INT32)))
    return b.mul(b.cast(sums, FLOAT32), _by_column(b, value, scales[:, 0] * np.float32(found[0])))


def byte_product(b: Rewriter, value: Value) -> Value | None:
    """With `w = bytes + shift`, `(a - zero) · w` is `a · bytes - zero * Σ bytes + shift * Σ (a - zero)`."""
    if not is_wide_product(value) or (weights := constant_of(value.args[1])) is None or weights.size == 0:
        return None
    if value.dtype != INT32 or not (found := _bytes(b, value.args[0])):
        return None
    op, codes, zero = value.op, found[0], unbroadcast(b, found[1])
    columns = _columns_first(value, weights)
    low, high = columns.min(1).astype(np.int64), columns.max(1).astype(np.int64)
    shift = (np.maximum(high - 127, 0) + np.minimum(low + 128, 0)).astype(INT32)
    is_grouped = isinstance(op, Conv) and op.groups > 1
    if (high - low > 255).any() or (is_grouped and (shift.any() or weights.shape[1] % 4)):
        return None
    if (zero.type.count if isinstance(op, Conv) else zero.shape[1]) != 1:
        return None

    if isinstance(op, Conv):  # The padding stands for the zero point.
        padding = op.padding(codes.shape, weights.shape[2:])
        if any(op.before) or not all(never_negative(x - y) for x, y in zip(codes.shape, padding.shape)):
            codes = b.pad(codes, padding.before, padding.shape, b.reshape(zero, ()))
        op = replace(op, before=(0,) * len(op.before))
    narrow = (
        weights - (shift.reshape(replaced([1] * weights.ndim, 0, -1)) if isinstance(op, Conv) else shift)
    ).astype(INT8)
    sums = b.emit(op, *with_whole_words(b, op, codes, narrow))
    sums = b.sub(sums, b.mul(zero, _by_column(b, value, _columns_first(value, narrow).sum(1, INT32))))
    if not shift.any():
        return sums
    totals = b.reduce("add", b.cast(codes, INT32), [1])
    if isinstance(op, Conv):
        totals = b.emit(op, totals, b.constant(np.ones((1, 1, *weights.shape[2:]), INT32)))
    return b.add(sums, b.mul(b.sub(totals, b.mul(zero, columns.shape[1])), _by_column(b, value, shift)))


def requantize(b: Rewriter, value: Value) -> Value | None:
    """Folds the division with which a product's result is quantised again into the factors before it."""
    match value:
        case Value(Map("div"), [x, y]) if (scale := scalar_of(y)) and scale > 0 and _follows_sums(x):
            return _divided(b, x, scale)
    return None


def _follows_sums(value: Value, depth: int = 20) -> bool:
    if isinstance(value.op, MatMul | Conv):
        return value.dtype == INT32
    operands = (arg for arg in value.args if not isinstance(arg.op, Constant | Broadcast))
    return (
        depth > 0
        and isinstance(value.op, Map | Cast | Bitcast)
        and any(_follows_sums(x, depth - 1) for x in operands)
    )


def _divided(b: Rewriter, value: Value, scale: float) -> Value | None:
    """`value / scale`, if all the division can be done on constants."""
    if constant_of(single := unbroadcast(b, value)) is not None:
        return b.broadcast(b.div(single, scale), value.shape)
    if value.op in (Map("add"), Map("max"), Map("min")) and b.used_once(value):
        x, y = (_divided(b, arg, scale) for arg in value.args)
        return x and y and b.emit(value.op, x, y)
    for steps, factor in either_order(value, "mul"):
        if steps.op == Cast(FLOAT32) and constant_of(factor := unbroadcast(b, factor)) is not None:
            return b.mul(steps, b.div(factor, scale))
    return None


def blocked_product(b: Rewriter, value: Value) -> Value | None:
    """Weights that are quantised in blocks along the depth stay so."""
    if value.op != MatMul() or value.rank != 2 or not (weights := _weights(value.args[1])):
        return None
    depth, columns = weights[0].shape
    for size in (size for size in BLOCK_SIZES if depth % size == 0 and depth * columns):
        codes, zero_points, scales = (array.T.reshape(columns, -1, size) for array in weights)
        if (scales == scales[..., :1]).all() and (zero_points == zero_points[..., :1]).all():
            break
    else:
        return None
    if (scales == scales[:, :1]).all():
        return None
    lowest, highest = extremes(codes.dtype)
    bits = int(highest - lowest).bit_length()
    fields = (
        (codes.astype(np.int16) - int(lowest)).astype(UINT8).reshape(columns, depth // size, -1, 8 // bits)
    )
    packed = np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=UINT8), -1)
    operands = packed, zero_points[..., 0].astype(FLOAT32) - np.float32(lowest), scales[..., 0]
    return b.emit(BlockMatMul(bits, size), value.args[0], *map(b.constant, operands))


def fold_dequantize(b: Rewriter, value: Value) -> Value | None:
    return value.op.decompose(b, *value.args) if isinstance(value.op, Dequantize) else None
