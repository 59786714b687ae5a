"""The float32 functions that models use most, as vector arithmetic.

The polynomials are minimax fits on the ranges named, with the constant term first. The tests hold each
function to the error that it states, in units in the last place (ULP).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.targets.cpu.llvm.values import F32, F64, I32, I64, Reg
from graphkiln.targets.polynomials import LOG2_NORMAL_TAIL, NORMAL_TAIL_END

_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves a float's nearest integer in the low bits of the sum, with the bias of an exponent."""
_WIDE_ROUNDER = 1.5 * 2**52

_LN2_HIGH = 0.693359375  # Its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def _with_sign(magnitude: Reg, sign: Reg) -> Reg:
    return magnitude.fn.intrinsic("copysign", magnitude, sign)


def _sqrt(x: Reg) -> Reg:
    return x.fn.intrinsic("sqrt", x)


def _trunc(x: Reg) -> Reg:
    return x.fn.intrinsic("trunc", x)


def _power_of_two(shifted: Reg) -> Reg:
    """From an exponent plus `_ROUNDER`. -127 gives zero, and 128 infinity."""
    return (shifted.bitcast(I32) << 23).bitcast(F32)


def _reduced(x: Reg, rounder: float = _ROUNDER) -> tuple[Reg, Reg]:
    """`x` as a rest within ±ln(2) / 2, and a multiple of ln(2) to which the rounder has been added."""
    shifted = x.fma(1 / math.log(2), rounder)
    whole = shifted - rounder
    return whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x)), shifted


def _exp_near_zero(x: Reg) -> Reg:
    return _polynomial(x, (1, 1, 0.49999994, 0.166665196, 0.0416683964, 0.00836879946, 0.00138144428))


def _scaled_exp(x: Reg, power: int) -> Reg:
    """`exp(x) * 2 ** power`. It is scaled in two steps, so that it can overflow or be subnormal."""
    rest, shifted = _reduced(x.max(-104).min(90), _ROUNDER + 127 + power)
    both = shifted.bitcast(I32) << 22  # Shifted one further, this would be the sum of the two exponents.
    half = both & 0x7F800000
    return _exp_near_zero(rest) * half.bitcast(F32) * (both + both - half).bitcast(F32)


def exp(x: Reg) -> Reg:
    """Within 2 ULP."""
    return _scaled_exp(x, 0)


def softmax_weight(x: Reg) -> Reg:
    """A quicker `exp`, up to 0. Its relative error grows with `-x`, where the result hardly counts."""
    return _exp2(x.max(-88), 1 / math.log(2))


def _exp2(x: Reg, factor: float = 1) -> Reg:
    """Two to the power of `x * factor`, which must lie within ±127."""
    shifted = x.fma(factor, _ROUNDER)
    terms = (1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151765, 0.00132647424)  # Within ±1/2.
    return _polynomial(x.fma(factor, _ROUNDER - shifted), terms) * _power_of_two(shifted)


def expm1(x: Reg) -> Reg:
    """Within 5 ULP."""
    terms = (1, 0.49999997, 0.166665435, 0.0416672006, 0.00836659875, 0.00138825155)
    return (abs(x) < 0.347).select(x * _polynomial(x, terms), exp(x) - 1)


def log(x: Reg) -> Reg:
    """Within 3 ULP."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).bitcast(I32)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(I32)) >> 23
    near_one = (bits - (exponent << 23)).bitcast(F32)  # Between sqrt(1/2) and sqrt(2).
    whole = is_subnormal.select(exponent - 23, exponent).to(F32)
    ratio = (near_one - 1) / (near_one + 1)
    square = ratio * ratio
    tail = ratio * square * _polynomial(square, (0.666667759, 0.399775237, 0.298722237))
    finite = whole.fma(_LN2_HIGH, ratio.fma(2, whole.fma(_LN2_LOW, tail)))
    return (x > 0).select(x.eq(math.inf).select(x, finite), x.eq(0).select(x.like(-math.inf), math.nan))


def log1p(x: Reg) -> Reg:
    """Within 5 ULP. The quotient undoes the rounding of `1 + x`."""
    shifted = x + 1
    return (shifted.eq(1) | x.eq(math.inf)).select(x, log(shifted) * (x / (shifted - 1)))


def tanh(x: Reg) -> Reg:
    """Within 3 ULP."""
    terms = (1, -0.333332807, 0.133314416, -0.0537397005, 0.0206390414, -0.00570493331)
    large = _with_sign(1 - 2 / (_exp2(abs(x).min(10), 2 / math.log(2)) + 1), x)
    return (abs(x) < 0.625).select(x * _polynomial(x * x, terms), large)


def cosh(x: Reg) -> Reg:
    """Within 3 ULP."""
    half = _scaled_exp(abs(x), -1)
    return half + 0.25 / half


def sinh(x: Reg) -> Reg:
    """Within 3 ULP."""
    half, square = _scaled_exp(abs(x), -1), x * x
    series = _polynomial(square, [1 / math.factorial(n) for n in (3, 5, 7, 9)])
    return _with_sign((abs(x) < 1).select((x * square).fma(series, x), half - 0.25 / half), x)


def _inverse_hyperbolic(x: Reg, less_one: Reg) -> Reg:
    """The logarithm of a number that tends to `2 * x`, and is given less one. That may have overflowed."""
    is_large = x > 2.0**24
    return log1p(is_large.select(x, less_one)) + is_large.select(x.like(math.log(2)), 0)


def asinh(x: Reg) -> Reg:
    """Within 6 ULP."""
    square = x * x
    return _with_sign(_inverse_hyperbolic(abs(x), abs(x) + square / (1 + _sqrt(1 + square))), x)


def acosh(x: Reg) -> Reg:
    """Within 6 ULP."""
    return _inverse_hyperbolic(x, (x < 1).select(math.nan, (x - 1) + _sqrt((x - 1) * (x + 1))))


def atanh(x: Reg) -> Reg:
    """Within 6 ULP."""
    return _with_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def sigmoid(x: Reg) -> Reg:
    """Within 4 ULP, down to results of 1e-37."""
    rest, shifted = _reduced(-x.max(-89).min(88))
    square = rest * rest  # In Padé's approximation, `exp(rest)` is `(even + odd) / (even - odd)`.
    even, odd = square.fma(1 / 5, 2), rest * square.fma(1 / 60, 1)
    return (even - odd) / _power_of_two(shifted).fma(even + odd, even - odd)


def erf(x: Reg) -> Reg:
    """Within 3 ULP."""
    near = (0.128379166, -0.37612626, 0.112835854, -0.026853811, 0.00518832589, -8.01017624e-4, 7.85379962e-5)
    far = (-2.66841674, -3.8072226, -1.21638727, -0.0597629808, 0.014065315, -0.00247222255, 2.22508752e-4)
    complement = _exp2(_polynomial(abs(x).min(4) - 1, far))
    large = _with_sign(1 - complement, x)
    return (abs(x) < 1).select(x.fma(_polynomial(x * x, near), x), large)


def gelu(x: Reg) -> Reg:
    """Within 2e-7 times `x`."""
    distance = abs(x)
    tail = (distance < NORMAL_TAIL_END).select(_exp2(_polynomial(distance, LOG2_NORMAL_TAIL)), 0)
    return x * (x < 0).select(tail, 1 - tail)


def _angle(opposite: Reg, adjacent: Reg) -> Reg:
    """Of a right triangle, whose sides are not negative. The polynomial is for tangents up to 1."""
    is_steep = opposite > adjacent
    tangent = is_steep.select(adjacent, opposite) / is_steep.select(opposite, adjacent)
    terms = (-0.333331525, 0.199937731, -0.142110556, 0.106660038, -0.0755221248, 0.0432118364)
    square = tangent * tangent
    flat = (tangent * square).fma(_polynomial(square, (*terms, -0.0163679123, 0.0029206879)), tangent)
    return is_steep.select(math.pi / 2 - flat, flat)


def _other_side(x: Reg) -> Reg:
    return _sqrt((1 - x) * (1 + x))


def atan(x: Reg) -> Reg:
    """Within 3 ULP."""
    return _with_sign(_angle(abs(x), x.like(1)), x)


def asin(x: Reg) -> Reg:
    """Within 4 ULP."""
    return _with_sign(_angle(abs(x), _other_side(x)), x)


def acos(x: Reg) -> Reg:
    """Within 4 ULP."""
    angle = _angle(_other_side(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def power(x: Reg, y: Reg) -> Reg:
    """Within 1 ULP. It works in doubles, since the exponent magnifies the error of the logarithm."""
    size = abs(x)
    bits = size.to(F64).bitcast(I64)
    exponent = (bits - x.to(F64).like(math.sqrt(0.5)).bitcast(I64)) >> 32
    exponent = exponent.to(I32) >> 20
    near_one = (bits - (exponent.to(I64) << 52)).bitcast(F64)
    ratio = (near_one - 1) / (near_one + 1)
    series = _polynomial(ratio * ratio, [2 / n / math.log(2) for n in range(1, 14, 2)])
    is_ordinary = (size > 0) & (size < math.inf)
    extreme = size.eq(0).select(-math.inf, size).to(F64)
    product = (
        (is_ordinary.select(ratio.fma(series, exponent.to(F64)), extreme) * y.to(F64)).max(-200).min(200)
    )
    shifted = product + _WIDE_ROUNDER
    terms = [math.log(2) ** n / math.factorial(n) for n in range(9)]
    scale = ((shifted.bitcast(I64) + 1023) << 52).bitcast(F64)
    result = (_polynomial(product - (shifted - _WIDE_ROUNDER), terms) * scale).to(F32)

    is_whole = _trunc(y).eq(y)
    result = (size.eq(1) & is_whole).select(1, result)
    result = (is_whole & _trunc(y * 0.5).ne(y * 0.5)).select(_with_sign(result, x), result)
    result = ((x < 0) & is_ordinary & ~is_whole).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)


# These serve only a range. Beside its result, each returns the lanes that lie beyond that.

MAX_ANGLE = 1e6


def _within_quadrant(x: Reg) -> tuple[Reg, Reg, Reg]:
    """The nearest number of quarter turns, and the sine and the cosine of the rest."""
    wide = x.to(F64)
    shifted = wide.fma(2 / math.pi, _WIDE_ROUNDER)
    quarters = shifted - _WIDE_ROUNDER
    rest = quarters.fma(-6.077100506506192e-11, quarters.fma(-1.5707963267341256, wide)).to(F32)
    square = rest * rest  # `rest` is within ±π/4, where Taylor's series will do.
    odd, even = ([(-1) ** n / math.factorial(2 * n + first) for n in range(1, 6 - first)] for first in (1, 0))
    rising = (rest * square).fma(_polynomial(square, odd), rest)
    return shifted.bitcast(I64).to(I32), rising, square.fma(_polynomial(square, even), 1)


def _sine(x: Reg, quarter_turns: int) -> tuple[Reg, Reg]:
    """The sine of `x` plus some quarter turns. Within 2 ULP."""
    quarters, rising, falling = _within_quadrant(x)
    quadrant = quarters + quarter_turns
    value = (quadrant & 1).eq(0).select(rising, falling)
    return (quadrant & 2).eq(0).select(value, -value), abs(x) > MAX_ANGLE


def _tangent(x: Reg) -> tuple[Reg, Reg]:
    """Within 4 ULP."""
    quarters, rising, falling = _within_quadrant(x)
    is_even = (quarters & 1).eq(0)
    return is_even.select(rising, -falling) / is_even.select(falling, rising), abs(x) > MAX_ANGLE


def _remainder(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """Exact: doubles hold a quotient of up to 28 bits times a float32, and cannot round it to a whole."""
    quotient = _trunc(x.to(F64) / y.to(F64))
    rest = (x.to(F64) - quotient * y.to(F64)).to(F32)
    return _with_sign(rest, x), ~((abs(quotient) < 2.0**28) & rest.eq(rest))


APPROXIMATIONS: dict[str, Callable[..., Reg]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, sigmoid, erf, gelu, atan, asin, acos)},
    **{f.__name__: f for f in (sinh, cosh, tanh, asinh, acosh, atanh)},
    "pow": power,
}
WITHIN_RANGE: dict[str, Callable[..., tuple[Reg, Reg]]] = {
    "sin": partial(_sine, quarter_turns=0),
    "cos": partial(_sine, quarter_turns=1),
    "tan": _tangent,
    "rem": _remainder,
}
