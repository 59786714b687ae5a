"""Pools. Each is a reduction over a view of the windows, so no window is ever copied."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.operators.reductions import lp_norm, position_of
from graphkiln.frontends.onnx.operators.sliding import (
    AutoPad,
    Sliding,
    explicit_pads,
    image_of,
    per_axis,
    slide_pool,
    span_of,
)
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, maximum, minimum, product, typical
from graphkiln.ir.types import FLOAT32, INT32, extremes
from graphkiln.ops import Builder, Cumulative, Scatter, Windows
from graphkiln.ops.reductions import Combiner
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

SEPARABLE_OVERLAP = 16
"""In windows for each pixel."""


def _padded_image(x: Value, sliding: Sliding) -> Shape:
    return tuple(
        before + length + after for before, length, after in zip(sliding.before, image_of(x), sliding.after)
    )


def _windows(b: Builder, x: Value, sliding: Sliding, fill: float) -> tuple[Value, range]:
    """`[N, C, *positions, *window]`, and the axes of the window."""
    image = _padded_image(x, sliding)
    if sliding.overhangs:
        parts = zip(
            image, sliding.positions, sliding.strides, map(span_of, sliding.window, sliding.dilations)
        )
        image = tuple(maximum(length, (count - 1) * stride + span) for length, count, stride, span in parts)
    padded = b.pad(x, (0, 0, *sliding.before), x.shape[:2] + image, fill)
    windows = b.emit(Windows(sliding.positions, sliding.window, sliding.strides, sliding.dilations), padded)
    return windows, range(x.rank, windows.rank)


def pooled(b: Builder, combine: Combiner, x: Value, sliding: Sliding, fill: float) -> Value:
    """Large windows that overlap much are taken one axis at a time."""
    overlap = math.prod(
        typical(taps) / typical(stride) for taps, stride in zip(sliding.window, sliding.strides)
    )
    if len(sliding.window) == 1 or overlap < SEPARABLE_OVERLAP:
        windows, axes = _windows(b, x, sliding, fill)
        return b.squeeze(b.reduce(combine, windows, axes), *axes)
    for axis in range(len(sliding.window)):
        ones, zeros = (1,) * len(sliding.window), (0,) * len(sliding.window)
        along = replace(
            sliding,
            window=replaced(ones, axis, sliding.window[axis]),
            strides=replaced(ones, axis, sliding.strides[axis]),
            before=replaced(zeros, axis, sliding.before[axis]),
            after=replaced(zeros, axis, sliding.after[axis]),
            positions=replaced(image_of(x), axis, sliding.positions[axis]),
        )
        windows, axes = _windows(b, x, along, fill)
        x = b.squeeze(b.reduce(combine, windows, axes), *axes)
    return x


@operator("MaxPool")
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
) -> tuple[Value, Value | None]:
    sliding = slide_pool(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if not node.wants(1):
        return pooled(b, "max", x, sliding, extremes(x.dtype)[0]), None
    windows, axes = _windows(b, x, sliding, extremes(x.dtype)[0])
    peaks = b.squeeze(b.reduce("max", windows, axes), *axes)
    # The padding's label loses every tie with a pixel, and is left only where a window holds no pixel.
    labels, _ = _windows(b, b.reshape(b.iota(x.type.count), x.shape), sliding, MAX_AXIS_LENGTH)
    found = b.squeeze(position_of(b, "max", windows, labels, axes), *axes)
    indices = _column_major(b, found, image_of(x)) if storage_order else found
    return peaks, b.select(b.eq(found, MAX_AXIS_LENGTH), -1, indices)


def _column_major(b: Builder, indices: Value, image: Shape) -> Value:
    """Renumber the pixels within each image so that its first axis runs fastest."""
    result = b.mul(b.div(indices, product(image)), product(image))
    for axis, length in enumerate(image):
        coordinate = b.map("rem", b.div(indices, product(image[axis + 1 :])), length)
        result = b.add(result, b.mul(coordinate, product(image[:axis])))
    return result


@operator("AveragePool")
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
    sliding = slide_pool(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    totals = pooled(b, "add", wide_float(b, x), sliding, 0)
    counted = image_of(x)
    if count_include_pad:  # What a window overhangs beyond the padding still does not count.
        zeros = (0,) * len(kernel_shape)
        counted, sliding = _padded_image(x, sliding), replace(sliding, before=zeros, after=zeros)
    # Only ONNX Runtime defines an overhang without `ceil_mode`. Before opset 19 it counts it as padding.
    counts_overhang = count_include_pad and not ceil_mode and node.opset < 19
    if {*sliding.before, *sliding.after} == {0} and (counts_overhang or not sliding.overhangs):
        return b.cast(b.div(totals, product(kernel_shape)), x.dtype)
    counts = pooled(b, "add", b.full((1, 1, *counted), 1, totals.dtype), sliding, 0)
    return b.cast(b.div(totals, counts), x.dtype)


@operator("LpPool")
def lp_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    p: float = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    sliding = slide_pool(b, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    windows, axes = _windows(b, wide_float(b, x), sliding, 0)
    return b.cast(b.squeeze(lp_norm(b, windows, axes, p), *axes), x.dtype)


def _spatial_axes(x: Value) -> range:
    expect(x.rank >= 2, f"the input {x.type} must have a batch axis and a channel axis")
    return range(2, x.rank)


@operator("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.reduce("max", x, _spatial_axes(x))


@operator("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.cast(b.mean(wide_float(b, x), _spatial_axes(x)), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return b.cast(lp_norm(b, wide_float(b, x), _spatial_axes(x), p), x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window, strides = per_axis(x, "kernel_shape", kernel_shape, 1), per_axis(x, "strides", strides, 1)
    if output_shape is None:
        parts = zip(image_of(x), strides, window, *explicit_pads(x, "NOTSET", pads))
        image = (
            (length - 1) * stride + taps - before - after for length, stride, taps, before, after in parts
        )
        asked = [*x.shape[:2], *image]
    else:
        asked = b.sizes(b.conform(output_shape, [x.rank]), 0, MAX_AXIS_LENGTH)
    shape = [b.named(size) for size in asked]
    indices = b.index(b.conform(indices, x.shape))
    zeros = b.full([product(shape)], 0, x.dtype)
    return b.reshape(b.emit(Scatter((None,)), zeros, x, indices), shape)


@operator("MaxpoolWithMask", domain="com.microsoft")
def max_pool_with_mask(
    b: Builder,
    x: Value,
    mask: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,  # It would order the indices, which are not an output here.
    strides: Ints | None = None,
) -> Value:
    """Each row of a window ends at its first masked pixel, but an image's first pixel is never masked.

    Only ONNX Runtime's kernel defines this. Within the mask, it wraps the offset of an image's first pixel by
    the number of masks, which for a single mask is 0.
    """
    expect(x.dtype == FLOAT32, f"the input must be float32, but is {x.type}")
    sliding = slide_pool(b, x, kernel_shape, auto_pad, pads, strides, None, False)
    image, lowest = image_of(x), float(np.finfo(x.dtype).min)
    mask = shaped(b, "M", mask, None, None, *image)
    images, masks, pixels = product(x.shape[:2]), product(mask.shape[:2]), product(image)
    b.require(less_equal(minimum(images, 1), masks), f"the mask {mask.type} is empty")
    starts = b.map("rem", b.mul(b.iota(images, 0, 2), pixels), masks)
    chosen = b.take(b.reshape(mask, [masks * pixels]), b.add(starts, b.iota(pixels)), 0)
    is_masked = b.eq(chosen, 0)
    if len(image) > 1:
        is_masked = b.map("and", is_masked, b.lt(0, b.iota(pixels)))
    values, axes = _windows(b, x, sliding, lowest)
    stops, _ = _windows(b, b.reshape(b.cast(is_masked, INT32), x.shape), sliding, 0)
    is_past = b.eq(b.emit(Cumulative("max", axes[-1]), stops), 1)
    return b.squeeze(b.reduce("max", b.select(is_past, lowest, values), axes), *axes)
