"""Operators that select evenly spaced elements."""

from graphkiln.errors import ModelError
from graphkiln.importer.operators.shapes import known_ints, sizes_from
from graphkiln.importer.registry import Ints, operator
from graphkiln.ir.condition import at_most, equal, less
from graphkiln.ir.module import Value
from graphkiln.ir.size import LONGEST_AXIS, Size, bounds, ceil_div, clamp, maximum, minimum
from graphkiln.ops import Builder


@operator("Slice")
def slice_(
    b: Builder,
    data: Value,
    starts: Value | Ints,
    ends: Value | Ints,
    axes: Value | Ints | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = sizes_from(b, starts), sizes_from(b, ends)
    sliced = b.axes(range(len(firsts)) if axes is None else known_ints(b, axes), data.rank)
    strides = [1] * len(firsts) if steps is None else b.sizes(steps)
    if not len(firsts) == len(lasts) == len(sliced) == len(strides):
        raise ModelError("'starts', 'ends', 'axes' and 'steps' must have equally many values")
    for axis, start, end, step in zip(sliced, firsts, lasts, strides):
        b.require(~equal(step, 0), "a step must not be 0")
        length = data.shape[axis]
        # A longer step reaches no second element either, and this one cannot overflow.
        step = clamp(step, -LONGEST_AXIS, LONGEST_AXIS)
        back = less(step, 0).as_size()
        first = _position(b, start, length, 0, length - back)
        last = _position(b, end, length, -back, length - back)
        count = maximum(ceil_div((last - first) * (1 - 2 * back), maximum(maximum(step, -step), 1)), 0)
        data = b.narrow(data, axis, first, b.named(count), step)
    return data


def _position(b: Builder, given: Size, length: Size, low: Size, high: Size) -> Size:
    """Count a negative position from the end, and bring it within `low` and `high`."""
    if bounds(given)[0] >= LONGEST_AXIS:
        return high
    if bounds(given)[1] < -LONGEST_AXIS:
        return minimum(low, high)
    from_start = at_most(0, given)
    if b.can_decide(from_start):
        return clamp(given if b.decide(from_start) else given + length, low, high)
    return b.named(clamp(given + (~from_start).as_size() * length, low, high) + 1) - 1
