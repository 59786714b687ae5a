"""Products and convolutions of quantised operands. The sums are exact, and are scaled once at the end."""

from graphkiln.frontends.onnx.operators.convolution import conv_integer, per_channel
from graphkiln.frontends.onnx.operators.matmul import wide_matmul
from graphkiln.frontends.onnx.operators.quantized.linear import (
    MICROSOFT,
    centred,
    dynamic_quantize,
    spread,
    to_codes,
)
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.operators.sliding import AutoPad
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


def _by_row(b: Builder, parameter: Value, left: Value) -> Value:
    """A vector has a value for each row. Anything else broadcasts as it is."""
    return spread(b, parameter, left, -2) if parameter.rank == 1 else parameter


def _requantize(b: Builder, sums: Value, scale: Value, y_scale: Value, y_zero_point: Value) -> Value:
    factor = b.div(scale, b.cast(as_scalar(b, y_scale, "y_scale"), FLOAT32))
    zero_point = as_scalar(b, y_zero_point, "y_zero_point")
    return to_codes(b, _scaled(b, sums, factor), zero_point, zero_point.dtype)


def _scaled(b: Builder, sums: Value, scale: Value) -> Value:
    return b.mul(b.cast(sums, FLOAT32), b.broadcast(scale, sums.shape))


def _product_scale(b: Builder, left: Value, left_scale: Value, right_scale: Value) -> Value:
    columns = b.reshape(right_scale, ()) if right_scale.type.count == 1 else right_scale
    return b.mul(_by_row(b, b.cast(left_scale, FLOAT32), left), b.cast(columns, FLOAT32))


@operator("MatMulInteger", since=10)
def matmul_integer(
    b: Builder,
    left: Value,
    right: Value,
    left_zero_point: Value | None = None,
    right_zero_point: Value | None = None,
) -> Value:
    rows = centred(b, left, left_zero_point and _by_row(b, left_zero_point, left))
    columns = centred(b, right, right_zero_point)
    if rows.dtype != columns.dtype:  # QLinearMatMul allows 8-bit floats beside integers.
        rows, columns = b.cast(rows, FLOAT32), b.cast(columns, FLOAT32)
    return wide_matmul(b, rows, columns)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = matmul_integer(b, left, right, left_zero_point, right_zero_point)
    return _requantize(b, sums, _product_scale(b, left, left_scale, right_scale), y_scale, y_zero_point)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    b: Builder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero_point: Value | None = None,
    right_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = matmul_integer(b, left, right, left_zero_point, right_zero_point)
    result = _scaled(b, sums, _product_scale(b, left, left_scale, right_scale))
    return b.cast(b.add(result, b.widen(bias)) if bias else result, right_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    b: Builder,
    left: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero_point = dynamic_quantize(b, left)
    return matmul_integer_to_float(b, codes, right, scale, right_scale, zero_point, right_zero_point, bias)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value | None = None,
    addend: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    left, right = (
        b.transpose(left, (1, 0) if transA else (0, 1)),
        b.transpose(right, (1, 0) if transB else (0, 1)),
    )
    sums = matmul_integer(b, left, right, left_zero_point, right_zero_point)
    if addend is not None:
        sums = b.add(sums, b.broadcast(addend, sums.shape))
    scale = _product_scale(b, left, b.mul(left_scale, alpha), right_scale)
    if y_scale is None or y_zero_point is None:
        expect(y_scale is y_zero_point, "'y_scale' and 'y_zero_point' must be given together")
        return _scaled(b, sums, scale)
    return _requantize(b, sums, scale, y_scale, y_zero_point)


@operator("QLinearConv", since=10)
@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    weights: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: bool = False,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    channel_axis = b.axis(-1 if channels_last else 1, x.rank)
    sums = conv_integer(
        b,
        b.move_axis(x, channel_axis, 1),
        weights,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = b.add(sums, per_channel(b, bias, sums, "the bias"))
    scale = b.mul(as_scalar(b, x_scale, "x_scale"), spread(b, w_scale, sums, 1))
    return b.move_axis(_requantize(b, sums, scale, y_scale, y_zero_point), 1, channel_axis)
