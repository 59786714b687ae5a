"""The layers of `torch.nn`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphkiln.frontends.torch.decompositions.table import decomposes

aten = torch.ops.aten


def _after_its_cast(softmax: Callable[..., Tensor], x: Tensor, dim: int, dtype: Any = None) -> Any:
    """The exporter casts the result."""
    return NotImplemented if dtype in (None, x.dtype) else softmax(x.to(dtype), dim)


for _softmax in (
    aten.softmax.int,
    aten.log_softmax.int,
    aten.special_softmax.default,
    aten.special_log_softmax.default,
):
    decomposes(str(_softmax))(partial(_after_its_cast, _softmax))


@decomposes("aten.scaled_dot_product_attention.default")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Any:
    """The exporter wants four axes."""
    operands = query, key, value
    if all(x.ndim == 4 for x in operands) or (rank := max(x.ndim for x in operands)) > 4:
        return NotImplemented
    padded = (x[(None,) * (4 - x.ndim)] for x in operands)
    return aten.scaled_dot_product_attention.default(*padded, attn_mask, *args, **options)[(0,) * (4 - rank)]


def _windows(x: Tensor, counts: Sequence[int]) -> list[int] | None:
    """Those of an adaptive pooling, if they are fixed and all alike."""
    sides = x.shape[-len(counts) :]
    if not all(isinstance(n, int) and n for n in (*sides, *counts)):
        return None
    return (
        None if any(side % n for side, n in zip(sides, counts)) else [s // n for s, n in zip(sides, counts)]
    )


@decomposes("aten.adaptive_max_pool2d.default", "aten.adaptive_max_pool3d.default")
def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> Any:
    if all(n == 1 for n in counts):
        return tuple(each[(..., *[None] * len(counts))] for each in x.flatten(-len(counts)).max(-1))
    pool = aten.max_pool2d_with_indices if len(counts) == 2 else aten.max_pool3d_with_indices
    return pool(x, window, window) if (window := _windows(x, counts)) else NotImplemented


@decomposes("aten._adaptive_avg_pool3d.default")
def _adaptive_average_pool(x: Tensor, counts: Sequence[int]) -> Any:
    return aten.avg_pool3d(x, window, window) if (window := _windows(x, counts)) else NotImplemented


def _resize(resize: Any, x: Tensor, sizes: Any, align_corners: bool, *scales: Any) -> Any:
    """The exporter ignores scales that are given beside sizes, so they are dropped if they add nothing."""
    if align_corners and "_aa." in str(resize):
        raise NotImplementedError("no Resize aligns corners as PyTorch does when it antialiases")
    if not x.is_floating_point():
        raise NotImplementedError("PyTorch interpolates bytes in fixed point")
    sides = x.shape[-2:]
    if len(scales) != 2 or not all(scales) or not all(isinstance(side, int) for side in sides):
        return NotImplemented
    is_exact = [side * scale for side, scale in zip(sides, scales)] == [*sizes]
    return resize(x, sizes, align_corners) if is_exact else NotImplemented


for _kind in "upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa":
    for _overload in getattr(aten, _kind).default, getattr(aten, _kind).vec:
        decomposes(str(_overload))(partial(_resize, _overload))
