"""Operators that write elements at given positions, in a copy of a tensor."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.arithmetic import floor_divide, mod
from graphkiln.frontends.onnx.operators.gathers import element_axes, tuple_axes
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import BOOL, FLOAT64, INT64, UINT64, is_float, is_integer
from graphkiln.ops import Builder, Gather, Scatter
from graphkiln.ops.indexing import Axes
from graphkiln.ops.rules import expect, expect_same_dtype
from graphkiln.ops.views import replaced

ScatterReduction: TypeAlias = Literal["none", "add", "mul", "min", "max", "mean"]


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    b: Builder,
    data: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: ScatterReduction = "none",
) -> Value:
    return _scatter(b, data, updates, element_axes(b, data, indices, axis), [b.index(indices)], reduction)


@operator("ScatterND")
def scatter_nd(
    b: Builder, data: Value, indices: Value, updates: Value, *, reduction: ScatterReduction = "none"
) -> Value:
    if indices.shape[-1:] == (0,):  # A tuple of no coordinates stands for the whole tensor.
        zeros = b.full(replaced(indices.shape, -1, 1), 0, INT64)
        return b.squeeze(scatter_nd(b, b.unsqueeze(data, 0), zeros, updates, reduction=reduction), 0)
    return _scatter(b, data, updates, *tuple_axes(b, data, indices), reduction)


def _scatter(
    b: Builder, data: Value, updates: Value, axes: Axes, indices: Sequence[Value], reduction: ScatterReduction
) -> Value:
    expect_same_dtype(data.type, updates.type)
    updates = b.conform(updates, indices[0].shape, f"the updates {updates.type} do not suit the indices")
    if reduction == "none":
        return b.emit(Scatter(axes), data, updates, *indices)
    if reduction == "mean":
        return _scatter_mean(b, data, updates, axes, indices)
    if data.dtype == BOOL:
        reduction = "max" if reduction in ("add", "max") else "min"
    return b.cast(b.emit(Scatter(axes, reduction), b.widen(data), b.widen(updates), *indices), data.dtype)


def _scatter_mean(b: Builder, data: Value, updates: Value, axes: Axes, indices: Sequence[Value]) -> Value:
    def summed(first: Value, others: Value) -> Value:
        return b.emit(Scatter(axes, "add"), first, others, *indices)

    expect(is_float(data.dtype) or is_integer(data.dtype), f"a mean is not defined for {data.type}")
    working = FLOAT64 if is_float(data.dtype) else UINT64 if data.dtype == UINT64 else INT64
    first, others = b.cast(data, working), b.cast(updates, working)
    count = summed(b.full(data.shape, 1, working), b.full(updates.shape, 1, working))
    if working == FLOAT64:
        return b.cast(b.div(summed(first, others), count), data.dtype)
    # The sum may overflow where the mean does not, so every term is divided first.
    counts = b.emit(Gather(axes), count, *indices)
    quotient = summed(floor_divide(b, first, count), floor_divide(b, others, counts))
    remainder = summed(mod(b, first, count), mod(b, others, counts))
    return b.cast(b.add(quotient, b.div(remainder, count)), data.dtype)


@operator("TensorScatter")
def tensor_scatter(
    b: Builder,
    past_cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis, rank = b.axis(axis, past_cache.rank), past_cache.rank
    expect(axis != 0, "'axis' must not be the batch axis")
    complaint = f"the update {update.type} does not fit into the cache {past_cache.type}"
    expect(update.rank == rank, complaint)
    update = b.conform(update, replaced(past_cache.shape, axis, update.shape[axis]), complaint)
    capacity, length = past_cache.shape[axis], update.shape[axis]
    b.require(less_equal(length, capacity), complaint)
    positions = b.iota(length, axis, rank)
    if write_indices is not None:
        starts = b.conform(b.index(write_indices), past_cache.shape[:1], "each row needs one write index")
        if mode == "linear":
            fits = b.map("and", b.le(0, starts), b.le(starts, capacity - length))
            b.require_all(fits, f"{complaint} at these write indices")
        positions = b.add(b.unsqueeze(starts, *range(1, rank)), positions)
        if mode == "circular":
            positions = b.map("rem", positions, capacity)
    axes = tuple(None if other == axis else other for other in range(rank))
    return b.emit(Scatter(axes), past_cache, update, b.broadcast(positions, update.shape))
