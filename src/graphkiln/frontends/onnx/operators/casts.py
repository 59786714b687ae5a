"""Conversions between element types."""

import math
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    STRING,
    UINT8,
    UINT64,
    DType,
    dtype_name,
    is_float,
    is_integer,
)
from graphkiln.ops import Builder
from graphkiln.ops.host import Format, Parse
from graphkiln.ops.rules import expect

Rounding: TypeAlias = Literal["up", "down", "nearest"]
POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def convert(b: Builder, x: Value, to: DType, saturate: bool = True, rounding: Rounding = "up") -> Value:
    """Cast. With `saturate`, values beyond the range of an 8-bit float become its largest."""
    if x.dtype == to:
        return x
    if to == STRING:
        return b.emit(Format(), x)
    if x.dtype == STRING:
        x = b.emit(Parse(to if to == UINT64 else INT64 if is_integer(to) else FLOAT64), x)
    if to == POWER_OF_TWO:
        return _to_power_of_two(b, b.map("abs", b.cast(x, FLOAT64)), saturate, rounding)
    if saturate and to.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(to).max)
        x = b.clamp(b.cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32), -largest, largest)
    return b.cast(x, to)


def _to_power_of_two(b: Builder, x: Value, saturate: bool, rounding: Rounding) -> Value:
    """The result is just an exponent: that of the float64 `x`, once its fraction has been carried in."""
    clamped = b.clamp(x, 2.0**-127, 2.0**127)
    carry = {"down": 0, "nearest": 2**51, "up": 2**52 - 1}[rounding]
    exponent = b.sub(b.map("shr", b.add(b.bitcast(clamped, INT64), carry), 52), 1023 - 127)
    is_number = b.eq(x, x if saturate else clamped)
    return b.bitcast(b.cast(b.select(is_number, exponent, 255), UINT8), POWER_OF_TWO)


@operator("Cast")
def cast(
    b: Builder, x: Value, *, to: DType, saturate: bool = True, round_mode: Rounding = "up", node: Node
) -> Value:
    if node.opset < 24 and to.name.endswith("fnuz") and is_float(x.dtype):  # Infinity did not saturate.
        x = b.widen(x)
        x = b.select(b.eq(b.map("abs", x), math.inf), math.nan, x)
    return convert(b, x, to, saturate, round_mode)


@operator("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, *, saturate: bool = True, round_mode: Rounding = "up", node: Node
) -> Value:
    return cast(b, x, to=like.dtype, saturate=saturate, round_mode=round_mode, node=node)


@operator("BitCast")
def bit_cast(b: Builder, x: Value, *, to: DType) -> Value:
    same_width = STRING not in (x.dtype, to) and _bits(x.dtype) == _bits(to)
    expect(same_width, f"the bits of {x.type} cannot be read as {dtype_name(to)}")
    if BOOL in (x.dtype, to):
        return b.cast(b.bitcast(x, UINT8), BOOL) if x.dtype != BOOL else b.bitcast(b.cast(x, UINT8), to)
    return b.bitcast(x, to)


def _bits(dtype: DType) -> int:
    return 8 if dtype == BOOL else int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)
