"""ONNX Runtime's `QLinear` layers. Each dequantises, applies the ordinary operator, and quantises."""

from graphkiln.importer.operators.activations import leaky_relu
from graphkiln.importer.operators.pooling import average_pool, global_average_pool
from graphkiln.importer.operators.quantized.linear import MICROSOFT, dequantize, quantize, to_codes
from graphkiln.importer.operators.sliding import AutoPad
from graphkiln.importer.registry import Ints, operator
from graphkiln.ir.module import Value
from graphkiln.ops import Builder, Softmax
from graphkiln.ops.rules import expect


def _like(b: Builder, codes: Value, result: Value, scale: Value, zero_point: Value | None) -> Value:
    """Quantise a result to the type of the input's codes."""
    return quantize(b, result, scale, zero_point or b.scalar(0, codes.dtype))


def _register(name: str, function: str) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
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
        first = dequantize(b, left, left_scale, left_zero_point)
        second = dequantize(b, right, right_scale, right_zero_point)
        return _like(b, left, b.map(function, first, second), y_scale, y_zero_point)


_register("QLinearAdd", "add")
_register("QLinearMul", "mul")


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
    )
    # In this operator alone, ONNX Runtime adds the zero point before it rounds.
    shifted = b.add(b.div(means, y_scale), b.scalar(y_zero_point or 0, means.dtype))
    return b.move_axis(to_codes(b, shifted, None, x.dtype), 1, channel_axis)
