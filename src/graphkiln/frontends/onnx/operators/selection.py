"""Operators that keep only some elements, so that the size of the result depends on the data."""

from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, product
from graphkiln.ir.types import BOOL, INT64, STRING
from graphkiln.ops import Builder, Cumulative, Scatter
from graphkiln.ops.rules import expect


def true_positions(b: Builder, mask: Value) -> Value:
    """Where a boolean tensor is true, as positions in row-major order."""
    mask = b.reshape(mask, [mask.type.count])
    ones = b.cast(mask, INT64)
    (count,) = b.sizes(b.reduce("add", ones, [0]), 0, MAX_AXIS_LENGTH)
    # The running count says where each true position belongs. The false ones all go to a spare first slot.
    slots = b.select(mask, b.emit(Cumulative("add", 0), ones), 0)
    placed = b.emit(Scatter((None,)), b.full([count + 1], 0, INT64), b.iota(mask.shape[0]), slots)
    return b.narrow(placed, 0, 1, count)


def coordinates_of_true(b: Builder, mask: Value) -> list[Value]:
    """The same, as one vector of coordinates for each axis."""
    rest, found = true_positions(b, mask), []
    for axis in range(mask.rank):
        stride = product(mask.shape[axis + 1 :])
        found.append(b.div(rest, stride))
        rest = b.sub(rest, b.mul(found[-1], stride))
    return found


@operator("NonZero")
def non_zero(b: Builder, x: Value) -> Value:
    mask = b.map("not", b.eq(x, b.constant("", STRING))) if x.dtype == STRING else b.cast(x, BOOL)
    if x.rank == 0:
        return b.full([0, *true_positions(b, mask).shape], 0, INT64)
    return b.concat([b.unsqueeze(row, 0) for row in coordinates_of_true(b, mask)], 0)


@operator("Compress")
def compress(b: Builder, data: Value, condition: Value, *, axis: int | None = None) -> Value:
    fits = condition.dtype == BOOL and condition.rank == 1
    expect(fits, f"the condition must be a vector of booleans, but is {condition.type}")
    if axis is None:
        data, axis = b.reshape(data, [data.type.count]), 0
    return b.take(data, true_positions(b, condition), b.axis(axis, data.rank))
