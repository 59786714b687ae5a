"""Operators that read the elements at given positions."""

from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.shapes import as_scalar, lengths_from
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import less, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import INT64
from graphkiln.ops import Builder, Constant, Gather, Sizes
from graphkiln.ops.indexing import Axes
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced


@operator("Gather")
def gather(b: Builder, data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, indices = b.axis(axis, data.rank), b.index(indices)
    if (progression := _progression(indices)) is None:
        return b.take(data, indices, axis)
    (first, step), count, length = progression, indices.type.count, data.shape[axis]
    for index in (first, first + (count - 1) * step):
        complaint = f"the index {index} is out of range for the axis {axis} of {data.type}"
        b.require(less_equal(-length, index), complaint)
        b.require(less(index, length), complaint)
    start = b.shape_env.resolve(first + less(first, 0).as_size() * length)
    return b.reshape(b.narrow(data, axis, start, count, step), replaced(data.shape, axis, *indices.shape))


def _progression(indices: Value) -> tuple[Size, int] | None:
    """The first index and the step, if the indices are evenly spaced and count from the same end."""
    match indices.op:
        case Sizes((index,)):
            return index, 1
        case Constant(array) if array.size == 1:
            return array.item(), 1
        case Constant(array) if array.size > 1 and (array.min() >= 0 or array.max() < 0):
            steps = np.diff(array.ravel())
            return (int(array.flat[0]), int(steps[0])) if (steps == steps[0]).all() else None
    return None


def element_axes(b: Builder, data: Value, indices: Value, axis: int) -> Axes:
    """How `Gather` and `Scatter` address `data` when each index replaces one of its own coordinates."""
    axis = b.axis(axis, data.rank)
    complaint = f"the indices {indices.type} do not lie within {data.type}"
    if indices.rank != data.rank:
        raise ModelError(complaint)
    axes = tuple(None if other == axis else other for other in range(data.rank))
    for other in axes:
        if other is not None:
            b.require(less_equal(indices.shape[other], data.shape[other]), complaint)
    return axes


def tuple_axes(b: Builder, data: Value, indices: Value, batch_dims: int = 0) -> tuple[Axes, list[Value]]:
    """The same when the last axis of `indices` holds tuples of coordinates. Also gives the index operands."""
    complaint = f"the indices {indices.type} do not suit {data.type}"
    if not 0 <= batch_dims < min(indices.rank, data.rank):
        raise ModelError(f"{complaint} with {batch_dims} batch axes")
    depth = b.static(indices.shape[-1])
    if not 1 <= depth <= data.rank - batch_dims:
        raise ModelError(complaint)
    indices = b.conform(b.index(indices), data.shape[:batch_dims] + indices.shape[batch_dims:], complaint)
    outer, inner = indices.shape[:-1], data.shape[batch_dims + depth :]
    coordinates = [b.reshape(b.narrow(indices, -1, n, 1), outer + (1,) * len(inner)) for n in range(depth)]
    axes = (*range(batch_dims), *[None] * depth, *range(len(outer), len(outer + inner)))
    return axes, [b.broadcast(coordinate, outer + inner) for coordinate in coordinates]


@operator("GatherElements")
def gather_elements(b: Builder, data: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.emit(Gather(element_axes(b, data, indices, axis)), data, b.index(indices))


@operator("GatherND")
def gather_nd(b: Builder, data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    axes, coordinates = tuple_axes(b, data, indices, batch_dims)
    return b.emit(Gather(axes), data, *coordinates)


@operator("ReverseSequence")
def reverse_sequence(
    b: Builder, x: Value, sequence_lens: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    expect(x.rank >= 2 and batch_axis != time_axis, f"{x.type} needs one axis for the batch and one for time")
    complaint = f"'sequence_lens' must hold a length from 0 to {x.shape[time_axis]} for each row of {x.type}"
    lengths = b.conform(b.index(sequence_lens), [x.shape[batch_axis]], complaint)
    b.require_all(b.map("and", b.le(0, lengths), b.le(lengths, x.shape[time_axis])), complaint)
    lengths = b.reshape(lengths, replaced([1] * x.rank, batch_axis, *lengths.shape))
    time = b.iota(x.shape[time_axis], time_axis, x.rank)
    source = b.select(b.lt(time, lengths), b.sub(b.sub(lengths, 1), time), time)
    return gather_elements(b, x, b.broadcast(source, x.shape), axis=time_axis)


@operator("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1, node: Node) -> Value:
    (classes,) = lengths_from(b, b.cast(as_scalar(b, depth, "depth"), INT64))
    values = b.conform(values, [2], f"'values' must hold an off value and an on value, but is {values.type}")
    axis, indices = b.axis(axis, indices.rank + 1), b.cast(indices, INT64)
    if node.opset >= 11:
        indices = b.select(b.lt(indices, 0), b.add(indices, classes), indices)
    is_hot = b.eq(b.unsqueeze(indices, axis), b.iota(classes, axis, indices.rank + 1))
    return b.select(is_hot, b.narrow(values, 0, 1, 1), b.narrow(values, 0, 0, 1))
