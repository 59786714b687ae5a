"""Lowers matrix multiplications and convolutions. Both become a GEMM."""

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
from graphkiln.ir.types import INT32, Array, TensorType
from graphkiln.ops.views import Index, flatten, unflatten
from graphkiln.planner.fusion.epilogues import Epilogue, index_after
from graphkiln.planner.ir.expressions import (
    Accumulator,
    Apply,
    Load,
    Mask,
    ScalarExpr,
    Store,
    literal,
    rebuild,
)
from graphkiln.planner.ir.indices import loop_index, loops_in
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.planner.ir.packing import Packing, Unpacked
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.layout import channels_last, strides_for
from graphkiln.planner.lower.bodies import BodyWriter, narrowed, within
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.loops import make_loop_nest, merge_loops
from graphkiln.planner.lower.rescaling import shortened

FEW_CHANNELS = 8
"""With fewer input channels than this, an image is padded first, so that a row of the window is one run."""


def plan_gemm(builder: PlanBuilder, epilogue: Epilogue) -> None:
    value = epilogue.gemm
    writer = builder.writer(value.instruction)
    if isinstance(value.op, ops.Conv):
        kernel = _convolution(builder, writer, epilogue, value.op)
    else:
        kernel = _matmul(builder, writer, epilogue)
    builder.steps.append(writer.launch(kernel))


def _matmul(builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue) -> Gemm:
    x, weights = epilogue.gemm.args
    *sizes, rows, columns = epilogue.gemm.shape
    batch = loop_index(tuple(sizes), "b")
    m, n, k = index_symbol("m", rows), index_symbol("n", columns), index_symbol("k", x.shape[-1])
    packing: Packing | None = None
    if builder.machine.always_packs or writer.locate(weights, (*batch, k, n))[0].kind == "constant":
        packing = packing_for(builder, x, weights, columns, k_axis=-2)
    lhs = linear_load(builder, writer, x, (*batch, m, k), [k], dense=x.dtype.itemsize < 4)
    if packing is not None:
        lhs, k, within_step = in_steps(lhs, k, packing)
        at = (*batch, _along_k(k, within_step), n)
        rhs = packed_rhs(builder, writer, weights, at, packing, loops_in(*batch), [k], within_step, n)
    else:
        rhs = writer.load(weights, (*batch, k, n))
    store = epilogue_store(builder, writer, epilogue, (*batch, m, n))
    return Gemm(store, "matmul", loops_in(*batch), m, n, (k,), lhs, rhs, packing)


def packing_for(builder: PlanBuilder, x: Value, weights: Value, columns: Size, k_axis: int) -> Packing:
    array = ops.constant_of(weights)
    along_k = None if array is None else np.moveaxis(array, k_axis, -1)
    return builder.machine.packing(x.dtype, weights.dtype, columns, along_k)


def in_steps(lhs: Load, k: Symbol, packing: Packing) -> tuple[Load, Symbol, Symbol]:
    """Go along K by KR elements. Returns the lhs, the loop over steps, and the loop within one."""
    assert packing.kr == 1 or (k.extent % packing.kr == 0 and lhs.stride(k) == 1)
    step = index_symbol(k.name, k.extent // packing.kr)
    return rebuild(lhs, {k: step * packing.kr}), step, index_symbol("kr", packing.kr)


def _along_k(step: Symbol, within_step: Symbol) -> Size:
    return step if within_step.extent == 1 else step * within_step.extent + within_step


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
    """An implicit GEMM: M runs over the output's pixels, and K over the window and the channels."""
    x, weights = epilogue.gemm.args
    maps, (channels, *window) = floor_div(weights.shape[0], conv.groups), weights.shape[1:]
    (group,), taps = loop_index((conv.groups,), "g"), loop_index(tuple(window), "t")
    m = index_symbol("m", x.shape[0] * product(conv.positions))
    n, channel = index_symbol("n", maps), index_symbol("k", channels)
    image, *pixel = unflatten(m, (x.shape[0], *conv.positions))

    def source(pixel: Sequence[Size], before: Sequence[Size]) -> Index:
        parts = zip(pixel, conv.strides, taps, conv.dilations, before)
        return tuple(at * stride + tap * dilation - ahead for at, stride, tap, dilation, ahead in parts)

    # Which edges can be crossed is easier to prove with a loop for each axis than with the flat row.
    axes = loop_index(conv.positions, "o")
    by_row: dict[Atom, Size] = {loop: at for loop, at in zip(axes, pixel) if isinstance(loop, Symbol)}
    mask = tuple(substitute(size, by_row) for size in within(source(axes, conv.before), x.shape[2:]))
    before, packing = conv.before, packing_for(builder, x, weights, maps, k_axis=1)
    has_rows = len(loops_in(*taps)) > 1 and window[-1] != 1 and (conv.dilations[-1], conv.groups) == (1, 1)
    most = bounds(channels)[1]
    if mask and (most < FEW_CHANNELS or (has_rows and most <= builder.machine.max_padded_channels)):
        x, before, mask = _padded(x, conv, tuple(window)), (0,) * len(pixel), ()
        x = builder.relayout(x, channels_last(x.shape))
    x, at = with_channels_last(builder, x), (image, group * channels + channel, *source(pixel, before))
    element = linear_load(builder, writer, x, at, [channel], dense=True, mask=mask, layout=channels_last)
    element, channel, within_step = in_steps(element, channel, packing)
    k = [*loops_in(*taps), channel]
    tap_stride = stride_of(element.offset, k[-2]) if k[1:] and channel.extent == 1 and not mask else None
    if tap_stride is not None and (tap_stride == packing.kr or not packing.needs_dense_lhs):
        k.insert(0, k.pop())  # A tap makes a longer innermost loop.

    at = (group * maps + n, _along_k(channel, within_step), *taps)
    rhs = packed_rhs(builder, writer, weights, at, packing, loops_in(group), k, within_step, n)
    lhs, merged = merge_loops(element, k)
    store = epilogue_store(builder, writer, epilogue, (image, group * maps + n, *pixel))
    return Gemm(store, "conv", loops_in(group), m, n, merged, lhs, rhs, packing)


def _padded(x: Value, conv: ops.Conv, window: tuple[Size, ...]) -> Value:
    pad = conv.padding(x.shape, window)
    return Instruction(pad, (x, _constant(np.zeros((), x.dtype))), [x.type.with_shape(pad.shape)]).results[0]


def epilogue_store(
    builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue, index: Index, mask: Mask = ()
) -> Store:
    stored = epilogue.values[-1]
    earlier = builder.locations.pop(stored, None)  # A plan may have two ways to compute it.
    writer.define(epilogue.gemm, index, mask, Accumulator(epilogue.gemm.dtype))
    for view in (value for value in epilogue.values if isinstance(value.op, ops.View)):
        element, index = writer.read(view.args[0], index, mask), index_after(view, index)
        writer.define(view, index, mask, element)
    element = writer.read(stored, index, mask)
    builder.locations[stored] = earlier or builder.allocate(stored, epilogue.strides, insisting=True)
    store = writer.store(builder.locations[stored], index, element, mask)
    return shortened(store) if epilogue.gemm.dtype == INT32 else store


def packed_rhs(
    builder: PlanBuilder,
    writer: BodyWriter,
    value: Value,
    index: Index,
    packing: Packing,
    batch: Sequence[Symbol],
    steps: Sequence[Symbol],
    within_step: Symbol,
    n: Symbol,
) -> Load:
    """Have the rhs packed: once if it is constant, and else by a kernel in each run."""
    source, offset = writer.locate(value, index)
    batch = [loop for loop in batch if loop in symbols_of(offset)]
    matrix = packing.matrix_elements(volume(*steps), n.extent)
    count = volume(*batch) * matrix
    start = flatten(tuple(batch), tuple(loop.extent for loop in batch)) * matrix

    if (weights := _strided_constant(source, offset, [*batch, *steps, within_step, n])) is not None:
        key = source, weights.shape, weights.strides, len(batch), packing
        if key not in builder.packed:
            unpacked = Unpacked(weights, packing, len(batch))
            builder.packed[key] = Buffer("packed", packing.dtype, count, unpacked=unpacked)
        return Load(packing.dtype, writer.slot(builder.packed[key]), start, (), ())

    assert packing.dtype == value.dtype, "the passes widen only constant weights"
    packed, packer = builder.reserve(temporary(value.dtype, count), count), builder.writer()
    panel, lane = index_symbol("panel", ceil_div(n.extent, packing.nr)), index_symbol("lane", packing.nr)
    column = panel * packing.nr + lane
    offset = substitute(offset, {n: column})
    element = Load(value.dtype, packer.slot(source), offset, narrowed((), n.extent - 1 - column), ())
    inner, word = (
        (panel, *steps, lane),
        _word(element, within_step, packing.kr) if packing.kr > 1 else element,
    )
    target = start // packing.kr + flatten(inner, tuple(loop.extent for loop in inner))
    store = Store(word.dtype, packer.slot(packed), target, word, (), ())
    builder.steps.append(packer.launch(make_loop_nest(store, [*batch, *inner])))
    return Load(value.dtype, writer.slot(packed), start, (), ())


def _word(element: Load, within_step: Symbol, kr: int) -> ScalarExpr:
    """The integers of one step as an int32, so that they move as one."""
    first, unsigned = substitute(element.offset, {within_step: 0}), np.dtype(f"u{4 // kr}")
    if stride_of(element.offset, within_step) == 1 and first % kr == 0:
        return Load(INT32, element.slot, first // kr, element.mask, ())
    word: ScalarExpr = literal(0, INT32)
    for number in reversed(range(kr)):
        part = Apply(INT32, "cast", (Apply(unsigned, "bitcast", (rebuild(element, {within_step: number}),)),))
        word = Apply(INT32, "or", (Apply(INT32, "shl", (word, literal(32 // kr, INT32))), part))
    return word


def _strided_constant(source: Buffer, offset: Size, loops: Sequence[Symbol]) -> Array | None:
    """What these loops read, as an array with an axis for each, if it is a constant and has strides."""
    if source.contents is None or substitute(offset, dict.fromkeys(loops, 0)) != 0:
        return None
    shape, strides = [], []
    for loop in loops:
        stride = stride_of(offset, loop)
        if not isinstance(loop.extent, int) or not isinstance(stride, int):
            return None
        shape.append(loop.extent)
        strides.append(stride * source.dtype.itemsize)
    bits = source.contents.view(f"u{source.dtype.itemsize}")  # `as_strided` loses ml_dtypes' types.
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(source.dtype)
