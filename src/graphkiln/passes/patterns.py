"""Questions that several rewrites ask about a value."""

from collections.abc import Iterator

import numpy as np

from graphkiln.ir.module import Op, Value
from graphkiln.ir.size import bounds
from graphkiln.ir.types import Array, is_float
from graphkiln.ops import Broadcast, Builder, Constant, Conv, Map, MatMul, Reshape, scalar_of
from graphkiln.ops.rules import compact
from graphkiln.ops.views import replaced

MIN_MAPS = 2
"""With no more maps than this in a group, a convolution is better done as a reduction."""


def either_order(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative function, both ways round. Nothing if `value` is something else."""
    if value.op == Map(function):
        yield value.args[0], value.args[1]
        yield value.args[1], value.args[0]


def scaled(value: Value) -> tuple[float, Value]:
    """`value` as a constant factor times something else."""
    factor = 1.0
    while is_float(value.dtype):
        match value:
            case Value(Map("mul"), [x, y]) if (number := scalar_of(y)) is not None:
                factor, value = factor * number, x
            case Value(Map("mul"), [y, x]) if (number := scalar_of(y)) is not None:
                factor, value = factor * number, x
            case Value(Map("div"), [x, y]) if number := scalar_of(y):
                factor, value = factor / number, x
            case _:
                break
    return factor, value


def unbroadcast(b: Builder, value: Value) -> Value:
    """The smallest value of the same rank that broadcasts to this one."""
    match value:
        case Value(Broadcast(), [source]):
            return unbroadcast(b, source)
        case Value(Constant(array)) if compact(array).size < array.size:
            return b.constant(compact(array))
    return value


def varies_along(value: Value, axis: int) -> Array | None:
    """If `value` is a constant that varies along at most this axis, its elements along it, or just one."""
    while isinstance(value.op, Broadcast):
        value = value.args[0]
    if not isinstance(value.op, Constant):
        return None
    distinct = compact(value.op.array)
    return distinct.ravel() if distinct.size == distinct.shape[axis] > 0 else None


def is_wide_gemm(value: Value) -> bool:
    """Whether this is a plain MatMul or a convolution, with enough columns to fill a microkernel."""
    if isinstance(value.op, Conv):
        return bounds(value.shape[1])[1] > MIN_MAPS * value.op.groups
    return value.op == MatMul() and value.rank == 2 and value.shape[1] != 1


def with_whole_words(b: Builder, op: Op, left: Value, weights: Array) -> tuple[Value, Value]:
    """The operands of a GEMM, with zeros added until the K of each group fills whole 32-bit words."""
    axis, groups = (1, op.groups) if isinstance(op, Conv) else (0, 1)
    depth, outer = weights.shape[axis], [groups] if groups > 1 else []
    if missing := -depth % (4 // weights.itemsize):
        weights = np.pad(weights, [(0, missing * (n == axis)) for n in range(weights.ndim)])
        by_group = b.reshape(left, replaced(left.shape, 1, *outer, depth))
        padded = b.pad(by_group, [0] * by_group.rank, replaced(left.shape, 1, *outer, depth + missing))
        left = b.reshape(padded, replaced(left.shape, 1, groups * (depth + missing)))
    return left, b.constant(weights)


def through_reshape(value: Value, kept: int) -> Value:
    """Look through a reshape that leaves the last `kept` axes as they are."""
    match value:
        case Value(Reshape(), [x]) if (
            min(x.rank, value.rank) >= kept and x.shape[-kept:] == value.shape[-kept:]
        ):
            return x
    return value
