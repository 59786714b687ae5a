"""Translates operators that ONNX lacks into loops, with about a trip for each bit of a length or a number."""

from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType
from onnxscript import BOOL, INT32, INT64, script
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType


@script()
def _scan(values: TensorType, indices: INT64, steps: INT64, is_max: BOOL) -> tuple[TensorType, INT64]:
    """Along the first axis, reaching twice as far at each trip. NaN wins, and of equals the later one."""
    reach = op.Constant(value_int=1)
    goes_on = reach < op.Size(steps)
    while goes_on:
        before = op.Max(steps - reach, 0)
        earlier = op.Gather(values, before)
        is_better = op.Or(op.And(is_max, values >= earlier), op.And(op.Not(is_max), values <= earlier))
        stays = op.Or(is_better, op.Not(values == values))
        values = op.Where(stays, values, earlier)
        indices = op.Where(stays, indices, op.Gather(indices, before))
        reach = reach * 2
        goes_on = reach < op.Size(steps)
    return values, indices


def _along(dim: int, x: Any) -> tuple[list[int], Any, Any]:
    """The order that swaps an axis with the first, the tensor in it, and the positions along that axis."""
    order = [*range(len(x.shape))]
    order[0], order[dim] = order[dim], order[0]
    x = op.Transpose(x, perm=order)
    return order, x, op.Range(0, op.Gather(op.Shape(x), 0), 1)


def _running_extreme(is_max: bool, x: Any, dim: int) -> tuple[Any, Any]:
    if not (rank := len(x.shape)):
        return op.Identity(x), op.Constant(value_int=0)
    order, x, steps = _along(dim, x)
    indices = op.Expand(op.Reshape(steps, [-1] + [1] * (rank - 1)), op.Shape(x))
    values, indices = _scan(x, indices, steps, op.Cast(int(is_max), to=BOOL.dtype))
    return op.Transpose(values, perm=order), op.Transpose(indices, perm=order)


def _cummax(x: TensorType, dim: int) -> tuple[TensorType, INT64]:
    return _running_extreme(True, x, dim)


def _cummin(x: TensorType, dim: int) -> tuple[TensorType, INT64]:
    return _running_extreme(False, x, dim)


@script()
def _products(values: TensorType, steps: INT64, column: INT64) -> TensorType:
    reach = op.Constant(value_int=1)
    goes_on = reach < op.Size(steps)
    while goes_on:
        values = op.Where(column < reach, values, values * op.Gather(values, op.Max(steps - reach, 0)))
        reach = reach * 2
        goes_on = reach < op.Size(steps)
    return values


def _cumprod(self: TensorType, dim: int, dtype: int = -1) -> TensorType:
    """Floats are multiplied as doubles, as in PyTorch."""
    x: Any = self
    result = (x.dtype if x.dtype.is_floating_point() else INT64.dtype) if dtype == -1 else DataType(dtype)
    if not (rank := len(x.shape)):
        return op.Cast(x, to=result)
    order, x, steps = _along(dim, x)
    x = op.Cast(op.Cast(x, to=result), to=DataType.DOUBLE if result.is_floating_point() else result)
    products = _products(x, steps, op.Reshape(steps, [-1] + [1] * (rank - 1)))
    return op.Transpose(op.Cast(products, to=result), perm=order)


@script()
def _bisect(ordered: TensorType, values: TensorType, is_right: BOOL) -> INT64:
    """Along the last axis. It looks where PyTorch does, so the two agree even on NaN."""
    length = op.Gather(op.Shape(ordered), -1)
    low = op.Expand(op.Constant(value_int=0), op.Shape(values))
    high = low + length
    left = op.Identity(length)
    goes_on = left > 0
    while goes_on:
        middle = (low + high) / 2
        pivot = op.GatherElements(ordered, op.Min(middle, length - 1), axis=-1)
        is_beyond = op.Or(pivot > values, op.And(op.Not(is_right), pivot == values))
        rises = op.And(low < high, op.Not(is_beyond))
        low = op.Where(rises, middle + 1, low)
        high = op.Where(rises, high, middle)
        left = left / 2
        goes_on = left > 0
    return low


def _searchsorted(
    sorted_sequence: TensorType,
    self: TensorType,
    out_int32: bool = False,
    right: bool = False,
    side: str = "left",
    sorter: INT64 | None = None,
) -> TensorType:
    ordered: Any = sorted_sequence
    if ordered.dtype != self.dtype or sorter is not None:
        raise NotImplementedError("it has a sorter, or operands of two types")
    values = op.Reshape(self, [-1]) if len(ordered.shape) == 1 else self
    places = _bisect(ordered, values, op.Cast(int(right or side == "right"), to=BOOL.dtype))
    return op.Cast(op.Reshape(places, op.Shape(self), allowzero=1), to=(INT32 if out_int32 else INT64).dtype)


@script()
def _euclid(x: INT64, y: INT64) -> INT64:
    goes_on = op.ReduceMax(y, keepdims=0) > 0
    while goes_on:
        rest = op.Mod(x, op.Max(y, 1))
        x = op.Where(y > 0, y, x)
        y = rest
        goes_on = op.ReduceMax(y, keepdims=0) > 0
    return x


def _gcd(self: TensorType, other: TensorType) -> TensorType:
    x, y = (op.Abs(op.Cast(each, to=INT64.dtype)) for each in (self, other))
    return op.CastLike(_euclid(op.Max(x, y), op.Min(x, y)), self)


LOOPS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.cummax.default: _cummax,
    torch.ops.aten.cummin.default: _cummin,
    torch.ops.aten.cumprod.default: _cumprod,
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.prims.gcd.default: _gcd,
}
