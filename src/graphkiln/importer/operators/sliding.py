"""Where the windows of a convolution or a pool lie, as ONNX's attributes describe it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.importer.registry import Ints
from graphkiln.ir.condition import at_most
from graphkiln.ir.module import Value
from graphkiln.ir.size import LONGEST_AXIS, Shape, Size, ceil_div, maximum, minimum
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
    if not all(least <= value <= LONGEST_AXIS for value in given):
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


@dataclass(frozen=True)
class Sliding:
    """Each field has an entry for each spatial axis."""

    window: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    positions: Shape


def slide(
    b: Builder,
    x: Value,
    window: Sequence[Size],
    auto_pad: AutoPad = "NOTSET",
    pads: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    ceil_mode: bool = False,
) -> Sliding:
    """Place windows on `[N, C, *image]`. The sizes of both the image and the window may be symbolic."""
    strides, dilations = per_axis(x, "strides", strides, 1), per_axis(x, "dilations", dilations, 1)
    before, after = (list[Size](side) for side in explicit_pads(x, auto_pad, pads))
    positions = []
    for axis, (length, stride) in enumerate(zip(image_of(x), strides)):
        span = span_of(window[axis], dilations[axis])
        if auto_pad.startswith("SAME"):
            count = ceil_div(length, stride)
            before[axis], after[axis] = split_padding((count - 1) * stride + span - length, auto_pad)
        elif ceil_mode and auto_pad != "VALID":
            # The last window may overhang the padding, but must not start in it.
            count = ceil_div(before[axis] + length + minimum(after[axis] + stride - span, 0), stride)
        else:
            count = (before[axis] + length + after[axis] - span) // stride + 1
        b.require(at_most(0, count), f"the window {show(window)} is larger than the padded input {x.type}")
        positions.append(b.named(count))
    found = Sliding(tuple(window), strides, dilations, tuple(before), tuple(after), tuple(positions))
    return b.facts.resolve(found)
