"""Composites that keep quantised weights as codes, for the kernels that can use them so."""

from functools import reduce
from typing import ClassVar

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, INT32, UINT8, Array, TensorType, extremes, is_float
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.matmul import MatMul
from graphkiln.ops.rules import expect

MAX_BLOCK_SIZE = 256
MIN_PEAK = 1e-30
"""Stands in for the largest magnitude of a block of zeros."""


@immutable
class Dequantize(Composite):
    """`(codes - zero_point) * scale`, of constants with one shape. A pass folds it if no GEMM takes it."""

    may_fold: ClassVar[bool] = False

    def infer(self, *args: TensorType) -> TensorType:
        return TensorType(FLOAT32, args[0].shape)

    def decompose(self, b: Builder, *args: Value) -> Value:
        codes, zero_point, scale = args
        return b.mul(b.cast(b.sub(b.cast(codes, INT32), b.cast(zero_point, INT32)), FLOAT32), scale)


@immutable
class BlockMatMul(Composite, MatMul):
    """A GEMM whose weights are `(code - zero_point) * scale`, with a scale for each block of K.

    | operand             | type                                            |
    |---------------------|-------------------------------------------------|
    | x                   | float32[M, B * size], or for a GPU 16-bit floats |
    | codes               | uint8[N, B, size * bits / 8], as `pack` has it   |
    | zero points, scales | float32[N, B]                                   |
    """

    bits: int
    size: int
    """At most `MAX_BLOCK_SIZE`."""
    in_bytes: bool = False
    """Whether each block of `x` is first rounded to int8, so that integer instructions can multiply."""

    def infer(self, *args: TensorType) -> TensorType:
        x, codes, _, _ = args
        fits = is_float(x.dtype) and x.dtype.itemsize <= 4 and codes.dtype == UINT8
        expect(fits, f"{x} cannot be multiplied by {codes}")
        return TensorType(FLOAT32, (x.shape[0], codes.shape[0]))

    def decompose(self, b: Builder, *args: Value) -> Value:
        return b.matmul(*self.in_floats(b, *args))

    def in_floats(self, b: Builder, *args: Value) -> tuple[Value, Value]:
        """The operands of the plain GEMM that this one stands for. The weights may be a stack."""
        x, codes, zero_points, scales = b.widen(args[0]), *args[1:]
        *columns, blocks, _ = codes.shape
        fields = b.map("shr", b.unsqueeze(codes, -1), b.constant(range(0, 8, self.bits), UINT8))
        fields = b.reshape(b.map("and", fields, 2**self.bits - 1), (*columns, blocks, self.size))
        weights = b.mul(b.sub(b.cast(fields, FLOAT32), b.unsqueeze(zero_points, -1)), b.unsqueeze(scales, -1))
        if self.in_bytes:
            parts = b.reshape(x, (x.shape[0], blocks, self.size))
            peak = b.reduce("max", b.map("abs", parts), [2])
            rounded = b.map("round", b.mul(parts, b.div(127, b.max(peak, MIN_PEAK))))
            x = b.reshape(b.mul(rounded, b.div(peak, 127)), x.shape)
        return x, b.move_axis(b.reshape(weights, (*columns, x.shape[1])), -1, -2)


def pack(codes: Array) -> tuple[Array, int, int]:
    """Integers of up to 8 bits as unsigned fields of bytes, along the last axis and the first one lowest.

    Returns the bytes, the bits of a field, and the number for which a field of 0 stands.
    """
    lowest, highest = map(int, extremes(codes.dtype))
    bits = (highest - lowest).bit_length()
    fields = (codes.astype(np.int16) - lowest).astype(UINT8)
    shifted = (fields[..., n :: 8 // bits] << n * bits for n in range(8 // bits))
    return reduce(np.bitwise_or, shifted), bits, lowest
