"""Conversions between element types."""

import ml_dtypes

from graphkiln.importer.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, FLOAT64, DType
from graphkiln.ops import Builder


def convert(b: Builder, x: Value, to: DType, saturate: bool = True) -> Value:
    """Cast. With `saturate`, values beyond the range of an 8-bit float become its largest."""
    if x.dtype != to and saturate and to.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(to).max)
        x = b.min(b.max(b.cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32), -largest), largest)
    return b.cast(x, to)


@operator("Cast")
def cast(b: Builder, x: Value, *, to: DType, saturate: bool = True) -> Value:
    return convert(b, x, to, saturate)


@operator("CastLike")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: bool = True) -> Value:
    return cast(b, x, to=like.dtype, saturate=saturate)
