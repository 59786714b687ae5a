"""Finds softmax, normalisation and GELU in the primitives that exporters spell them with."""

import math

from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT32, FLOAT64
from graphkiln.ops import Broadcast, Cast, LogSoftmax, Map, Normalize, Reduce, Sizes, Softmax, View, scalar_of
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order, scaled


def _spread(value: Value) -> Value:
    """What was broadcast to give `value`."""
    return value.args[0] if isinstance(value.op, Broadcast) else value


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """The dividend and the divisor, before its broadcast, of `x / y` or `x * (1 / y)`."""
    if value.op == Map("div"):
        return value.args[0], _spread(value.args[1])
    for x, y in either_order(value, "mul"):
        match _spread(y):
            case Value(Map("div"), [one, divisor]) if scalar_of(one) == 1:
                return x, divisor
    return None


def _mean(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The operand and the axes of a mean."""
    match value:
        case Value(Map("div"), [Value(Reduce("add", axes), [x]), count]):
            divisor = scalar_of(count)
            while isinstance(count.op, View | Cast):
                count = count.args[0]
            if isinstance(count.op, Sizes) and len(count.op.elements) == 1:
                divisor = count.op.elements[0]
            if divisor == product(x.shape[axis] for axis in axes):
                return x, axes
    return None


def _reduced(value: Value, combine: str) -> tuple[Value, tuple[int, ...]] | None:
    """The operand and the axes of a reduction, which is made in float32 if the operand is narrower."""
    match value:
        case Value(Reduce(found, axes), [x]) if found == combine:
            return x, axes
        case Value(Cast(dtype), [Value(Reduce(found, axes), [Value(Cast(wide), [x])])]):
            return (x, axes) if (found, dtype, wide) == (combine, x.dtype, FLOAT32) else None
    return None


def softmax(b: Rewriter, value: Value) -> Value | None:
    """Only the form that subtracts the maximum. The plain one overflows where this does not."""
    match _quotient(value):
        case Value(Map("exp"), [Value(Map("sub"), [x, peak])]) as weights, Value(
            Reduce("add", axes), [summed]
        ):
            peak = _spread(peak)
            is_softmax = summed is weights and peak.op == Reduce("max", axes) and peak.args[0] is x
            if is_softmax and x.dtype in (FLOAT32, FLOAT64):
                return b.emit(Softmax(axes), x)
    return None


def log_softmax(b: Rewriter, value: Value) -> Value | None:
    """As exporters spell it, a log-probability close to zero rounds to zero. The composite keeps it."""
    match value:
        case Value(Map("sub"), [Value(Map("sub"), [x, peak]) as shifted, spread]):
            logarithm = _spread(spread)
            match logarithm.op == Map("log") and _reduced(logarithm.args[0], "add"):
                case Value(Map("exp"), [exponent]), tuple(axes) if exponent is shifted:
                    if _reduced(_spread(peak), "max") == (x, axes):
                        return b.cast(b.emit(LogSoftmax(axes), b.widen(x)), x.dtype)
    return None


def normalize(b: Rewriter, value: Value) -> Value | None:
    match _quotient(value):
        case x, Value(Map("sqrt"), [radicand]) if x.dtype in (FLOAT32, FLOAT64):
            for variance, epsilon in either_order(radicand, "add"):
                match _mean(variance), scalar_of(epsilon):
                    case (Value(Map("mul"), squared), tuple(axes)), float(number) if squared == (x, x):
                        centered = x.op == Map("sub") and _mean(_spread(x.args[1])) == (x.args[0], axes)
                        return b.emit(Normalize(axes, number, centered), x.args[0] if centered else x)
    return None


_ROOTS_OF_A_HALF = math.sqrt(0.5), 0.70703125, 1 / 1.4140625
"""The last two are what a float16 model has for it, as a factor and as a divisor."""


def gelu(b: Rewriter, value: Value) -> Value | None:
    """`x * (1 + erf(x / sqrt(2))) / 2`, with the half in any place."""
    outer, core = scaled(value)
    for left, right in either_order(core, "mul"):
        (left_factor, x), (right_factor, bracket) = scaled(left), scaled(right)
        for term, constant in either_order(bracket, "add"):
            erf_factor, erf = scaled(term)
            if erf.op != Map("erf") or scalar_of(constant) != erf_factor:
                continue
            inner, argument = scaled(erf.args[0])
            half = outer * left_factor * right_factor * erf_factor
            is_root = any(math.isclose(inner, root, rel_tol=1e-7) for root in _ROOTS_OF_A_HALF)
            if argument is x and half == 0.5 and is_root:
                return b.map("gelu", x) if x.dtype != FLOAT64 else None
    return None
