"""Pointwise functions, accurate for the smallest and the largest arguments too."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils._python_dispatch import _disable_current_modes

from graphkiln.frontends.torch.decompositions.table import Decomposition, decomposes

_ERFCX_DEGREES = {torch.float32: 12, torch.float64: 26}


def _in_floats(formula: Decomposition) -> Decomposition:
    """As in PyTorch, integers give floats, and halves are computed with as floats."""

    def promoting(*operands: Tensor) -> Any:
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT
        inner, result = elementwise_dtypes(*operands, type_promotion_kind=kind)
        return NotImplemented if inner.is_complex else formula(*(x.to(inner) for x in operands)).to(result)

    return promoting


@decomposes("aten.log1p.default")
@_in_floats
def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the sum's rounding."""
    total = 1 + x
    return torch.where((total == 1) | (x == math.inf), x, total.log() * (x / (total - 1)))


@decomposes("aten.expm1.default")
@_in_floats
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1, 2 * (x / 2).sinh() * (x / 2).exp(), x.exp() - 1)


def _erfcx_polynomial(degree: int) -> list[float]:
    """With t = 2 / (2 + x), erfcx(x) / t is smooth for all x from 0 on. Its coefficients in 2t - 1."""

    def exact(u: Any) -> Any:
        with _disable_current_modes():
            return np.array(torch.special.erfcx(torch.tensor(4 / (u + 1) - 2)).tolist()) * 2 / (u + 1)

    return [*map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(exact, degree)))]


def _erfcx_of_magnitude(x: Tensor) -> Tensor:
    u = 2 * (t := 2 / (2 + x.abs())) - 1
    return t * functools.reduce(
        lambda total, c: total * u + c, _erfcx_polynomial(_ERFCX_DEGREES[x.dtype])[::-1]
    )


@decomposes("aten.special_erfcx.default")
@_in_floats
def _erfcx(x: Tensor) -> Tensor:
    scaled = _erfcx_of_magnitude(x)
    return torch.where(x < 0, 2 * (x * x).exp() - scaled, scaled)


@decomposes("aten.erfc.default")
@_in_floats
def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_of_magnitude(x) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@decomposes("aten.hypot.default")
@_in_floats
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    long, short = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    length = torch.where(short == 0, long, long * (1 + (short / long) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length)


@decomposes("aten.fmax.default")
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | (y != y), x, y)


@decomposes("aten.fmin.default")
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | (y != y), x, y)


def _has_minus(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@decomposes("aten.copysign.Tensor")
@_in_floats
def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(_has_minus(y), -x.abs(), x.abs())


@decomposes("aten.atan2.default")
@_in_floats
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's is -π on the negative axis, and 0 for NaN."""
    slope = torch.where(x.abs() == y.abs(), (y != 0).to(y.dtype), (y / x).abs())
    return torch.where(_has_minus(x), math.pi - slope.atan(), slope.atan()).copysign(y)


@decomposes("aten.angle.default")
def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return torch.atan2(*reversed(torch.view_as_real(x).unbind(-1)))
    return _in_floats(lambda x: torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi))(x)


@decomposes("aten.floor.default", "aten.ceil.default", "aten.round.default", "aten.trunc.default")
def _whole(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@decomposes("aten.sign.default")
def _sign(x: Tensor) -> Any:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@decomposes("aten.isfinite.default")
def _is_finite(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() or x.is_complex() else torch.ones_like(x, dtype=torch.bool)


def _promoted(operator: Decomposition, x: Tensor, number: float, *args: Any, **options: Any) -> Any:
    dtype = torch.result_type(x, number)
    return NotImplemented if dtype == x.dtype else operator(x.to(dtype), number, *args, **options)


for _operator in torch.ops.aten.rsub.Scalar, torch.ops.aten.pow.Tensor_Scalar:
    decomposes(str(_operator))(functools.partial(_promoted, _operator))


@decomposes("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers as floats, which keeps 24 bits."""
    if rounding_mode is None:
        return NotImplemented
    x = x if torch.is_tensor(x) else torch.full((), x, dtype=torch.result_type(x, y))
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    if torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return torch.floor_divide(x - torch.fmod(x, y), y)


def _divmod(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Of floats. The exporter takes the floor of a rounded quotient, but 1 // 0.1 is 9."""
    inner = torch.promote_types(dtype := torch.result_type(x, y), torch.float32)
    x, y = (v.to(inner) if torch.is_tensor(v) else torch.full((), v, dtype=inner) for v in (x, y))
    rest = torch.fmod(x, y)
    goes_down = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = torch.where(y == 0, x / y, ((x - rest) / y).round() - goes_down.to(inner))
    return quotient.to(dtype), torch.where(goes_down, rest + y, rest).to(dtype)


@decomposes("aten.floor_divide.default")
def _floor_divide(x: Any, y: Any) -> Any:
    return _divmod(x, y)[0] if torch.result_type(x, y).is_floating_point else NotImplemented


@decomposes("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def _remainder(x: Any, y: Any) -> Any:
    return _divmod(x, y)[1] if torch.result_type(x, y).is_floating_point else NotImplemented


def _shift_bytes(shift: Decomposition, x: Tensor, count: Tensor | int) -> Any:
    """The exporter makes them signed."""
    if torch.result_type(x, count) != torch.uint8:
        return NotImplemented
    return shift(x.long(), count.long() if isinstance(count, Tensor) else count).byte()


for _short, _long in ("__lshift__", "bitwise_left_shift"), ("__rshift__", "bitwise_right_shift"):
    _names = f"{_short}.Tensor", f"{_short}.Scalar", f"{_long}.Tensor", f"{_long}.Tensor_Scalar"
    decomposes(*(f"aten.{name}" for name in _names))(functools.partial(_shift_bytes, getattr(torch, _long)))
