"""What ONNX Runtime's default optimisation makes of convolutions and pools: the same, on blocks of channels.

Each operator unblocks its inputs, applies the standard one, and blocks the result. Within a network those
steps cancel, and constant weights are turned back as they are imported.
"""

from functools import partial
from typing import Literal

from graphkiln.frontends.onnx.channel_blocks import NCHWC
from graphkiln.frontends.onnx.operators import pooling
from graphkiln.frontends.onnx.operators.blocking import blocked, unblocked
from graphkiln.frontends.onnx.operators.expectations import expect_rank
from graphkiln.frontends.onnx.operators.fused import fused_conv
from graphkiln.frontends.onnx.operators.resize import resize
from graphkiln.frontends.onnx.operators.sliding import AutoPad, slide_pool
from graphkiln.frontends.onnx.registry import Floats, Ints, Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT32, extremes, show
from graphkiln.ops import Builder
from graphkiln.ops.builder import Operand
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

nchwc = partial(operator, domain=NCHWC)


def _with_static_channels(b: Builder, x: Value) -> tuple[Value, int]:
    expect_rank("X", x, 4)
    expect(x.dtype == FLOAT32, f"only float32 is kept in blocks, but the input is {x.type}")
    channels = b.static(x.shape[1])
    return b.conform(x, replaced(x.shape, 1, channels)), channels


def _image(b: Builder, x: Value, block: int) -> Value:
    x, channels = _with_static_channels(b, x)
    expect(channels % block == 0, f"the channels of {x.type} do not make blocks of {block}")
    return unblocked(b, x, block)


@nchwc("ReorderInput")
def reorder_input(b: Builder, x: Value, *, channels_last: bool = False, node: Node) -> Value:
    expect_rank("X", x, 4)
    x, channels = _with_static_channels(b, b.move_axis(x, 3, 1) if channels_last else x)
    block = node.channel_block()
    return blocked(b, b.pad(x, [0] * 4, replaced(x.shape, 1, channels + -channels % block)), block)


@nchwc("ReorderOutput")
def reorder_output(b: Builder, x: Value, *, channels: int, channels_last: bool = False, node: Node) -> Value:
    image = _image(b, x, block := node.channel_block())
    expect(
        channels > 0 and image.shape[1] == channels + -channels % block,
        f"{x.type} does not hold {channels} channels in blocks of {block}",
    )
    kept = b.narrow(image, 1, 0, channels)
    return b.move_axis(kept, 1, 3) if channels_last else kept


@nchwc("Conv")
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    """With fewer channels than a block, as in a network's first layer, the input is not blocked."""
    expect_rank("W", weights, 4)
    block = node.channel_block()
    maps, depth, *window = shape = [b.static(size) for size in weights.shape]
    is_depthwise, inner = (depth, maps) == (1, group), block if depth >= block else 1
    expect(
        group >= 1 and maps % (block if is_depthwise else block * group) == 0 and depth % inner == 0,
        f"the weights {weights.type} in {group} groups do not make blocks of {block}",
    )
    held = b.reshape(weights, (maps // block, depth // inner, *window, inner, block))
    result = fused_conv(
        b,
        _image(b, x, block) if is_depthwise or depth >= block else x,
        b.reshape(b.transpose(held, (0, 5, 1, 4, 2, 3)), shape),
        bias,
        residual and _image(b, residual, block),
        activation=activation,
        activation_params=activation_params,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return blocked(b, result, block)


@nchwc("MaxPool")
def max_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    """`storage_order` is for the indices, which this pool does not give."""
    image = _image(b, x, block := node.channel_block())
    sliding = slide_pool(b, image, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return blocked(b, pooling.pooled(b, "max", image, sliding, extremes(x.dtype)[0]), block)


@nchwc("AveragePool")
def average_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    """Unlike the standard pool, this counts as padding even what a window overhangs with `ceil_mode`."""
    image = _image(b, x, block := node.channel_block())
    sliding = slide_pool(b, image, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts: Operand = product(kernel_shape)
    if not count_include_pad:
        counts = pooling.pooled(b, "add", b.full((1, 1, *image.shape[2:]), 1, x.dtype), sliding, 0)
    return blocked(b, b.div(pooling.pooled(b, "add", image, sliding, 0), counts), block)


@nchwc("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value, *, node: Node) -> Value:
    block = node.channel_block()
    return blocked(b, pooling.global_max_pool(b, _image(b, x, block)), block)


@nchwc("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value, *, node: Node) -> Value:
    block = node.channel_block()
    return blocked(b, pooling.global_average_pool(b, _image(b, x, block)), block)


@nchwc("Upsample")
def upsample(
    b: Builder,
    x: Value,
    *,
    scales: Ints,
    coordinate_transformation_mode: Literal["asymmetric", "align_corners", "half_pixel"] = "asymmetric",
    mode: Literal["nearest", "linear"] = "nearest",
    node: Node,
) -> Value:
    expect(
        len(scales) == 4 and scales[:2] == (1, 1) and min(scales) >= 1,
        f"'scales' is {show(scales)}, but must be 1, 1 and two positive numbers",
    )
    expect(
        mode == "linear" or coordinate_transformation_mode == "asymmetric",
        f"the mode 'nearest' cannot be combined with {coordinate_transformation_mode!r}",
    )
    block = node.channel_block()
    larger = resize(
        b,
        _image(b, x, block),
        scales=b.constant(scales, FLOAT32),
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=mode,
        nearest_mode="floor",
    )
    return blocked(b, larger, block)
