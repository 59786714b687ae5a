"""Arithmetic, comparisons and logic, element by element."""

from functools import reduce
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT64, INT64, is_float, is_integer
from graphkiln.ops import Builder, Sizes, scalar_of
from graphkiln.ops.rules import expect

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Not")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Sigmoid")},
    **{name: name.lower() for name in ("Expm1", "Log1p")},
    "BitwiseNot": "not",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "lt",
    "GreaterOrEqual": "le",
}
_VARIADIC = {"Sum": "add", "Min": "min", "Max": "max"}


def _fold(b: Builder, function: str, data: tuple[Value, ...]) -> Value:
    if not data:
        raise ModelError("there must be at least one input")
    return reduce(lambda x, y: b.map(function, x, y), data)


def _aligned(b: Builder, x: Value, y: Value, axis: int | None) -> Value:
    """Before opset 7, `axis` said at which axis of `x` the axes of `y` begin."""
    if axis is None:
        return y
    trailing = x.rank - y.rank - b.axis(axis, x.rank)
    expect(trailing >= 0, f"{y.type} does not fit into {x.type} from axis {axis} on")
    return b.reshape(y, y.shape + (1,) * trailing)


def _settle_signs(b: Builder, dividend: Value) -> None:
    """Exporters spell out sizes such as `(height - 1) / 2 + 1`, which simplify only if the sign is known."""
    if isinstance(dividend.op, Sizes):
        for size in dividend.op.elements:
            if b.can_decide(is_natural := less_equal(0, size)):
                b.decide(is_natural)


def _register(name: str) -> None:
    """`consumed_inputs` is a hint about memory from before opset 6, and `broadcast` only ever forbade."""

    def unary(b: Builder, x: Value, *, consumed_inputs: Ints = ()) -> Value:
        return b.map(_UNARY[name], x)

    def binary(
        b: Builder,
        x: Value,
        y: Value,
        *,
        axis: int | None = None,
        broadcast: bool = True,
        consumed_inputs: Ints = (),
    ) -> Value:
        if name == "Div":
            _settle_signs(b, x)
        operands = x, _aligned(b, x, y, axis)
        return b.map(_BINARY[name], *(operands[::-1] if name.startswith("Greater") else operands))

    def variadic(b: Builder, *data: Value, consumed_inputs: Ints = ()) -> Value:
        return _fold(b, _VARIADIC[name], data)

    operator(name)(unary if name in _UNARY else binary if name in _BINARY else variadic)


for _name in (*_UNARY, *_BINARY, *_VARIADIC):
    _register(_name)


@operator("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.select(condition, x, y)


@operator("Mean")
def mean(b: Builder, *data: Value) -> Value:
    total = _fold(b, "add", tuple(b.widen(x) for x in data))
    return b.cast(b.div(total, len(data)), data[0].dtype)


@operator("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.div(1, x)


@operator("Erf")
def erf(b: Builder, x: Value) -> Value:
    """Before opset 13, integers are allowed."""
    return b.cast(b.map("erf", b.cast(x, FLOAT64) if is_integer(x.dtype) else x), x.dtype)


@operator("Sign")
def sign(b: Builder, x: Value) -> Value:
    magnitude = b.select(b.lt(0, x), b.scalar(1, x.dtype), x)
    return b.select(b.lt(x, 0), b.map("neg", b.scalar(1, x.dtype)), magnitude)


@operator("IsNaN")
def is_nan(b: Builder, x: Value) -> Value:
    return b.map("not", b.eq(x, x))


@operator("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    wide = b.widen(x)
    negative = b.map("and", b.eq(wide, -float("inf")), detect_negative)
    return b.map("or", negative, b.map("and", b.eq(wide, float("inf")), detect_positive))


@operator("Pow")
def pow_(b: Builder, x: Value, y: Value, *, axis: int | None = None, broadcast: bool = True) -> Value:
    y = _aligned(b, x, y, axis)
    exponent = scalar_of(y)
    if exponent in (1, 2, 3):
        wide = b.widen(x)
        power = b.cast(reduce(b.mul, [wide] * int(exponent)), x.dtype)
        return b.broadcast(power, b.broadcast_shape(x.shape, y.shape))
    if x.dtype == y.dtype:
        return b.map("pow", x, y)
    if is_integer(x.dtype) and is_integer(y.dtype):
        working = INT64
    elif is_float(x.dtype) and (y.dtype.itemsize <= 4 if is_float(y.dtype) else exponent in range(-99, 100)):
        working = b.widen(x).dtype
    else:
        working = FLOAT64
    return b.cast(b.map("pow", b.cast(x, working), b.cast(y, working)), x.dtype)


@operator("Mod")
def mod(b: Builder, x: Value, y: Value, *, fmod: bool = False) -> Value:
    """The result has the sign of `y`, or with `fmod` that of `x`."""
    _settle_signs(b, x)
    remainder = b.map("rem", x, y)
    if fmod:
        return remainder
    is_zero, differs = b.eq(remainder, 0), b.map("xor", b.lt(remainder, 0), b.lt(y, 0))
    moved = b.select(b.map("and", differs, b.map("not", is_zero)), b.add(remainder, y), remainder)
    if not is_float(x.dtype):
        return moved
    return b.select(is_zero, b.select(b.lt(y, 0), b.scalar(-0.0, x.dtype), 0), moved)


def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    """Divide integers by positive ones, rounding down."""
    return b.sub(b.div(x, y), b.cast(b.lt(b.map("rem", x, y), 0), x.dtype))


@operator("BitShift")
def bit_shift(b: Builder, x: Value, y: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return b.map("shl" if direction == "LEFT" else "shr", x, y)
