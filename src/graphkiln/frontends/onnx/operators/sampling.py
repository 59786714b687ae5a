"""Operators that sample images at points, or within regions, that come from data."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.convolution import conv, window_of, with_channels
from graphkiln.frontends.onnx.operators.interpolation import (
    Taps,
    as_float,
    cubic,
    sample,
    saturated,
    triangle,
    within,
)
from graphkiln.frontends.onnx.operators.sliding import Sliding, image_of, per_axis, slide
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, maximum, product, total
from graphkiln.ir.types import INT64, show
from graphkiln.ops import Builder, Scatter, Trip
from graphkiln.ops.rules import expect, expect_same_dtype

MAX_SAMPLES = 1 << 16
"""A bin of a region that needs more samples than this along one axis is an error."""

GridMode: TypeAlias = Literal["nearest", "linear", "cubic", "bilinear", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]


# ---------------------------------------------------------------- grids


@operator("GridSample", since=16)
@operator("GridSample", domain="com.microsoft")
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: GridMode = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    image = image_of(x)
    complaint = f"the grid {grid.type} does not suit the input {x.type}"
    expect(grid.rank == x.rank, complaint)
    grid = b.conform(wide_float(b, grid), (x.shape[0], *grid.shape[1:-1], len(image)), complaint)
    taps = []
    for axis, length in enumerate(image):
        # The grid lists the last axis first, and runs from -1 to 1.
        shifted = b.add(b.move_axis(b.narrow(grid, -1, len(image) - 1 - axis, 1), -1, 1), 1)
        doubled = b.mul(shifted, length - 1) if align_corners else b.sub(b.mul(shifted, length), 1)
        taps.append(_grid_taps(b, b.mul(doubled, 0.5), length, mode, padding_mode, align_corners))
    return saturated(b, sample(b, as_float(b, x), taps), x.dtype)


def _grid_taps(
    b: Builder, points: Value, length: Size, mode: GridMode, padding: Padding, align_corners: bool
) -> Taps:
    if padding == "border":
        points = b.clamp(points, -2, length + 1)  # No further tap differs, and infinity has no fraction.
    if mode == "nearest":
        taps = Taps.at(b, b.map("round", points))
    else:
        taps = Taps.around(b, points, cubic, 2) if "cubic" in mode else Taps.around(b, points, triangle, 1)
    if padding != "reflection":
        return taps.inside(b, length) if padding == "zeros" else taps
    margin, period = (0.0, 2 * length - 2) if align_corners else (0.5, 2 * length)
    from_mirror = b.add(taps.positions, margin)
    nearest_image = b.mul(b.map("round", b.div(from_mirror, period)), period)
    return Taps(b.sub(b.map("abs", b.sub(from_mirror, nearest_image)), margin), taps.weights)


@operator("AffineGrid", since=20)
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: bool = False) -> Value:
    image = [b.named(length) for length in b.sizes(size, 0, MAX_AXIS_LENGTH)[2:]]
    rank = len(image)
    complaint = f"{theta.type} does not hold affine maps for images of the size {show(image)}"
    expect(rank > 0 and theta.rank == 3, complaint)
    maps = b.conform(wide_float(b, theta), (theta.shape[0], rank, rank + 1), complaint)

    def column(n: int) -> Value:
        return b.reshape(b.narrow(maps, 2, n, 1), (maps.shape[0], *[1] * rank, rank))

    grid = column(rank)
    for axis, length in enumerate(image):
        doubled = b.cast(b.mul(b.iota(length, 1 + axis, rank + 2), 2), maps.dtype)
        spread = b.div(doubled, maximum(length - 1, 1)) if align_corners else b.div(b.add(doubled, 1), length)
        grid = b.add(grid, b.mul(column(rank - 1 - axis), b.sub(spread, 1)))
    return b.cast(grid, theta.dtype)


# ---------------------------------------------------------------- regions


def _region_columns(b: Builder, x: Value, rois: Value, count: int) -> list[Value]:
    """Each has the shape `[R, 1, 1, 1]`."""
    complaint = f"the input {x.type} must have four axes, and the regions {rois.type} {count} columns"
    expect(x.rank == 4 and rois.rank == 2, complaint)
    rois = b.conform(wide_float(b, rois), (rois.shape[0], count), complaint)
    return [b.unsqueeze(b.narrow(rois, 1, column, 1), 2, 3) for column in range(count)]


def _region_by_region(b: Builder, columns: Sequence[Value], pool: Callable[..., Value]) -> Value:
    """`pool` gets a builder and one region's columns, so that it takes only the samples that this needs."""

    def trip(b: Builder, number: Size, _: Sequence[Value]) -> Trip:
        return Trip([], [b.squeeze(pool(b, *(b.narrow(column, 0, number, 1) for column in columns)), 0)])

    return b.loop(trip, [], columns[0].shape[0])[1][0]


def _steps_up_to(b: Builder, counts: Value) -> Value:
    """0, 1, 2 and so on along a new first axis, which is long enough for the largest of `counts`."""
    most = b.max(b.reduce("max", b.cast(b.min(counts, MAX_AXIS_LENGTH), INT64), range(counts.rank)), 1)
    return b.cast(b.iota(b.sizes(most, 1, MAX_SAMPLES)[0], 0, 5), counts.dtype)


@operator("RoiAlign", since=10)
def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Value:
    """The mode "max" takes the largest weighted tap, as ONNX's own tests do, and not the largest sample."""
    expect(min(output_height, output_width) > 0, "'output_height' and 'output_width' must be positive")
    expect(0 <= sampling_ratio <= MAX_SAMPLES, f"'sampling_ratio' must lie between 0 and {MAX_SAMPLES}")
    left, top, right, bottom = (b.mul(end, spatial_scale) for end in _region_columns(b, x, rois, 4))
    batch = b.reshape(b.conform(b.index(batch_indices), left.shape[:1]), left.shape)
    aligned = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    images, columns = wide_float(b, x), (batch, left, top, right, bottom)

    def pool(b: Builder, batch: Value, left: Value, top: Value, right: Value, bottom: Value) -> Value:
        taps = []
        for axis, bins, start, end in ((2, output_height, top, bottom), (3, output_width, left, right)):
            start, end = (b.sub(start, 0.5), b.sub(end, 0.5)) if aligned else (start, end)
            width = b.div(b.sub(end, start) if aligned else b.max(b.sub(end, start), 1), bins)
            counts = b.scalar(sampling_ratio, width.dtype) if sampling_ratio else b.map("ceil", width)
            steps = _steps_up_to(b, counts)
            corners = b.add(start, b.mul(b.cast(b.iota(bins, axis, 4), width.dtype), width))
            # Spare steps repeat the last sample, which leaves a maximum unchanged.
            points = b.add(corners, b.div(b.mul(b.add(b.min(steps, b.sub(counts, 1)), 0.5), width), counts))
            near = Taps.around(b, b.clamp(points, 0, x.shape[axis] - 1), triangle, 1)
            if mode == "avg":
                near = Taps(near.positions, b.div(near.weights, counts))
            is_used = b.lt(steps if mode == "avg" else 0, counts)
            near = near.where(b, b.map("and", is_used, within(b, points, -1, x.shape[axis])))
            merged = (2 * points.shape[0], *points.shape[1:])
            taps.append(Taps(b.reshape(near.positions, merged), b.reshape(near.weights, merged)))
        return sample(b, images, taps, batch, "add" if mode == "avg" else "max")

    return b.cast(pool(b, *columns) if sampling_ratio else _region_by_region(b, columns, pool), x.dtype)


@operator("CropAndResize", domain="com.microsoft")
def crop_and_resize(
    b: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Value:
    """A region's corners are shares of the image, and its outermost samples lie exactly on them."""
    top, left, bottom, right = _region_columns(b, x, rois, 4)
    batch = b.reshape(b.conform(b.index(batch_indices), top.shape[:1]), top.shape)
    counts = b.sizes(
        b.conform(crop_size, [2], f"'crop_size' is {crop_size.type}, not two numbers"), 1, MAX_AXIS_LENGTH
    )
    taps, inside = [], []
    for axis, count, start, end in zip((2, 3), map(b.named, counts), (top, left), (bottom, right)):
        last, steps = x.shape[axis] - 1, b.iota(count, axis, 4)
        stride = b.div(b.mul(b.sub(end, start), last), maximum(count - 1, 1))
        points = b.add(b.mul(start, last), b.mul(b.cast(steps, stride.dtype), stride))
        middle = b.mul(b.mul(b.add(start, end), 0.5), last)
        points = b.select(b.eq(steps, count - 1), b.select(b.eq(steps, 0), middle, b.mul(end, last)), points)
        inside.append(within(b, points, 0, last))
        if mode == "nearest":
            taps.append(Taps.at(b, _round_away(b, points)))
        else:
            taps.append(Taps.around(b, points, triangle, 1))
    crops = sample(b, wide_float(b, x), taps, batch)
    return b.cast(b.select(b.map("and", *inside), crops, extrapolation_value), x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    b: Builder, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Value:
    batch, *corners = _region_columns(b, x, rois, 5)
    left, top, right, bottom = (_round_away(b, b.mul(end, spatial_scale)) for end in corners)
    rows, columns = per_axis(x, "pooled_shape", pooled_shape, 1)
    images = wide_float(b, x)

    def pool(b: Builder, batch: Value, left: Value, top: Value, right: Value, bottom: Value) -> Value:
        taps = []
        for axis, bins, start, end in ((2, rows, top, bottom), (3, columns, left, right)):
            width = b.div(b.max(b.add(b.sub(end, start), 1), 1), bins)
            steps = b.cast(b.iota(bins, axis, 4), width.dtype)
            first = b.clamp(b.add(start, b.map("floor", b.mul(steps, width))), 0, x.shape[axis])
            stop = b.clamp(b.add(start, b.map("ceil", b.mul(b.add(steps, 1), width))), 0, x.shape[axis])
            positions = b.min(b.add(first, _steps_up_to(b, b.sub(stop, first))), b.sub(stop, 1))
            taps.append(Taps(positions, b.full(positions.shape, b.lt(first, stop), width.dtype)))
        return sample(b, images, taps, b.cast(batch, INT64), "max")

    return b.cast(_region_by_region(b, (batch, left, top, right, bottom), pool), x.dtype)


def _round_away(b: Builder, x: Value) -> Value:
    return b.select(b.lt(x, 0), b.map("ceil", b.sub(x, 0.5)), b.map("floor", b.add(x, 0.5)))


# ---------------------------------------------------------------- windows


def _tap_positions(b: Builder, sliding: Sliding, axis: int) -> Value:
    """Where on one axis of the padded image each tap lies. It broadcasts to `[*window, *positions]`."""
    rank = len(sliding.window)
    starts = b.mul(b.iota(sliding.positions[axis], rank + axis, 2 * rank), sliding.strides[axis])
    return b.add(starts, b.mul(b.iota(sliding.window[axis], axis, 2 * rank), sliding.dilations[axis]))


@operator("DeformConv", since=19)
def deform_conv(
    b: Builder,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Each tap of each channel is sampled into a channel of its own, and a pointwise convolution follows."""
    expect_same_dtype(*(operand.type for operand in (x, weights, offset, bias, mask) if operand))
    window = window_of(b, x, weights, kernel_shape, group)
    x = with_channels(b, x, weights.shape[1] * group, weights, group)
    sliding = slide(b, x, window, "NOTSET", pads, strides, dilations)
    (batch, channels, *image), rank, count = x.shape, len(window), product(window)
    complaint = f"{offset_group} groups of offsets cannot share the channels of {x.type}"
    expect(offset_group >= 1, complaint)
    b.require(equal(channels % offset_group, 0), complaint)
    grouped = (batch * offset_group, 1, *window, *sliding.positions)
    offset = b.conform(wide_float(b, offset), (batch, offset_group * count * rank, *sliding.positions))
    taps = []
    for axis, length in enumerate(image):
        regular = b.cast(b.sub(_tap_positions(b, sliding, axis), sliding.before[axis]), offset.dtype)
        points = b.add(regular, b.reshape(b.narrow(offset, 1, axis, offset_group * count, rank), grouped))
        taps.append(Taps.around(b, points, triangle, 1).inside(b, length))
    patches = sample(b, b.reshape(b.widen(x), (grouped[0], channels // offset_group, *image)), taps)
    if mask is not None:
        mask = b.conform(b.widen(mask), (batch, offset_group * count, *sliding.positions))
        patches = b.mul(patches, b.reshape(mask, grouped))
    # The channels of one tap stay side by side, since they are sampled together.
    patches = b.move_axis(
        b.reshape(patches, (batch, group, weights.shape[1], count, *sliding.positions)), 2, 3
    )
    patches = b.reshape(patches, (batch, channels * count, *sliding.positions))
    pointwise = b.move_axis(b.widen(weights), 1, -1)
    pointwise = b.reshape(pointwise, (weights.shape[0], weights.shape[1] * count, *[1] * rank))
    return b.cast(conv(b, patches, pointwise, bias and b.widen(bias), group=group), x.dtype)


@operator("Col2Im", since=18)
def col2im(
    b: Builder,
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    image, window = b.sizes(image_shape, 0, MAX_AXIS_LENGTH), b.sizes(block_shape, 1, MAX_AXIS_LENGTH)
    complaint = f"{columns.type} does not hold the blocks {show(window)} of an image {show(image)}"
    expect(columns.rank == 3 and len(image) == len(window), complaint)
    for taps in window:
        b.require(less_equal(1, taps), complaint)
    outer = columns.shape[0], b.named(columns.shape[1] // product(window))
    zeros = b.full((*outer, *map(b.named, image)), 0, b.widen(columns).dtype)
    sliding = slide(b, zeros, window, "NOTSET", pads, strides, dilations)
    expected = (outer[0], outer[1] * product(window), product(sliding.positions))
    blocks = b.reshape(
        b.conform(b.widen(columns), expected, complaint), (*outer, *window, *sliding.positions)
    )
    indices = [b.broadcast(_tap_positions(b, sliding, axis), blocks.shape) for axis in range(len(image))]
    padded = [total(sides) for sides in zip(sliding.before, image, sliding.after)]
    scatter = Scatter((0, 1, *[None] * len(image)), "add")
    summed = b.emit(scatter, b.full((*outer, *padded), 0, zeros.dtype), blocks, *indices)
    return b.cast(b.slice(summed, (0, 0, *sliding.before), zeros.shape), columns.dtype)
