"""Operators that rescale a tensor by statistics of its own elements."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.convolution import per_channel
from graphkiln.frontends.onnx.operators.reductions import lp_norm, position_of
from graphkiln.frontends.onnx.operators.shapes import distinct_axes
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.frontends.onnx.source import dtype_of
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT32, FLOAT64, DType
from graphkiln.ops import Builder, LogSoftmax, Normalize, Softmax, Windows
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

# ---------------------------------------------------------------- softmax and its kin


def softmax(b: Builder, x: Value, axes: Ints) -> Value:
    return b.emit(Softmax(axes), x)


def log_softmax(b: Builder, x: Value, axes: Ints) -> Value:
    return b.emit(LogSoftmax(axes), x)


def _hardmax(b: Builder, x: Value, axes: Ints) -> Value:
    spanned = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    labels = b.reshape(b.iota(product(spanned)), spanned)
    return b.eq(labels, position_of(b, "max", x, labels, axes))


def _register(name: str, function: Callable[[Builder, Value, Ints], Value]) -> None:
    @operator(name)
    def over_last_axes(b: Builder, x: Value, *, axis: int = 1) -> Value:
        return b.cast(function(b, wide_float(b, x), axes_from(b, x, axis)), x.dtype)

    @operator(name, since=13)
    def over_one_axis(b: Builder, x: Value, *, axis: int = -1) -> Value:
        return b.cast(function(b, wide_float(b, x), (b.axis(axis, x.rank),)), x.dtype)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", _hardmax)

# ---------------------------------------------------------------- mean and variance


def axes_from(b: Builder, x: Value, axis: int) -> Ints:
    return tuple(range(b.axis(axis, x.rank), x.rank))


StashType: TypeAlias = Literal[0, 1, 10, 11, 16]
"""ONNX's number for a float type, or 0 to leave the choice open."""


def stash_dtype(stash_type: StashType) -> DType:
    return dtype_of(stash_type) if stash_type else FLOAT32


def stashed(b: Builder, x: Value, stash_type: StashType) -> Value:
    """`x` in the type of its statistics, which is never narrower than float32 or than `x`."""
    wide = wide_float(b, x)
    return b.cast(wide, FLOAT64) if stash_dtype(stash_type) == FLOAT64 else wide


def scale_and_shift(b: Builder, x: Value, scale: Value, bias: Value | None = None) -> Value:
    """`x * scale + bias`, in the type and the shape of `x`."""
    x = b.mul(x, b.broadcast(b.cast(scale, x.dtype), x.shape))
    return x if bias is None else b.add(x, b.broadcast(b.cast(bias, x.dtype), x.shape))


def _moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance. The variance takes a second pass, so that a large mean does not swamp it."""
    mean = b.mean(x, axes)
    centered = b.sub(x, mean)
    return mean, b.mean(b.mul(centered, centered), axes)


@operator("LayerNormalization")  # Optimised files have it in opsets before 17, which made it standard.
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> tuple[Value, Value, Value]:
    wide, op = stashed(b, x, stash_type), Normalize(axes_from(b, x, axis), epsilon)
    result = b.cast(scale_and_shift(b, b.emit(op, wide), scale, bias), x.dtype)
    _, factor = op.inverse_deviation(b, wide)
    dtype = stash_dtype(stash_type)
    return result, b.cast(b.mean(wide, op.axes), dtype), b.cast(factor, dtype)


@operator("RMSNormalization", since=23)
def rms_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Value:
    normal = b.emit(Normalize(axes_from(b, x, axis), epsilon, centered=False), stashed(b, x, stash_type))
    return b.cast(scale_and_shift(b, normal, scale), scale.dtype)


def _per_channel_affine(b: Builder, x: Value, scale: Value, bias: Value) -> Value:
    return scale_and_shift(b, x, per_channel(b, scale, x, "the scale"), per_channel(b, bias, x, "the bias"))


@operator("InstanceNormalization")
def instance_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    normal = b.emit(Normalize(axes_from(b, x, 2), epsilon), wide_float(b, x))
    return b.cast(_per_channel_affine(b, normal, scale, bias), x.dtype)


@operator("GroupNormalization", since=18)
def group_normalization_18(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Until opset 21, the scale and the bias have an element for each group."""
    result = instance_normalization(b, _grouped(b, x, num_groups), scale, bias, epsilon=epsilon)
    return b.reshape(result, x.shape)


@operator("GroupNormalization", since=21)
def group_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Value:
    grouped = _grouped(b, stashed(b, x, stash_type), num_groups)
    normal = b.reshape(b.emit(Normalize(axes_from(b, grouped, 2), epsilon), grouped), x.shape)
    return b.cast(_per_channel_affine(b, normal, scale, bias), x.dtype)


def _grouped(b: Builder, x: Value, groups: int) -> Value:
    """`[N, groups, C / groups, *image]`."""
    expect(groups >= 1, f"there must be at least one group, not {groups}")
    channels = x.shape[b.axis(1, x.rank)]
    b.require(equal(channels % groups, 0), f"{groups} groups cannot share the channels of {x.type}")
    return b.reshape(x, replaced(x.shape, 1, groups, channels // groups))


@operator("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    input_mean: Value,
    input_var: Value,
    *,
    epsilon: float = 1e-5,
    is_test: bool = False,  # Before opset 7.
    momentum: float = 0.9,
    spatial: bool = True,  # Before opset 9. Without it, each pixel of each channel has its own statistics.
    training_mode: bool = False,
    node: Node,
) -> Sequence[Value]:
    if node.opset < 14:
        training_mode = not is_test and any(node.outputs[1:])
    expect(training_mode or not any(node.outputs[1:]), "only training gives more than one output")
    wide = wide_float(b, b.unsqueeze(x, 1) if x.rank == 1 else x)

    def spread(given: Value, name: str) -> Value:
        given = b.cast(given, wide.dtype)
        return (
            per_channel(b, given, wide, name) if spatial else b.unsqueeze(b.conform(given, wide.shape[1:]), 0)
        )

    mean, variance = stored = spread(input_mean, "the mean"), spread(input_var, "the variance")
    statistics: list[Value] = []
    if training_mode:
        mean, variance = seen = _moments(b, wide, [0, *range(2, wide.rank)] if spatial else [0])
        running = [b.add(b.mul(old, momentum), b.mul(new, 1 - momentum)) for old, new in zip(stored, seen)]
        statistics = [b.cast(b.reshape(s, input_mean.shape), input_mean.dtype) for s in (*running, *seen)]
    factor = b.div(spread(scale, "the scale"), b.map("sqrt", b.add(variance, epsilon)))
    shift = spread(bias, "the bias")
    if training_mode:
        wide = b.sub(wide, mean)
    else:  # The factor and the shift fold to constants, and those into the convolution before.
        shift = b.sub(shift, b.mul(mean, factor))
    return b.reshape(b.cast(scale_and_shift(b, wide, factor, shift), x.dtype), x.shape), *statistics


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    b: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    wide = wide_float(b, x)
    mean, variance = _moments(b, wide, distinct_axes(b, axes or range(x.rank), x.rank))
    return b.cast(b.div(b.sub(wide, mean), b.add(b.map("sqrt", variance), epsilon)), x.dtype)


# ---------------------------------------------------------------- others


@operator("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    wide = wide_float(b, x)
    norm = lp_norm(b, wide, [axis], p)
    return b.cast(b.select(b.eq(norm, 0), 0, b.div(wide, norm)), x.dtype)


@operator("LRN")
def lrn(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    expect(size >= 1, f"'size' is {size}, but must be at least 1")
    wide, channels = wide_float(b, x), x.shape[b.axis(1, x.rank)]
    before, shape = replaced([0] * x.rank, 1, (size - 1) // 2), replaced(x.shape, 1, channels + size - 1)
    squares = b.move_axis(b.pad(b.mul(wide, wide), before, shape), 1, -1)
    nearby = b.move_axis(b.emit(Windows((channels,), (size,), (1,), (1,)), squares), -2, 1)
    energy = b.squeeze(b.reduce("add", nearby, [-1]), -1)
    return b.cast(b.mul(wide, b.map("pow", b.add(b.mul(energy, alpha / size), bias), -beta)), x.dtype)
