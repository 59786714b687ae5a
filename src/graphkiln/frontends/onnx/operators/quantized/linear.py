"""Linear quantisation: a code stands for `(code - zero_point) * scale`."""

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.casts import convert
from graphkiln.frontends.onnx.registry import operator
from graphkiln.frontends.onnx.source import dtype_of
from graphkiln.ir.module import Value
from graphkiln.ir.size import ceil_div
from graphkiln.ir.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    UINT8,
    DType,
    dtype_name,
    extremes,
    is_float,
    is_integer,
)
from graphkiln.ops import Builder, constant_of
from graphkiln.ops.quantized import Dequantize
from graphkiln.ops.rules import expect, expect_same_dtype
from graphkiln.ops.views import replaced

MICROSOFT = "com.microsoft"


def centred(b: Builder, codes: Value, zero_point: Value | None) -> Value:
    """The codes less their zero point, exactly: as int32, or as float32 if they are floats."""
    wide = b.cast(codes, FLOAT32 if is_float(codes.dtype) else INT32)
    if zero_point is None:
        return wide
    expect_same_dtype(codes.type, zero_point.type)
    return b.sub(wide, b.broadcast(b.cast(zero_point, wide.dtype), codes.shape))


def to_codes(
    b: Builder, scaled: Value, zero_point: Value | None, dtype: DType, saturate: bool = True
) -> Value:
    """Round values that are already divided by their scale, and only then add the zero point."""
    if not is_integer(dtype):
        # Subtracting the opposite of a zero keeps the sign of -0.0.
        shifted = b.sub(scaled, b.sub(0, b.cast(zero_point, scaled.dtype))) if zero_point else scaled
        return convert(b, shifted, dtype, saturate)
    # Limiting comes first, so that rounding and converting can be one instruction.
    scaled = b.cast(scaled, FLOAT64) if dtype.itemsize > 2 else scaled
    zero = b.constant(0, INT32) if zero_point is None else b.cast(zero_point, INT32)
    low, high = (b.sub(limit, b.cast(zero, scaled.dtype)) for limit in extremes(dtype))
    # Unlike a maximum, this takes NaN to the lowest code, as ONNX's reference and ONNX Runtime do.
    limited = b.min(b.select(b.lt(low, scaled), scaled, low), high)
    return b.cast(b.add(b.cast(b.map("round", limited), INT32), zero), dtype)


def spread(b: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shape a scale or a zero point, for the tensor, an axis or blocks along it, to broadcast against `x`."""
    expect(block_size >= 0, f"'block_size' is {block_size}, but must not be negative")
    if all(size == 1 for size in parameter.shape):
        return b.reshape(parameter, ())
    axis = b.axis(axis, x.rank)
    length = x.shape[axis]
    if not block_size:
        return b.reshape(b.broadcast(parameter, [length]), replaced([1] * x.rank, axis, length))
    complaint = f"{parameter.type} does not have a value for each block of {block_size} in {x.type}"
    parameter = b.conform(parameter, replaced(x.shape, axis, ceil_div(length, block_size)), complaint)
    return b.narrow(b.repeat(parameter, axis, block_size), axis, 0, length)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else UINT8
    if zero_point is not None:
        expect(
            zero_point.dtype == dtype,
            f"the output is {dtype_name(dtype)}, but the zero point {zero_point.type}",
        )
        zero_point = spread(b, zero_point, x, axis, block_size)
    working = dtype_of(precision) if precision else _precision_of(scale)
    scaled = b.div(b.cast(x, working), spread(b, b.cast(scale, working), x, axis, block_size))
    return to_codes(b, wide_float(b, scaled), zero_point, dtype, saturate)


def _precision_of(scale: Value) -> DType:
    """Integers and bare exponents can be scales, but cannot hold a quotient or a product."""
    return scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize > 1 else FLOAT32


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else _precision_of(scale)
    scale = b.cast(scale, FLOAT32)
    if _are_weights(x, scale, zero_point):
        values = _dequantize_later(b, x, zero_point or b.constant(0, x.dtype), scale, axis, block_size)
    else:
        steps = centred(b, x, zero_point and spread(b, zero_point, x, axis, block_size))
        values = b.mul(b.cast(steps, FLOAT32), spread(b, scale, x, axis, block_size))
    return b.cast(values, dtype)


def _are_weights(codes: Value, *parameters: Value | None) -> bool:
    are_constant = all(constant_of(value) is not None for value in (codes, *parameters) if value)
    return are_constant and codes.rank >= 2 and is_integer(codes.dtype) and codes.dtype.itemsize == 1


def _dequantize_later(
    b: Builder, codes: Value, zero_point: Value, scale: Value, axis: int, block_size: int
) -> Value:
    """A block becomes an axis of its own, so that its parameters are only broadcast."""
    expect_same_dtype(codes.type, zero_point.type)
    shape, parameters = codes.shape, [spread(b, p, codes, axis, block_size) for p in (zero_point, scale)]
    if block_size and shape[axis := b.axis(axis, codes.rank)] % block_size == 0:
        codes = b.reshape(codes, replaced(shape, axis, shape[axis] // block_size, block_size))
        parameters = [
            b.unsqueeze(p, axis + 1) if q.rank else q for p, q in zip((zero_point, scale), parameters)
        ]
    return b.reshape(b.emit(Dequantize(), codes, *(b.broadcast(p, codes.shape) for p in parameters)), shape)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    x = wide_float(b, x)
    low = b.min(b.reshape(b.reduce("min", x, range(x.rank)), ()), 0)
    high = b.max(b.reshape(b.reduce("max", x, range(x.rank)), ()), 0)
    scale = b.select(b.eq(low, high), 1, b.div(b.sub(high, low), 255))
    zero_point = to_codes(b, b.div(b.map("neg", low), scale), None, UINT8)
    return quantize(b, x, scale, zero_point), scale, zero_point
