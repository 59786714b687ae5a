"""Where the windows of a convolution or a pool lie, as ONNX's attributes describe it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints
from graphkiln.ir.condition import less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, Size, ceil_div, maximum, minimum
from graphkiln.ir.types import show
from graphkiln.ops import Builder

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]
"""Some exporters write the empty string for NOTSET."""


def image_of(x: Value) -> Shape:
    """The sizes that follow the batch and the channels."""
    if x.rank < 3:
        raise ModelError(f"the input {x.type} must have a batch axis, a channel axis and a spatial axis")
    return x.shape[2:]


def per_axis(x: Value, name: str, given: Ints | None, least: int, count: int = 1) -> Ints:
    """An attribute with `count` values for each spatial axis of `x`. They default to the least allowed."""
    rank = len(image_of(x))
    if given is None:
        return (least,) * (count * rank)
    if len(given) != count * rank:
        raise ModelError(
            f"{name!r} is {show(given)}, but must have length {count * rank} to suit the input {x.type}"
        )
    if not all(least <= value <= MAX_AXIS_LENGTH for value in given):
        raise ModelError(f"{name!r} is {show(given)}, but its values must be sizes of at least {least}")
    return given


def explicit_pads(x: Value, auto_pad: AutoPad, pads: Ints | None) -> tuple[Ints, Ints]:
    """The padding before each spatial axis, and the padding after."""
    pads = per_axis(x, "pads", pads, 0, count=2)
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ModelError(f"'pads' is {show(pads)}, which cannot be combined with auto_pad={auto_pad}")
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def span_of(taps: Size, dilation: Size) -> Size:
    """How many pixels a window reaches across."""
    return (taps - 1) * dilation + 1


def split_padding(excess: Size, auto_pad: AutoPad) -> tuple[Size, Size]:
    """Share padding between the two ends of an axis. Only SAME_UPPER puts the odd pixel last."""
    excess = maximum(excess, 0)
    before = (excess if auto_pad == "SAME_UPPER" else excess + 1) // 2
    return before, excess - before


@immutable
class Sliding:
    """Each shape has an entry for each spatial axis."""

    window: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    positions: Shape
    overhangs: bool = False
    """Whether a last window may reach beyond the padding."""


def _fit_windows(
    x: Value,
    window: Sequence[Size],
    auto_pad: AutoPad,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
) -> Sliding:
    """The windows that lie wholly within the padded image. Where none does, the count is 0 or negative."""
    strides, dilations = per_axis(x, "strides", strides, 1), per_axis(x, "dilations", dilations, 1)
    before, after = (list[Size](side) for side in explicit_pads(x, auto_pad, pads))
    positions = []
    for axis, (length, stride) in enumerate(zip(image_of(x), strides)):
        span = span_of(window[axis], dilations[axis])
        if auto_pad.startswith("SAME"):
            count = ceil_div(length, stride)
            before[axis], after[axis] = split_padding((count - 1) * stride + span - length, auto_pad)
        else:
            count = (before[axis] + length + after[axis] - span) // stride + 1
        positions.append(count)
    return Sliding(tuple(window), strides, dilations, tuple(before), tuple(after), tuple(positions))


def _with_at_least(b: Builder, x: Value, sliding: Sliding, least: int) -> Sliding:
    """Require `least` positions along each axis."""
    complaint = f"the window {show(sliding.window)} is larger than the padded input {x.type}"
    for count in sliding.positions:
        b.require(less_equal(least, count), complaint)
    return b.shape_env.resolve(replace(sliding, positions=tuple(map(b.named, sliding.positions))))


def slide(
    b: Builder,
    x: Value,
    window: Sequence[Size],
    auto_pad: AutoPad,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
) -> Sliding:
    """Place a convolution's windows on `[N, C, *image]`. Both the image and the window may be symbolic."""
    return _with_at_least(b, x, _fit_windows(x, window, auto_pad, pads, strides, dilations), 1)


def slide_pool(
    b: Builder,
    x: Value,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
    ceil_mode: bool,
) -> Sliding:
    """Place a pool's windows. Unlike those of a convolution, they may overhang.

    Without `ceil_mode`, the count is still rounded up along an axis on which no whole window fits. ONNX
    Runtime's division rounds toward zero, and models such as PP-OCRv4 have come to depend on that window.
    """
    whole = _fit_windows(x, per_axis(x, "kernel_shape", kernel_shape, 1), auto_pad, pads, strides, dilations)
    for length in image_of(x):
        b.require(less_equal(1, length), f"the input {x.type} has no pixels to pool")
    if auto_pad.startswith("SAME"):
        return _with_at_least(b, x, whole, 0)
    positions = []
    for axis, (length, stride, count) in enumerate(zip(image_of(x), whole.strides, whole.positions)):
        span = span_of(whole.window[axis], whole.dilations[axis])
        # The last window may overhang the padding, but must not start in it.
        rounded_up = ceil_div(
            whole.before[axis] + length + minimum(whole.after[axis] + stride - span, 0), stride
        )
        fits = less_equal(1, count)
        if ceil_mode and auto_pad != "VALID":
            positions.append(rounded_up)
        elif stride == 1:
            positions.append(count)
        elif b.can_decide(fits):  # A variant for the rare case spares the usual one its checks of bounds.
            positions.append(count if b.decide(fits) else rounded_up)
        else:
            positions.append(fits.select(count, rounded_up))
    overhangs = tuple(positions) != whole.positions
    return _with_at_least(b, x, replace(whole, positions=tuple(positions), overhangs=overhangs), 0)
