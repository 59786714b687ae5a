"""Convolutions. Every one of them, transposed ones too, becomes the `Conv` primitive."""

from collections.abc import Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import swish
from graphkiln.frontends.onnx.operators.sliding import (
    AutoPad,
    explicit_pads,
    image_of,
    per_axis,
    slide,
    span_of,
    split_padding,
)
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Shape, Size, ceil_div, product
from graphkiln.ir.types import INT8, INT32, UINT8, show
from graphkiln.ops import Builder, Conv
from graphkiln.ops.rules import expect, expect_same_dtype
from graphkiln.ops.views import replaced


def per_channel(b: Builder, values: Value, x: Value, name: str, axis: int = 1) -> Value:
    """A vector with an element for each channel of `x`, shaped to broadcast against `x`."""
    channels = x.shape[b.axis(axis, x.rank)]
    values = b.conform(values, [channels], f"{name} is {values.type}, but there are {channels} channels")
    return b.reshape(values, replaced([1] * x.rank, axis, channels))


def _add_bias(b: Builder, x: Value, bias: Value | None) -> Value:
    return x if bias is None else b.add(x, per_channel(b, b.widen(bias), x, "the bias"))


def window_of(b: Builder, x: Value, weights: Value, kernel_shape: Ints | None, group: int) -> Shape:
    """The size of the kernel, once it is checked that the weights divide into groups."""
    expect(weights.rank == len(image_of(x)) + 2, f"the weights {weights.type} do not suit the input {x.type}")
    expect(group >= 1, f"'group' is {group}, but must be at least 1")
    b.require(equal(weights.shape[0] % group, 0), f"{group} groups cannot share the weights {weights.type}")
    if kernel_shape is not None:
        stated = (*weights.shape[:2], *per_axis(x, "kernel_shape", kernel_shape, 1))
        b.conform(
            weights, stated, f"'kernel_shape' is {show(kernel_shape)}, but the weights are {weights.type}"
        )
        return kernel_shape
    for taps in weights.shape[2:]:
        b.require(less_equal(1, taps), f"the kernel of the weights {weights.type} is empty")
    return weights.shape[2:]


def with_channels(b: Builder, x: Value, channels: Size, weights: Value, group: int) -> Value:
    complaint = (
        f"the weights {weights.type} in {group} groups take {channels} channels, but the input is {x.type}"
    )
    return b.conform(x, replaced(x.shape, 1, channels), complaint)


@operator("Conv")
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    expect_same_dtype(*(operand.type for operand in (x, weights, bias) if operand))
    window = window_of(b, x, weights, kernel_shape, group)
    x = with_channels(b, x, weights.shape[1] * group, weights, group)
    sliding = slide(b, x, window, auto_pad, pads, strides, dilations)
    op = Conv(sliding.positions, sliding.before, sliding.strides, sliding.dilations, group)
    return b.cast(_add_bias(b, b.emit(op, b.widen(x), b.widen(weights)), bias), x.dtype)


@operator("ConvInteger", since=10)
def conv_integer(
    b: Builder,
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """The zero points are subtracted first, so that the padding stands for the input's."""
    return conv(
        b,
        _less_zero_point(b, x, x_zero_point, axis=1),
        _less_zero_point(b, weights, w_zero_point, axis=0),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


def _less_zero_point(b: Builder, x: Value, zero_point: Value | None, axis: int) -> Value:
    expect(x.dtype in (INT8, UINT8), f"the operands must be int8 or uint8, but one is {x.type}")
    wide = b.cast(x, INT32)
    if zero_point is None:
        return wide
    expect_same_dtype(x.type, zero_point.type)
    expect(zero_point.rank <= 1, f"a zero point must be a scalar or a vector, but is {zero_point.type}")
    spread = b.broadcast(b.cast(zero_point, INT32), [x.shape[b.axis(axis, x.rank)]])
    return b.sub(wide, per_channel(b, spread, x, "the zero point", axis))


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    if x.rank != 3 or weights.rank != 3:
        raise ModelError(f"the input {x.type} and the weights {weights.type} must each have three axes")
    expect_same_dtype(*(operand.type for operand in (x, weights, bias, past_state) if operand))
    expect(dilation >= 1, f"'dilation' is {dilation}, but must be at least 1")
    weights = b.conform(weights, (x.shape[1], 1, *window_of(b, x, weights, None, 1)))
    batch, channels, length = x.shape
    history = span_of(weights.shape[2], dilation) - 1
    if past_state is None:
        samples = b.pad(x, (0, 0, history), (batch, channels, history + length))
    else:
        samples = b.concat([b.conform(past_state, (batch, channels, history)), x], 2)
    op = Conv((length,), (0,), (1,), (dilation,), max(b.static(channels), 1))
    result = _add_bias(b, b.emit(op, b.widen(samples), b.widen(weights)), bias)
    result = result if activation == "none" else swish(b, result)
    return b.cast(result, x.dtype), b.narrow(samples, 2, length, history)


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    expect_same_dtype(*(operand.type for operand in (x, weights, bias) if operand))
    window = window_of(b, x, weights, kernel_shape, group)
    x = with_channels(b, x, weights.shape[0], weights, group)
    strides, dilations = per_axis(x, "strides", strides, 1), per_axis(x, "dilations", dilations, 1)
    extra = per_axis(x, "output_padding", output_padding, 0)
    before, after = explicit_pads(x, auto_pad, pads)
    if output_shape is not None and len(output_shape) == x.rank:
        output_shape = output_shape[2:]  # Some exporters list the batch and the channels too.
    starts, image = [], []
    for axis, (length, stride) in enumerate(zip(image_of(x), strides)):
        whole = (length - 1) * stride + span_of(window[axis], dilations[axis]) + extra[axis]
        if output_shape is None and not auto_pad.startswith("SAME"):
            start: Size = before[axis]
            wanted = whole - before[axis] - after[axis]
        else:
            wanted = (
                length * stride
                if output_shape is None
                else per_axis(x, "output_shape", output_shape, 0)[axis]
            )
            start, _ = split_padding(whole - wanted, auto_pad)
        b.require(less_equal(1, wanted), f"the input {x.type} leaves no pixel in the output")
        starts.append(start)
        image.append(b.named(wanted))
    ends = [start + length for start, length in zip(starts, image)]
    result = _upsample(b, b.widen(x), b.widen(weights), bias, strides, dilations, group, ends)
    return b.cast(b.slice(result, (0, 0, *starts), (*result.shape[:2], *image)), x.dtype)


def _upsample(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Ints,
    dilations: Ints,
    group: int,
    least: Sequence[Size],
) -> Value:
    """A transposed convolution that cuts nothing off, and whose image has at least the size `least`.

    The pixels `q * stride + phase` of one phase are an ordinary convolution of `x` with the taps `phase`,
    `phase + stride` and so on. So one convolution makes a map for each phase, and a view interleaves them.
    """
    rank, maps = len(strides), weights.shape[1]
    # Along an axis with a single phase the convolution can dilate. Elsewhere the kernel gets zeros.
    kept = tuple(dilation if stride == 1 else 1 for stride, dilation in zip(strides, dilations))
    kernels = _phase_kernels(b, weights, strides, [d // k for d, k in zip(dilations, kept)], group)
    positions = tuple(b.named(ceil_div(length, stride)) for length, stride in zip(least, strides))
    before = tuple(span_of(taps, dilation) - 1 for taps, dilation in zip(kernels.shape[2:], kept))
    phases = b.emit(Conv(positions, before, (1,) * rank, kept, group), x, kernels)
    if bias is not None:
        bias = b.conform(bias, [group * maps], f"the bias is {bias.type}, but there are {group * maps} maps")
        repeated = b.broadcast(b.reshape(bias, (group, 1, maps)), (group, product(strides), maps))
        phases = _add_bias(b, phases, b.reshape(repeated, [phases.shape[1]]))
    phases = b.reshape(phases, (x.shape[0], group, *strides, maps, *positions))
    pairs = (axis for spatial in range(rank) for axis in (rank + 3 + spatial, 2 + spatial))
    image = (count * stride for count, stride in zip(positions, strides))
    return b.reshape(b.transpose(phases, (0, 1, rank + 2, *pairs)), (x.shape[0], group * maps, *image))


def _phase_kernels(b: Builder, weights: Value, strides: Ints, dilations: Sequence[int], group: int) -> Value:
    """Rearrange `[C, maps, *window]` into `[group * phases * maps, C / group, *taps]`."""
    channels, maps, *window = weights.shape
    kernels = b.reshape(weights, (group, channels // group, maps, *window))
    for spatial, (length, stride, dilation) in enumerate(zip(window, strides, dilations)):
        axis, taps = 3 + 2 * spatial, ceil_div(span_of(length, dilation), stride)
        shape = kernels.shape
        kernels = _extended(b, b.unsqueeze(kernels, axis + 1), axis + 1, dilation)
        kernels = _extended(
            b, b.reshape(kernels, replaced(shape, axis, length * dilation)), axis, taps * stride
        )
        kernels = b.narrow(b.reshape(kernels, replaced(shape, axis, taps, stride)), axis, taps - 1, taps, -1)
    tap_axes, phase_axes = range(3, kernels.rank, 2), range(4, kernels.rank, 2)
    shape = (group * product(strides) * maps, channels // group, *kernels.shape[3::2])
    return b.reshape(b.transpose(kernels, (0, *phase_axes, 2, 1, *tap_axes)), shape)


def _extended(b: Builder, x: Value, axis: int, length: Size) -> Value:
    return b.pad(x, [0] * x.rank, replaced(x.shape, axis, length))
