"""Operators that look each element up in a list of categories."""

import numpy as np

from graphkiln.frontends.onnx.operators.ml.common import either, ml_operator
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, INT64, STRING, Array, dtype_name, is_float
from graphkiln.ops import Builder
from graphkiln.ops.maps import Find
from graphkiln.ops.rules import expect


def positions_among(b: Builder, x: Value, keys: Array) -> Value:
    """Where each element is among the keys, or -1. Of equal keys the last counts, and NaN equals NaN."""
    expect(keys.dtype == x.dtype, f"the keys are {dtype_name(keys.dtype)}, but the input is {x.type}")
    if x.dtype == STRING:
        return b.reshape(b.emit(Find((tuple(keys),)), x), x.shape)
    order = np.argsort(keys, stable=True)  # NaN comes last, and no number is at least NaN.
    ordered, last = b.constant(keys[order]), len(keys) - 1
    found = b.full(x.shape, 0, INT64)
    for bit in reversed(range(last.bit_length())):
        probe = b.min(b.add(found, 1 << bit), last)
        found = b.select(b.le(b.take(ordered, probe, 0), x), probe, found)
    position = b.select(b.eq(b.take(ordered, found, 0), x), b.take(b.constant(order), found, 0), -1)
    return b.select(b.eq(x, x), position, order[-1]) if np.isnan(keys[order[-1]]) else position


def _translate(b: Builder, x: Value, keys: Array, values: Array, default: object) -> Value:
    expect(len(keys) == len(values), f"there are {len(keys)} keys, but {len(values)} values")
    table = np.concatenate([values, np.array([default]).astype(values.dtype)])
    return b.take(b.constant(table), positions_among(b, x, keys), 0)


@ml_operator("CategoryMapper")
def category_mapper(
    b: Builder,
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, strings = either("numbers", ints=cats_int64s), either("strings", strings=cats_strings)
    if x.dtype == STRING:
        return _translate(b, x, strings, numbers, default_int64)
    return _translate(b, x, numbers, strings, default_string)


@ml_operator("LabelEncoder")
def label_encoder_by_position(
    b: Builder,
    x: Value,
    *,
    classes_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    return category_mapper(
        b,
        x,
        cats_int64s=tuple(range(len(classes_strings))),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_operator("LabelEncoder", since=2)
def label_encoder(
    b: Builder,
    x: Value,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Value:
    keys = either("keys", floats=keys_floats, ints=keys_int64s, strings=keys_strings, tensor=keys_tensor)
    values = either(
        "values", floats=values_floats, ints=values_int64s, strings=values_strings, tensor=values_tensor
    )
    default = (
        default_string
        if values.dtype == STRING
        else default_float
        if is_float(values.dtype)
        else default_int64
    )
    if default_tensor is not None:
        fits = (default_tensor.size, default_tensor.dtype) == (1, values.dtype)
        expect(fits, f"'default_tensor' must hold one {dtype_name(values.dtype)}")
        default = default_tensor.item()
    return _translate(b, x, keys, values, default)


@ml_operator("OneHotEncoder")
def one_hot_encoder(
    b: Builder, x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: bool = True
) -> Value:
    categories = either("categories", ints=cats_int64s, strings=cats_strings)
    positions = positions_among(b, x if x.dtype == STRING else b.cast(x, INT64), categories)
    if not zeros:
        has_unknown = b.truth(b.any_true(b.lt(positions, 0)))
        b.require(equal(has_unknown, 0), "the input holds a value that is not one of the categories")
    return b.cast(b.eq(b.unsqueeze(positions, -1), b.iota(len(categories))), FLOAT32)
