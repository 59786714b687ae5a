"""The native functions by which ONNX Runtime's quantisers round blocks of weights. Each fills its arrays."""

from functools import partial

import numpy as np

from graphkiln.compat.onnxruntime import errors
from graphkiln.ir.types import FLOAT32, UINT8, Array

__all__ = [
    "quantize_matmul_2bits",
    "quantize_matmul_4bits",
    "quantize_matmul_8bits",
    "quantize_matmul_bnb4",
    "quantize_qdq_matmul_4bits",
]


def _blocks(rows: Array, block_size: int) -> Array:
    """As [rows, blocks, elements], with zeros after the end of each row."""
    if block_size < 1:
        raise errors.InvalidArgument(f"a block cannot have {block_size} elements")
    padded = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % block_size)])
    return padded.reshape(len(rows), -1, block_size)


def _matrix(weights: Array, rows: int, columns: int) -> Array:
    if weights.size < rows * columns:
        raise errors.InvalidArgument(
            f"{weights.size} weights are too few for a matrix of {rows} by {columns}"
        )
    return weights.reshape(-1)[: rows * columns].reshape(rows, columns)


def _fill(destination: Array, values: Array) -> None:
    if destination.size != values.size:
        raise errors.InvalidArgument(f"an array of {destination.size} elements cannot take {values.size}")
    destination[...] = values.reshape(destination.shape)


def _packed(codes: Array, bits: int, filler: int = 0) -> Array:
    """Along the last axis, with the first code of each byte in its low bits."""
    count = 8 // bits
    widths = [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % count)]
    fields = np.pad(codes.astype(np.int16) % 2**bits, widths, constant_values=filler).astype(UINT8)
    shifted = fields.reshape(*codes.shape[:-1], -1, count) << np.arange(0, 8, bits, dtype=UINT8)
    return np.asarray(np.bitwise_or.reduce(shifted, -1))


def _quotients(numbers: Array | float, divisors: Array) -> Array:
    """A block of zeros has the scale 0."""
    return np.where(divisors == 0, 0, numbers / np.where(divisors == 0, 1, divisors))


def _nearest(numbers: Array) -> Array:
    """Ties go away from zero."""
    whole = np.trunc(numbers)
    return np.asarray(whole + np.trunc(2 * (numbers - whole)))


def _ranges(blocks: Array, bits: int, is_symmetric: bool) -> tuple[Array, Array]:
    """The scale and the unsigned zero point of each block."""
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    if is_symmetric:
        middle = 2 ** (bits - 1)
        return np.where(abs(high) > abs(low), high, low) / -middle, np.full_like(low, middle)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scales = (high - low) / (2**bits - 1)
    return scales, _nearest(_quotients(-low, scales)).clip(0, 2**bits - 1)


def _for_matmul_nbits(
    bits: int,
    packed: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    columns: int,
    rows: int,
    is_symmetric: bool,
) -> None:
    """The codes of each column lie together."""
    blocks = _blocks(_matrix(weights, rows, columns).T, block_size)
    steps, zeros = _ranges(blocks, bits, is_symmetric)
    _fill(scales, steps)
    inverses = _quotients(1, scales.astype(FLOAT32).reshape(steps.shape))
    codes = _nearest(blocks * inverses + zeros).clip(0, 2**bits - 1)
    _fill(packed, _packed(codes, bits))
    if not is_symmetric:
        _fill(zero_points, _packed(zeros[..., 0], bits, 2 ** (bits - 1)))


def _for_dequantize_linear(
    bits: int,
    packed: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    columns: int,
    rows: int,
    is_symmetric: bool,
) -> bool:
    """The codes lie as the weights do. Symmetric ones are signed, which the result says."""
    blocks = _blocks(_matrix(weights, rows, columns).T, block_size)
    steps, zeros = _ranges(blocks, bits, is_symmetric)
    _fill(scales, steps.T)
    stored = steps.astype(scales.dtype).astype(FLOAT32)
    codes = (_nearest(blocks * _quotients(1, stored)) + zeros).clip(0, 2**bits - 1)
    if is_symmetric:
        codes -= zeros
    else:
        _fill(zero_points, _packed(zeros.T.ravel(), bits))
    _fill(packed, _packed(codes.reshape(columns, -1)[:, :rows].T.ravel(), bits))
    return is_symmetric


quantize_matmul_2bits = partial(_for_matmul_nbits, 2)
quantize_matmul_4bits = partial(_for_matmul_nbits, 4)
quantize_matmul_8bits = partial(_for_matmul_nbits, 8)
quantize_qdq_matmul_4bits = partial(_for_dequantize_linear, 4)


def quantize_matmul_bnb4(
    packed: Array, weights: Array, absmax: Array, block_size: int, quant_type: int, columns: int, rows: int
) -> None:
    """Blocks run on from one row to the next, and the first code of each byte is in its high bits."""
    from graphkiln.frontends.onnx.operators.quantized.weights import FP4, NF4

    if quant_type not in (0, 1):
        raise errors.InvalidArgument(f"the type must be 0 for FP4 or 1 for NF4, not {quant_type!r}")
    count = rows * columns
    blocks = _blocks(_matrix(weights, 1, count), block_size)
    extremes = abs(blocks).max(-1, keepdims=True)
    units = (blocks * _quotients(1, extremes)).ravel()[: count + count % 2]
    codes = (
        _nearest_level(units, NF4) if quant_type else _nearest_level(abs(units), FP4[:8]) + 8 * (units < 0)
    )
    _fill(absmax, extremes)
    _fill(packed, _packed(codes.reshape(-1, 2)[:, ::-1], 4))


def _nearest_level(numbers: Array, levels: list[float]) -> Array:
    order = np.argsort(levels)
    rising = np.array(levels, FLOAT32)[order]
    return np.asarray(order[np.searchsorted((rising[:-1] + rising[1:]) / 2, numbers)])
