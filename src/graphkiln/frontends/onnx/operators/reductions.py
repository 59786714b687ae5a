"""Operators that fold axes of a tensor away."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from graphkiln.frontends.onnx.operators.shapes import distinct_axes
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size
from graphkiln.ir.types import FLOAT64, INT64, UINT64, is_integer, is_signed
from graphkiln.ops import ArgSort, Builder, constant_of
from graphkiln.ops.reductions import Combiner
from graphkiln.ops.rules import expect

Fold: TypeAlias = Callable[[Builder, Value, Sequence[int]], Value]
"""Reduces a tensor of at least 32 bits along fixed axes, which stay with length 1."""

# ---------------------------------------------------------------- what each reduction computes


def _real(b: Builder, x: Value) -> Value:
    return b.cast(x, FLOAT64) if is_integer(x.dtype) else x


def _sum(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.reduce("add", x, axes)


def _mean(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    if is_integer(x.dtype):  # The mean fits the type even where the sum does not.
        x = b.cast(x, INT64 if is_signed(x.dtype) else UINT64)
    return b.mean(x, axes)


def _sum_square(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return _sum(b, b.mul(x, x), axes)


def lp_norm(b: Builder, x: Value, axes: Sequence[int], p: float) -> Value:
    expect(p > 0, f"'p' is {p}, but must be positive")
    if p == 1:
        return _sum(b, b.map("abs", x), axes)
    if p == 2:
        return b.map("sqrt", _sum_square(b, _real(b, x), axes))
    return b.map("pow", _sum(b, b.map("pow", b.map("abs", x), p), axes), 1 / p)


def _log_sum_exp(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    x = _real(b, x)
    peak = b.reduce("max", x, axes)
    shift = b.select(b.lt(b.map("abs", peak), math.inf), peak, 0)  # Infinity less itself would be NaN.
    return b.add(b.map("log", _sum(b, b.map("exp", b.sub(x, shift)), axes)), shift)


_FOLDS: dict[str, Fold] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes),
    "ReduceL1": partial(lp_norm, p=1),
    "ReduceL2": partial(lp_norm, p=2),
    "ReduceLogSum": lambda b, x, axes: b.map("log", _sum(b, _real(b, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": _sum_square,
}

# ---------------------------------------------------------------- which axes it folds


def _register(name: str) -> None:
    def fold(b: Builder, x: Value, axes: Sequence[int]) -> Value:
        # The extremes of no values are those of the tensor's own type, so it is not widened for them.
        wide = x if name in ("ReduceMax", "ReduceMin") else b.widen(x)
        return b.cast(_FOLDS[name](b, wide, axes), x.dtype)

    @operator(name)
    def reduction(
        b: Builder,
        data: Value,
        axes: Value | Ints = (),
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Value:
        if isinstance(axes, Value):
            listed = b.reshape(b.index(axes), [axes.type.count])
            fixed = constant_of(listed)
            if fixed is None and listed.shape != (0,):
                return _along_listed_axes(b, fold, data, listed, keepdims, noop_with_empty_axes)
            axes = () if fixed is None else tuple(fixed.tolist())
        folded = distinct_axes(b, axes if axes or noop_with_empty_axes else range(data.rank), data.rank)
        result = fold(b, data, folded)
        return result if keepdims else b.squeeze(result, *folded)


for _name in _FOLDS:
    _register(_name)


def _along_listed_axes(
    b: Builder, fold: Fold, x: Value, axes: Value, keepdims: bool, noop_with_empty_axes: bool
) -> Value:
    """Reduce along axes that are known only during the run, with one compilation for all of them.

    Each axis is split into a kept part and a folded part, one of which has length 1. Then the axes to
    reduce are fixed, and only their lengths change from run to run.
    """
    # Without `keepdims`, the number of axes decides the rank of the result.
    count = axes.shape[0] if keepdims else b.static(axes.shape[0])
    is_folded = _listed(b, axes, x.rank, may_repeat=keepdims)
    if x.rank == 0 or count == 0:
        whole = () if noop_with_empty_axes else range(x.rank)
        return b.squeeze(fold(b, x, whole), *whole)
    if not noop_with_empty_axes:
        is_folded = b.map("or", is_folded, b.eq(count, 0))
    lengths = b.size_vector(x.shape)
    kept, folded = b.bind(b.select(is_folded, 1, lengths), 0), b.bind(b.select(is_folded, lengths, 1), 0)
    shape = kept
    if not keepdims:
        kept_first = b.take(lengths, b.emit(ArgSort(0), is_folded), 0)
        shape = b.bind(kept_first, 0)[: max(x.rank - b.static(count), 0)]

    # The last axis stays whole, as kernels vectorise along it. So there is a branch for each of its fates.
    def record(b: Builder, folds_last: bool) -> list[Value]:
        split: list[Size] = [size for pair in zip(kept[:-1], folded) for size in pair]
        odd = [*range(1, len(split), 2), *[len(split)] * folds_last]
        return [b.reshape(fold(b, b.reshape(x, [*split, x.shape[-1]]), odd), shape)]

    last = b.reshape(b.narrow(is_folded, 0, x.rank - 1, 1), ())
    return b.branch(last, partial(record, folds_last=True), partial(record, folds_last=False))[0]


def _listed(b: Builder, axes: Value, rank: int, may_repeat: bool) -> Value:
    """For each axis of a tensor, whether a list names it. A list that names anything else stops the run."""
    from_start = b.select(b.lt(axes, 0), b.add(axes, rank), axes)
    matches = b.eq(b.iota(rank, 0, 2), from_start)
    named = b.reshape(b.reduce("max", matches, [1]), [rank])
    counted, which = (matches, "ones") if may_repeat else (named, "different ones")
    complaint = f"the axes must be {which}, from {-rank} to {rank - 1}, of a tensor of rank {rank}"
    b.require_all(
        b.eq(b.reduce("add", b.cast(counted, INT64), range(counted.rank)), axes.shape[0]), complaint
    )
    return named


# ---------------------------------------------------------------- positions of extremes


def position_of(
    b: Builder, extreme: Combiner, x: Value, labels: Value, axes: Sequence[int], last: bool = False
) -> Value:
    """The lowest, or else the highest, of the labels of the extreme elements. NaN counts as extreme."""
    is_extreme = b.map("or", b.eq(x, b.reduce(extreme, x, axes)), b.map("not", b.eq(x, x)))
    return b.reduce(
        "max" if last else "min", b.select(is_extreme, labels, -1 if last else MAX_AXIS_LENGTH), axes
    )


def _register_position(name: str, extreme: Combiner) -> None:
    @operator(name)
    def position(
        b: Builder, data: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Value:
        axis = b.axis(axis, data.rank)
        b.require(less_equal(1, data.shape[axis]), f"the axis {axis} of {data.type} is empty")
        labels = b.iota(data.shape[axis], axis, data.rank)
        found = position_of(b, extreme, data, labels, [axis], select_last_index)
        return found if keepdims else b.squeeze(found, axis)


_register_position("ArgMax", "max")
_register_position("ArgMin", "min")
