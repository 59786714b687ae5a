"""Primitives that compute each element from the elements at the same place in their operands."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    Array,
    DType,
    TensorType,
    dtype_name,
    extremes,
    is_float,
    is_integer,
)
from graphkiln.ops.rules import expect, expect_same_dtype, expect_same_shape


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[FLOAT64])(x))


def _gelu(x: Array) -> Any:
    wide = x.astype(FLOAT64)
    complement: Array = np.vectorize(math.erfc, otypes=[FLOAT64])(-wide / math.sqrt(2))
    return 0.5 * wide * complement


def _fma(x: Array, y: Array, addend: Array) -> Any:
    """The product of two float32 numbers is exact in float64."""
    return x.astype(FLOAT64) * y + addend


def _divide(x: Array, y: Array) -> Any:
    if is_float(x.dtype):
        return x / y
    return (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    if is_float(x.dtype):
        return np.power(x, y)
    # A negative power of an integer rounds to 0, unless the base is 1 or -1.
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(abs(x) == 1, np.power(x, y & 1), 0))


def _number(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def _ordered(dtype: DType) -> bool:
    return _number(dtype) or dtype == BOOL


def _bits(dtype: DType) -> bool:
    return is_integer(dtype) or dtype == BOOL


def _anything(dtype: DType) -> bool:
    return True


FUNCTIONS: dict[str, tuple[Callable[[DType], bool], Callable[..., Any]]] = {
    "neg": (_number, np.negative),
    "abs": (_number, np.abs),
    "floor": (is_float, np.floor),
    "ceil": (is_float, np.ceil),
    "round": (is_float, np.rint),
    "sqrt": (is_float, np.sqrt),
    "exp": (is_float, np.exp),
    "expm1": (is_float, np.expm1),
    "log": (is_float, np.log),
    "log1p": (is_float, np.log1p),
    "erf": (is_float, _erf),
    "gelu": (is_float, _gelu),
    "sigmoid": (is_float, lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))),
    "sin": (is_float, np.sin),
    "cos": (is_float, np.cos),
    "tan": (is_float, np.tan),
    "asin": (is_float, np.arcsin),
    "acos": (is_float, np.arccos),
    "atan": (is_float, np.arctan),
    "sinh": (is_float, np.sinh),
    "cosh": (is_float, np.cosh),
    "tanh": (is_float, np.tanh),
    "asinh": (is_float, np.arcsinh),
    "acosh": (is_float, np.arccosh),
    "atanh": (is_float, np.arctanh),
    "add": (_number, np.add),
    "sub": (_number, np.subtract),
    "mul": (_number, np.multiply),
    "fma": (lambda dtype: dtype == FLOAT32, _fma),  # Rounded once, on a processor that has the instruction.
    "div": (_number, _divide),  # Integers round towards zero, and a division by zero gives 0.
    "rem": (_number, np.fmod),  # The result has the sign of the dividend.
    "pow": (_number, _power),
    "logaddexp": (is_float, np.logaddexp),
    "min": (_ordered, np.minimum),  # NaN wins, here and in max.
    "max": (_ordered, np.maximum),
    "not": (_bits, np.invert),
    "and": (_bits, np.bitwise_and),
    "or": (_bits, np.bitwise_or),
    "xor": (_bits, np.bitwise_xor),
    "shl": (is_integer, np.left_shift),  # A shift by the width of the type or more moves every bit out.
    "shr": (is_integer, np.right_shift),
    "eq": (_anything, np.equal),
    "lt": (_ordered, np.less),
    "le": (_ordered, np.less_equal),
    "select": (_anything, np.where),
}
"""Each function's name, the element types it takes, and its meaning."""

COMPARISONS = frozenset({"eq", "lt", "le"})


@immutable
class Map(Op):
    """Apply one of `FUNCTIONS`. Floats narrower than float32 are computed in it and rounded back."""

    function: str

    def infer(self, *args: TensorType) -> TensorType:
        expect_same_shape(*args)
        if self.function == "select":
            expect(args[0].dtype == BOOL, f"the condition must be boolean, but is {args[0]}")
            args = args[1:]
        expect_same_dtype(*args)
        if not FUNCTIONS[self.function][0](args[0].dtype):
            raise ModelError(f"'{self.function}' is not defined for {dtype_name(args[0].dtype)}")
        return TensorType(BOOL if self.function in COMPARISONS else args[0].dtype, args[0].shape)

    def evaluate(self, *args: Array) -> Array:
        dtype = BOOL if self.function in COMPARISONS else args[-1].dtype
        if self.function != "select" and is_float(args[0].dtype) and args[0].itemsize < 4:
            args = tuple(arg.astype(FLOAT32) for arg in args)
        return np.asarray(FUNCTIONS[self.function][1](*args)).astype(dtype, copy=False)


@immutable
class Cast(Op):
    """Convert between number types. Floats round to nearest even, and integers wrap around.

    A float becomes an integer by dropping its fraction on the way to `integer_step(dtype)`. ONNX leaves
    values beyond that type open; here they, and NaN, give its lowest value. Beyond an integer of less
    than a byte they give what ml_dtypes gives, as ONNX's own tests expect: that differs between its releases.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        expect(_ordered(x.dtype) and _ordered(self.dtype), f"{x} cannot be cast to {dtype_name(self.dtype)}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        if x.dtype.isbuiltin != 1 or x.dtype == np.float16:
            x = x.astype(FLOAT32 if is_float(x.dtype) else INT32)
        if is_float(x.dtype) and self.dtype.kind in "iu":
            step, whole = integer_step(self.dtype), np.trunc(x)
            low, high = extremes(step)
            fits = (whole >= float(low)) & (whole < float(high + 1))
            x = np.where(fits, whole, float(low)).astype(step)
        if self.dtype.name == "bfloat16" and not np.can_cast(x.dtype, FLOAT32):
            x = _rounded_to_odd(x)
        return x.astype(self.dtype)


def _rounded_to_odd(x: Array) -> Array:
    """Some releases of ml_dtypes reach bfloat16 by way of float32. From here that rounds as if only once."""
    nearest = x.astype(FLOAT32)
    low = x & 0x7FF if is_integer(x.dtype) else 0  # Without these bits, any integer fits a float64.
    excess = ((x - low).astype(np.float64) - nearest) + low
    neighbour = np.nextafter(nearest, np.copysign(np.inf, excess).astype(FLOAT32))
    return np.where((abs(excess) > 0) & (nearest.view(INT32) % 2 == 0), neighbour, nearest)


def integer_step(dtype: DType) -> DType:
    return UINT64 if dtype == UINT64 else INT64 if dtype.itemsize == 8 or dtype == np.uint32 else INT32


@immutable
class Bitcast(Op):
    """Read the same bits as another type of the same width."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        fits = _number(x.dtype) and _number(self.dtype) and x.dtype.itemsize == self.dtype.itemsize
        expect(fits, f"the bits of {x} cannot be read as {dtype_name(self.dtype)}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)
