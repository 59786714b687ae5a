"""ONNX Runtime's `QLinear` layers. Most dequantise, apply the ordinary operator, and quantise."""

from itertools import zip_longest

from graphkiln.frontends.onnx.operators.activations import leaky_relu
from graphkiln.frontends.onnx.operators.pooling import average_pool, global_average_pool
from graphkiln.frontends.onnx.operators.quantized.linear import MICROSOFT, dequantize, quantize, to_codes
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.operators.sliding import AutoPad
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, INT8, INT32, UINT8, DType
from graphkiln.ops import Builder, Softmax
from graphkiln.ops.rules import expect


def _like(b: Builder, codes: Value, result: Value, scale: Value, zero_point: Value | None) -> Value:
    """Quantise a result to the type of the input's codes."""
    return quantize(b, result, scale, zero_point or b.scalar(0, codes.dtype))


def _as_floats(b: Builder, codes: Value) -> Value:
    """By way of int32, which is where the passes look for signed codes to store unsigned."""
    expect(codes.dtype in (INT8, UINT8), f"the codes must be int8 or uint8, but are {codes.type}")
    return b.cast(b.cast(codes, INT32), FLOAT32)


def _offset(b: Builder, zero_point: Value | None) -> Value:
    if zero_point is None:
        return b.constant(0, FLOAT32)
    return b.cast(as_scalar(b, zero_point, "a zero point"), FLOAT32)


def _ratio(b: Builder, scale: Value, y_scale: Value) -> Value:
    return b.div(as_scalar(b, scale, "a scale"), as_scalar(b, y_scale, "a scale"))


def _shift_and_round(b: Builder, steps: Value, zero_point: Value | None, dtype: DType) -> Value:
    """Unlike QuantizeLinear, this adds the zero point before it rounds, which decides where a tie goes."""
    return to_codes(b, b.add(steps, _offset(b, zero_point)), None, dtype)


def _repeats_innermost(x: Value, other: Value) -> bool:
    """Whether `x` has the size 1 along the last axis that is longer than that in either operand."""
    pairs = zip_longest(reversed(x.shape), reversed(other.shape), fillvalue=1)
    return next((size == 1 for size, other_size in pairs if (size, other_size) != (1, 1)), True)


@operator("QLinearAdd", domain=MICROSOFT)
def qlinear_add(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value | None,
    right: Value,
    right_scale: Value,
    right_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
) -> Value:
    """This rounds where ONNX Runtime's AVX2 kernel does: in GELU's `erf(x) + 1` every sum lies on a tie."""
    if _repeats_innermost(left, right):  # That kernel takes a repeated number as its second operand.
        left, right = right, left
        left_scale, right_scale = right_scale, left_scale
        left_zero_point, right_zero_point = right_zero_point, left_zero_point
    left_ratio, right_ratio = _ratio(b, left_scale, y_scale), _ratio(b, right_scale, y_scale)
    zeros = b.mul(_offset(b, right_zero_point), right_ratio)
    zeros = b.map("fma", _offset(b, left_zero_point), left_ratio, zeros)
    total = b.sub(_offset(b, y_zero_point), zeros)
    total = b.map("fma", _as_floats(b, right), right_ratio, total)
    total = b.map("fma", _as_floats(b, left), left_ratio, total)
    return to_codes(b, total, None, left.dtype)


@operator("QLinearMul", domain=MICROSOFT)
def qlinear_mul(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value | None,
    right: Value,
    right_scale: Value,
    right_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
) -> Value:
    first = b.sub(_as_floats(b, left), _offset(b, left_zero_point))
    second = b.sub(_as_floats(b, right), _offset(b, right_zero_point))
    ratio = _ratio(b, b.mul(left_scale, right_scale), y_scale)
    return _shift_and_round(b, b.mul(b.mul(first, second), ratio), y_zero_point, left.dtype)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    b: Builder, x: Value, scale: Value, zero_point: Value | None, y_scale: Value, y_zero_point: Value | None
) -> Value:
    return _like(b, x, b.map("sigmoid", dequantize(b, x, scale, zero_point)), y_scale, y_zero_point)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(b, x, leaky_relu(b, dequantize(b, x, scale, zero_point), alpha=alpha), y_scale, y_zero_point)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    first = b.axis(axis, x.rank)
    softmax = Softmax(tuple(range(first, x.rank if opset < 13 else first + 1)))
    return quantize(b, b.emit(softmax, dequantize(b, x, scale, zero_point)), y_scale, y_zero_point)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    b: Builder,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    chosen, otherwise = dequantize(b, x, x_scale, x_zero_point), dequantize(b, y, y_scale, y_zero_point)
    return quantize(b, b.select(condition, chosen, otherwise), z_scale, z_zero_point)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(b: Builder, y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    expect(len(inputs) > 0 and len(inputs) % 3 == 0, "each input must come with a scale and a zero point")
    parts = [dequantize(b, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return b.concat([quantize(b, part, y_scale, y_zero_point) for part in parts], axis)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    *,
    channels_last: bool = False,
) -> Value:
    channel_axis = b.axis(-1 if channels_last else 1, x.rank)
    means = global_average_pool(b, b.move_axis(dequantize(b, x, scale, zero_point), channel_axis, 1))
    return quantize(b, b.move_axis(means, 1, channel_axis), y_scale, y_zero_point)


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    channel_axis = b.axis(-1 if channels_last else 1, x.rank)
    means = average_pool(
        b,
        b.move_axis(dequantize(b, x, scale, zero_point), channel_axis, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
        node=node,
    )
    return b.move_axis(_shift_and_round(b, b.div(means, y_scale), y_zero_point, x.dtype), 1, channel_axis)
