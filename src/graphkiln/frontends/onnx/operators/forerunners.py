"""ONNX Runtime's own forms of what ONNX has standard operators for."""

from collections.abc import Sequence
from typing import Literal

from graphkiln.frontends.onnx.operators.constants import range_
from graphkiln.frontends.onnx.operators.convolution import causal_conv_with_state, conv_transpose
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.operators.gathers import gather_nd
from graphkiln.frontends.onnx.operators.matmul import wide_matmul
from graphkiln.frontends.onnx.operators.pooling import max_pool
from graphkiln.frontends.onnx.operators.shapes import as_scalar, known_ints
from graphkiln.frontends.onnx.operators.sliding import AutoPad, image_of
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import INT16, INT32
from graphkiln.ops import Builder, Windows
from graphkiln.ops.rules import expect

DOMAIN = "com.microsoft"


@operator("Range", domain=DOMAIN)
def range_with_default_step(b: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return range_(b, start, limit, delta or b.scalar(1, start.dtype))


@operator("ExpandDims", domain=DOMAIN)
def expand_dims(b: Builder, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, *known_ints(b, as_scalar(b, axis, "axis")))


@operator("GatherND", domain=DOMAIN)
def gather_without_batch(b: Builder, data: Value, indices: Value) -> Value:
    return gather_nd(b, data, indices)


@operator("UnfoldTensor", domain=DOMAIN)
def unfold_tensor(b: Builder, x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    expect(min(size, step) > 0, "'size' and 'step' must be positive")
    axis = b.axis(dim, x.rank)
    b.require(less_equal(size, x.shape[axis]), f"axis {axis} of {x.type} is shorter than 'size', {size}")
    windows = Windows((b.named((x.shape[axis] - size) // step + 1),), (size,), (step,), (1,))
    return b.move_axis(b.emit(windows, b.move_axis(x, axis, -1)), -2, axis)


@operator("MatMulInteger16", domain=DOMAIN)
def matmul_integer16(b: Builder, left: Value, right: Value) -> Value:
    expect(
        left.dtype == right.dtype == INT16,
        f"the operands must be int16, but are {left.type} and {right.type}",
    )
    return wide_matmul(b, b.cast(left, INT32), b.cast(right, INT32))


@operator("NhwcMaxPool", domain=DOMAIN)
def max_pool_with_channels_last(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    image_of(x)
    peaks, _ = max_pool(
        b,
        b.move_axis(x, -1, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
        node=node,
    )
    return b.move_axis(peaks, 1, -1)


@operator("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose_with_dynamic_pads(
    b: Builder,
    x: Value,
    weights: Value,
    pads: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    return conv_transpose(
        b,
        x,
        weights,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        pads=None if pads is None else tuple(known_ints(b, pads)),
        strides=strides,
    )


@operator("CausalConvWithState", domain=DOMAIN)
def causal_conv_in_either_layout(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: bool = False,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> Sequence[Value]:
    """With the channels last, they may be spread over several axes."""
    if not channels_last:
        return causal_conv_with_state(
            b, x, weights, bias, past_state, activation=activation, dilation=dilation
        )
    expect(x.rank >= 3, f"the input must have three axes or more, but is {x.type}")
    channels = x.shape[2:]

    def turned(name: str, tensor: Value) -> Value:
        tensor = shaped(b, name, tensor, None, None, *channels)
        return b.move_axis(b.reshape(tensor, (*tensor.shape[:2], product(channels))), 1, 2)

    state = past_state and turned("past_state", past_state)
    results = causal_conv_with_state(
        b, turned("input", x), weights, bias, state, activation=activation, dilation=dilation
    )
    return [b.reshape(b.move_axis(y, 1, 2), (y.shape[0], y.shape[2], *channels)) for y in results]
