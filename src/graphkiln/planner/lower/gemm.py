"""Plans matrix products and convolutions. Both become the same kind of kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphkiln import ops
from graphkiln.ir.module import Instruction, Value
from graphkiln.ir.size import (
    Atom,
    Shape,
    Size,
    Symbol,
    bounds,
    ceil_div,
    floor_div,
    index_symbol,
    product,
    stride_of,
    substitute,
    symbols_of,
)
from graphkiln.ir.types import FLOAT16, FLOAT32, INT32, Array, TensorType
from graphkiln.ops.products import sum_type
from graphkiln.ops.rules import integers
from graphkiln.ops.views import Index, flatten, unflatten
from graphkiln.planner.fusion.epilogues import Epilogue, index_after
from graphkiln.planner.ir.expressions import Accumulator, Load, Mask, Store, rebuild
from graphkiln.planner.ir.indices import loop_index, loops_in
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.layout import channels_last, strides_for
from graphkiln.planner.lower.bodies import BodyWriter, narrowed, within
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.loops import make_loop_nest, merge_loops
from graphkiln.planner.lower.rescaling import shortened

FEW_CHANNELS = 8
"""With fewer input channels than this, an image is padded first, so that a row of the window is one run."""


def plan_gemm(builder: PlanBuilder, epilogue: Epilogue) -> None:
    value = epilogue.product
    writer = builder.writer(value.instruction)
    if isinstance(value.op, ops.Conv):
        kernel = _convolution(builder, writer, epilogue, value.op)
    else:
        kernel = _matmul(builder, writer, epilogue)
    builder.steps.append(writer.launch(kernel))


def _matmul(builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue) -> Gemm:
    left, right = epilogue.product.args
    *sizes, rows, columns = epilogue.product.shape
    batch = loop_index(tuple(sizes), "b")
    row, column, depth = (
        index_symbol("m", rows),
        index_symbol("n", columns),
        index_symbol("k", left.shape[-1]),
    )
    lhs = linear_load(builder, writer, left, (*batch, row, depth), [depth], dense=left.dtype.itemsize < 4)
    if builder.machine.needs_panels:
        lhs, depth, right = _in_words(lhs, depth, right, axis=-2)
    at = (*batch, depth, column)
    if builder.machine.needs_panels or writer.locate(right, at)[0].kind == "constant":
        rhs, panel = _pack(builder, writer, right, at, loops_in(*batch), [depth], column)
    else:
        rhs, panel = writer.load(right, at), 0
    store = epilogue_store(builder, writer, epilogue, (*batch, row, column))
    return Gemm(store, "matmul", loops_in(*batch), row, column, (depth,), lhs, rhs, panel)


def _in_words(left: Load, depth: Symbol, right: Value, axis: int) -> tuple[Load, Symbol, Value]:
    """If the left side is narrow, step through the depth a 32-bit word at a time, and pack the right so."""
    per_word, weights = 4 // left.dtype.itemsize, ops.constant_of(right)
    if per_word <= 1:
        return left, depth, right
    assert weights is not None and depth.extent % per_word == 0 and left.stride(depth) == 1
    words = index_symbol(depth.name, depth.extent // per_word)
    packed = np.moveaxis(weights, axis, -1).copy().view(sum_type(left.dtype, right.dtype))
    return rebuild(left, {depth: words * per_word}), words, _constant(np.moveaxis(packed, -1, axis))


def _constant(array: Array) -> Value:
    return Instruction(ops.Constant(array), (), [TensorType(array.dtype, array.shape)]).results[0]


def linear_load(
    builder: PlanBuilder,
    writer: BodyWriter,
    value: Value,
    index: Index,
    loops: Sequence[Symbol],
    dense: bool = False,
    mask: Mask = (),
    layout: Callable[[Shape], Shape] = strides_for,
) -> Load:
    """A load whose offset is linear in these loops, and with `dense` runs along memory with the last.

    If the value's views do not allow that, it is first copied into the `layout`.
    """
    strides = [stride_of(writer.locate(value, index)[1], loop) for loop in loops]
    if None in strides or (dense and strides[-1] != 1 and loops[-1].extent != 1):
        value = builder.relayout(value, layout(value.shape))
    return writer.load(value, index, mask)


def with_channels_last(builder: PlanBuilder, x: Value) -> Value:
    index = loop_index(x.shape)
    _, offset = builder.writer().locate(x, index)
    is_dense = all(stride_of(offset, channel) == 1 for channel in loops_in(index[1]))
    return x if is_dense else builder.relayout(x, channels_last(x.shape))


def _convolution(builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue, conv: ops.Conv) -> Gemm:
    """An implicit product: a row is an output pixel, and the depth runs over the window and the channels."""
    x, weights = epilogue.product.args
    maps, (channels, *window) = floor_div(weights.shape[0], conv.groups), weights.shape[1:]
    (group,), taps = loop_index((conv.groups,), "g"), loop_index(tuple(window), "t")
    row = index_symbol("m", x.shape[0] * product(conv.positions))
    column, channel = index_symbol("n", maps), index_symbol("k", channels)
    image, *pixel = unflatten(row, (x.shape[0], *conv.positions))

    def source(pixel: Sequence[Size], before: Sequence[Size]) -> Index:
        parts = zip(pixel, conv.strides, taps, conv.dilations, before)
        return tuple(at * stride + tap * dilation - ahead for at, stride, tap, dilation, ahead in parts)

    # Which edges can be crossed is easier to prove with a loop for each axis than with the flat row.
    axes = loop_index(conv.positions, "o")
    by_row: dict[Atom, Size] = {loop: at for loop, at in zip(axes, pixel) if isinstance(loop, Symbol)}
    mask = tuple(substitute(size, by_row) for size in within(source(axes, conv.before), x.shape[2:]))
    before = conv.before
    if bounds(channels)[1] < FEW_CHANNELS and mask:
        padded = _padded(x, conv, tuple(window))
        x, before, mask = builder.relayout(padded, channels_last(padded.shape)), (0,) * len(pixel), ()
    x, at = with_channels_last(builder, x), (image, group * channels + channel, *source(pixel, before))
    element = linear_load(builder, writer, x, at, [channel], dense=True, mask=mask, layout=channels_last)
    if builder.machine.needs_panels:
        element, channel, weights = _in_words(element, channel, weights, axis=1)
    depth = [*loops_in(*taps), channel]
    if channel.extent == 1 and not mask and depth[1:] and stride_of(element.offset, depth[-2]) is not None:
        depth.insert(0, depth.pop())  # A tap makes a longer innermost loop.

    at = (group * maps + column, channel, *taps)
    rhs, panel = _pack(builder, writer, weights, at, loops_in(group), depth, column)
    lhs, merged = merge_loops(element, depth)
    store = epilogue_store(builder, writer, epilogue, (image, group * maps + column, *pixel))
    return Gemm(store, "conv", loops_in(group), row, column, merged, lhs, rhs, panel)


def _padded(x: Value, conv: ops.Conv, window: tuple[Size, ...]) -> Value:
    pad = conv.padding(x.shape, window)
    return Instruction(pad, (x, _constant(np.zeros((), x.dtype))), [x.type.with_shape(pad.shape)]).results[0]


def epilogue_store(
    builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue, index: Index, mask: Mask = ()
) -> Store:
    stored = epilogue.values[-1]
    writer.define(epilogue.product, index, mask, Accumulator(epilogue.product.dtype))
    for view in (value for value in epilogue.values if isinstance(value.op, ops.View)):
        element, index = writer.read(view.args[0], index, mask), index_after(view, index)
        writer.define(view, index, mask, element)
    element = writer.read(stored, index, mask)
    builder.locations[stored] = builder.allocate(stored, epilogue.strides)
    store = writer.store(builder.locations[stored], index, element, mask)
    return shortened(store) if epilogue.product.dtype == INT32 else store


def _pack(
    builder: PlanBuilder,
    writer: BodyWriter,
    value: Value,
    index: Index,
    batch: Sequence[Symbol],
    depth: Sequence[Symbol],
    column: Symbol,
) -> tuple[Load, int]:
    """Rearrange the right side into panels: once if it is constant, and else by a kernel in each run."""
    if not builder.machine.converts_halves and value.dtype == FLOAT16:
        halves = ops.constant_of(value)
        assert halves is not None
        value = _constant(halves.astype(FLOAT32))
    source, offset = writer.locate(value, index)
    width = builder.machine.panel_width(column.extent, value.dtype)
    batch = [loop for loop in batch if loop in symbols_of(offset)]
    panels = ceil_div(column.extent, width)
    matrix = panels * volume(*depth) * width
    count = volume(*batch) * matrix
    start = flatten(tuple(batch), tuple(loop.extent for loop in batch)) * matrix

    loops = [*batch, *depth, column]
    shape, strides = [loop.extent for loop in loops], [stride_of(offset, loop) for loop in loops]
    origin = substitute(offset, dict.fromkeys(loops, 0))
    numbers = [number for number in (*shape, *strides, origin) if isinstance(number, int)]
    if source.contents is not None and len(numbers) == 2 * len(loops) + 1 and origin == 0:
        key = (source, *numbers, len(batch))
        if key not in builder.packed:
            steps = [stride * value.dtype.itemsize for stride in numbers[len(loops) : -1]]
            view = np.lib.stride_tricks.as_strided(source.contents, integers(shape), steps, writeable=False)
            builder.packed[key] = Buffer("packed", value.dtype, count, view, width, len(batch))
        packed = builder.packed[key]
    else:
        packed = builder.reserve(temporary(value.dtype, count), count)
        packer = builder.writer()
        panel, lane = index_symbol("panel", panels), index_symbol("lane", width)
        at = panel * width + lane
        mask = narrowed((), column.extent - 1 - at)
        element = Load(value.dtype, packer.slot(source), substitute(offset, {column: at}), mask, ())
        inner = (panel, *depth, lane)
        target = start + flatten(inner, tuple(loop.extent for loop in inner))
        store = Store(value.dtype, packer.slot(packed), target, element, (), ())
        builder.steps.append(packer.launch(make_loop_nest(store, [*batch, *inner])))
    return Load(value.dtype, writer.slot(packed), start, (), ()), width
