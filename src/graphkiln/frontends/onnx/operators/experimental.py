"""Operators that ONNX dropped at opset 10, and that early converters wrote."""

from graphkiln.frontends.onnx.operators.activations import softplus, wide_float
from graphkiln.frontends.onnx.operators.convolution import per_channel
from graphkiln.frontends.onnx.operators.expectations import expect_rank
from graphkiln.frontends.onnx.operators.normalization import scale_and_shift
from graphkiln.frontends.onnx.operators.slicing import slice_
from graphkiln.frontends.onnx.registry import Floats, Ints, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


@operator("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.cast(b.add(b.mul(wide_float(b, x), alpha), beta), x.dtype)


@operator("Scale")
def scale_(b: Builder, x: Value, *, scale: float = 1.0) -> Value:
    return b.cast(b.mul(wide_float(b, x), scale), x.dtype)


@operator("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.cast(b.mul(b.map("tanh", b.mul(wide_float(b, x), beta)), alpha), x.dtype)


@operator("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.cast(b.mul(softplus(b, b.mul(wide_float(b, x), beta)), alpha), x.dtype)


@operator("ImageScaler")
def image_scaler(b: Builder, x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    wide = wide_float(b, x)
    shift = per_channel(b, b.constant(bias, wide.dtype), x, "'bias'") if bias else None
    return b.cast(scale_and_shift(b, wide, b.scalar(scale, wide.dtype), shift), x.dtype)


@operator("Crop")
def crop(b: Builder, x: Value, *, border: Ints, scale: Ints | None = None) -> Value:
    """`scale` is the height and the width that are kept, in place of the bottom and the right border."""
    expect_rank("the input", x, 4)
    expect(len(border) == 4 and min(border) >= 0, "'border' must have four values, and none negative")
    expect(scale is None or (len(scale) == 2 and min(scale) >= 0), "'scale' must be a height and a width")
    left, top, right, bottom = border
    kept = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for start, length, whole in zip((top, left), kept, x.shape[2:]):
        for condition in less_equal(0, length), less_equal(start + length, whole):
            b.require(condition, f"the crop reaches beyond {x.type}")
    return b.slice(x, (0, 0, top, left), (*x.shape[:2], *kept))


@operator("DynamicSlice")
def dynamic_slice(b: Builder, data: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_(b, data, starts, ends, axes)
