"""Operators that make a tensor from nothing but a few numbers."""

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.shapes import as_scalar, lengths_from
from graphkiln.frontends.onnx.operators.slicing import count_steps
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, STRING, Array, DType, is_integer
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect, expect_same_dtype


@operator("Constant")
def constant(
    b: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    spellings = (
        (None, (value, sparse_value)),
        (FLOAT32, (value_float, value_floats)),
        (INT64, (value_int, value_ints)),
        (STRING, (value_string, value_strings)),
    )
    given = [b.constant(x, dtype) for dtype, options in spellings for x in options if x is not None]
    if len(given) != 1:
        raise ModelError(f"exactly one attribute must give the value, but {len(given)} do")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = as_scalar(b, b.constant(np.float32(0) if value is None else value), "value")
    return b.broadcast(fill, lengths_from(b, shape))


@operator("ConstantFill")
def constant_fill(
    b: Builder,
    x: Value | None = None,
    *,
    dtype: DType = FLOAT32,
    extra_shape: Ints = (),
    input_as_shape: bool = False,
    shape: Ints = (),
    value: float = 0.0,
) -> Value:
    """An experimental operator of the first opsets, which old exports of recurrent networks use."""
    expect(x is None or not shape, "only one of the input and 'shape' may give the shape")
    expect(x is not None or not input_as_shape, "'input_as_shape' needs an input")
    sizes = lengths_from(b, shape) if x is None else lengths_from(b, x) if input_as_shape else x.shape
    return b.full(sizes + lengths_from(b, extra_shape), b.constant(value, FLOAT32), dtype)


@operator("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: DType = FLOAT32) -> Value:
    expect_same_dtype(start.type, limit.type, delta.type)
    dtype = start.dtype
    start, limit = as_scalar(b, start, "start"), as_scalar(b, limit, "limit")
    delta = as_scalar(b, delta, "delta")
    if is_integer(dtype):
        count = count_steps(b, *(b.sizes(x)[0] for x in (start, limit, delta)))
        working = INT64
    else:
        steps = b.div(b.sub(b.cast(limit, FLOAT64), b.cast(start, FLOAT64)), b.cast(delta, FLOAT64))
        (count,) = b.sizes(b.cast(b.max(b.map("ceil", steps), 0), INT64), 0, MAX_AXIS_LENGTH)
        working = stash_type if dtype.itemsize < 4 else dtype
    offsets = b.mul(b.cast(b.iota(b.named(count)), working), b.cast(delta, working))
    return b.cast(b.add(offsets, b.cast(start, working)), dtype)
