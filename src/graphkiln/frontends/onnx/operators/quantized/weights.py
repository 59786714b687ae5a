"""Operators whose weights are packed several to a byte, with a scale for each block of them."""

import math
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.matmul import wide_matmul
from graphkiln.frontends.onnx.operators.quantized.linear import MICROSOFT, spread
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, ceil_div, maximum, product
from graphkiln.ir.types import FLOAT32, INT8, UINT8, is_integer, show
from graphkiln.ops import Builder, constant_of
from graphkiln.ops.quantized import MAX_BLOCK_SIZE, BlockMatMul, pack
from graphkiln.ops.rules import expect, expect_same_dtype
from graphkiln.ops.views import replaced

Bits: TypeAlias = Literal[2, 4, 8]

# The 4-bit types of bitsandbytes: FP4, and the quantiles of a normal distribution.
FP4 = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def unpack(b: Builder, packed: Value, bits: int, run: int = 1) -> Value:
    """Split the bytes along the last axis into fields, the low ones first.

    The lowest fields of `run` bytes in a row come first, then their next fields, and so on.
    """
    expect(packed.dtype == UINT8, f"packed weights must be uint8, but are {packed.type}")
    *outer, length = packed.shape
    shifts = b.constant([[shift] for shift in range(0, 8, bits)], UINT8)
    shifted = b.map("shr", b.reshape(packed, (*outer, length // run, 1, run)), shifts)
    return b.reshape(b.map("and", shifted, 2**bits - 1), (*outer, length * (8 // bits)))


def _laid_out(b: Builder, x: Value, name: str, *shape: Size) -> Value:
    """Writers disagree about the rank of these tensors, so only the number of elements is checked."""
    b.require(equal(x.type.count, product(shape)), f"{name!r} must be {show(shape)}, but is {x.type}")
    return b.reshape(x, shape)


def _expect_sizes(K: int, N: int, block_size: int) -> None:
    expect(min(K, N) >= 0, f"'K' and 'N' are {K} and {N}, but must not be negative")
    expect(
        block_size > 0 and block_size % 8 == 0, f"'block_size' is {block_size}, but must be a multiple of 8"
    )


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # The least that will do. 4 allows int8, and float32 meets the rest.
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    _expect_sizes(K, N, block_size)
    blocks = ceil_div(K, block_size)

    rows = b.conform(wide_float(b, x), (*x.shape[:-1], K))
    if packed.type.count == 0:  # The schema's way to leave a projection out.
        result = b.full((*x.shape[:-1], N), 0, rows.dtype)
    else:
        codes = _laid_out(b, packed, "B", N, blocks, block_size * bits // 8)
        if zero_points is None:
            offsets = b.full((N, blocks), 2 ** (bits - 1), FLOAT32)
        elif zero_points.dtype == UINT8:
            packed_points = _laid_out(b, zero_points, "zero_points", N, ceil_div(blocks * bits, 8))
            offsets = b.cast(b.narrow(unpack(b, packed_points, bits), 1, 0, blocks), FLOAT32)
        else:
            offsets = b.cast(_laid_out(b, zero_points, "zero_points", N, blocks), FLOAT32)
        factors = b.cast(_laid_out(b, scales, "scales", N, blocks), FLOAT32)
        if g_idx is None:
            count = product(x.shape[:-1])
            rows = b.pad(b.reshape(rows, (count, K)), (0, 0), (count, blocks * block_size))
            size = block_size if block_size <= MAX_BLOCK_SIZE else math.gcd(block_size, MAX_BLOCK_SIZE)
            offsets, factors = (b.repeat(p, 1, block_size // size) for p in (offsets, factors))
            codes = b.reshape(codes, (*factors.shape, size * bits // 8))
            op = BlockMatMul(bits, size, in_bytes=accuracy_level == 4)
            result = b.reshape(b.emit(op, rows, codes, offsets, factors), (*x.shape[:-1], N))
        else:
            fields = b.narrow(b.reshape(unpack(b, codes, bits), (N, blocks * block_size)), 1, 0, K)
            offsets, factors = (b.pad(b.take(p, g_idx, 1), (0, 0), (N, K)) for p in (offsets, factors))
            weights = b.mul(b.sub(b.cast(fields, FLOAT32), offsets), factors)
            result = wide_matmul(b, rows, b.transpose(weights, (1, 0)))
    return b.cast(b.add(result, b.conform(b.widen(bias), [N])) if bias else result, x.dtype)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    b: Builder,
    x: Value,
    packed: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: bool = False,  # It says only whether the weights may be packed ahead of time.
    transB: bool = True,
) -> Value:
    _expect_sizes(K, N, block_size)
    pairs = unpack(b, _laid_out(b, packed, "B", ceil_div(N * K, 2), 1), 4)
    codes = b.reshape(b.narrow(pairs, 1, 1, 2, -1), [pairs.type.count])  # Here the high half comes first.
    values = b.take(b.constant(NF4 if quant_type else FP4, FLOAT32), b.narrow(codes, 0, 0, N * K), 0)
    scales = _laid_out(b, b.cast(absmax, FLOAT32), "absmax", ceil_div(N * K, block_size))
    weights = b.reshape(b.mul(values, spread(b, scales, values, 0, block_size)), (N, K))
    return b.cast(
        wide_matmul(b, wide_float(b, x), b.transpose(weights, (1, 0)) if transB else weights), x.dtype
    )


def _take_tiny(b: Builder, table: Value, rows: Value, axis: int) -> Value:
    """Rows of int4 or its kin, as floats. Kernels know no such type, so the table is packed into bytes."""
    codes = constant_of(table)
    if codes is None or axis == codes.ndim - 1 or codes.shape[-1] % 4:
        return b.cast(b.take(b.cast(table, INT8), rows, axis), FLOAT32)
    packed, bits, lowest = pack(codes)
    return b.add(b.cast(unpack(b, b.take(b.constant(packed), rows, axis), bits), FLOAT32), lowest)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    axis, blocked = b.axis(gather_axis, data.rank), b.axis(quantize_axis, data.rank)
    expect(block_size >= 0, f"'block_size' is {block_size}, but must not be negative")
    expect(is_integer(data.dtype) and data.dtype.itemsize == 1, f"the table cannot be {data.type}")
    is_packed, length = data.dtype == UINT8, data.shape[axis]
    shape = replaced(data.shape, -1, data.shape[-1] * 8 // bits) if is_packed else data.shape
    block = block_size or maximum(shape[blocked], 1)
    blocks = replaced(shape, blocked, ceil_div(shape[blocked], block))
    asked = b.reshape(b.index(indices), [indices.type.count])
    exists = b.map("and", b.le(-length, asked), b.lt(asked, length))
    rows = b.select(exists, b.select(b.lt(asked, 0), b.add(asked, length), asked), 0)

    def fields(x: Value) -> Value:
        return b.cast(unpack(b, x, bits) if is_packed else x, FLOAT32)

    def selected(x: Value) -> Value:
        return b.take(x, b.div(rows, block) if axis == blocked else rows, axis)

    def by_element(x: Value) -> Value:
        return x if axis == blocked else b.narrow(b.repeat(x, blocked, block), blocked, 0, shape[blocked])

    expect(
        not is_packed or bits == 8 or axis < data.rank - 1, "the axis that is packed cannot be gathered along"
    )
    steps = fields(b.take(data, rows, axis)) if is_packed else _take_tiny(b, data, rows, axis)
    if zero_points is not None:
        expect_same_dtype(data.type, zero_points.type)
        stored = replaced(blocks, -1, ceil_div(blocks[-1] * bits, 8)) if is_packed else blocks
        offsets = fields(selected(b.conform(b.cast(zero_points, UINT8 if is_packed else INT8), stored)))
        steps = b.sub(
            steps, by_element(offsets if stored == blocks else b.narrow(offsets, -1, 0, blocks[-1]))
        )
    elif is_packed:
        steps = b.sub(steps, 2 ** (bits - 1))
    values = b.mul(steps, by_element(b.cast(selected(b.broadcast(scales, blocks)), FLOAT32)))
    values = b.select(b.reshape(exists, replaced([1] * data.rank, axis, asked.shape[0])), values, 0)
    return b.cast(b.reshape(values, replaced(shape, axis, *indices.shape)), scales.dtype)
