"""Operators that make tensors, or move, pick and order their elements."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphkiln.frontends.torch.decompositions.table import decomposes

aten = torch.ops.aten


def _on_both_parts(move: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Any:
    """The exporter has these for real numbers alone."""
    if not x.is_complex():
        return NotImplemented
    return torch.complex(*(move(part, *args, **options) for part in torch.view_as_real(x).unbind(-1)))


for _move in (
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.expand.default, aten.repeat.default),
    *(aten.select.int, aten.index.Tensor, aten.index_select.default),
):
    decomposes(str(_move))(partial(_on_both_parts, _move))


@decomposes("aten.squeeze.dims")
def _squeeze_each(x: Tensor, dims: Sequence[int]) -> Tensor:
    """What the trace assumes of a dynamic axis is checked only where one axis is squeezed."""
    for axis in sorted({dim % max(x.ndim, 1) for dim in dims}, reverse=True):
        x = aten.squeeze.dim(x, axis)
    return aten.alias.default(x)


@decomposes("aten.as_strided.default")
def _strided_in_order(x: Tensor, *args: Any, **options: Any) -> Any:
    """The same memory, under axes that run as it does."""
    if x.is_contiguous():
        return NotImplemented
    in_order = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return aten.as_strided.default(in_order, *args, **options) if in_order.is_contiguous() else NotImplemented


@decomposes("aten.arange.start_step", "aten.arange.start")
def _arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **_: Any) -> Any:
    """PyTorch counts the steps in doubles. Floats can come to one more or less."""
    kinds, dtype = {*map(type, (start, end, step))}, dtype or torch.get_default_dtype()
    if float in kinds:
        _refuse_unsigned(dtype)
    if kinds not in ({float}, {float, int}) or not dtype.is_floating_point:
        return NotImplemented
    return (torch.arange(math.ceil((end - start) / step)).double() * step + start).to(dtype)


@decomposes("aten.linspace.Tensor_Tensor", "aten.linspace.Tensor_Scalar", "aten.linspace.Scalar_Tensor")
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **_: Any) -> Any:
    _refuse_unsigned(dtype := dtype or torch.get_default_dtype())
    return start.reshape(1).to(dtype) if steps == 1 and torch.is_tensor(start) else NotImplemented


def _refuse_unsigned(dtype: torch.dtype) -> None:
    if not dtype.is_signed:
        raise NotImplementedError("its steps would be floats that are cast to an unsigned type")


@decomposes("aten.diagonal.default", "aten.diagonal_copy.default")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask, so that an infinity anywhere gives NaN."""
    square = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = torch.arange(torch.sym_min(*square.shape[-2:]))
    return square[..., steps, steps]


@decomposes("aten.masked_select.default")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (each.reshape(-1) for each in torch.broadcast_tensors(x, mask))
    return x[mask]


@decomposes("aten.scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """For a mean the exporter keeps the last element, and an extreme it starts from a finite number."""
    if reduce in ("amax", "amin") and not include_self and x.is_floating_point():
        start = torch.full_like(src, -math.inf if reduce == "amax" else math.inf)
        return x.scatter(dim, index, start).scatter_reduce(dim, index, src, reduce)
    if reduce != "mean":
        return NotImplemented
    total = x.scatter_reduce(dim, index, src, "sum", include_self=include_self)
    ones = (torch.ones_like(each, dtype=torch.int64) for each in (x, src))
    count = next(ones).scatter_reduce(dim, index, next(ones), "sum", include_self=include_self)
    return (total / count if x.is_floating_point() else total // count).to(x.dtype)


@decomposes("aten.sort.stable")
def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Ours is stable anyway."""
    return aten.sort.default(x, dim, descending)


def _extreme(reduce: Callable[..., Tensor], x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not x.ndim:
        return x.clone()
    return NotImplemented if dim else reduce(x, [*range(x.ndim)], keepdim)


for _reduce in aten.amax.default, aten.amin.default:
    decomposes(str(_reduce))(partial(_extreme, _reduce))


@decomposes("aten.multinomial.default")
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Any:
    """The exporter always replaces. These are the shortest of waits that have the weights as their rates."""
    return NotImplemented if replacement else (weights / -torch.rand_like(weights).log()).topk(count).indices


@decomposes("aten._is_all_true.default")
def _is_all_true(x: Tensor) -> Tensor:
    return x.all()


@decomposes("aten.histc.default")
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Equal bounds stand for those of the data, which are moved apart if they are equal too."""
    if min != max:
        return NotImplemented
    low, high = x.amin(), x.amax()
    margin = (low == high).to(x.dtype)
    places = ((x - low + margin) * bins / (high - low + 2 * margin)).long().clamp(0, bins - 1).reshape(-1)
    return x.new_zeros(bins).scatter_add(0, places, torch.ones_like(places, dtype=x.dtype))
