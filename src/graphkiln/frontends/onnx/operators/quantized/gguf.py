"""DequantizePacked: the block formats of GGUF files. Each is a function from blocks to their values.

The seven formats that index large codebooks (IQ1, IQ2 and IQ3) are not here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.quantized.weights import unpack
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT16, FLOAT32, INT8, UINT8, DType, show
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALVED_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALVED_E4M3 = [
    0 if code == 127 else (code % 8 + 8 * (code % 128 >= 8)) * 2.0 ** (max(code // 8 % 16, 1) - 11)
    for code in range(256)
]


@dataclass
class PackedBlocks:
    """Reads the fields of all blocks at once, in their stored order. Each is `[blocks, n]`."""

    b: Builder
    data: Value
    position: int = 0

    def bytes(self, count: int) -> Value:
        self.position += count
        return self.b.narrow(self.data, 1, self.position - count, count)

    def fields(self, count: int, bits: int, run: int = 1) -> Value:
        return unpack(self.b, self.bytes(count * bits // 8), bits, run)

    def signed(self, count: int) -> Value:
        return self.b.bitcast(self.bytes(count), INT8)

    def number(self, dtype: DType = FLOAT16) -> Value:
        b, word = self.b, np.dtype(f"u{dtype.itemsize}")
        shifts = b.constant(range(0, 8 * dtype.itemsize, 8), word)
        return b.bitcast(
            b.reduce("add", b.map("shl", b.cast(self.bytes(dtype.itemsize), word), shifts), [1]), dtype
        )

    def joined(self, low: Value, high: Value, shift: int) -> Value:
        return self.b.map("or", low, self.b.map("shl", high, shift))

    def less(self, codes: Value, offset: int) -> Value:
        return self.b.sub(self.b.cast(codes, FLOAT32), offset)

    def looked_up(self, table: Sequence[float], codes: Value) -> Value:
        return self.b.take(self.b.constant(table, FLOAT32), codes, 0)

    def times(self, *factors: Value) -> Value:
        """Multiply from the left. Each value of a shorter factor stands for a run of the longer one's."""
        return self._combine("mul", factors)

    def plus(self, values: Value, offsets: Value) -> Value:
        return self._combine("add", (offsets, values))

    def minus(self, values: Value, offsets: Value) -> Value:
        return self.plus(values, self.b.map("neg", offsets))

    def _combine(self, function: str, operands: Sequence[Value]) -> Value:
        result, *others = (self.b.cast(operand, FLOAT32) for operand in operands)
        for other in others:
            result = self.b.map(function, self.b.repeat(result, 1, other.shape[1] // result.shape[1]), other)
        return result


FORMATS: dict[str, tuple[int, int, Callable[[PackedBlocks], Value]]] = {}


def _format(elements: int, size: int) -> Callable[[Callable[[PackedBlocks], Value]], None]:
    """Register the format that has the function's name, whose blocks hold `elements` in `size` bytes."""
    return lambda decode: FORMATS.update({f"gguf:{decode.__name__}": (elements, size, decode)})


@operator("DequantizePacked", since=29)
def dequantize_packed(
    b: Builder, x: Value, *, format: str, shape: Ints, output_dtype: DType = FLOAT32
) -> Value:
    if format not in FORMATS:
        raise UnsupportedError(f"'format' is {format!r}, but must be one of {list(FORMATS)}")
    elements, size, decode = FORMATS[format]
    complaint = f"{x.type} does not hold a tensor {show(shape)} in blocks of {elements} in {size} bytes"
    expect(x.dtype == UINT8 and min(shape, default=-1) >= 0 and shape[-1] % elements == 0, complaint)
    count = product(shape) // elements
    blocks = PackedBlocks(b, b.reshape(b.conform(x, [count * size], complaint), (count, size)))
    return b.cast(b.reshape(decode(blocks), shape), output_dtype)


# ---------------------------------------------------------------- one scale for each block


@_format(128, 18)
def q1_0(r: PackedBlocks) -> Value:
    return r.times(r.number(), r.looked_up((-1, 1), r.fields(128, 1)))


@_format(64, 18)
def q2_0(r: PackedBlocks) -> Value:
    return r.times(r.number(), r.less(r.fields(64, 2), 1))


@_format(32, 18)
def q4_0(r: PackedBlocks) -> Value:
    return r.times(r.number(), r.less(r.fields(32, 4, 16), 8))


@_format(32, 20)
def q4_1(r: PackedBlocks) -> Value:
    scale, offset = r.number(), r.number()
    return r.plus(r.times(scale, r.fields(32, 4, 16)), offset)


@_format(32, 22)
def q5_0(r: PackedBlocks) -> Value:
    scale, high, low = r.number(), r.fields(32, 1), r.fields(32, 4, 16)
    return r.times(scale, r.less(r.joined(low, high, 4), 16))


@_format(32, 24)
def q5_1(r: PackedBlocks) -> Value:
    scale, offset, high, low = r.number(), r.number(), r.fields(32, 1), r.fields(32, 4, 16)
    return r.plus(r.times(scale, r.joined(low, high, 4)), offset)


@_format(32, 34)
def q8_0(r: PackedBlocks) -> Value:
    return r.times(r.number(), r.signed(32))


@_format(32, 36)
def q8_1(r: PackedBlocks) -> Value:
    scale, _sum = r.number(), r.number()
    return r.times(scale, r.signed(32))


@_format(256, 292)
def q8_k(r: PackedBlocks) -> Value:
    return r.times(r.number(FLOAT32), r.signed(256))


@_format(32, 18)
def iq4_nl(r: PackedBlocks) -> Value:
    return r.times(r.number(), r.looked_up(_NONLINEAR, r.fields(32, 4, 16)))


@_format(32, 17)
def mxfp4(r: PackedBlocks) -> Value:
    return r.times(r.looked_up(_HALVED_E8M0, r.bytes(1)), r.looked_up(_DOUBLED_FP4, r.fields(32, 4, 16)))


@_format(256, 54)
def tq1_0(r: PackedBlocks) -> Value:
    """A byte is a fraction in base 3. Tripling it, with overflow, brings the next digit to the top."""
    b = r.b
    runs = ((r.bytes(32), 5), (r.bytes(16), 5), (r.bytes(4), 4))
    fractions = b.concat([b.mul(run, 3**digit) for run, digits in runs for digit in range(digits)], 1)
    return r.times(r.number(), r.looked_up([code * 3 // 256 - 1 for code in range(256)], fractions))


@_format(256, 66)
def tq2_0(r: PackedBlocks) -> Value:
    codes = r.less(r.fields(256, 2, 32), 1)
    return r.times(r.number(), codes)


# ---------------------------------------------------------------- a scale for each part of a block


@_format(64, 36)
def nvfp4(r: PackedBlocks) -> Value:
    return r.times(r.looked_up(_HALVED_E4M3, r.bytes(4)), r.looked_up(_DOUBLED_FP4, r.fields(64, 4, 8)))


@_format(256, 136)
def iq4_xs(r: PackedBlocks) -> Value:
    scale, high, low, codes = r.number(), r.fields(8, 2), r.fields(8, 4), r.fields(256, 4, 16)
    return r.times(scale, r.less(r.joined(low, high, 4), 32), r.looked_up(_NONLINEAR, codes))


@_format(256, 84)
def q2_k(r: PackedBlocks) -> Value:
    parts, codes, scale, offset = r.fields(32, 4, 16), r.fields(256, 2, 32), r.number(), r.number()
    scales, offsets = r.b.narrow(parts, 1, 0, 16), r.b.narrow(parts, 1, 16, 16)
    return r.minus(r.times(scale, scales, codes), r.times(offset, offsets))


@_format(256, 110)
def q3_k(r: PackedBlocks) -> Value:
    high, low = r.fields(256, 1, 32), r.fields(256, 2, 32)
    scales = r.less(r.joined(r.fields(16, 4, 8), r.fields(16, 2, 4), 4), 32)
    return r.times(r.number(), scales, r.less(r.joined(low, high, 2), 4))


def _six_bit_parts(r: PackedBlocks) -> tuple[Value, Value]:
    """Eight scales and eight offsets. The last four of each keep their high bits above the first four."""
    b = r.b
    factors, firsts, lasts = (r.number(), r.number()), (r.bytes(4), r.bytes(4)), r.fields(8, 4, 4)
    scales, offsets = (
        b.concat(
            [b.map("and", first, 63), r.joined(b.narrow(lasts, 1, start, 4), b.map("shr", first, 6), 4)], 1
        )
        for first, start in zip(firsts, (0, 4))
    )
    return r.times(factors[0], scales), r.times(factors[1], offsets)


@_format(256, 144)
def q4_k(r: PackedBlocks) -> Value:
    scales, offsets = _six_bit_parts(r)
    return r.minus(r.times(scales, r.fields(256, 4, 32)), offsets)


@_format(256, 176)
def q5_k(r: PackedBlocks) -> Value:
    (scales, offsets), high, low = _six_bit_parts(r), r.fields(256, 1, 32), r.fields(256, 4, 32)
    return r.minus(r.times(scales, r.joined(low, high, 4)), offsets)


@_format(256, 210)
def q6_k(r: PackedBlocks) -> Value:
    codes, scales = r.joined(r.fields(256, 4, 64), r.fields(256, 2, 32), 4), r.signed(16)
    return r.times(r.number(), scales, r.less(codes, 32))
